"""Histograms and per-channel extremes in the min/max HDF5 file: a table each, in the order of columns."""

from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from .channels import Channels
from .histograms import BIN_LIMIT, Histogram
from .ranges import Ranges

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


def read_details(group: h5py.Group, columns: int) -> dict[str, Any]:
    """Fields for Ranges. Raises ValueError for a table that cannot be right."""
    fields = {}
    for name, (record, types) in _TABLES.items():
        if name in group:
            table = group[name][()]
            if (np.diff(np.r_[0, table["column"], columns - 1]) < 0).any():
                raise ValueError(f"the rows of {name} do not follow the {columns} columns")
            parts = np.split(table, np.searchsorted(table["column"], np.arange(1, columns)))
            fields[name] = tuple(
                record(*(np.array(part[field]) for field in types)) if len(part) else None
                for part in parts[:columns]
            )
    for histogram in filter(None, fields.get("histograms", ())):
        if (np.diff([-BIN_LIMIT, *histogram.bins, BIN_LIMIT]) <= 0).any() or histogram.counts.min() <= 0:
            raise ValueError("a histogram has impossible bins or counts")
    return fields


def _table(items: Sequence[Any], dtype: np.dtype[Any]) -> np.ndarray:
    parts = [np.zeros(0, dtype)]
    for column, item in enumerate(items):
        if item is not None:
            parts.append(np.rec.fromarrays(np.broadcast_arrays(column, *vars(item).values()), dtype=dtype))
    return np.concatenate(parts)
