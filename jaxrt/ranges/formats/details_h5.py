"""Histograms and per-channel extremes in the min/max HDF5 file: a table each, in the order of columns."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from ...io.hdf5.guarded import Node
from ...io.hdf5.messages import require
from ..channels import Channels
from ..histograms import BIN_LIMIT, Histogram
from ..ranges import Ranges

# By the field of Ranges, which also names the dataset: what a column holds, and that record's own fields.
_TABLES: dict[str, tuple[type, dict[str, str]]] = {
    "histograms": (Histogram, {"bins": "<i4", "counts": "<i8"}),
    "channel_extremes": (
        Channels,
        {"minima": "<f4", "maxima": "<f4", "min_records": "<i8", "max_records": "<i8"},
    ),
}


def write_details(group: h5py.Group, ranges: Ranges) -> None:
    for name, (_, types) in _TABLES.items():
        if (items := getattr(ranges, name)) is not None:
            table = _table(items, np.dtype([("column", "<i4"), *types.items()]))
            packing = {"compression": "gzip", "shuffle": True, "fletcher32": True} if len(table) else {}
            group.create_dataset(name, data=table, **packing)


def read_typed(group: Node, name: str, dtype: Any, rank: int = 1) -> np.ndarray:
    """A dataset of our own. Raises ValueError unless it has `dtype`, in either byte order."""
    table = group.child(name.encode()).values()
    wanted = table.dtype if dtype == table.dtype.kind == "S" else np.dtype(dtype)
    require(
        table.ndim == rank and np.can_cast(table.dtype, wanted, "equiv"), f"{name} has another type or rank"
    )
    return table.astype(wanted, copy=False)


def read_details(group: Node, columns: int) -> dict[str, Any]:
    """Fields for Ranges. Raises ValueError for a table that cannot be right."""
    fields = {}
    for name, (record, types) in _TABLES.items():
        if name.encode() in group.members:
            table = read_typed(group, name, [("column", "<i4"), *types.items()])
            if (np.diff(np.r_[0, table["column"].astype(np.int64), max(columns - 1, 0)]) < 0).any():
                raise ValueError(f"the rows of {name} do not follow the {columns} columns")
            parts = np.split(table, np.searchsorted(table["column"], np.arange(1, columns)))
            fields[name] = tuple(
                record(*(np.array(part[field]) for field in types)) if len(part) else None
                for part in parts[:columns]
            )
    for histogram in filter(None, fields.get("histograms", ())):
        steps = np.diff(histogram.bins.astype(np.int64), prepend=-BIN_LIMIT, append=BIN_LIMIT)
        if (steps <= 0).any() or histogram.counts.min() <= 0 or histogram.counts.sum(dtype=float) > 2**61:
            raise ValueError("a histogram has impossible bins or counts")
    return fields


def _table(items: Sequence[Any], dtype: np.dtype[Any]) -> np.ndarray:
    parts = [np.zeros(0, dtype)]
    for column, item in enumerate(items):
        if item is not None:
            parts.append(np.rec.fromarrays(np.broadcast_arrays(column, *vars(item).values()), dtype=dtype))
    return np.concatenate(parts)
