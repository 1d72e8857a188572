"""Pooling and interpolation, which keep their input's scale."""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..core.binding import Call
from ..core.node import Node
from ..core.windows import Window
from ..pooling import cell_counts, max_pool_2d, reduce_windows
from ..resize import new_sizes, scaled_cells
from .fixed_point import divide_rounding, shift_right, single, wide
from .grid import activated, grids, shared_grid, symmetric
from .registry import INT8, UINT8, exact, integer_call
from .sums import sum_type

_FEW_CELLS = 9  # in a window, for which shifted slices beat a reduction

Taps = list[tuple[np.ndarray, np.ndarray]]
"""Along one axis: the cell below each new one and its weight, then the cell above and its weight."""


@exact("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(node: Node) -> Call:
    output, window = activated(node, symmetric(shared_grid(grids(node, 0)))), Window.of(node)

    def greatest(x: Array) -> Array:
        if not 0 < math.prod(window.size) <= _FEW_CELLS:
            return max_pool_2d(x, node=node).clip(output.low, output.high)
        padded = lax.optimization_barrier(window.padded(x, output.low))
        return reduce(jnp.maximum, window.taps(padded)).clip(output.low, output.high)

    def average(x: Array) -> Array:
        """The stored values are averaged, so ties go away from stored zero, not from the zero point."""
        dtype = sum_type(math.prod(window.size) << 8 * x.dtype.itemsize)
        total = reduce_windows(x.astype(dtype), 0, lax.add, window)
        counts = _outer(*cell_counts(x.shape, window)).astype(dtype)
        return output.store(divide_rounding(total, counts) - output.zero_point)

    return integer_call(node, greatest if node.operator.kind == "MAX_POOL_2D" else average)


@exact("RESIZE_BILINEAR", types=(INT8, UINT8))
def resize_bilinear(node: Node) -> Call:
    output = shared_grid(grids(node, 0))
    options = [node.operator.options.get(name, False) for name in ("align_corners", "half_pixel_centers")]
    find_taps = _fixed_point_taps if output.type is INT8 else _float_taps

    def run(x: Array, size: np.ndarray) -> Array:
        across, down = (find_taps(x.shape[axis], count, *options) for axis, count in new_sizes(x, size))
        corners = [
            (x[:, rows][:, :, columns], _outer(row_weights, column_weights))
            for rows, row_weights in down
            for columns, column_weights in across
        ]
        total: Any = 0
        if output.type is INT8:
            total = shift_right(sum((wide(values) * weights for values, weights in corners), total), 20)
        else:
            for values, weights in corners:
                total = single(total + single(values.astype(np.float64) * single(weights)))
            total = jnp.floor(single(total + 0.5))
        return output.store(total - output.zero_point)

    return integer_call(node, run)


def _fixed_point_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    """LiteRT's, with positions in 1/1024 of a cell."""
    ends = int(align_corners and new > 1)
    step = (1024 * (old - ends) + (new - ends) // 2) // (new - ends)
    position = np.arange(new, dtype=np.int64) * step + (step // 2 - 512 if half_pixel_centers else 0)
    lower, upper = (position // 1024).clip(0, old - 1), ((position + 1023) // 1024).clip(0, old - 1)
    fraction = position - 1024 * lower
    return [(lower, 1024 - fraction), (upper, fraction)]


def _float_taps(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    """ONE's, in float32. Past an edge both cells are the same, but their weights still round."""
    position = scaled_cells(old, new, align_corners, half_pixel_centers) - np.float32(half_pixel_centers / 2)
    lower, upper = np.floor(position).clip(0, old - 1), np.ceil(position).clip(0, old - 1)
    fraction = position - lower
    return [
        (cells.astype(int), w.astype(np.float64)) for cells, w in ((lower, 1 - fraction), (upper, fraction))
    ]


def _outer(rows: np.ndarray, columns: np.ndarray) -> Array:
    """Shaped like an image, and worked out on the device so that no constant has an image's size."""
    return jnp.asarray(rows)[None, :, None, None] * jnp.asarray(columns)[None, None, :, None]
