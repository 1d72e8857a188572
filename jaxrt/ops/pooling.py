"""Pooling over height and width. Padding cells take no part, and a NaN in a window is its result."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .registry import operator
from .windows import pads

Pair = tuple[int, int]


@operator("MAX_POOL_2D")
def max_pool_2d(
    x: Array,
    *,
    padding: str = "SAME",
    filter_height: int = 0,
    filter_width: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
) -> Array:
    return _reduce(x, _lowest(x), lax.max, padding, (filter_height, filter_width), (stride_h, stride_w))


@operator("AVERAGE_POOL_2D")
def average_pool_2d(
    x: Array,
    *,
    padding: str = "SAME",
    filter_height: int = 0,
    filter_width: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
) -> Array:
    window, strides = (filter_height, filter_width), (stride_h, stride_w)
    sums = _reduce(x, 0, lax.add, padding, window, strides)
    rows, columns = cell_counts(x.shape, padding, window, strides)
    return sums / jnp.outer(rows, columns).astype(x.dtype)[None, :, :, None]


@operator("L2_POOL_2D")
def l2_pool_2d(
    x: Array,
    *,
    padding: str = "SAME",
    filter_height: int = 0,
    filter_width: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
) -> Array:
    window = {"filter_height": filter_height, "filter_width": filter_width}
    mean_square = average_pool_2d(x * x, padding=padding, stride_h=stride_h, stride_w=stride_w, **window)
    # The root's slope is infinite at zero, which a window of ReLU outputs often is.
    is_zero = mean_square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, mean_square)))


def cell_counts(shape: tuple[int, ...], padding: str, window: Pair, strides: Pair) -> list[np.ndarray]:
    """For height and for width, how many cells of each window lie inside the input."""
    counts = []
    margins = pads(padding, shape[1:-1], window, strides)
    for size, span, step, (before, after) in zip(shape[1:-1], window, strides, margins, strict=True):
        starts = np.arange(-before, size + after - span + 1, step, dtype=np.int32)
        counts.append(np.minimum(starts + span, size) - np.maximum(starts, 0))
    return counts


def _lowest(x: Array) -> float:
    return jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf


def _reduce(
    x: Array, start: float, combine: Callable[..., Any], padding: str, window: Pair, strides: Pair
) -> Array:
    margins = ((0, 0), *pads(padding, x.shape[1:-1], window, strides), (0, 0))
    return lax.reduce_window(x, np.array(start, x.dtype), combine, (1, *window, 1), (1, *strides, 1), margins)
