"""Sums of products of integers, exact on any device.

Integer matrix products are slow on a CPU and may not lower on a GPU. A float adds and multiplies whole
numbers without error, in any order, while every partial sum fits its significand; so each operator
works in the narrowest type that its greatest possible sum allows. That takes full precision, which the
runtime never lowers for a model with quantized activations.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from .. import convolution
from ..core.windows import Window


def product_type(bound: int) -> Any:
    return np.float32 if bound <= 2**24 else np.float64 if bound < 2**51 else np.int64


def sum_type(bound: int) -> Any:
    return np.int32 if bound < 2**31 else np.int64


def convolve(x: Array, filters: Array, window: Window) -> Array:
    """Filters are [H, W, in / groups, out]. A GPU's convolution may go through Winograd or an FFT."""
    if x.shape[-1] % filters.shape[2] or filters.shape[3] % (x.shape[-1] // filters.shape[2]):
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters take {filters.shape[2]}")
    return lax.platform_dependent(
        cpu=lambda: convolution.convolve(x, filters, "HWIO", window),
        default=lambda: convolve_by_taps(x, filters, window),
    )


def convolve_by_taps(x: Array, filters: Array, window: Window) -> Array:
    """One matrix product for each row of the filter."""
    height, width, depth, count = filters.shape
    groups = x.shape[-1] // depth
    taps = window.taps(window.padded(x))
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
    taps = zip(window.taps(window.padded(x)), np.ndindex(window.size), strict=True)
    first, *others = (tap * filters[cell][None, None] for tap, cell in taps)
    return sum(others, first)
