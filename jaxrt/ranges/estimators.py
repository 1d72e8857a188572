"""Choose one range for each tensor. ONE's two methods round at every step as record-minmax does."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from ..errors import DataError, JaxrtError
from . import thresholds
from .table import RangeTable

_SEARCHES = {"entropy": thresholds.entropy, "mse": thresholds.least_squares}
HISTOGRAM_METHODS = ("value_percentile", *_SEARCHES)
METHODS = ("percentile", "moving_average", *HISTOGRAM_METHODS)
_PERCENTILES = ("min_percentile", "max_percentile")
_SETTINGS_READ = {
    "percentile": _PERCENTILES,
    "value_percentile": _PERCENTILES,
    "moving_average": ("moving_avg_batch", "moving_avg_const"),
}
_BLOCK = 1 << 22  # values worked on at once, which bounds the memory taken


@dataclass(frozen=True)
class Estimator:
    """How the minima and maxima of many runs become one range.

    `percentile` interpolates `min_percentile` of the minima and `max_percentile` of the maxima.
    `moving_average` takes the extreme of each `moving_avg_batch` runs, and moves towards each in turn by
    the share `moving_avg_const`.

    The others read histograms. `value_percentile` takes the two percentiles of all values; `entropy` and
    `mse` look for the range that loses least when rounded. The percentiles are 1 and 99 by default, but
    0.01 and 99.99 for values.
    """

    method: str = "percentile"
    min_percentile: float | None = None
    max_percentile: float | None = None
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise JaxrtError(f"there is no method {self.method!r}; choose one of {', '.join(METHODS)}")
        for name, percent in zip(_PERCENTILES, self._percents, strict=True):
            object.__setattr__(self, name, percent)
        for name, top in (("min_percentile", 100), ("max_percentile", 100), ("moving_avg_const", 1)):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= top:
                raise JaxrtError(f"{name} is {value!r}, expected a number from 0 to {top}")
        if not isinstance(self.moving_avg_batch, Integral) or self.moving_avg_batch < 1:
            raise JaxrtError(f"moving_avg_batch is {self.moving_avg_batch!r}, expected a whole number from 1")

    def refuse_unused(self) -> None:
        """Refuse mistakes that ONE's tools accept: a setting that goes unread, or misleading percentiles."""
        for name, default in vars(Estimator(self.method)).items():
            if getattr(self, name) != default and name not in _SETTINGS_READ.get(self.method, ()):
                readers = " or ".join(method for method, names in _SETTINGS_READ.items() if name in names)
                raise JaxrtError(f"{name} is for the method {readers}, but the method is {self.method}")
        low, high = self._percents
        if 0 < high <= 1:
            raise JaxrtError(f"max_percentile is {high:g}, but percentiles run to 100: use {100 * high:g}")
        if low > high:
            raise JaxrtError(f"min_percentile is {low:g}, above max_percentile {high:g}. Are they swapped?")

    @property
    def _percents(self) -> tuple[float, float]:
        low, high = (0.01, 99.99) if self.method == "value_percentile" else (1.0, 99.0)
        return (
            low if self.min_percentile is None else self.min_percentile,
            high if self.max_percentile is None else self.max_percentile,
        )

    @property
    def needs_histograms(self) -> bool:
        return self.method in HISTOGRAM_METHODS

    def choose(self, ranges: RangeTable, dtype: str = "uint8") -> tuple[np.ndarray, np.ndarray]:
        """Float32 bounds for each column, to be quantized to `dtype`. NaN where there are no values."""
        if dtype not in thresholds.LEVELS:
            raise JaxrtError(f"dtype is {dtype!r}, expected one of {', '.join(thresholds.LEVELS)}")
        if not self.needs_histograms:
            return self.estimate(ranges.minima, ranges.maxima)
        if ranges.histograms is None:
            raise DataError(
                f"the method {self.method} needs histograms, and these ranges have none. "
                "Calibrate with --histograms (histograms=True)."
            )
        lows, highs = Estimator("percentile", 0, 100).estimate(ranges.minima, ranges.maxima)
        for i, histogram in enumerate(ranges.histograms):
            if histogram is None or not lows[i] < highs[i]:
                continue
            histogram = thresholds.with_extremes(histogram, ranges.minima[:, i], ranges.maxima[:, i])
            extremes = float(lows[i]), float(highs[i])
            if self.method == "value_percentile":
                lows[i], highs[i] = thresholds.value_percentile(histogram, extremes, self._percents)
            else:
                lows[i], highs[i] = _SEARCHES[self.method](histogram, extremes, thresholds.LEVELS[dtype])
        return lows, highs

    def estimate(self, minima: np.ndarray, maxima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """ONE's methods, from [runs, columns] to [columns]. Only finite values count; none gives NaN."""
        low, high = self._percents
        return self._bound(minima, low, np.minimum), self._bound(maxima, high, np.maximum)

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
