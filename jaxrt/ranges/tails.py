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
