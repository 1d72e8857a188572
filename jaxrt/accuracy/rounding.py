"""Put a draft's filters on their grids with error feedback, and take the mean error out of their biases."""

import numpy as np

from ..graph.edit.draft import Op, new_constant
from ..quantization.rules import FILTERED
from ..quantization.scales import FLOAT32, activation_table
from ..quantization.schemes import FilterGrid, filter_grid, with_grid
from ..quantization.settings import Precision
from .error_feedback import Grid, nearest, round_with_feedback
from .layers import as_matrices, from_matrices, layer_input
from .survey import Moments

_FEW_STEPS = 32  # with fewer, it pays to clip a row's largest weights
# Factors for a row's scale. With few terms, one of many fine grids happens to fit the weights much better.
_SHRINKS, _STRETCHES = np.linspace(1, 0.4, 13), np.linspace(1, 1.12, 32)
_SEARCH_WORK = 1e9  # the multiply-adds that rounding a layer on every grid may take


def round_layer(op: Op, precision: Precision, moments: Moments, divisors: np.ndarray | None) -> np.ndarray:
    """`moments` were measured before the input was divided by `divisors`. Returns the unrounded filter."""
    values, mean, covariance = op.sources[1].tensor.data, moments.mean, moments.covariance
    if divisors is not None:
        by_term = divisors[:, None] if op.kind == "DEPTHWISE_CONV_2D" else np.resize(divisors, mean.shape)
        by_term = np.broadcast_to(by_term, mean.shape).astype(np.float32)
        mean, covariance = mean / by_term, covariance / by_term[:, None] / by_term[:, :, None]
    step = activation_table(layer_input(op).range or (0, 0), precision.type).scale[0]
    grid, weights = _best_grid(op, precision, step, covariance, moments.count), as_matrices(op, values)
    rows = _by_row(op, grid)
    moved = round_with_feedback(weights, covariance, rows, moments.count)
    rounded = nearest(moved, rows)
    with_grid(op, precision, from_matrices(op, rounded), grid)

    shift, position = ((rounded - weights) @ mean[..., None]).ravel(), FILTERED[op.kind].bias
    bias = op.input(position) or new_constant(f"{op.outputs[0].name}_bias", np.zeros_like(shift))
    corrected = bias.tensor.data - shift.reshape(bias.tensor.shape)
    op.inputs = [*op.inputs[:position], bias.storing(corrected, FLOAT32)]
    return from_matrices(op, moved)


def _by_row(op: Op, grid: FilterGrid) -> Grid:
    columns = grid.scale, grid.low - grid.zero_point, grid.high - grid.zero_point
    shape = as_matrices(op, op.sources[1].tensor.data).shape[:2]
    return Grid(*(np.resize(column, shape) for column in columns))


def _best_grid(op: Op, precision: Precision, step: float, covariance: np.ndarray, count: int) -> FilterGrid:
    """For each row, the grid on which rounding disturbs its output least. `step` is the input's."""
    values = op.sources[1].tensor.data
    weights, whole = as_matrices(op, values), filter_grid(op, precision, values, step)
    is_coarse = whole.high - whole.low < _FEW_STEPS
    factors = _SHRINKS if is_coarse else _STRETCHES
    is_small = len(factors) * weights.size * weights.shape[2] <= _SEARCH_WORK
    if not (is_small or is_coarse):
        return whole
    grids = [filter_grid(op, precision, values * np.float32(factor), step) for factor in factors]
    if is_small:
        rows = Grid(*np.concatenate([_by_row(op, grid) for grid in grids], axis=2))
        copies = np.tile(weights, (1, len(grids), 1))
        misses = nearest(round_with_feedback(copies, covariance, rows, count), rows) - copies
        errors = np.split((misses @ covariance * misses).sum(axis=2), len(grids), axis=1)
    else:  # by rounding to the nearest step, as if the terms were independent
        variances = np.diagonal(covariance, axis1=1, axis2=2)[..., None]
        errors = [np.square(nearest(weights, _by_row(op, grid)) - weights) @ variances for grid in grids]
    best = np.reshape(errors, (len(grids), grids[0].scale.size, -1)).sum(axis=2).argmin(axis=0)
    best = best.reshape(1, *grids[0].scale.shape)
    scale, zero_point = (np.take_along_axis(np.array([g[i] for g in grids]), best, 0)[0] for i in (0, 1))
    return grids[0]._replace(scale=scale, zero_point=zero_point)
