"""Convolutions and their transposes. Activations have their channels last."""

import struct
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from .core.node import Node
from .core.registry import operator
from .core.windows import pads, spans, transposed_pads
from .linear import add_bias


@operator("CONV_2D", weights=(1, 2))
def conv_2d(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Array:
    """Filters are [out, H, W, in / groups]."""
    dilations = (dilation_h_factor, dilation_w_factor)
    return add_bias(convolve(x, filters, "OHWI", padding, (stride_h, stride_w), dilations), bias)


@operator("DEPTHWISE_CONV_2D", weights=(1, 2))
def depthwise_conv_2d(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Array:
    """Filters are [1, H, W, in * multiplier]. As in LiteRT, the shapes overrule `depth_multiplier`."""
    if filters.shape[0] != 1:
        raise ModelError(f"its filters have shape {list(filters.shape)}, expected a first dimension of 1")
    dilations = (dilation_h_factor, dilation_w_factor)
    return add_bias(convolve(x, filters, "IHWO", padding, (stride_h, stride_w), dilations), bias)


@operator("CONV_3D", weights=(1, 2))
def conv_3d(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    padding: str = "SAME",
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Array:
    """Filters are [D, H, W, in, out]."""
    strides = (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    return add_bias(convolve(x, filters, "DHWIO", padding, strides, dilations), bias)


@operator("TRANSPOSE_CONV", host=(0,), weights=(1, 3))
def transpose_conv(
    output_shape: np.ndarray,
    filters: Array,
    x: Array,
    bias: Array | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 0,
    stride_w: int = 0,
) -> Array:
    """Filters are [out, H, W, in]."""
    strides = (stride_h, stride_w)
    return add_bias(_spread(x, filters, "OHWI", output_shape.tolist(), padding, strides, (1, 1)), bias)


@operator("CONV_3D_TRANSPOSE", host=(0,), weights=(1, 3))
def conv_3d_transpose(
    output_shape: np.ndarray,
    filters: Array,
    x: Array,
    bias: Array | None = None,
    *,
    padding: str = "SAME",
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
) -> Array:
    """Filters are [D, H, W, out, in]."""
    strides = (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    return add_bias(_spread(x, filters, "DHWOI", output_shape.tolist(), padding, strides, dilations), bias)


@operator("CUSTOM:Convolution2DTransposeBias", weights=(1, 2))
def convolution_2d_transpose_bias(x: Array, filters: Array, bias: Array, *, node: Node) -> Array:
    """MediaPipe's transposed convolution, which works out its own output shape."""
    padding, strides = mediapipe_options(node)
    axes = zip(x.shape[1:3], filters.shape[1:3], strides, strict=True)
    cropped = pads(padding, x.shape[1:3], filters.shape[1:3], strides)
    sizes = [(n - 1) * step + span - sum(crop) for (n, span, step), crop in zip(axes, cropped, strict=True)]
    shape = [x.shape[0], *sizes, filters.shape[0]]
    return add_bias(_spread(x, filters, "OHWI", shape, padding, strides, (1, 1)), bias)


def mediapipe_options(node: Node) -> tuple[str, tuple[int, int]]:
    """Padding and (height, width) strides, from the raw C struct that stands for a FlexBuffer here."""
    raw = node.operator.custom_options or b""
    if len(raw) < 12:
        raise ModelError(f"its custom options hold {len(raw)} bytes, expected at least 12")
    padding, stride_w, stride_h = struct.unpack_from("<3i", raw)
    return {1: "SAME", 2: "VALID"}.get(padding, str(padding)), (stride_h, stride_w)


def _spatial_axes(filters: Array, layout: str) -> tuple[int, ...]:
    if filters.ndim != len(layout):
        raise ModelError(f"its filters have shape {list(filters.shape)}, expected rank {len(layout)}")
    return tuple(axis for axis, letter in enumerate(layout) if letter in "DHW")


def _dimension_numbers(layout: str) -> tuple[str, str, str]:
    activations = "NDHWC" if "D" in layout else "NHWC"
    return activations, layout, activations


def convolve(
    x: Array, filters: Array, layout: str, padding: str, strides: Sequence[int], dilations: Sequence[int]
) -> Array:
    window = spans([filters.shape[axis] for axis in _spatial_axes(filters, layout)], dilations)
    depth = filters.shape[layout.index("I")]
    if x.shape[-1] % depth:
        raise ModelError(f"its input has {x.shape[-1]} channels, but its filters take groups of {depth}")
    return lax.conv_general_dilated(
        x,
        filters,
        strides,
        pads(padding, x.shape[1:-1], window, strides),
        rhs_dilation=dilations,
        dimension_numbers=_dimension_numbers(layout),
        feature_group_count=x.shape[-1] // depth,
    )


def _spread(
    x: Array,
    filters: Array,
    layout: str,
    shape: list[int],
    padding: str,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Array:
    """Each input cell adds a scaled copy of the filter to an output of the given shape."""
    axes = _spatial_axes(filters, layout)
    ends = [x.shape[0], filters.shape[layout.index("O")]]
    if len(shape) != len(layout) or min(shape) < 0 or [shape[0], shape[-1]] != ends:
        raise ModelError(
            f"its output shape is {shape}, expected rank {len(layout)}, "
            f"a batch of {ends[0]} and {ends[1]} channels"
        )
    window = spans([filters.shape[axis] for axis in axes], dilations)
    return lax.conv_general_dilated(
        x,
        jnp.flip(filters, axes),
        (1,) * len(axes),
        transposed_pads(padding, x.shape[1:-1], shape[1:-1], window, strides),
        lhs_dilation=strides,
        rhs_dilation=dilations,
        dimension_numbers=_dimension_numbers(layout),
    )
