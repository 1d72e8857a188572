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
_SHRINKS = np.linspace(1, 0.4, 13)


def round_layer(op: Op, precision: Precision, moments: Moments, divisors: np.ndarray | None) -> np.ndarray:
    """`moments` were measured before the input was divided by `divisors`. Returns the unrounded filter."""
    values, mean, covariance = op.sources[1].tensor.data, moments.mean, moments.covariance
    if divisors is not None:
        by_term = divisors[:, None] if op.kind == "DEPTHWISE_CONV_2D" else np.resize(divisors, mean.shape)
        by_term = np.broadcast_to(by_term, mean.shape).astype(np.float32)
        mean, covariance = mean / by_term, covariance / by_term[:, None] / by_term[:, :, None]
    step = activation_table(layer_input(op).range or (0, 0), precision.type).scale[0]
    grid, weights = filter_grid(op, precision, values, step), as_matrices(op, values)
    if grid.high - grid.low < _FEW_STEPS:
        grid = _clipped_grid(op, precision, step, np.diagonal(covariance, axis1=1, axis2=2))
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


def _clipped_grid(op: Op, precision: Precision, step: float, variances: np.ndarray) -> FilterGrid:
    """For each row, the grid on which rounding to the nearest step disturbs its output least."""
    values = op.sources[1].tensor.data
    grids = [filter_grid(op, precision, values * np.float32(shrink), step) for shrink in _SHRINKS]
    weights = as_matrices(op, values)
    errors = [
        np.square(nearest(weights, _by_row(op, grid)) - weights) @ variances[..., None] for grid in grids
    ]
    best = np.reshape(errors, (len(grids), grids[0].scale.size, -1)).sum(axis=2).argmin(axis=0)
    best = best.reshape(1, *grids[0].scale.shape)
    scale, zero_point = (np.take_along_axis(np.array([g[i] for g in grids]), best, 0)[0] for i in (0, 1))
    return grids[0]._replace(scale=scale, zero_point=zero_point)
