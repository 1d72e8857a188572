"""Choose the 8-bit range that loses least on records not yet seen, from each record's extremes alone."""

from dataclasses import dataclass, field

import numpy as np

from ..graph import Graph
from .embedding import tensor_of
from .estimators import Estimator
from .table import RangeTable

_STEPS = 255
_LARGEST = np.finfo(np.float32).max
_TAIL = 10  # one record in so many, and at least _FEWEST, show how the tail falls off
_FEWEST = 4
_MARGINS, _FLOORS = np.array([1, 1.2, 1.5, 2]), (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)  # factors; quantiles
_STRAY = 4  # a few records that exceed all others by more than this factor are taken for faulty


@dataclass(frozen=True)
class TailEstimator(Estimator):
    graph: Graph = field(kw_only=True)  # for its tensors' sizes

    def choose(self, ranges: RangeTable, dtype: str = "uint8") -> tuple[np.ndarray, np.ndarray]:
        bounds = np.full((2, len(ranges.columns)), np.nan, np.float32)
        for position, column in enumerate(ranges.columns):
            ends = np.array([ranges.minima[:, position], ranges.maxima[:, position]])
            if (tensor := tensor_of(self.graph, column)) and not np.isnan(ends).all():
                ends = np.nan_to_num(ends[:, ~np.isnan(ends).all(axis=0)], nan=0, posinf=0, neginf=0)
                found = least_error_bounds(ends[0], ends[1], abs(tensor.size))
                bounds[:, position] = np.clip(found, -_LARGEST, _LARGEST)
        return bounds[0], bounds[1]


def least_error_bounds(minima: np.ndarray, maxima: np.ndarray, values: int) -> tuple[np.ndarray, np.ndarray]:
    """The first axis counts records, each of which has `values` values under one range.

    The highest extremes are taken for an exponential tail. The bound goes where widening the range adds as
    much rounding error as it saves in clipping: inside the extremes for a large tensor, and beyond them
    for a small one, whose few values gain little from finer steps.
    """
    peaks = [-np.sort(-np.maximum(side, 0, dtype=np.float64), axis=0) for side in (-minima, maxima)]
    if len(minima) > _TAIL:
        usual = np.maximum(*(side[max(1, len(side) // 100)] for side in peaks))
        peaks = [np.minimum(side, np.where(usual > 0, _STRAY * usual, np.inf)) for side in peaks]
    span = peaks[0][0] + peaks[1][0]
    low, high = (_reach(side, span, max(values, 1)) for side in peaks)
    return -low, high


def channel_bounds(
    minima: np.ndarray, maxima: np.ndarray, values: int, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The same for extremes [records, channels], where an error in a channel counts by its weight.

    A channel may have stayed small by chance, as one that answers to a rare class does. So each half of the
    records tests how far the other half's bounds should be widened, and raised towards the largest ones.
    """
    whole = least_error_bounds(minima, maxima, values)
    if len(minima) < 2:
        return whole
    halves = [least_error_bounds(minima[start::2], maxima[start::2], values) for start in (0, 1)]
    span, found = whole[1] - whole[0], []
    for side, sign, extremes in ((0, -1, minima), (1, 1, maxima)):
        errors = np.zeros((len(_MARGINS), len(_FLOORS)))
        for start, half in enumerate(halves):
            tried, unseen = _widened(sign * half[side]), sign * extremes[1 - start :: 2]
            rounding = values * ((span + tried - sign * whole[side]) / _STEPS) ** 2 / 12
            worst = np.sort(unseen, axis=0)[-_FEWEST:, None, None]
            clipping = values**0.5 * np.square(np.maximum(worst - tried, 0)).sum(axis=0) / len(unseen)
            errors += (rounding + clipping) @ weights
        found.append(sign * _widened(sign * whole[side]).reshape(errors.size, -1)[errors.argmin()])
    return found[0], found[1]


def _widened(reaches: np.ndarray) -> np.ndarray:
    return _MARGINS[:, None, None] * np.maximum(reaches, np.quantile(reaches, _FLOORS)[:, None])


@np.errstate(divide="ignore", invalid="ignore")
def _reach(peaks: np.ndarray, span: np.ndarray, values: int) -> np.ndarray:
    """`peaks` are in descending order."""
    count = min(len(peaks) - 1, max(_FEWEST, len(peaks) // _TAIL))
    if not count:
        return peaks[0]
    start = peaks[count]
    decay = peaks[:count].mean(axis=0) - start
    clipped = count / len(peaks) * values ** (1 / 3)  # neighbours pass the bound together
    balance = clipped * decay * 12 * _STEPS**2 / (values * span)
    reach = np.clip(start + decay * np.log(np.fmax(balance, 1)), peaks[0] / 2, peaks[0] * 2)
    return np.where(peaks[0] == peaks[1], peaks[0], reach)  # one that is met twice is a limit, as white is
