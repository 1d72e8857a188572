"""Integer operators in the forms that XLA's CPU backend runs and compiles quickly. No bit changes.

Every kernel here is a plain sum of products, in a type that `ops/quantized/sums.py` has found exact.
They rely on barriers, so they are only for inference.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph import Usage
from ...graph.kinds import kinds
from ...ops.convolution import convolve
from ...ops.core.registry import ELEMENTWISE
from ...ops.core.windows import Window
from ...ops.linear import project
from ...ops.quantized.reuse import reused
from ...ops.quantized.values import limits
from ...ops.quantized.weighted import Layer
from ..registry import Context, FastKernel
from . import rows
from .convolution import THIN, filter_shape, is_ordinary, window_of

_MAX_TAPS = 81  # each is a few instructions to compile
_LANES = 8
_MANY_ROWS = 16
_ARITHMETIC = kinds("ADD SUB MUL RELU RELU6 QUANTIZE DEQUANTIZE")
_DENSE = kinds("CONV_2D FULLY_CONNECTED")


def is_streamed(node: Context) -> bool:
    """One operator reads the result, each value once and in order, so that the two may share a loop."""
    output, subgraph = node.outputs[0], node.graph.subgraphs[node.subgraph]
    # With 8 bits the other elementwise operators are tables, and a loop that reads one is not vectorized.
    pointwise = _ARITHMETIC | ELEMENTWISE if output.dtype.itemsize > 1 else _ARITHMETIC
    if node.operator.kind not in pointwise | _DENSE or len(output.used_by) != 1:
        return False
    reader = subgraph.operators[output.used_by[0]]
    if reader.kind in pointwise:
        return [subgraph.tensors[index].shape for index in reader.outputs] == [output.shape]
    return reader.kind in _DENSE


def layer_kernel(layer: Layer, node: Context) -> FastKernel | None:
    """Its function stands in for `layer`, with the same operands."""
    x, weights, kind = node.inputs[0], node.inputs[1], node.operator.kind
    if not (x and weights and weights.usage is Usage.CONSTANT and weights.size):
        return None
    shape, cells = weights.shape, math.prod(node.outputs[0].shape[:-1])

    def kernel(sums: Callable[..., Array] | None = None, arrange: Any = _unchanged) -> FastKernel:
        """The filters are centred once, on the host."""
        summed = replace(layer, sums=lambda x, filters, _: sums(node, x, filters)) if sums else layer
        ready = replace(summed, filters=_unchanged)
        return FastKernel(ready, lambda node: True, lambda stored: arrange(layer.filters(stored)))

    if kind == "DEPTHWISE_CONV_2D":
        fits = filter_shape(node)[:1] == (1,) and x.signature[3:] == shape[3:]
        return kernel(_depthwise if fits else None)
    if not (kind == "FULLY_CONNECTED" or (kind == "CONV_2D" and is_ordinary(node))):
        return kernel()
    outputs, depth, terms = shape[0], shape[-1], math.prod(shape[1:])
    if weights.dtype.itemsize == 1 and 256 <= terms < 2**17 and min(outputs, depth) >= 32:
        repays = cells >= _MANY_ROWS or layer.products is not np.float32
        if repays and (x.dtype.itemsize == 1 or kind == "FULLY_CONNECTED"):
            return _in_bytes(layer, node)
    if kind == "FULLY_CONNECTED":
        return kernel(_projected, lambda filters: filters.T) if cells < _MANY_ROWS else kernel()
    if outputs % _LANES == 0 and outputs <= 32 and depth <= 4 and terms <= _MAX_TAPS:
        return kernel(_unrolled)
    if terms == depth and cells > 1:
        return kernel(_pointwise)
    if max(outputs, depth) <= THIN:
        return kernel(_widened, _with_idle_filters)
    return kernel(_direct)


def _unchanged(filters: Any) -> Any:
    return filters


def _pointwise(node: Context, x: Array, filters: Array) -> Array:
    return rows.taps(node, window_of(node), x)[0] @ filters[0, 0]


def _direct(node: Context, x: Array, filters: Array) -> Array:
    return convolve(x, filters, "HWIO", window_of(node))


def _with_idle_filters(filters: Any) -> Any:
    """XLA's library then takes a thin convolution, which in float64 would be a plain loop."""
    idle = [(0, 0)] * 3 + [(0, THIN + _LANES - filters.shape[3])]
    return filters.__array_namespace__().pad(filters, idle)


def _widened(node: Context, x: Array, filters: Array) -> Array:
    return _direct(node, x, filters)[..., : filter_shape(node)[0]]


