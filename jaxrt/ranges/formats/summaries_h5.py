"""Statistics besides the extremes in the min/max HDF5 file.

Histograms and channels have a table each, in the order of columns. Any other has an index, and its arrays.
"""

import json
from typing import Any

import h5py
import numpy as np

from ...io.hdf5.guarded import Node
from ...io.hdf5.messages import require
from ..channels import Channels
from ..histograms import BIN_LIMIT, Histogram
from ..summaries import Summaries, from_json, to_json
from ..table import RangeTable, summaries_of

_TABLES: dict[str, tuple[type, dict[str, str]]] = {
    "histograms": (Histogram, {"bins": "<i4", "counts": "<i8"}),
    "channel_extremes": (
        Channels,
        {"minima": "<f4", "maxima": "<f4", "min_records": "<i8", "max_records": "<i8"},
    ),
}
_CHUNK_BYTES = 1 << 20


def write_summaries(group: h5py.Group, ranges: RangeTable) -> None:
    def store(array: np.ndarray) -> dict[str, Any]:
        write_checked(group, name := f"statistic_{len(group)}", array.reshape(-1))
        return {"dataset": name, "type": array.dtype.name, "shape": array.shape}

    others = dict(summaries_of(ranges))
    for name, (_, types) in _TABLES.items():
        if name in others:
            dtype = np.dtype([("column", "<i4"), *types.items()])
            rows = [np.broadcast_arrays(i, *vars(item).values()) for i, item in others.pop(name).items()]
            table = np.concatenate([np.zeros(0, dtype), *(np.rec.fromarrays(r, dtype=dtype) for r in rows)])
            packing = {"compression": "gzip", "shuffle": True, "fletcher32": True} if len(table) else {}
            group.create_dataset(name, data=table, **packing)
    if others:
        index = json.dumps(to_json(others, store))
        write_checked(group, "statistics", np.frombuffer(index.encode(), np.uint8))


def read_summaries(group: Node, columns: int) -> Summaries:
    """Raises ValueError for what cannot be right."""

    def fetch(stored: Any) -> np.ndarray:
        return read_typed(group, str(stored["dataset"]), stored["type"]).reshape(stored["shape"])

    found: dict[str, Any] = {}
    if b"statistics" in group.members:
        found |= from_json(json.loads(read_typed(group, "statistics", np.uint8).tobytes()), fetch, columns)
        require(found.keys().isdisjoint(_TABLES), "its index of statistics lists one that has a table")
    for name, (record, types) in _TABLES.items():
        if name.encode() in group.members:
            table = read_typed(group, name, [("column", "<i4"), *types.items()])
            if (np.diff(np.r_[0, table["column"].astype(np.int64), max(columns - 1, 0)]) < 0).any():
                raise ValueError(f"the rows of {name} do not follow the {columns} columns")
            parts = np.split(table, np.searchsorted(table["column"], np.arange(1, columns)))[:columns]
            found[name] = {i: record(*(np.array(p[f]) for f in types)) for i, p in enumerate(parts) if len(p)}
    for histogram in found.get("histograms", {}).values():
        steps = np.diff(histogram.bins.astype(np.int64), prepend=-BIN_LIMIT, append=BIN_LIMIT)
        if (steps <= 0).any() or histogram.counts.min() <= 0 or histogram.counts.sum(dtype=float) > 2**61:
            raise ValueError("a histogram has impossible bins or counts")
    return found


def write_checked(group: h5py.Group, name: str, table: np.ndarray) -> None:
    """With checksums, which HDF5 keeps for chunks alone."""
    if table.size == 0:
        group[name] = table
        return
    count = -(-table.nbytes // _CHUNK_BYTES)
    chunks = (-(-len(table) // count), *table.shape[1:])
    group.create_dataset(name, data=table, chunks=chunks, fletcher32=True)


def read_typed(group: Node, name: str, dtype: Any, rank: int = 1) -> np.ndarray:
    """A dataset of our own. Raises ValueError unless it has `dtype`, in either byte order."""
    table = group.child(name.encode()).values()
    wanted = table.dtype if dtype == table.dtype.kind == "S" else np.dtype(dtype)
    require(
        table.ndim == rank and np.can_cast(table.dtype, wanted, "equiv"), f"{name} has another type or rank"
    )
    return table.astype(wanted, copy=False)
