"""Predict the noise that rounding a region adds to the outputs, and find the factors that make it least."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...graph.edit.draft import Op, Value
from ...graph.kinds import COPYING
from ..layers import as_matrices, channels, layer_input
from ..survey import Moments
from .regions import Region, Regions, Wide, reads_wide

Bounds = dict[Value, tuple[np.ndarray, np.ndarray]]
"""The 8-bit range that each channel would have alone."""

FACTOR_STEPS = 255  # a factor is a whole number of these parts of 1
WIDE_STEPS = 2**14  # on each side of zero, after the headroom
_EXACT = COPYING | {"MAX_POOL_2D", "PAD"}
_UNIT_GRID = ("SOFTMAX", "LOGISTIC")
_SAMPLED_ROWS = 64
# The least factor, and the weight of the filters' hints.
_STARTS = (
    (1, 1),
    (1 / 8, 1),
    (1 / 8, 1 / 4),
    (1 / 32, 1 / 2),
    (1 / 32, 1 / 8),
    (1 / 256, 1),
    (1 / 256, 1 / 16),
)


@dataclass(frozen=True)
class Estimate:
    """Ratios of noise to signal at the outputs."""

    plain: float
    scaled: float
    factors: np.ndarray | None = None


@dataclass(frozen=True)
class _Grid:
    """Values that share one grid, by channel."""

    low: np.ndarray
    high: np.ndarray
    gains: np.ndarray
    steps: int

    def noise(self, factors: np.ndarray) -> float:
        step = ((self.high / factors).max(initial=0) - (self.low / factors).min(initial=0)) / self.steps
        return float(step**2 / 12 * (self.gains @ factors**2))

    @property
    def hints(self) -> list[np.ndarray]:
        return [self.high, -self.low]


@dataclass(frozen=True)
class _Filter:
    """A filter that reads the channels. Large factors stretch its rows' grids."""

    peaks: np.ndarray  # [rows, channels]
    gains: np.ndarray  # by row, for a peak of 1
    variances: np.ndarray

    def noise(self, factors: np.ndarray) -> float:
        return float(self.gains @ (self.peaks * factors).max(axis=1) ** 2 * (self.variances @ factors**-2))

    @property
    def hints(self) -> list[np.ndarray]:
        peaks = np.sqrt(np.square(self.peaks).mean(axis=0))
        return [np.sqrt(np.sqrt(self.variances) / np.maximum(peaks, peaks.max() / FACTOR_STEPS + 1e-30))]


@dataclass(frozen=True)
class Steps:
    """How many steps a grid has."""

    activations: int
    filters: int
    wide_filters: int
    per_channel: bool  # whether each row of a filter has its own grid, as in a wide layer it always has


