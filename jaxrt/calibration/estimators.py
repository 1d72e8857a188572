"""One range from a series of ranges, rounded at every step as ONE's record-minmax rounds it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ..errors import JaxrtError

METHODS = ("percentile", "moving_average")
_BLOCK = 1 << 22  # values worked on at once, which bounds the memory taken


@dataclass(frozen=True)
class Estimator:
    """How the minima and maxima of many runs become one range.

    `percentile` interpolates `min_percentile` of the minima and `max_percentile` of the maxima.
    `moving_average` takes the extreme of each `moving_avg_batch` runs, and moves towards each in turn by
    the share `moving_avg_const`.
    """

    method: str = "percentile"
    min_percentile: float = 1.0
    max_percentile: float = 99.0
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise JaxrtError(f"there is no method {self.method!r}; choose {' or '.join(METHODS)}")
        for name, top in (("min_percentile", 100), ("max_percentile", 100), ("moving_avg_const", 1)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= top:
                raise JaxrtError(f"{name} is {value!r}, expected a number from 0 to {top}")
        if not isinstance(self.moving_avg_batch, Integral) or self.moving_avg_batch < 1:
            raise JaxrtError(f"moving_avg_batch is {self.moving_avg_batch!r}, expected a whole number from 1")

    def estimate(self, minima: np.ndarray, maxima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From [runs, columns] to float32 [columns]. Only finite values count; none gives NaN."""
        lows = self._bound(minima, self.min_percentile, np.minimum)
        return lows, self._bound(maxima, self.max_percentile, np.maximum)

    def _bound(self, table: np.ndarray, percent: float, extreme: np.ufunc) -> np.ndarray:
        bounds = np.full(table.shape[1], np.nan, np.float32)
        for columns, series in _equally_long_series(table):
            if self.method == "percentile":
                bounds[columns] = _percentile(series, percent)
            else:
                bounds[columns] = _moving_average(
                    series, extreme, self.moving_avg_batch, self.moving_avg_const
                )
        return bounds


def _equally_long_series(table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of columns that have as many finite values, with those values as [columns, count]."""
    counts = np.isfinite(table).sum(axis=0)
    step = max(1, _BLOCK // max(len(table), 1))
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        for columns in np.split(alike, range(step, len(alike), step)):
            values = np.ascontiguousarray(table[:, columns].T, np.float32)
            yield columns, values[np.isfinite(values)].reshape(len(columns), count)


def _percentile(series: np.ndarray, percent: float) -> np.ndarray:
    ordered, last, p = np.sort(series), series.shape[1] - 1, np.float32(percent)
    below = math.floor(float(np.float32(last) * p) / 100)
    if p == 0:
        return ordered[:, 0]
    if p == 100 or below >= last:
        return ordered[:, -1]
    start = float(np.float32(below) / np.float32(last))
    share = np.float32((float(p) / 100 - start) / ((below + 1) / last - start))
    low, high = ordered[:, below], ordered[:, below + 1]
    with np.errstate(over="ignore", invalid="ignore"):
        result = low + share * (high - low)
    # The difference of two large values of opposite sign overflows in float32.
    return np.where(np.isfinite(result), result, low + float(share) * (high.astype(np.float64) - low))


def _moving_average(series: np.ndarray, extreme: np.ufunc, batch: int, constant: float) -> np.ndarray:
    count = series.shape[1]
    batches = extreme.reduceat(series, np.arange(0, count, min(batch, count)), axis=1).T
    kept = np.float32(1) - np.float32(constant)
    average = batches[0]
    for added in np.ascontiguousarray(batches[1:], np.float64) * (1 - float(kept)):
        average = (average * kept + added).astype(np.float32)
    return average
