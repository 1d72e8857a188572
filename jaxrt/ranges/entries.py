"""Convert between our table, with a column for each tensor, and ONE's files, with a pair per operator."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .. import limits
from ..errors import DataError
from ..io.reading import within_limits
from .table import Column, Entry, RangeTable

_CHUNK_RANGES = 1 << 16  # bounds the memory that writing takes
_STORED_BYTES = 20  # the least that a file spends on a range


def entries_of(ranges: RangeTable) -> list[Entry]:
    return sorted({column.entry for column in ranges.columns})


def entry_pairs(ranges: RangeTable) -> Iterator[np.ndarray]:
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


def dense_pairs(rows: Sequence[tuple[np.ndarray, np.ndarray]], entries: int) -> np.ndarray:
    """[runs, entries, 2], with NaN for no entry, from each run's positions among the entries and pairs."""
    size, stored = 8 * len(rows) * entries, _STORED_BYTES * sum(len(columns) for columns, _ in rows)
    with within_limits():  # Runs that each have other entries make a table of the square of their number.
        limits.require("tensor_bytes", size, "the size of its table of ranges")
        limits.require_proportion(size, stored, "the size of its table of ranges")
    pairs = np.full((len(rows), entries, 2), np.nan, np.float32)
    for target, (columns, values) in zip(pairs, rows, strict=True):
        target[columns] = values
    return pairs


def from_entries(
    entries: Sequence[Entry], pairs: np.ndarray, records: Sequence[int], names: Mapping[Entry, str]
) -> RangeTable:
    """Ranges from another writer. `pairs` is [runs, entries, 2], with NaN where a run has no entry."""
    order = sorted(range(len(entries)), key=entries.__getitem__)
    columns = tuple(
        Column(e.subgraph, e.kind, e.position, 0 if e.kind == "input" else None, names.get(e), e.model)
        for e in (entries[i] for i in order)
    )
    numbers, left_out = np.array(records, np.int64), np.zeros((len(columns), 3), np.int64)
    ranges = RangeTable(columns, pairs[:, order, 0], pairs[:, order, 1], numbers, left_out)
    check_pairs(ranges)
    return ranges


def check_pairs(ranges: RangeTable) -> None:
    minima, maxima = ranges.minima, ranges.maxima
    if not (is_sound := minima <= maxima).all():
        for run, column in np.argwhere(~(is_sound | np.isnan(minima) & np.isnan(maxima)))[:1]:
            raise DataError(
                f"run {ranges.records[run]} gives {ranges.columns[column].entry} the minimum "
                f"{minima[run, column]} and the maximum {maxima[run, column]}, which is no range. "
                "Record the file again."
            )
