"""Collect what the device measured into Ranges."""

import numpy as np

from ..errors import DataError, quoted, warn
from ..graph import Graph
from .extremes import ALL_NAN, NAN
from .ranges import Ranges, columns_of
from .recording import Measured


class Tally:
    def __init__(self, graph: Graph) -> None:
        columns = columns_of(graph)
        self._columns = tuple(columns.values())
        self._position = {place: position for position, place in enumerate(columns)}
        self._minima: list[np.ndarray] = []
        self._maxima: list[np.ndarray] = []
        self._records: list[np.ndarray] = []
        self._left_out = np.zeros((len(columns), 3), np.int64)
        self._operator_counts = tuple(len(subgraph.operators) for subgraph in graph.subgraphs)
        self._first_nan: str | None = None

    def add(self, records: np.ndarray, measured: Measured) -> None:
        """A row for each of `records`; `measured` holds NumPy arrays stacked over them."""
        counted = np.array([self._position[place] for place in measured.counted], int)
        if measured.counts[..., NAN].any():
            self._note_nan(records, counted, measured.counts)
        self._left_out[counted] += measured.counts[..., :ALL_NAN].sum(axis=0, dtype=np.int64)

        positions = [self._position[place] for place in measured.places]
        present = measured.lows <= measured.highs
        for blocks, values in ((self._minima, measured.lows), (self._maxima, measured.highs)):
            block = np.full((len(records), len(self._columns)), np.nan, np.float32)
            block[:, positions] = np.where(present, values, np.nan)
            blocks.append(block)
        self._records.append(records)

    def _note_nan(self, records: np.ndarray, counted: np.ndarray, counts: np.ndarray) -> None:
        def first(kind: int) -> str:
            row = int(counts[..., kind].any(axis=1).argmax())
            column = self._columns[counted[counts[row, :, kind] > 0].min()]
            where = f" of subgraph {column.subgraph}" if column.subgraph else ""
            return f"tensor {quoted(column.name or '')}{where} in record {records[row]}"

        self._first_nan = self._first_nan or first(NAN)
        if counts[..., ALL_NAN].any():
            origin = "" if first(ALL_NAN) == self._first_nan else f" The first NaN is in {self._first_nan}."
            raise DataError(
                f"every value is NaN in {first(ALL_NAN)}, so it has no range.{origin} "
                "Check that record and how it was preprocessed, or remove it."
            )

    def ranges(self, fingerprint: str) -> Ranges:
        if not self._records:
            raise DataError("the data holds no record")
        if self._first_nan:
            total = self._left_out[:, NAN].sum()
            warn(f"left {total} NaN values out of the ranges; the first is in {self._first_nan}")
        return Ranges(
            columns=self._columns,
            minima=np.concatenate(self._minima),
            maxima=np.concatenate(self._maxima),
            records=np.concatenate(self._records).astype(np.int64),
            left_out=self._left_out,
            fingerprint=fingerprint,
            operator_counts=self._operator_counts,
        )
