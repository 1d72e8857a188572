"""Convolutions and matrix products: exact sums, a bias, and a multiplier for each output channel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from ...graph import Tensor, TensorType, Usage
from ..core.binding import Call, plain_call
from ..core.node import Node
from ..core.registry import KERNELS, Require
from ..core.windows import Window
from ..linear import add_bias, batch_matmul
from .fixed_point import (
    Multiplier,
    Rescaling,
    apply_rescaling,
    as_integers,
    multiplier,
    rescale,
    rounding_coarsely,
    rounding_twice,
)
from .grid import Grid, activated, grid, grids, symmetric
from .registry import INT8, INT16, UINT8, NoIntegerForm, exact, integer_call
from .reuse import reused
from .sums import convolve, convolve_depthwise, product_type, sum_type
from .values import channel_axis, limits, table
from .via_float import is_real

_FIRST_FACTOR = 4  # the position after any of these operators' own inputs


@dataclass(frozen=True)
class _Layout:
    """Where an operator has its input and bias, and the order of filter axes that ends in output channels."""

    x: int
    bias: int
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layer:
    """The function of an operator with weights, in steps that a backend may arrange in another way.

    filters  takes the stored weights, and gives them centred, with their output channels last
    sums     takes centred values, those filters, and the first input
    finish   takes the sums and what `per_channel` gives, and works value by value
    """

    layout: _Layout
    source: Grid
    zero_points: np.ndarray  # of the weights
    products: Any  # the type in which sums are exact
    totals: Any  # the type that holds a sum and its bias
    filters: Callable[[Any], Any]
    sums: Callable[[Array, Array, Any], Array]
    finish: Callable[..., Array]

    def __call__(self, *operands: Any, require: Require) -> tuple[Array]:
        total = self.sums(self.values(operands[self.layout.x]), self.filters(operands[1]), operands[0])
        return (self.finish(total, *self.per_channel(operands, total.shape[-1])),)

    def values(self, stored: Array) -> Array:
        return self.source.centred(stored).astype(self.products)

    def per_channel(self, operands: Sequence[Any], channels: int) -> list[Array]:
        """The bias, then the factors."""
        bias = operands[self.layout.bias]
        if bias is None:
            bias = np.zeros(channels, self.totals)
        elif bias.shape != (channels,):  # `add_bias` knows which other shapes will do
            bias = add_bias(jnp.zeros(channels, bias.dtype), bias)
        return [bias.astype(self.totals), *operands[_FIRST_FACTOR:]]


@exact("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(node: Node) -> Call:
    depthwise = node.operator.kind == "DEPTHWISE_CONV_2D"

    def sums(x: Array, filters: Array, _: Any) -> Array:
        return (convolve_depthwise if depthwise else convolve)(x, filters, Window.of(node, filters.shape[:2]))

    return _layer(node, _Layout(0, 2, (1, 2, 0, 3) if depthwise else (1, 2, 3, 0)), sums)


@exact("TRANSPOSE_CONV")
def transpose_conv(node: Node) -> Call:
    def sums(x: Array, filters: Array, output_shape: np.ndarray) -> Array:
        shape = output_shape.tolist()
        if len(shape) != 4 or min(shape) < 0 or (shape[0], shape[3]) != (x.shape[0], filters.shape[3]):
            raise ModelError(f"its output shape {shape} does not suit its input and filters")
        window = Window.of(node, filters.shape[:2]).transposed(x.shape, shape)
        return convolve(x, jnp.flip(filters, (0, 1)), window)

    return _layer(node, _Layout(2, 3, (1, 2, 3, 0)), sums)


@exact("FULLY_CONNECTED")
def fully_connected(node: Node) -> Call:
    options = node.operator.options
    if options.get("weights_format", "DEFAULT") != "DEFAULT":
        raise NoIntegerForm

    def sums(x: Array, weights: Array, _: Any) -> Array:
        rows = x if options.get("keep_num_dims") else x.reshape(-1, weights.shape[0])
        return jnp.matmul(rows, weights)

    return _layer(node, _Layout(0, 2, (1, 0)), sums)


@exact("BATCH_MATMUL", types=(INT8,))
def matrix_product(node: Node) -> Call:
    if [t.type for t in node.outputs] == [TensorType.INT32]:  # the plain product of the stored integers
        return plain_call(KERNELS["BATCH_MATMUL"], node)
    left, right, output = grids(node, 0, 1)
    factor = multiplier(float(left.scale * right.scale) / float(output.scale))
    adjoints = {name: node.operator.options.get(name, False) for name in ("adjoint_lhs", "adjoint_rhs")}

    def run(a: Array, b: Array) -> Array:
        bound = left.reach * right.reach * a.shape[-2 if adjoints["adjoint_lhs"] else -1]
        dtype = product_type(bound)
        total = batch_matmul(left.centred(a).astype(dtype), right.centred(b).astype(dtype), **adjoints)
        return output.store(rescale(as_integers(total, sum_type(bound)), factor))

    return integer_call(node, run)


def _layer(node: Node, layout: _Layout, sums: Callable[[Array, Array, Any], Array]) -> Call:
    inputs = dict(enumerate(node.inputs))
    weights, bias = inputs.get(1), inputs.get(layout.bias)
    if weights is None or not is_real(weights) or len(weights.shape) != len(layout.axes):
        raise NoIntegerForm
    if bias is not None and bias.type not in (TensorType.INT32, TensorType.INT64):
        raise NoIntegerForm
    source, output = grid(inputs.get(layout.x)), grid(node.outputs[0])
    scales, zero_points = _channel_table(weights, layout)
    output = activated(node, symmetric(output) if weights.type is INT16 else output)
    bound = _greatest_sum(source, weights, zero_points, layout)
    products, totals = product_type(bound), sum_type(bound + _greatest(bias))
    factors, scale = _output_stage(node, source, scales, output, totals)
    constants = {p: np.asarray(factor) for p, factor in enumerate(factors, _FIRST_FACTOR)}

    def filters(stored: Any) -> Any:
        if isinstance(stored, Array):  # under a caller's jit, XLA would take long to fold a constant
            stored = lax.optimization_barrier(stored)
        return stored.transpose(layout.axes).astype(products) - zero_points.astype(products)

    def finish(total: Array, bias: Array, *factors: Array) -> Array:
        return output.store(scale(_with_bias(total, bias), *factors))

    layer = Layer(layout, source, zero_points, products, totals, filters, sums, finish)
    return Call(layer, KERNELS[node.operator.label], constants)


@reused
def _with_bias(total: Array, bias: Array) -> Array:
    return as_integers(total, bias.dtype) + bias


def _channel_table(weights: Tensor, layout: _Layout) -> tuple[np.ndarray, np.ndarray]:
    if weights.quantization and weights.quantization.details_type:
        raise NoIntegerForm
    scales, zero_points = table(weights)
    if (scales.ndim and channel_axis(weights) != layout.axes[-1]) or abs(zero_points).max() > 2**16:
        raise NoIntegerForm
    return scales, zero_points.astype(np.int32).reshape((1,) * (len(layout.axes) - 1) + (-1,))


def _greatest_sum(source: Grid, weights: Tensor, zero_points: np.ndarray, layout: _Layout) -> int:
    """The greatest magnitude that any part of one output channel's sum can have."""
    if weights.usage is Usage.CONSTANT:
        parts = _sums_by_sign(weights.data.transpose(layout.axes), zero_points)
        above, below = source.high - source.zero_point, source.zero_point - source.low
        return int((above * parts + below * parts[::-1]).max(initial=0))
    sizes = [weights.signature[axis] for axis in layout.axes[:-1]]
    count = 2**20 if min(sizes) < 0 else math.prod(sizes)
    return source.reach * count * max(int(abs(limit - zero_points).max()) for limit in limits(weights))