class NoiseModel:
    """Rounding errors count as small and independent, so their powers add up."""

    def __init__(
        self,
        bounds: Bounds,
        moments: dict[Op, Moments],
        gains: dict[Value, np.ndarray],
        steps: Steps,
        may_scale: bool,
    ) -> None:
        self.regions, self._bounds, self._moments, self._gains = Regions(), bounds, moments, gains
        self._steps, self._may_scale = steps, may_scale
        self._filter: Callable[[Op, bool], _Filter] = cache(self._new_filter)
        self._estimates: dict[object, Estimate] = {}

    def estimate(self, region: Region, wide: Wide) -> Estimate:
        near = [end for value in region.offsets for end in (value, value.producer, *value.readers)]
        key = frozenset(region.offsets), frozenset(end for end in near if end in wide)
        if key not in self._estimates:
            self._estimates[key] = self._estimate(region, wide)
        return self._estimates[key]

    def _estimate(self, region: Region, wide: Wide) -> Estimate:
        terms: list[tuple[Value, _Grid | _Filter]] = []
        fixed = restoring = 0.0
        for value in (value for value in region.offsets if value in self._gains):
            writer, (low, high) = value.producer, self._bounds[value]
            wide_noise = (max(high.max(), -low.min()) / WIDE_STEPS) ** 2 / 12 * self._gains[value].sum()
            if (writer or value) in wide:
                fixed += 0 if writer and writer.kind in _EXACT else wide_noise
                is_rounded = not all(reads_wide(op, value, wide) for op in value.readers)
            else:
                is_rounded = not (writer and writer.kind in _EXACT)
                restoring += wide_noise * any(reads_wide(op, value, wide) for op in value.readers)
            if is_rounded:
                high = np.ones_like(high) if writer and writer.kind in _UNIT_GRID else high
                terms.append((value, _Grid(low, high, self._gains[value], self._steps.activations)))
            if writer in self._moments and writer not in wide and not self._steps.per_channel:
                terms.append((value, self._rows_of_one_grid(writer)))
            for op in (op for op in value.readers if op in self._moments):
                filter = self._filter(op, op in wide)
                if op.kind == "DEPTHWISE_CONV_2D" and (self._steps.per_channel or op in wide):
                    fixed += float(filter.gains @ (filter.peaks[0] ** 2 * filter.variances))
                elif op in wide and not self.regions.is_scaled_in_place(value, wide):
                    fixed += filter.noise(np.ones(channels(value)))
                else:
                    terms.append((value, filter))
        plain = fixed + sum(term.noise(np.ones(len(self._gains[value]))) for value, term in terms)
        if not (
            self._may_scale
            and region.is_free
            and terms
            and all(value in self._gains for value in region.offsets)
        ):
            return Estimate(plain, plain)
        factors, noise = _best_factors(region, terms)
        return Estimate(plain, fixed + restoring + noise, factors)

    def _input_variances(self, op: Op) -> np.ndarray:
        """By channel, summed over the window. Correcting the bias removes what the mean adds."""
        variances = np.diagonal(self._moments[op].covariance, axis1=1, axis2=2).astype(np.float64)
        if op.kind == "DEPTHWISE_CONV_2D":
            return variances.sum(axis=1)
        return variances.reshape(-1, channels(layer_input(op))).sum(axis=0)

    def _new_filter(self, op: Op, is_wide: bool) -> _Filter:
        weights, variances = as_matrices(op, op.sources[1].tensor.data), self._input_variances(op)
        gains = (
            self._gains[op.outputs[0]]
            * (2 / (self._steps.wide_filters if is_wide else self._steps.filters)) ** 2
            / 12
        )
        has_rows = self._steps.per_channel or is_wide
        if op.kind == "DEPTHWISE_CONV_2D":
            peaks, gains = abs(weights).max(axis=(1, 2))[None], gains.reshape(len(variances), -1).sum(axis=1)
            return (
                _Filter(peaks, gains, variances)
                if has_rows
                else _Filter(peaks, np.ones(1), variances * gains)
            )
        rows = weights[0, :: -(-len(gains) // _SAMPLED_ROWS) if has_rows else 1]
        peaks = abs(rows).reshape(len(rows), -1, len(variances)).max(axis=1)
        if not has_rows:
            return _Filter(peaks.max(axis=0)[None], gains.sum(keepdims=True), variances)
        # A row's gain and its size go together, so the sampled rows stand in only for the rows' form.
        sizes = np.maximum(weights[0].max(axis=1), -weights[0].min(axis=1)).astype(np.float64)
        forms = peaks / np.maximum(peaks.max(axis=1, keepdims=True), 1e-30)
        return _Filter(forms, np.full(len(rows), gains @ sizes**2 / len(rows)), variances)

    def _rows_of_one_grid(self, op: Op) -> _Grid:
        """Where a filter has one scale, its output's factors even out its rows too."""
        weights, variances = as_matrices(op, op.sources[1].tensor.data), self._input_variances(op)
        power = np.repeat(variances, weights.shape[1]) if op.kind == "DEPTHWISE_CONV_2D" else variances.sum()
        gains = self._gains[op.outputs[0]] * power
        return _Grid(weights.min(axis=2).ravel(), weights.max(axis=2).ravel(), gains, self._steps.filters)


def _best_factors(region: Region, terms: list[tuple[Value, _Grid | _Filter]]) -> tuple[np.ndarray, float]:
    """Each term hints at the least factors that suit it. Search for the weights of the hints' envelope."""
    hints, is_filter = [np.ones(region.depth)], [False]
    for value, term in terms:
        largest = max(hint.max() for hint in term.hints)
        for hint in (hint for hint in term.hints if hint.max() > 0):
            hints.append(np.zeros(region.depth))
            region.part(hints[-1], value)[:] = np.maximum(hint, 0) / largest
            is_filter.append(isinstance(term, _Filter))
    table = np.array(hints)

    def tried(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        factors = (table * weights[:, None]).max(axis=0)
        factors = np.ceil(factors / factors.max() * FACTOR_STEPS) / FACTOR_STEPS
        return sum(term.noise(region.part(factors, value)) for value, term in terms), weights, factors

    starts = [np.r_[floor, np.where(is_filter[1:], share, 1)] for floor, share in _STARTS]
    best = min(map(tried, starts), key=lambda found: found[0])
    for step in (2, 2, 2, 2**0.5, 2**0.5):
        for hint in np.eye(len(hints)):
            for move in (1 / step, step):
                if (found := tried(best[1] * move**hint))[0] < best[0]:
                    best = found
                    break
    return best[2], best[0]
