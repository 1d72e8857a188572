"""Find the records that give each tensor its extremes, and how far they exceed the median record."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from .table import Column, RangeTable


@dataclass(frozen=True)
class TensorRange:
    """A tensor's extremes over all runs. The usual bounds are the medians of the runs' own."""

    column: Column
    min: float
    max: float
    min_record: int
    max_record: int
    usual_min: float
    usual_max: float

    @property
    def factor(self) -> float | None:
        """How many times wider than the usual range, both with zero taken in. None if that is all zero."""
        whole = max(self.max, 0) - min(self.min, 0)
        usual = max(self.usual_max, 0) - min(self.usual_min, 0)
        return whole / usual if usual else None if whole else 1.0

    @property
    def record(self) -> int:
        """The one that goes furthest beyond the usual range."""
        below = min(self.usual_min, 0) - min(self.min, 0)
        return self.min_record if below > max(self.max, 0) - max(self.usual_max, 0) else self.max_record

    @property
    def severity(self) -> float:
        return np.inf if self.factor is None else self.factor


def tensor_ranges(ranges: RangeTable) -> list[TensorRange]:
    """For each column that has finite bounds. Of records with equal extremes, the first is named."""
    found = []
    for column, lows, highs in zip(ranges.columns, ranges.minima.T, ranges.maxima.T, strict=True):
        runs = np.flatnonzero(np.isfinite(lows) & np.isfinite(highs))
        if len(runs):
            lows, highs, records = lows[runs].astype(float), highs[runs].astype(float), ranges.records[runs]
            holders = int(records[lows.argmin()]), int(records[highs.argmax()])
            usual = float(np.median(lows)), float(np.median(highs))
            found.append(TensorRange(column, float(lows.min()), float(highs.max()), *holders, *usual))
    return found


def outlier_records(found: list[TensorRange]) -> list[tuple[TensorRange, int]]:
    """For each record that widens some range, worst first: the range it widens most, and how many."""
    widened = sorted((item for item in found if item.severity > 1), key=lambda item: -item.severity)
    counts = Counter(item.record for item in widened)
    worst: dict[int, TensorRange] = {}
    for item in widened:
        worst.setdefault(item.record, item)
    return [(item, counts[record]) for record, item in worst.items()]
