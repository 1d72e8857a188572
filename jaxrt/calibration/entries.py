"""Between our table, with a column for each tensor, and ONE's files, with a pair for each operator."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..errors import DataError
from .ranges import Column, Entry, Ranges

_CHUNK_RANGES = 1 << 16  # bounds the memory that writing takes


def entries_of(ranges: Ranges) -> list[Entry]:
    return sorted({column.entry for column in ranges.columns})


def entry_pairs(ranges: Ranges) -> Iterator[np.ndarray]:
    """Float32 [runs, entries, 2], some runs at a time. An entry is the union of its columns."""
    order = sorted(range(len(ranges.columns)), key=lambda i: ranges.columns[i].entry)
    entries = [ranges.columns[i].entry for i in order]
    starts = [i for i, entry in enumerate(entries) if i == 0 or entry != entries[i - 1]]
    step = max(1, _CHUNK_RANGES // max(len(order), 16))
    for first in range(0, len(ranges.records), step):
        minima, maxima = (table[first : first + step, order] for table in (ranges.minima, ranges.maxima))
        if len(starts) < len(order):
            minima, maxima = np.fmin.reduceat(minima, starts, 1), np.fmax.reduceat(maxima, starts, 1)
        yield np.stack([minima, maxima], axis=-1, dtype=np.float32)


def from_entries(
    entries: Sequence[Entry], pairs: np.ndarray, records: Sequence[int], names: Mapping[Entry, str]
) -> Ranges:
    """Ranges from another writer. `pairs` is [runs, entries, 2], with NaN where a run has no entry."""
    order = sorted(range(len(entries)), key=entries.__getitem__)
    columns = tuple(
        Column(e.subgraph, e.kind, e.position, 0 if e.kind == "input" else None, names.get(e), e.model)
        for e in (entries[i] for i in order)
    )
    minima, maxima = pairs[:, order, 0], pairs[:, order, 1]
    for run, column in np.argwhere((minima > maxima) | (np.isnan(minima) != np.isnan(maxima)))[:1]:
        raise DataError(
            f"run {records[run]} gives {columns[column].entry} the minimum {minima[run, column]} and the "
            f"maximum {maxima[run, column]}, which is no range. Record the file again."
        )
    return Ranges(columns, minima, maxima, np.array(records, np.int64), np.zeros((len(columns), 3), np.int64))
