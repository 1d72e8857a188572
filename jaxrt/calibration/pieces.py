"""What consecutive records gave. Pieces join to the very result of measuring them in one go."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..graph import Graph
from ..graph.batch import Batch
from ..ranges import channels, histograms
from ..ranges.channels import Channels
from ..ranges.histograms import Histogram
from ..ranges.ranges import Ranges, ranges_of

UNREAD = -1  # in place of the checksum of a record that could not be read
_SPARE_COPIES = 4


@dataclass(frozen=True)
class Carried:
    """All that measuring the next record owes to the earlier ones."""

    streak: int = 0  # batches in a row that had to be done twice
    state: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Piece:
    """Records `start` to before `stop`. The tables are those of Ranges, and details go by column."""

    start: int
    stop: int
    checksums: np.ndarray  # int64, one for each of those records; empty if there is no checkpoint
    records: np.ndarray
    minima: np.ndarray
    maxima: np.ndarray
    left_out: np.ndarray
    histograms: Mapping[int, Histogram]
    channels: Mapping[int, Channels | None]  # None for a tensor whose last axis changes its length
    skipped: Mapping[int, str]
    first_nan: str | None
    carried: Carried
    warnings: tuple[str, ...] = ()  # that another process gave, and the caller has yet to hear

    def ranges(self, graph: Graph, fingerprint: str, with_histograms: bool, with_channels: bool) -> Ranges:
        columns = range(len(self.left_out))
        return replace(
            ranges_of(graph, self.minima, self.maxima, self.records, self.left_out, fingerprint),
            histograms=tuple(map(self.histograms.get, columns)) if with_histograms else None,
            channel_extremes=tuple(map(self.channels.get, columns)) if with_channels else None,
            skipped=self.skipped,
        )


def checksums_of(batch: Batch) -> np.ndarray:
    """One for each record, of its shapes and values, so it does not depend on the batch."""
    sums = [zlib.crc32(repr(batch.shapes).encode())] * batch.count
    for array in batch.inputs:
        rows = np.ascontiguousarray(array).reshape(batch.count, array.size // batch.count).view(np.uint8)
        sums = [zlib.crc32(row.data, before) for row, before in zip(rows, sums, strict=True)]
    return np.array(sums, np.int64)


def joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    counted: dict[int, Histogram] = {}
    extremes: dict[int, Channels | None] = {}
    for piece in pieces:
        for column, histogram in piece.histograms.items():
            counted[column] = (
                histograms.joined(counted[column], histogram) if column in counted else histogram
            )
        for column, new in piece.channels.items():
            known = extremes.get(column, new)
            extremes[column] = known and new and channels.joined(known, new)
    return Piece(
        pieces[0].start,
        pieces[-1].stop,
        np.concatenate([piece.checksums for piece in pieces]),
        np.concatenate([piece.records for piece in pieces]),
        np.concatenate([piece.minima for piece in pieces]),
        np.concatenate([piece.maxima for piece in pieces]),
        sum((piece.left_out for piece in pieces[1:]), pieces[0].left_out),
        counted,
        extremes,
        {record: reason for piece in pieces for record, reason in piece.skipped.items()},
        next((piece.first_nan for piece in pieces if piece.first_nan), None),
        pieces[-1].carried,
        tuple(dict.fromkeys(message for piece in pieces for message in piece.warnings)),
    )


class Pile:
    """Pieces in order, joined whenever their totals outweigh their rows.

    Every piece repeats the totals, such as histograms, and every join copies the rows. This rule keeps
    both the size and the work in proportion to the records.
    """

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self._row_bytes = self._total_bytes = 0

    def add(self, piece: Piece) -> bool:
        """Whether all pieces were joined into one."""
        self.pieces.append(piece)
        self._row_bytes += 2 * piece.minima.nbytes
        self._total_bytes += (own := _total_bytes(piece))
        if self._total_bytes <= self._row_bytes + _SPARE_COPIES * own:
            return False
        self.pieces = [joined(self.pieces)]
        self._total_bytes = _total_bytes(self.pieces[0])
        return True


def _total_bytes(piece: Piece) -> int:
    details = filter(None, [*piece.histograms.values(), *piece.channels.values()])
    arrays = [array for detail in details for array in vars(detail).values()]
    return sum(array.nbytes for array in (piece.left_out, *arrays, *piece.carried.state.values()))