def _sums_by_sign(stored: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    """For each channel, the sum of its positive centred weights, and minus that of its negative ones."""
    axes, bounds = tuple(range(stored.ndim - 1)), np.iinfo(stored.dtype)
    # Staying in the stored type spares a wide copy of the weights.
    pivots = zero_points.clip(bounds.min, bounds.max).astype(stored.dtype)
    raised, total = np.maximum(stored, pivots).sum(axes, np.int64), stored.sum(axes, np.int64)
    count, pivots, zero_points = np.int64(math.prod(stored.shape[:-1])), pivots.ravel(), zero_points.ravel()
    positive = raised - count * np.minimum(pivots, zero_points)
    return np.stack([positive, positive - (total - count * zero_points)])


def _greatest(bias: Tensor | None) -> int:
    if bias is None:
        return 0
    if bias.usage is not Usage.CONSTANT:
        return limits(bias)[1]
    return max(int(bias.data.max(initial=0)), -int(bias.data.min(initial=0)))


def _output_stage(
    node: Node, source: Grid, scales: np.ndarray, output: Grid, total_type: Any
) -> tuple[tuple[np.ndarray, ...], Callable[..., Array]]:
    """Factors for each channel, and the function that applies them to sums, as the references do."""
    weights, is_dense = node.inputs[1], node.operator.kind == "FULLY_CONNECTED"
    assert weights is not None
    # ONE rounds the product of the scales to float32, except in a uint8 convolution with one scale.
    rounded = weights.type is INT16 or (source.type is UINT8 and (is_dense or scales.ndim > 0))
    if is_dense and source.type is not UINT8:
        real = float(source.scale) * scales.astype(np.float64) / float(output.scale)
        return (np.asarray(real),), _round_product
    product = source.scale * scales if rounded else float(source.scale) * scales.astype(np.float64)
    factor = multiplier(product.astype(np.float64) / float(output.scale))
    if source.type is INT16 and node.operator.options.get("quantized_bias_type") is not TensorType.INT32:
        return _as_operands(rounding_coarsely(factor))
    if total_type is np.int32:
        return _as_operands(rounding_twice(factor))
    return factor, lambda total, *parts: rescale(total, Multiplier(*parts))


def _as_operands(by: Rescaling) -> tuple[tuple[np.ndarray, ...], Callable[..., Array]]:
    parts = tuple(part for part in by if part is not None)
    return parts, lambda total, *parts: apply_rescaling(total, Rescaling(*parts))


@reused
def _round_product(total: Array, real: Array) -> Array:
    """LiteRT's FULLY_CONNECTED has no fixed-point multiplier: it rounds a product of doubles."""
    return lax.round(total.astype(np.float64) * real)
