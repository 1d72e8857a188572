"""Sums of products of integers, exact on any device.

Integer matrix products are slow on a CPU and may not lower on a GPU. A float adds and multiplies whole
numbers without error, in any order, while every partial sum fits its significand; so each operator
works in the narrowest type that its greatest possible sum allows. That takes full precision, which the
runtime never lowers for a model with quantized activations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from ..core.windows import Pads, spans

Pair = tuple[int, int]


def product_type(bound: int) -> Any:
    return np.float32 if bound <= 2**24 else np.float64 if bound <= 2**53 else np.int64


def sum_type(bound: int) -> Any:
    return np.int32 if bound < 2**31 else np.int64


@dataclass(frozen=True)
class Window:
    """How a filter moves over an image. `spacing` spreads the image's cells, to transpose a convolution."""

    pads: Pads
    strides: Pair = (1, 1)
    dilations: Pair = (1, 1)
    spacing: Pair = (1, 1)


def convolve(x: Array, filters: Array, window: Window) -> Array:
    """Filters are [H, W, in / groups, out]. A GPU's convolution may go through Winograd or an FFT."""
    if x.shape[-1] % filters.shape[2] or filters.shape[3] % (x.shape[-1] // filters.shape[2]):
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters take {filters.shape[2]}")
    return lax.platform_dependent(
        cpu=lambda: _convolve_directly(x, filters, window),
        default=lambda: convolve_by_taps(x, filters, window),
    )


def _convolve_directly(x: Array, filters: Array, window: Window) -> Array:
    return lax.conv_general_dilated(
        x,
        filters,
        window.strides,
        window.pads,
        lhs_dilation=window.spacing,
        rhs_dilation=window.dilations,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // filters.shape[2],
    )


def convolve_by_taps(x: Array, filters: Array, window: Window) -> Array:
    """One matrix product for each row of the filter."""
    height, width, depth, count = filters.shape
    groups = x.shape[-1] // depth
    taps = [tap for _, tap in _taps(x, (height, width), window)]
    cells = taps[0].shape[:3]
    total = jnp.zeros((*cells, groups, count // groups), x.dtype)
    for row in range(height):
        patches = jnp.stack(taps[row * width : (row + 1) * width], 3).reshape(*cells, width, groups, depth)
        weights = filters[row].reshape(width, depth, groups, count // groups)
        total += jnp.einsum("nhwtgi,tigo->nhwgo", patches, weights)
    return total.reshape(*cells, count)


def convolve_depthwise(x: Array, filters: Array, window: Window) -> Array:
    """Filters are [H, W, 1, in * multiplier]."""
    if filters.shape[2] != 1 or filters.shape[3] % x.shape[3]:
        raise ModelError(f"its input has {x.shape[3]} channels, but its filters have {filters.shape[3]}")
    x = jnp.repeat(x, filters.shape[3] // x.shape[3], axis=3)
    first, *others = (tap * filters[cell][None, None] for cell, tap in _taps(x, filters.shape[:2], window))
    return sum(others, first)


def _taps(x: Array, size: tuple[int, ...], window: Window) -> Iterator[tuple[Pair, Array]]:
    """For each cell of the filter, the cells of the image that it meets."""
    margins = [(*pad, spacing - 1) for pad, spacing in zip(window.pads, window.spacing, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    covered = spans(size, window.dilations)
    rows, columns = (max(n - span + 1, 0) for n, span in zip(x.shape[1:3], covered, strict=True))
    for row, column in product(range(size[0]), range(size[1])):
        top, left = min(row * window.dilations[0], x.shape[1]), min(column * window.dilations[1], x.shape[2])
        limit = (x.shape[0], top + rows, left + columns, x.shape[3])
        yield (row, column), lax.slice(x, (0, top, left, 0), limit, (1, *window.strides, 1))
