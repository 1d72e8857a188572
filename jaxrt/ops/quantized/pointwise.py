"""Operators of one quantized input. With 8 bits, most are a table that is filled on the host."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.binding import Call
from ..core.fused import CLAMPS
from ..core.node import Node
from ..core.registry import Require
from .approximations import inverse_root
from .fixed_point import Multiplier, high_product, multiplier, rescale, shift_left, shift_right, wide
from .grid import Grid, grids
from .registry import BYTES, INT8, NoIntegerForm, exact, integer_call
from .values import round_away

_RELU_BOUNDS = CLAMPS | {"RELU_0_TO_1": (0, 1)}
_ONE = np.float32(1)


def look_up(entries: Any, indices: Array) -> Array:
    return jnp.asarray(entries).at[indices].get(mode="promise_in_bounds")


def tabulated(source: Grid, function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Array], Array]:
    """`function` of centred values, worked out once for all 256 of them."""
    with np.errstate(all="ignore"):
        entries = function(source.centred(np.arange(256).astype(source.type.dtype)))
    return lambda x: look_up(entries, x.astype(np.uint8))


def in_float32(function: Callable[[Any], Any], x: np.ndarray) -> np.ndarray:
    """Correctly rounded, so that a table does not depend on which instructions NumPy picks."""
    return function(x.astype(np.float64)).astype(np.float32)


@exact("RELU")
@exact("RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", types=BYTES)
def relu(node: Node) -> Call:
    source, output = grids(node, 0)
    factor = multiplier(source.scale / output.scale)
    output = output.between(*_RELU_BOUNDS[node.operator.kind])
    return integer_call(node, lambda x: output.store(rescale(source.centred(x), factor)))


@exact("LEAKY_RELU", types=BYTES)
def leaky_relu(node: Node) -> Call:
    source, output = grids(node, 0)
    alpha = np.float32(node.operator.options.get("alpha", 0))
    above = multiplier(source.scale / output.scale)
    below = multiplier(source.scale * abs(alpha) / output.scale)

    def compute(x: np.ndarray) -> np.ndarray:
        return output.store(np.where(x >= 0, rescale(x, above), int(np.sign(alpha)) * rescale(x, below)))

    return integer_call(node, tabulated(source, compute))


@exact("ABS", types=(INT8,))
def absolute(node: Node) -> Call:
    source, output = grids(node, 0)
    factor = multiplier(source.scale / output.scale)
    return integer_call(node, tabulated(source, lambda x: output.store(rescale(abs(x), factor))))


@exact("HARD_SWISH", types=BYTES)
def hard_swish(node: Node) -> Call:
    """In 16-bit fixed point: the value, times a gate that runs from 0 at -3 to 1 at 3."""
    source, output = grids(node, 0)
    fine_scale = source.scale / np.float32(128)
    to_output, to_gate = multiplier(fine_scale / output.scale), multiplier(fine_scale / np.float32(3 / 32768))
    if to_output.exponent > 0:
        raise NoIntegerForm

    def times(x: np.ndarray, factor: Multiplier) -> np.ndarray:
        return high_product(x, min((int(factor.significand) + 2**15) >> 16, 2**15 - 1), 16)

    def compute(x: np.ndarray) -> np.ndarray:
        fine, exponent = x << 7, int(to_gate.exponent)
        if exponent > 0:
            gate = shift_left(times(shift_left(fine, exponent - 1, 16), to_gate), 1, 16)
        else:
            gate = shift_right(times(fine, to_gate), -exponent)
        product = ((gate + 2**15) >> 1) * times(fine, to_output)
        return output.store(shift_right(np.sign(product) * (abs(product) >> 15), -to_output.exponent))

    return integer_call(node, tabulated(source, compute))


def _gelu(x: np.ndarray) -> np.ndarray:
    tail = in_float32(np.vectorize(math.erfc), x * np.float32(-(0.5**0.5)))
    return np.float32(0.5) * x * tail


def _approximate_gelu(x: np.ndarray) -> np.ndarray:
    inner = np.float32((2 / math.pi) ** 0.5) * (x + np.float32(0.044715) * x * x * x)
    return np.float32(0.5) * x * (_ONE + in_float32(np.tanh, inner))


_CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "LOGISTIC": lambda x: _ONE / (_ONE + in_float32(np.exp, -x)),
    "TANH": lambda x: in_float32(np.tanh, x),
    "GELU": _gelu,
    "ELU": lambda x: np.where(x < 0, in_float32(np.expm1, x), x),
    "EXP": lambda x: in_float32(np.exp, x),
    "LOG": lambda x: in_float32(np.log, x.clip(min=0)),
}


@exact("LOGISTIC", "TANH", types=BYTES)
@exact("GELU", "ELU", "EXP", "LOG", types=(INT8,))
def curve(node: Node) -> Call:
    """The references fill their own tables in float32."""
    source, output = grids(node, 0)
    function = _approximate_gelu if node.operator.options.get("approximate") else _CURVES[node.operator.kind]

    def compute(x: np.ndarray) -> np.ndarray:
        return output.store(round_away(function(source.scale * x.astype(np.float32)) * (_ONE / output.scale)))

    return integer_call(node, tabulated(source, compute))


@exact("SQRT", "RSQRT", types=(INT8,))
def root(node: Node) -> Call:
    source, output = grids(node, 0)

    def square_root(x: np.ndarray) -> np.ndarray:
        return output.store(np.trunc(np.sqrt(source.scale * x.clip(min=0).astype(np.float32)) / output.scale))

    def inverse(x: np.ndarray) -> np.ndarray:
        extra_bits = 20
        root = inverse_root(x.clip(min=1))
        factor = multiplier(1 / float(np.sqrt(source.scale) * output.scale))
        fine = rescale(wide(1), root._replace(exponent=root.exponent + extra_bits))
        steps = rescale(fine, factor._replace(exponent=factor.exponent - extra_bits))
        return output.store(np.where(x > 0, steps, 255))

    root_of = tabulated(source, square_root if node.operator.kind == "SQRT" else inverse)

    def run(x: Array, *, require: Require) -> Array:
        require(x >= source.zero_point, "its input is negative, which has no root")
        return root_of(x)

    return integer_call(node, run)
