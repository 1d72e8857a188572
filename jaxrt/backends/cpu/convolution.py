"""Convolutions that XLA's CPU backend runs quickly. benchmarks/speed.py set the thresholds."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from ...ops.convolution import convolve, transpose_conv
from ...ops.core.fused import activate
from ...ops.core.windows import Shape, Window
from ...ops.linear import add_bias, project
from ..registry import Context, fast_kernel
from . import gradients, rows
from .bilinear import with_gradients

THIN = 16  # channels, up to which XLA's library has no quick convolution
_LANES = 8
_FEW_CELLS = 1024
_MAX_TAPS = 81  # each is a few instructions to compile

conv_2d_kernel = partial(fast_kernel, "CONV_2D", platform="cpu")


def filter_shape(node: Context) -> Shape:
    """[out, H, W, in]. Empty if the file declares another rank, or leaves a size open."""
    filters = node.inputs[1]
    return filters.shape if filters and len(filters.shape) == 4 and min(filters.signature) > 0 else ()


def window_of(node: Context) -> Window:
    return Window.of(node, filter_shape(node)[1:3])


def is_ordinary(node: Context, size: Shape | None = None) -> bool:
    """It has neither groups nor dilation. With a `size`, it also has that window and a stride of 1."""
    x, shape, window = node.inputs[0], filter_shape(node), window_of(node)
    if not (x and shape and x.signature[3:] == shape[3:] and window.padding in ("SAME", "VALID")):
        return False
    return window.dilations == (1, 1) and (size is None or (window.size, window.strides) == (size, (1, 1)))


def with_bias(convolution: Callable[[Array, Array, Context], Array]) -> Callable[..., Array]:
    """Complete a kernel with the bias and the fused activation, which in inference are one loop on rows."""

    def kernel(
        x: Array, filters: Array, bias: Array | None = None, *, node: Context, **options: Any
    ) -> Array:
        y, activation = convolution(x, filters, node), options.get("fused_activation_function", "NONE")
        if node.inference and bias is not None and bias.shape == y.shape[-1:]:
            return rows.by_rows(lambda y, bias: activate(y + bias, activation), y, bias)
        return activate(add_bias(y, bias), activation)

    kernel.__name__ = convolution.__name__
    return kernel


def _as_matrix(filters: Any) -> Any:
    return filters.reshape(len(filters), -1).T


def _has_few_terms(node: Context) -> bool:
    if not (node.inference and is_ordinary(node) and min(window_of(node).strides) > 0):
        return False
    outputs, height, width, depth = filter_shape(node)
    terms = height * width * depth
    is_first_layer = depth <= 4 and outputs <= 32 and terms <= _MAX_TAPS
    return outputs % _LANES == 0 and (terms <= THIN or is_first_layer)


@conv_2d_kernel(when=_has_few_terms, lay_out=_as_matrix)
def unrolled(x: Array, filters: Array, bias: Array | None = None, *, node: Context) -> Array:
    """A short sum, term by term. That makes one loop with the bias and the activation, and copies nothing."""
    x = lax.optimization_barrier(x)  # or its padding takes in the slicing of the batch, and is slow
    cells = (tap[..., c : c + 1] for tap in rows.taps(node, window_of(node), x) for c in range(x.shape[3]))
    return add_bias(reduce(jnp.add, (cell * filters[n] for n, cell in enumerate(cells))), bias)


@conv_2d_kernel(when=lambda node: node.inference and is_ordinary(node, (1, 1)), lay_out=_as_matrix)
@with_bias
def pointwise(x: Array, filters: Array, node: Context) -> Array:
    return x @ filters


@conv_2d_kernel(when=lambda node: not node.inference and is_ordinary(node, (1, 1)))
def pointwise_as_stored(x: Array, filters: Array, bias: Array | None = None) -> Array:
    """Transposes neither the filters nor their gradient."""
    return project(x, filters[:, 0, 0], bias)


def _has_small_image(node: Context) -> bool:
    if node.inference or not (is_ordinary(node) and (x := node.inputs[0])) or min(x.signature[1:]) < 0:
        return False
    outputs, height, width, depth = filter_shape(node)
    cells = math.prod(x.shape[:3]) // max(1, math.prod(window_of(node).strides))
    return 1 < height * width <= 9 and depth >= THIN and cells <= max(8 * outputs, _FEW_CELLS)


@conv_2d_kernel(when=_has_small_image)
def by_patches(x: Array, filters: Array, bias: Array | None = None, *, node: Context) -> Array:
    """One product with the filters as they are stored. To copy a small image is quicker than to turn them."""
    window = window_of(node)

    def forward(x: Array, filters: Array) -> Array:
        return project(gradients.patches(window, x), filters.reshape(len(filters), -1))

    rules = partial(gradients.patches_by_image, window), partial(gradients.patches_by_filters, window)
    return add_bias(with_gradients(forward, *rules)(x, filters), bias)


# With filters in any order but HWIO, XLA falls back on a loop that is ten times slower.
@conv_2d_kernel(when=filter_shape, lay_out=lambda filters: filters.transpose(1, 2, 3, 0), priority=-1)
@with_bias
def direct(x: Array, filters: Array, node: Context) -> Array:
    window = window_of(node)
    is_dense = window.dilations == (1, 1) and x.shape[-1] == filters.shape[2]
    y = with_gradients(
        lambda x, filters: convolve(x, filters, "HWIO", window),
        partial(gradients.by_image, window) if is_dense and max(window.strides) > 1 else None,
        partial(gradients.by_filters, window) if is_dense and filters.shape[3] <= THIN else None,
    )(x, filters)
    # XLA's CPU library (jaxlib 0.10) can miscompute a convolution that it has fused with a padding of
    # the same tensor and a later reduction. It cannot fuse across a selection, even an idle one.
    return jnp.where(jnp.isnan(y), np.float32(np.nan), y)


def _has_few_taps(node: Context) -> bool:
    return filter_shape(node)[:1] == (1,) and math.prod(window_of(node).size) <= _MAX_TAPS


@fast_kernel("DEPTHWISE_CONV_2D", platform="cpu", when=_has_few_taps)
def depthwise(x: Array, filters: Array, bias: Array | None = None, *, node: Context) -> Array:
    """A sum of shifted slices, fifty times quicker than a grouped convolution."""
    window, channels = window_of(node), filter_shape(node)[3]
    if channels % x.shape[-1]:
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters have {channels}")

    def forward(x: Array, filters: Array) -> Array:
        factors = filters.reshape(-1, channels)
        return reduce(jnp.add, (tap * factors[n] for n, tap in enumerate(rows.taps(node, window, x))))

    rules = partial(gradients.depthwise_by_image, window), partial(gradients.depthwise_by_filters, window)
    function = with_gradients(forward, *rules) if window.dilations == (1, 1) else forward
    return add_bias(function(jnp.repeat(x, channels // x.shape[-1], axis=-1), filters[0]), bias)


@fast_kernel(
    "TRANSPOSE_CONV", platform="cpu", when=lambda node: window_of(node).strides == window_of(node).size
)
def transposed_in_blocks(
    size: np.ndarray, filters: Array, x: Array, bias: Array | None = None, *, node: Context
) -> Array:
    """Where the copies of the filter do not overlap, each input cell becomes a block of the output."""
    (outputs, down, across, depth), (batch, height, width, _) = filter_shape(node), x.shape
    if size.tolist() != [batch, height * down, width * across, outputs]:
        return transpose_conv(size, filters, x, bias, node=node)
    y = x @ filters.transpose(3, 1, 2, 0).reshape(depth, -1)
    y = y.reshape(batch, height, width, down, across * outputs).swapaxes(2, 3)
    return add_bias(y.reshape(size.tolist()), bias)
