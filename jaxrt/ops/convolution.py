"""Convolutions and their transposes. Activations have their channels last."""

import struct

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from .core.node import Node
from .core.registry import operator
from .core.windows import Shape, Window
from .linear import add_bias


@operator("CONV_2D", weights=(1, 2))
def conv_2d(x: Array, filters: Array, bias: Array | None = None, *, node: Node) -> Array:
    """Filters are [out, H, W, in / groups]."""
    return add_bias(convolve(x, filters, "OHWI", Window.of(node, filters.shape[1:3])), bias)


@operator("DEPTHWISE_CONV_2D", weights=(1, 2))
def depthwise_conv_2d(x: Array, filters: Array, bias: Array | None = None, *, node: Node) -> Array:
    """Filters are [1, H, W, in * multiplier]. As in LiteRT, the shapes overrule `depth_multiplier`."""
    if filters.shape[0] != 1:
        raise ModelError(f"its filters have shape {list(filters.shape)}, expected a first dimension of 1")
    return add_bias(convolve(x, filters, "IHWO", Window.of(node, filters.shape[1:3])), bias)


@operator("CONV_3D", weights=(1, 2))
def conv_3d(x: Array, filters: Array, bias: Array | None = None, *, node: Node) -> Array:
    """Filters are [D, H, W, in, out]."""
    return add_bias(convolve(x, filters, "DHWIO", Window.of(node, filters.shape[:3])), bias)


@operator("TRANSPOSE_CONV", host=(0,), weights=(1, 3))
def transpose_conv(
    output_shape: np.ndarray, filters: Array, x: Array, bias: Array | None = None, *, node: Node
) -> Array:
    """Filters are [out, H, W, in]."""
    window = Window.of(node, filters.shape[1:3])
    return add_bias(_convolve_transposed(x, filters, "OHWI", window, output_shape.tolist()), bias)


@operator("CONV_3D_TRANSPOSE", host=(0,), weights=(1, 3))
def conv_3d_transpose(
    output_shape: np.ndarray, filters: Array, x: Array, bias: Array | None = None, *, node: Node
) -> Array:
    """Filters are [D, H, W, out, in]."""
    window = Window.of(node, filters.shape[:3])
    return add_bias(_convolve_transposed(x, filters, "DHWOI", window, output_shape.tolist()), bias)


@operator("CUSTOM:Convolution2DTransposeBias", weights=(1, 2))
def convolution_2d_transpose_bias(x: Array, filters: Array, bias: Array, *, node: Node) -> Array:
    """MediaPipe's transposed convolution, which works out its own output shape."""
    window = _mediapipe_window(node, filters.shape[1:3])
    axes = zip(x.shape[1:3], window.size, window.strides, window.pads(x.shape), strict=True)
    shape = [x.shape[0], *((n - 1) * step + span - sum(crop) for n, span, step, crop in axes), len(filters)]
    return add_bias(_convolve_transposed(x, filters, "OHWI", window, shape), bias)


def _mediapipe_window(node: Node, size: Shape) -> Window:
    """Its custom options are a raw C struct, not a FlexBuffer."""
    raw = node.operator.custom_options or b""
    if len(raw) < 12:
        raise ModelError(f"its custom options hold {len(raw)} bytes, expected at least 12")
    padding, stride_w, stride_h = struct.unpack_from("<3i", raw)
    return Window(size, {1: "SAME", 2: "VALID"}.get(padding, str(padding)), (stride_h, stride_w))


def convolve(x: Array, filters: Array, layout: str, window: Window) -> Array:
    """`layout` names the axes of the filters, such as OHWI."""
    depth, image = _filter_size(filters, layout, "I"), "NDHWC" if "D" in layout else "NHWC"
    if x.shape[-1] % depth:
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters take groups of {depth}")
    return lax.conv_general_dilated(
        x,
        filters,
        window.strides,
        window.pads(x.shape),
        lhs_dilation=window.spacing,
        rhs_dilation=window.dilations,
        dimension_numbers=(image, layout, image),
        feature_group_count=x.shape[-1] // depth,
    )


def _convolve_transposed(x: Array, filters: Array, layout: str, window: Window, shape: list[int]) -> Array:
    """Each input cell adds a scaled copy of the filter to an output of the given shape."""
    ends = [x.shape[0], _filter_size(filters, layout, "O")]
    if len(shape) != len(layout) or min(shape) < 0 or [shape[0], shape[-1]] != ends:
        raise ModelError(
            f"its output shape is {shape}, expected rank {len(layout)}, "
            f"a batch of {ends[0]} and {ends[1]} channels"
        )
    if x.shape[-1] != (depth := _filter_size(filters, layout, "I")):
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters take {depth}")
    flipped = jnp.flip(filters, [axis for axis, letter in enumerate(layout) if letter in "DHW"])
    return convolve(x, flipped, layout, window.transposed(x.shape, shape))


def _filter_size(filters: Array, layout: str, axis: str) -> int:
    if filters.ndim != len(layout):
        raise ModelError(f"its filters have shape {list(filters.shape)}, expected rank {len(layout)}")
    return filters.shape[layout.index(axis)]
