"""Write a Graph as a Circle or TFLite file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import flatbuffers

from ..errors import UnsupportedError, quoted
from ..graph import Graph, TensorType, validate
from ..io.files import PathLike, atomic_path
from .archives import append_archive
from .bindings import circle
from .dialects import CIRCLE, TFLITE, Dialect
from .runnable import check_litert_can_run
from .schema_objects import ALIGNMENT, code_number, model_table

_OUTSIDE_ALIGNMENT = 64  # with less, XLA copies a loaded array instead of using it in place
INLINE_LIMIT = 1_900_000_000  # a flatbuffer ends at 2 GiB; more weights than this go behind it


def write_graph(graph: Graph, path: PathLike, *, tflite: bool | None = None) -> None:
    """By default, write TFLite if the name ends in .tflite, and Circle otherwise.

    A TFLite file is meant for LiteRT, so quantized types that it cannot run are refused.
    """
    if tflite is None:
        tflite = Path(path).suffix.lower() == ".tflite"
    if tflite:
        validate(graph)
        check_litert_can_run(graph)
    with atomic_path(path) as scratch, open(scratch, "w+b") as file:
        _write(graph, TFLITE if tflite else CIRCLE, file)


def serialize_graph(graph: Graph, *, tflite: bool = False) -> bytes:
    file = io.BytesIO()
    _write(graph, TFLITE if tflite else CIRCLE, file)
    return file.getvalue()


def _write(graph: Graph, dialect: Dialect, file: BinaryIO) -> None:
    validate(graph)
    _check_dialect_can_hold(graph, dialect)
    model, stored = model_table(graph, dialect)
    outside = stored if sum(data.raw.size for data in stored) > INLINE_LIMIT else []
    if outside:
        for data in outside:
            data.offset = 1  # any offset takes the same room, so this trial gives the true length
        end = len(_pack(model, dialect, 0))
        for data in outside:
            data.offset = end + -end % _OUTSIDE_ALIGNMENT
            end = data.offset + data.raw.size
    file.write(_pack(model, dialect, 0 if outside else sum(data.raw.size for data in stored)))
    for data in outside:
        file.write(bytes(data.offset - file.tell()))
        file.write(data.raw.data)
    if outside:
        file.write(bytes(-file.tell() % ALIGNMENT))
    if graph.trailer:
        append_archive(graph.trailer, file)


def _pack(model: Any, dialect: Dialect, weight_bytes: int) -> memoryview:
    # With room for the weights from the start: the builder grows by doubling and copying.
    builder = flatbuffers.Builder(weight_bytes + weight_bytes // 16 + 1024)
    builder.Finish(model.Pack(builder), file_identifier=dialect.identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


def _check_dialect_can_hold(graph: Graph, dialect: Dialect) -> None:
    found = []
    for subgraph in graph.subgraphs:
        for op in subgraph.operators:
            if op.options_type and not hasattr(circle, op.options_type):
                found.append(f"the options of {op.label} ({op.options_type})")
            found += [f"type {type}" for type in _types_in(op.options) if type not in dialect.type_codes]
            if dialect is TFLITE and code_number(op.kind) < 0:
                found.append(f"operator {op.label}")
            if dialect is TFLITE and op.options.get("weights_format") == "SHUFFLED16x1FLOAT32":
                found.append("FULLY_CONNECTED with SHUFFLED16x1FLOAT32 weights")
        for tensor in subgraph.tensors:
            details = tensor.quantization and tensor.quantization.details_type
            types = [tensor.type, *(type for fields in tensor.variant_tensors for type in _types_in(fields))]
            found += [f"type {type}" for type in types if type not in dialect.type_codes]
            if details and details not in dialect.details_tags:
                found.append(details)
            if dialect is TFLITE and tensor.compression:
                found.append(f"the compressed tensor {quoted(tensor.name)}")
    if found:
        raise UnsupportedError(f"a {dialect.name} file cannot hold {', '.join(dict.fromkeys(found))}")


def _types_in(fields: Mapping[str, Any]) -> list[TensorType]:
    return [value for value in fields.values() if isinstance(value, TensorType)]
