"""Pooling over height and width. Padding cells take no part, and a maximum passes over NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import UnsupportedError
from .core.checks import check_size
from .core.node import Node
from .core.registry import operator
from .core.windows import Shape, Window
from .reductions import limits, without_nan


@operator("MAX_POOL_2D")
def max_pool_2d(x: Array, *, node: Node) -> Array:
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return reduce_windows(without_nan(x, limits(x.dtype)[0]), lowest, lax.max, Window.of(node))


@operator("AVERAGE_POOL_2D")
def average_pool_2d(x: Array, *, node: Node) -> Array:
    window = Window.of(node)
    sums = reduce_windows(x, 0, lax.add, window)
    rows, columns = cell_counts(x.shape, window)
    return sums / (jnp.asarray(rows)[:, None] * columns[None]).astype(x.dtype)[None, :, :, None]


@operator("L2_POOL_2D")
def l2_pool_2d(x: Array, *, node: Node) -> Array:
    mean_square = average_pool_2d(x * x, node=node)
    # The root's slope is infinite at zero, which a window of ReLU outputs often is.
    is_zero = mean_square == 0
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, mean_square)))


@operator("CUSTOM:MaxPoolWithArgmax")
def max_pool_with_argmax(
    x: Array,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: str,
    include_batch_in_index: bool = False,
) -> tuple[Array, Array]:
    """Each window's maximum, and where it first occurs in the flattened image."""
    if len(ksize) != 4 or len(strides) != 4 or {*ksize[::3], *strides[::3]} != {1}:
        raise UnsupportedError(
            f"its window is {list(ksize)} with strides {list(strides)}, expected [1, height, width, 1]"
        )
    batch, height, width, channels = x.shape
    starts = Window(tuple(ksize[1:3]), padding, tuple(strides[1:3])).starts(x.shape)
    check_size((batch, *map(len, starts), *ksize[1:3], channels), x.dtype, "its table of windows")
    # A cell in the padding stands for the nearest one inside, which its window holds anyway.
    rows = jnp.clip(starts[0][:, None] + np.arange(ksize[1], dtype=np.int32), 0, height - 1)
    columns = jnp.clip(starts[1][:, None] + np.arange(ksize[2], dtype=np.int32), 0, width - 1)
    cells = rows[:, None, :, None] * width + columns[None, :, None, :]
    cells = cells.reshape(len(rows), len(columns), ksize[1] * ksize[2])
    windows = without_nan(x, limits(x.dtype)[0]).reshape(batch, height * width, channels)[:, cells]
    best = lax.argmax(windows, 3, np.int32)
    index = jnp.take_along_axis(cells[None], best, 3) * channels
    index += lax.broadcasted_iota(np.int32, best.shape, 3)
    if include_batch_in_index:
        index += lax.broadcasted_iota(np.int32, best.shape, 0) * (height * width * channels)
    return jnp.take_along_axis(windows, best[:, :, :, None], 3)[:, :, :, 0], index


def cell_counts(shape: Shape, window: Window) -> list[np.ndarray]:
    """For height and for width, how many cells of each window lie inside the input."""
    axes = zip(window.starts(shape), window.size, shape[1:-1], strict=True)
    return [np.minimum(starts + span, size) - np.maximum(starts, 0) for starts, span, size in axes]


def reduce_windows(x: Array, start: float, combine: Callable[..., Any], window: Window) -> Array:
    spans, margins = [], []
    for size, span, margin in zip(x.shape[1:-1], window.size, window.pads(x.shape), strict=True):
        # Padding wider than the image is in every window alike, and would only cost time.
        kept = min(margin[0], size), min(margin[1], size)
        spans.append(span - sum(margin) + sum(kept))
        margins.append(kept)
    first, strides = np.array(start, x.dtype), (1, *window.strides, 1)
    return lax.reduce_window(x, first, combine, (1, *spans, 1), strides, ((0, 0), *margins, (0, 0)))