def _as_rows(node: Context, x: Array, depth: int) -> Array:
    return x if node.operator.options.get("keep_num_dims") else x.reshape(-1, depth)


def _projected(node: Context, x: Array, weights: Array) -> Array:
    """For a single row, XLA would transpose weights of the other order in every call."""
    return project(_as_rows(node, x, weights.shape[1]), weights)


def _depthwise(node: Context, x: Array, filters: Array) -> Array:
    window = window_of(node)
    return _term_by_term(rows.pad_by_rows(x, window.pads(x.shape)), filters, window, True)


def _unrolled(node: Context, x: Array, filters: Array) -> Array:
    window = window_of(node)
    padded = rows.pad_by_rows(lax.optimization_barrier(x), window.pads(x.shape))
    return _term_by_term(padded, filters, window, False)


@partial(jax.jit, static_argnums=(2, 3))
def _term_by_term(padded: Array, filters: Array, window: Window, depthwise: bool) -> Array:
    """A sum of shifted slices, which makes one loop with the rescaling."""
    padded, filters = lax.optimization_barrier((padded, filters))
    terms = window.taps(padded)
    if not depthwise:
        terms = [tap[..., c : c + 1] for tap in terms for c in range(padded.shape[3])]
    factors = filters.reshape(len(terms), -1)
    return reduce(jnp.add, (term * factors[n] for n, term in enumerate(terms)))


def _in_bytes(layer: Layer, node: Context) -> FastKernel:
    """The sums as int8 products into int32, which XLA's library runs several times faster than floats.

    Centred values x and weights w are moved by dx and dw to fit int8, or x to fit two of them. Then x . w is
    (x - dx) . (w - dw) + dw * sum(x - dx) + dx * sum(w), and a filter of ones gives the middle sum.
    """
    weights, source, is_dense = node.inputs[1], layer.source, node.operator.kind == "FULLY_CONNECTED"
    assert weights is not None
    (low, high), zero_points = limits(weights), layer.zero_points.ravel()
    is_wide = source.type.dtype.itemsize == 2
    dx = np.int32((0 if is_wide else source.low) + 128 - source.zero_point)
    dw = np.clip(0, high - 127 - zero_points, low + 128 - zero_points).astype(np.int32)
    stored = weights.data.reshape(weights.shape[0], -1)
    net = stored.sum(1, np.int64) - np.int64(stored.shape[1]) * zero_points
    offsets = (dx * net).astype(layer.totals)

    def lay_out(stored: Any) -> Any:
        middles = (zero_points + dw).astype(np.int16).reshape(-1, *[1] * (stored.ndim - 1))
        moved, xp = (stored - middles).astype(np.int8), stored.__array_namespace__()
        moved = xp.concatenate([moved, xp.ones_like(moved[:1])]) if dw.any() else moved
        return moved if is_dense else moved.transpose(layer.layout.axes)

    def sums(x: Array, filters: Array, _: Any) -> Array:
        if is_dense:
            total = _times_rows(_as_bytes(_as_rows(node, x, filters.shape[1]), dx, is_wide), filters)
        else:
            window, (x,) = window_of(node), _as_bytes(x, dx, False)
            total = lax.conv_general_dilated(
                rows.pad_by_rows(x, window.pads(x.shape), lax.optimization_barrier(np.int8(-dx))),
                filters,
                window.strides,
                "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                preferred_element_type=np.int32,
            )[None]
        return _corrected(total, offsets, dw if dw.any() else None)

    return FastKernel(
        replace(layer, products=np.int32, filters=_unchanged, sums=sums), lambda _: True, lay_out
    )


_minus = reused(jnp.subtract)


def _as_bytes(x: Array, dx: np.int32, is_wide: bool) -> Array:
    """The digits of x - dx in base 256, from -128 to 127, along a new first axis. The lowest comes first."""
    x = _minus(x, dx)
    return (jnp.stack([((x + 128) & 255) - 128, (x + 128) >> 8]) if is_wide else x[None]).astype(np.int8)


def _times_rows(x: Array, weights: Array) -> Array:
    total = lax.dot_general(
        x.reshape(-1, x.shape[-1]), weights, (((1,), (1,)), ((), ())), preferred_element_type=np.int32
    )
    return total.reshape(*x.shape[:-1], len(weights))


@reused
def _corrected(digits: Array, offsets: Array, dw: Array | None) -> Array:
    """A part may wrap in the type of `offsets`, which holds the whole."""
    low, *high = digits.astype(offsets.dtype)
    total = low + (high[0] << 8) if high else low
    return (total if dw is None else total[..., :-1] + total[..., -1:] * dw) + offsets
