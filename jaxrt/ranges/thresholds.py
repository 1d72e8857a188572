"""Choose a range from a tensor's histogram. Each method gets the exact extremes, and stays within them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .histograms import Histogram, bins_of

Bounds = tuple[float, float]
Cost = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The error for each pair of a lower and an upper bound."""

_DOUBLINGS = 16
_ROUNDS = 3
_MOST_CLIPPED = 0.01


@dataclass(frozen=True)
class Levels:
    """The values that an integer type can tell apart."""

    steps: int
    is_symmetric: bool

    def span(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The range as a quantizer widens it, to include zero."""
        reach = np.maximum(-low, high)
        return (-reach, reach) if self.is_symmetric else (np.minimum(low, 0), np.maximum(high, 0))


LEVELS = {"uint8": Levels(255, False), "int8": Levels(255, False), "int16": Levels(65534, True)}


def with_extremes(histogram: Histogram, minima: np.ndarray, maxima: np.ndarray) -> Histogram:
    """A sampled tensor's outliers may be missing from its counts, but each run's extremes are exact."""
    with np.errstate(invalid="ignore"):
        tiny = np.maximum(np.abs(minima), np.abs(maxima)) / 2**14  # these may have counted as zero
        for extremes in (minima, maxima):
            bins, counts = np.unique(bins_of(extremes[np.abs(extremes) > tiny]), return_counts=True)
            histogram = Histogram.merge([histogram, Histogram(bins, counts)], np.maximum)
    return histogram


def value_percentile(histogram: Histogram, extremes: Bounds, percents: Bounds) -> Bounds:
    """Interpolated within a bin."""
    lower, upper = np.clip(histogram.edges(), *extremes)
    ends = np.cumsum(histogram.counts, dtype=np.float64)

    def at(percent: float) -> float:
        if percent in (0, 100):
            return extremes[percent == 100]
        rank = ends[-1] * percent / 100
        i = min(int(np.searchsorted(ends, rank)), len(ends) - 1)
        return float(upper[i] - (upper[i] - lower[i]) * (ends[i] - rank) / histogram.counts[i])

    return at(percents[0]), at(percents[1])


def least_squares(histogram: Histogram, extremes: Bounds, levels: Levels) -> Bounds:
    """The range with the least squared error, of clipping and rounding together.

    A value beyond a bound costs the square of its distance, one that rounds to zero its own square,
    and any other step^2 / 12.
    """
    centres = np.clip(histogram.edges(), *extremes).mean(axis=0)
    terms = histogram.counts * centres ** np.arange(3)[:, None]

    def beyond(bounds: np.ndarray, side: int) -> np.ndarray:
        """The count, the sum and the sum of squares, added up from the far end so that nothing cancels."""
        outward = side * centres[::side]
        sums = np.c_[np.cumsum(terms[:, ::-side], axis=1)[:, ::-1], np.zeros(3)]
        return sums[:, np.searchsorted(outward, side * bounds, "right")]

    by_magnitude = np.argsort(np.abs(centres))
    small = np.c_[np.zeros(3), np.cumsum(terms[:, by_magnitude], axis=1)]

    def cost(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        low, high = levels.span(low, high)
        step = (high - low) / levels.steps
        vanishing, _, error = small[:, np.searchsorted(np.abs(centres[by_magnitude]), step / 2)]
        rounded = small[0, -1] - vanishing
        for bounds, side in ((low, -1), (high, 1)):
            count, total, squares = beyond(bounds, side)
            error = error + np.maximum(squares - 2 * bounds * total + count * bounds**2, 0)
            rounded = rounded - count
        return error + np.maximum(rounded, 0) * step**2 / 12

    return _search(
        cost, *(_candidates(extreme, side, 32) for extreme, side in zip(extremes, (-1, 1), strict=True))
    )


def entropy(histogram: Histogram, extremes: Bounds, levels: Levels) -> Bounds:
    """The range whose rounded values diverge least from the clipped ones (Kullback-Leibler).

    P is the histogram with the clipped values added to its ends. Q lacks those, and spreads each step's
    values evenly over the bins in it that hold any. Zeros are exact, and take no part.
    """
    nonzero = Histogram(*(array[histogram.bins != 0] for array in (histogram.bins, histogram.counts)))
    if not len(nonzero.bins) or levels.steps > 255:  # rounding so fine loses nothing that the bins could show
        return extremes
    counts, widths = nonzero.counts.astype(np.float64), np.diff(nonzero.edges(), axis=0)[0]
    centres = np.clip(nonzero.edges(), *extremes).mean(axis=0)

    def divergence(low: float, high: float) -> float:
        start, stop = np.searchsorted(centres, low), np.searchsorted(centres, high, "right")
        if start == stop:
            return np.inf
        p, width = counts[start:stop].copy(), widths[start:stop]
        steps = np.round(centres[start:stop] * (levels.steps / (high - low))).astype(np.intp)
        steps -= steps[0]
        in_step = np.bincount(steps, p)
        q = in_step[steps] * width / np.bincount(steps, width)[steps]
        p[0] += counts[:start].sum()
        p[-1] += counts[stop:].sum()
        # Each step in use fits the counts' own noise by half a unit, which would favour narrow ranges.
        return float(p @ np.log(p / q)) + np.count_nonzero(in_step) / 2

    def cost(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.array(list(map(divergence, *levels.span(low, high))))

    inner = value_percentile(nonzero, extremes, (100 * _MOST_CLIPPED, 100 - 100 * _MOST_CLIPPED))
    lows, highs = (_candidates(extreme, side, 8) for extreme, side in zip(extremes, (-1, 1), strict=True))
    return _search(cost, lows[lows <= inner[0]], highs[highs >= inner[1]])


def _candidates(extreme: float, side: int, per_doubling: int) -> np.ndarray:
    """From the extreme towards zero. A bound on the other side of zero costs no steps, and stays."""
    count = _DOUBLINGS * per_doubling if side * extreme > 0 else 1
    return extreme * 0.5 ** (np.arange(count) / per_doubling)


def _search(cost: Cost, lows: np.ndarray, highs: np.ndarray) -> Bounds:
    """Optimize each bound in turn. Of equal costs, the wider range is taken."""
    lows, highs = lows[lows <= highs[0]], highs[highs >= lows[0]]
    low = lows[0]
    for _ in range(_ROUNDS):
        high = highs[np.argmin(cost(np.full_like(highs, low), highs))]
        previous, low = low, lows[np.argmin(cost(lows, np.full_like(lows, high)))]
        if low == previous:
            break
    return float(low), float(high)
