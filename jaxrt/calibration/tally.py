"""Collect what the device measured into a piece."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..errors import DataError, quoted, warn
from ..graph import Graph
from ..graph.names import Place
from ..ranges.ranges import columns_of, ranges_of
from .pieces import Carried, Piece
from .statistics.details import Detailed, Details
from .statistics.extremes import ALL_NAN, NAN
from .statistics.recording import Measured


class Tally:
    """Of the records from number `start` on."""

    def __init__(self, graph: Graph, details: Details, start: int = 0) -> None:
        columns = columns_of(graph)
        self._graph, self._details = graph, details
        self._columns = tuple(columns.values())
        self._position = {place: position for position, place in enumerate(columns)}
        self._minima = [np.zeros((0, len(columns)), np.float32)]
        self._maxima = self._minima.copy()
        self._records, self._checksums = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        self._left_out = np.zeros((len(columns), 3), np.int64)
        self._with_channels: set[Place] = set()
        self._skipped: dict[int, str] = {}
        self._first_nan: str | None = None
        self._carried = Carried()
        self.start = self.stop = start

    def faults(self, records: np.ndarray, found: Measured | Detailed) -> dict[int, DataError]:
        """Those of `records` that give some tensor no range. `found` holds NumPy arrays stacked over them."""
        measured = found if isinstance(found, Measured) else found.measured
        faults = {}
        for row in np.flatnonzero(measured.counts[..., ALL_NAN].any(axis=1)).tolist():
            wholly, partly = (self._first(kind, measured, row, records[row]) for kind in (ALL_NAN, NAN))
            origin = "" if wholly == partly else f" The first NaN is in {partly}."
            faults[int(records[row])] = DataError(
                f"every value is NaN in {wholly}, so it has no range.{origin} "
                "Check that record and how it was preprocessed, or remove it."
            )
        return faults

    def add(self, records: np.ndarray, found: Measured | Detailed) -> None:
        """A row for each of `records`, which have no faults."""
        if isinstance(found, Detailed):
            self._with_channels.update(found.by_channel)
        measured = self._details.take(records, found)
        if not self._first_nan and len(rows := np.flatnonzero(measured.counts[..., NAN].any(axis=1))):
            self._first_nan = self._first(NAN, measured, rows[0], records[rows[0]])
        counted = np.array([self._position[place] for place in measured.counted], int)
        self._left_out[counted] += measured.counts[..., :ALL_NAN].sum(axis=0, dtype=np.int64)

        positions = [self._position[place] for place in measured.places]
        present = measured.lows <= measured.highs
        for blocks, values in ((self._minima, measured.lows), (self._maxima, measured.highs)):
            block = np.full((len(records), len(self._columns)), np.nan, np.float32)
            block[:, positions] = np.where(present, values, np.nan)
            blocks.append(block)
        self._records.append(records)

    def advance(self, stop: int, checksums: np.ndarray, skipped: Mapping[int, str], carried: Carried) -> None:
        """Every record before `stop` has now been added, or is one of `skipped`."""
        self._checksums.append(checksums)
        self._skipped.update(sorted(skipped.items()))
        self.stop, self._carried = stop, carried

    def piece(self) -> Piece:
        minima, maxima, records = (np.concatenate(x) for x in (self._minima, self._maxima, self._records))
        ranges = self._details.added_to(ranges_of(self._graph, minima, maxima, records, self._left_out, "-"))
        by_channel = map(self._position.__getitem__, self._with_channels)
        return Piece(
            self.start,
            self.stop,
            np.concatenate(self._checksums),
            records,
            minima,
            maxima,
            self._left_out,
            {column: histogram for column, histogram in enumerate(ranges.histograms or ()) if histogram},
            {column: (ranges.channel_extremes or ())[column] for column in sorted(by_channel)},
            self._skipped,
            self._first_nan,
            replace(self._carried, state={k: np.asarray(v) for k, v in self._carried.state.items()}),
        )

    def _first(self, kind: int, measured: Measured, row: int, record: int) -> str:
        places = (
            place for place, n in zip(measured.counted, measured.counts[row, :, kind], strict=True) if n
        )
        column = self._columns[min(map(self._position.__getitem__, places))]
        where = f" of subgraph {column.subgraph}" if column.subgraph else ""
        return f"tensor {quoted(column.name or '')}{where} in record {record}"


def warn_of_nan(piece: Piece) -> None:
    if piece.first_nan:
        total = piece.left_out[:, NAN].sum()
        warn(f"left {total} NaN values out of the ranges; the first is in {piece.first_nan}")
