"""Round one layer so that, from the inputs that rounding has already disturbed, it gives the float result.

The weights first move by least squares to undo the error of earlier layers, which is the aim of GPTAQ
(Li et al., 2025). GPTQ then rounds them, on the grid that clips best.
"""

import numpy as np

from ...quantization.schemes import FilterGrid
from ...quantization.weight_formats import Rounded, WeightFormat
from ..error_feedback import Grid, damped, round_with_feedback
from .statistics import Products

_DAMPING = 0.03
_FEW_STEPS = 32  # with fewer, it pays to clip the largest weights
_SHRINKS = np.linspace(1, 0.5, 11, dtype=np.float32)
_VALUES_AT_ONCE = 1 << 16  # so that each trial stays in the cache


def fit_layer(
    weights: np.ndarray, measured: Products, rows: int, format: WeightFormat
) -> tuple[Rounded, np.ndarray]:
    """`weights` are [groups, outputs, terms]. Also returns what to add to the bias."""
    wanted = corrected_weights(weights, measured, _DAMPING + weights.shape[2] / rows / 10)
    variances = np.broadcast_to(np.diagonal(measured.covariance, axis1=1, axis2=2)[:, None], weights.shape)
    grid = best_grid(format.slices(wanted), format.slices(variances), format)

    def by_term(column: np.ndarray) -> np.ndarray:
        spread = np.broadcast_to(column, format.slices(wanted).shape).reshape(weights.shape)
        return spread if format.group_size else spread[..., 0]

    zero_point = by_term(grid.zero_point)[..., 0] if format.group_size else by_term(grid.zero_point)
    limits = Grid(by_term(grid.scale), grid.low - zero_point, grid.high - zero_point)
    moved = round_with_feedback(wanted, measured.covariance, limits, rows, _DAMPING)
    rounded = Rounded.nearest(format.slices(moved), format, grid)

    missed = weights - rounded.values().reshape(weights.shape)
    shift = missed @ measured.mean[..., None] + weights @ measured.mean_drift[..., None]
    return rounded, shift.ravel() + (0 if measured.skip_drift is None else measured.mean_skip_drift.ravel())


def corrected_weights(weights: np.ndarray, measured: Products, damping: float) -> np.ndarray:
    """The V that minimizes |V q - W x - (the drift of the skip connection)|, held near W by the damping."""
    slope = weights @ measured.drift + (0 if measured.skip_drift is None else measured.skip_drift)
    return weights + np.linalg.solve(damped(measured.covariance.copy(), damping), slope.mT).mT


def best_grid(slices: np.ndarray, variances: np.ndarray, format: WeightFormat) -> FilterGrid:
    """For each slice, the grid on which the nearest steps disturb the output least."""
    least, most = slices.min(axis=1), slices.max(axis=1)
    if format.steps >= _FEW_STEPS:
        return format.grid(least, most)
    grids = [format.grid(least * shrink, most * shrink) for shrink in _SHRINKS]
    errors, count = np.empty((len(grids), len(slices)), np.float32), 1 + _VALUES_AT_ONCE // slices.shape[1]
    for part in (slice(start, start + count) for start in range(0, len(slices), count)):
        for error, (scale, zero_point, low, high) in zip(errors, grids, strict=True):
            exact = slices[part] / scale[part]
            misses = np.minimum(np.maximum(np.rint(exact), low - zero_point[part]), high - zero_point[part])
            misses -= exact
            error[part] = np.einsum("ij,ij->i", misses * misses, variances[part]) * scale[part, 0] ** 2
    best = errors.argmin(axis=0), np.arange(len(slices))
    scale, zero_point = (np.array([grid[column] for grid in grids])[best] for column in (0, 1))
    return grids[0]._replace(scale=scale, zero_point=zero_point)
