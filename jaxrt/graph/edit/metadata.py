"""Update or drop the metadata that refers to operators and tensors by position, after an edit."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..records import Graph, Metadata

SOURCE_TABLE, OP_TABLE = "ONE_source_table", "ONE_op_table"
_STALE = (
    "ONE_execution_plan_table",
    "CIRCLE_TRAINING",
    "OfflineMemoryAllocation",
    "model_control_dependencies",
    "min_runtime_version",
    "reduced_precision_support",
)


def updated_metadata(metadata: Sequence[Metadata], origins: Sequence[int | None]) -> tuple[Metadata, ...]:
    """`origins` has, for each operator now, the position of the one that it came from."""
    kept = []
    for entry in metadata:
        if entry.name == OP_TABLE:
            try:
                sources = _read_op_table(b"" if entry.raw is None else entry.raw.tobytes())
            except struct.error:
                continue
            # A conversion of a model input is charged to the operator that follows it.
            table, origin = {}, None
            for position in reversed(range(len(origins))):
                origin = origin if origins[position] is None else origins[position]
                if origin is not None and origin in sources:
                    table[position] = sources[origin]
            kept.append(replace(entry, raw=_packed(table, 4)))
        elif entry.name not in _STALE:
            kept.append(entry)
    return tuple(kept)


def with_profile_tables(graph: Graph) -> Graph:
    """Give a model that lacks them the tables which trace each operator back to a named source."""
    if {SOURCE_TABLE, OP_TABLE} <= {entry.name for entry in graph.metadata}:
        return graph
    names = [graph.tensors[op.outputs[0]].name if op.outputs else op.kind for op in graph.operators]
    tables = (
        Metadata(
            SOURCE_TABLE,
            _packed({i: f"{name}\0".encode(errors="surrogateescape") for i, name in enumerate(names)}, 1),
        ),
        Metadata(OP_TABLE, _packed({i: struct.pack("<I", i) for i in range(len(names))}, 4)),
    )
    others = tuple(entry for entry in graph.metadata if entry.name not in (SOURCE_TABLE, OP_TABLE))
    return replace(graph, metadata=others + tables)


def _read_op_table(raw: bytes) -> dict[int, bytes]:
    table, offset = {}, 4
    for _ in range(struct.unpack_from("<I", raw)[0]):
        position, length = struct.unpack_from("<II", raw, offset)
        (table[position],) = struct.unpack_from(f"{4 * length}s", raw, offset + 8)
        offset += 8 + 4 * length
    return table


def _packed(table: Mapping[int, bytes], item_size: int) -> np.ndarray:
    entries = [struct.pack("<II", key, len(table[key]) // item_size) + table[key] for key in sorted(table)]
    return np.frombuffer(struct.pack("<I", len(entries)) + b"".join(entries), np.uint8)
