"""Update the statistics with each batch that the device has measured, leaving out the bad records."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..errors import DataError, JaxrtError, quoted
from ..graph import Graph
from ..graph.batch import Batch
from ..io.signals import uninterrupted
from ..ranges.table import columns_of
from ..runtime.runner import Attempt
from .results import UNREAD, Collector, PartialResult, checksums_of
from .statistics.extremes import ALL_NAN, NAN, PackedExtremes, RecordExtremes
from .statistics.statistic import Statistic


class Accumulator:
    """Takes the records from number `start` on, and hands what it has to `collector` at each `flush`."""

    def __init__(
        self, graph: Graph, statistics: Sequence[Statistic], collector: Collector, start: int = 0
    ) -> None:
        self._columns, self._collector = columns_of(graph), collector
        self._statistics = [RecordExtremes(sources=tuple(self._columns)), *statistics]
        self._is_whole = True  # not after an exception in mid-update, as a caller's own signal handler raises
        self.stop, self.rows = start, 0
        self.unread: dict[int, str] = {}  # filled by the reading thread, ahead of the batches
        last = collector.parts[-1] if collector.parts else None
        self.streak, self.state = (last.streak, last.state) if last else (0, {})
        self._reset()

    def _reset(self) -> None:
        self._start, self._checksums = self.stop, [np.zeros(0, np.int64)]
        self._states = [statistic.init() for statistic in self._statistics]
        self._skipped: dict[int, str] = {}
        self._first_nan: str | None = None

    @uninterrupted
    def update(
        self, attempt: Attempt, streak: int, state: Mapping[str, Any], skips_bad: bool = False
    ) -> None:
        """`streak` and `state` are those after the batch."""
        batch, packed = attempt.batch, attempt.values
        records = batch.start + np.arange(batch.count, dtype=np.int64)
        faults = ({} if packed is None else self._all_nan(packed[0], records)) | attempt.faults
        if faults and not skips_bad:
            raise faults[min(faults)]
        if faults:
            is_good = ~np.isin(records, list(faults))
            records, packed = records[is_good], jax.tree.map(lambda rows: rows[is_good], packed)
            state = self.state  # as if the record had never come
        self._is_whole = False
        if len(records):
            for statistic, own_state, own in zip(self._statistics, self._states, packed, strict=True):
                statistic.update(own_state, own, records)
            if not self._first_nan and len(rows := np.flatnonzero(packed[0].counts[..., NAN].any(axis=1))):
                self._first_nan = self._first(NAN, packed[0], rows[0], records[rows[0]])
        self.streak, self.state, self.rows = streak, state, self.rows + len(records)
        self._advance(batch, {record: str(error) for record, error in faults.items()})
        self._is_whole = True

    @uninterrupted
    def finish(self) -> None:
        """The data may end in records that could not be read."""
        self._advance(Batch(self.stop + len(self.unread), 0, ()), {})

    @uninterrupted
    def flush(self) -> None:
        """The collector gets at least one part, if only an empty one."""
        if not self._is_whole or (self.stop == self._start and self._collector.parts):
            return
        summaries = {s.name: s.result(state) for s, state in zip(self._statistics, self._states, strict=True)}
        part = PartialResult(
            self._start,
            self.stop,
            np.concatenate(self._checksums),
            summaries.pop(RecordExtremes.name),
            summaries,
            self._skipped,
            self._first_nan,
            self.streak,
            {name: np.asarray(value) for name, value in self.state.items()},
        )
        self._collector.add(part)
        self._reset()

    def _advance(self, batch: Batch, faults: dict[int, str]) -> None:
        unread = {record: self.unread.pop(record) for record in range(self.stop, batch.start)}
        if self._collector.needs_checksums:
            self._checksums += [np.full(len(unread), UNREAD), checksums_of(batch)]
        self._skipped.update(sorted((unread | faults).items()))
        self.stop = batch.start + batch.count

    def _all_nan(self, extremes: PackedExtremes, records: np.ndarray) -> dict[int, JaxrtError]:
        """An error for each of `records` that gives some tensor no range."""
        faults: dict[int, JaxrtError] = {}
        for row in np.flatnonzero(extremes.counts[..., ALL_NAN].any(axis=1)).tolist():
            wholly, partly = (self._first(kind, extremes, row, records[row]) for kind in (ALL_NAN, NAN))
            origin = "" if wholly == partly else f" The first NaN is in {partly}."
            faults[int(records[row])] = DataError(
                f"every value is NaN in {wholly}, so it has no range.{origin} "
                "Check that record and how it was preprocessed, or remove it."
            )
        return faults

    def _first(self, kind: int, extremes: PackedExtremes, row: int, record: int) -> str:
        """Describe the first tensor that has values of this `kind`."""
        places = (p for p, n in zip(extremes.counted, extremes.counts[row, :, kind], strict=True) if n)
        column = self._columns[min(places, key=self._statistics[0].columns.__getitem__)]
        where = f" of subgraph {column.subgraph}" if column.subgraph else ""
        return f"tensor {quoted(column.name or '')}{where} in record {record}"
