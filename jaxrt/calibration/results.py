"""The result of measuring some consecutive records, and how such results are collected and merged."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..data.buffers import on_threads
from ..data.records import Records
from ..graph.batch import Batch, PixelTable
from ..ranges.summaries import RecordRanges, Summaries, merge_summaries

UNREAD = -1  # in place of the checksum of a record that could not be read
_SPARE_COPIES = 4


@dataclass(frozen=True, eq=False)
class PartialResult:
    """Of records `start` to before `stop`."""

    start: int
    stop: int
    checksums: np.ndarray  # int64, one for each of those records; empty if there is no checkpoint
    extremes: RecordRanges
    summaries: Summaries
    skipped: Mapping[int, str]
    first_nan: str | None
    streak: int  # how many of the last batches had to be measured twice
    state: Mapping[str, Any]  # the recurrent state after the last record
    warnings: tuple[str, ...] = ()  # that another process gave, and the caller has yet to hear


def merge_results(parts: Sequence[PartialResult]) -> PartialResult:
    """Consecutive parts merge to the result of measuring their records in one go."""
    if len(parts) == 1:
        return parts[0]
    return PartialResult(
        parts[0].start,
        parts[-1].stop,
        np.concatenate([part.checksums for part in parts]),
        RecordRanges.merge([part.extremes for part in parts]),
        merge_summaries([part.summaries for part in parts]),
        {record: reason for part in parts for record, reason in part.skipped.items()},
        next((part.first_nan for part in parts if part.first_nan), None),
        parts[-1].streak,
        parts[-1].state,
        tuple(dict.fromkeys(message for part in parts for message in part.warnings)),
    )


class Collector:
    """Keeps consecutive results in memory. A Checkpoint also keeps them on disk."""

    def __init__(self, needs_checksums: bool = False) -> None:
        self.needs_checksums = needs_checksums
        self.parts: list[PartialResult] = []
        self._row_bytes = self._total_bytes = 0

    @property
    def count(self) -> int:
        """Of the records that are done."""
        return self.parts[-1].stop - self.parts[0].start if self.parts else 0

    def add(self, part: PartialResult) -> None:
        """The parts are merged whenever their totals outweigh their rows.

        Every part repeats the totals, such as histograms, and every merge copies the rows. This rule keeps
        both the size and the work in proportion to the records.
        """
        self.parts.append(part)
        self._row_bytes += 2 * part.extremes.minima.nbytes
        self._total_bytes += (own := _total_bytes(part))
        if self._total_bytes > self._row_bytes + _SPARE_COPIES * own:
            self.parts = [merge_results(self.parts)]
            self._total_bytes = _total_bytes(self.parts[0])

    def tick(self) -> bool:
        """Call as the work goes on. True when it is time to add what is done, and to `save`."""
        return False

    def save(self) -> None:
        pass


def _total_bytes(part: PartialResult) -> int:
    arrays = [a for items in part.summaries.values() for item in items.values() for a in vars(item).values()]
    return sum(array.nbytes for array in (part.extremes.left_out, *arrays, *part.state.values()))


def checksums_of(batch: Batch) -> np.ndarray:
    """One for each record, of its shapes and values, so it depends neither on the batch nor the device."""
    sums = [zlib.crc32(repr(batch.shapes).encode())] * batch.count
    for position, array in enumerate(batch.inputs):
        table = dict(batch.tables).get(position)
        rows = np.ascontiguousarray(array).reshape(batch.count, array.size // batch.count).view(np.uint8)
        pairs = list(zip(array[:, None] if table else rows, sums, strict=True))
        sums = on_threads(partial(_checksum, table), pairs, 4 * array.size if table else array.nbytes)
    return np.array(sums, np.int64)


def _checksum(table: PixelTable | None, pair: tuple[Any, int]) -> int:
    """Pixels count as the values that they stand for, of which one record's stay in a core's cache."""
    row, before = pair
    return zlib.crc32(np.ascontiguousarray(table.look_up(row)).data if table else row, before)


def checksum_at(records: Records, number: int) -> int | None:
    """Of one record; None if it cannot be read."""
    batches = list(records.window(number, number + 1).batches(lambda _: 1, lambda *_: None))
    return int(checksums_of(batches[0])[0]) if batches else None
