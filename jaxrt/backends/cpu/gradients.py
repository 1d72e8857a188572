"""Backward passes of convolutions that XLA's CPU backend runs quickly.

Each takes the output's cotangent `g` to that of the image or of the filters, which are [H, W, in, out], or
[H, W, channels] for a depthwise convolution. The window has no dilation.
"""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.convolution import convolve
from ...ops.core.windows import Window, pad_image

Like = jax.ShapeDtypeStruct
_BAND = 5  # rows at a time


def by_image(window: Window, filters: Array, g: Array, x: Like) -> Array:
    """For a stride over 1, where XLA would convolve the zeros between the cotangent's cells too."""
    phases = _by_phase(filters, window)
    high, wide, down, across, depth, outputs = phases.shape
    matrix = phases.transpose(0, 1, 5, 2, 3, 4).reshape(high, wide, outputs, -1)
    g = pad_image(g, ((high - 1, high - 1), (wide - 1, wide - 1)))
    blocks = convolve(g, lax.optimization_barrier(matrix), "HWIO", Window((high, wide)))
    return _image_of(blocks.reshape(*blocks.shape[:3], down, across, depth).swapaxes(2, 3), window, x)


def depthwise_by_image(window: Window, filters: Array, g: Array, x: Like) -> Array:
    phases = _by_phase(filters, window)
    high, wide = phases.shape[:2]
    g = pad_image(g, ((high - 1, high - 1), (wide - 1, wide - 1)))
    taps = zip(Window((high, wide)).taps(g), np.ndindex(high, wide), strict=True)
    terms = (tap[:, :, None, :, None] * phases[cell][:, None] for tap, cell in taps)
    return _image_of(reduce(jnp.add, terms), window, x)


def by_filters(window: Window, x: Array, g: Array, filters: Like) -> Array:
    """One product, where XLA would convolve with a window the size of the image.

    The image moves sideways for each column of the filter, and the cotangent down for each row. Every pair
    of those copies belongs to one tap.
    """
    (height, width, depth, outputs), (down, across) = filters.shape, window.strides
    x = window.padded(x)
    spare = x.shape[1] - (g.shape[1] - 1) * down - 1
    lefts = Window((1, width), strides=(1, across)).taps(x)
    tops = [pad_image(g, ((n, spare - n), (0, 0)), spacing=(down, 1)) for n in range(height)]
    products = jnp.concatenate(tops, -1).reshape(-1, height * outputs).T
    products @= jnp.concatenate(lefts, -1).reshape(-1, width * depth)
    return products.reshape(height, outputs, width, depth).transpose(0, 2, 3, 1)


def depthwise_by_filters(window: Window, x: Array, g: Array, filters: Like) -> Array:
    """Row by row, so that the sums stay in cache. XLA would copy the whole image for each tap."""
    (height, width), (down, across), rows = window.size, window.strides, g.shape[1]
    x = window.padded(x)
    band = max(n for n in range(1, _BAND + 1) if rows % n == 0)

    def bands(number: Any) -> tuple[Array, Array]:
        rows_of = partial(lax.dynamic_slice_in_dim, axis=1, allow_negative_indices=False)
        return rows_of(x, number * band * down, (band - 1) * down + height), rows_of(g, number * band, band)

    # XLA vectorizes no loop that holds a dynamic slice, so each turn takes the slices for the next.
    def add_band(carry: Any, following: Any) -> tuple[Any, None]:
        sums, (cells, slopes) = carry

        def for_column(met: Array) -> Array:
            return reduce(jnp.add, (met[:, n * down :][:, :height] * slopes[:, n, None] for n in range(band)))

        columns = Window((1, width), strides=(1, across)).taps(cells)
        sums = [total + for_column(met) for met, total in zip(columns, sums, strict=True)]
        return (sums, bands(following)), None

    zeros = jnp.zeros((len(g), height, *g.shape[2:]), g.dtype)
    following = np.roll(np.arange(rows // band, dtype=np.int32), -1)
    (sums, _), _ = lax.scan(add_band, ([zeros] * width, bands(0)), following)
    return jnp.stack([total.sum((0, 2)) for total in sums], 1)


def patches(window: Window, x: Array) -> Array:
    """For each place of the window, all the cells that it meets, along the last axis."""
    return jnp.concatenate(window.taps(window.padded(x)), -1)


def patches_by_image(window: Window, filters: Array, g: Array, x: Like) -> Array:
    """Here and in `patches_by_filters`, the filters are [out, H, W, in]."""
    return jax.linear_transpose(partial(patches, window), x)(g @ filters.reshape(len(filters), -1))[0]


def patches_by_filters(window: Window, x: Array, g: Array, filters: Like) -> Array:
    cells = patches(window, x)
    return (g.reshape(-1, g.shape[3]).T @ cells.reshape(-1, cells.shape[3])).reshape(filters.shape)


def _by_phase(filters: Array, window: Window) -> Array:
    """[high, wide, down, across, ...]: for each cell of a stride's block, the small filter that makes it."""
    (down, across), rest = window.strides, filters.shape[2:]
    high, wide = (math.ceil(size / stride) for size, stride in zip(window.size, window.strides, strict=True))
    missing = (0, high * down - filters.shape[0]), (0, wide * across - filters.shape[1])
    filters = jnp.pad(filters, [*missing, *[(0, 0)] * len(rest)])
    return filters.reshape(high, down, wide, across, *rest).swapaxes(1, 2)[::-1, ::-1]


def _image_of(blocks: Array, window: Window, x: Like) -> Array:
    """From [batch, rows, down, columns, across, channels], which starts at the padding's first cell."""
    batch, rows, down, columns, across, depth = blocks.shape
    image = lax.optimization_barrier(blocks).reshape(batch, rows * down, columns * across, depth)
    axes = zip(window.pads(x.shape), x.shape[1:3], image.shape[1:3], strict=True)
    return pad_image(image, tuple((-before, before + size - found) for (before, _), size, found in axes))
