"""Elementwise operators of two quantized inputs."""

import operator

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.binding import Call
from ..core.node import Node
from ..logic import COMPARISONS
from .approximations import reciprocal
from .fixed_point import Multiplier, bit_length, high_product, multiplier, rescale, wide
from .grid import Grid, activated, grid, grids, symmetric
from .registry import BYTES, INT8, INT16, UINT8, NoIntegerForm, exact, integer_call
from .values import table
from .via_float import is_real


def _on_scale(stored: Array, source: Grid, unit: float, extra_bits: int) -> Array:
    """The values in steps of unit / 2 ** extra_bits: as int32, unless they grow."""
    factor = multiplier(float(source.scale) / unit)
    steps = rescale(source.centred(stored) << extra_bits, factor)
    return steps if factor.exponent > 0 else steps.astype(np.int32)


@exact("ADD")
@exact("SUB", types=BYTES)
def add_or_subtract(node: Node) -> Call:
    left, right, output = grids(node, 0, 1)
    output = activated(node, symmetric(output))
    unit, extra_bits = 2 * float(max(left.scale, right.scale)), 12 if output.type is INT16 else 20
    factor = multiplier(unit / (2**extra_bits * float(output.scale)))
    combine = operator.add if node.operator.kind == "ADD" else operator.sub

    def run(a: Array, b: Array) -> Array:
        a, b = _on_scale(a, left, unit, extra_bits), _on_scale(b, right, unit, extra_bits)
        return output.store(rescale(combine(*jnp.broadcast_arrays(a, b)), factor))

    return integer_call(node, run)


@exact("MUL")
def multiply(node: Node) -> Call:
    left, right, output = grids(node, 0, 1)
    output = activated(node, symmetric(output))
    precision = np.float64 if output.type is INT16 else np.float32  # ONE's, and LiteRT's
    factor = multiplier(precision(left.scale) * precision(right.scale) / precision(output.scale))
    dtype = np.int32 if left.reach * right.reach < 2**31 else np.int64

    def run(a: Array, b: Array) -> Array:
        a, b = jnp.broadcast_arrays(left.centred(a).astype(dtype), right.centred(b).astype(dtype))
        return output.store(rescale(a * b, factor))

    return integer_call(node, run)


@exact("DIV", types=BYTES)
def divide(node: Node) -> Call:
    """Division by zero, which the references leave undefined, saturates; 0 / 0 is 0."""
    left, right, output = grids(node, 0, 1)
    output = activated(node, output)
    precision = np.float64 if output.type is UINT8 else np.float32  # ONE's, and LiteRT's
    factor = multiplier(precision(left.scale) / (precision(right.scale) * precision(output.scale)))
    inverses = reciprocal(np.arange(256).clip(min=1))

    def run(a: Array, b: Array) -> Array:
        a, b = jnp.broadcast_arrays(left.centred(a), right.centred(b))
        inverse, exponent = (jnp.asarray(part)[abs(b)] for part in inverses)
        a = wide(jnp.where(b < 0, -a, a))
        room = 31 - bit_length(jnp.where(a < 0, ~a, a))
        quotient = high_product(a << room, inverse)
        steps = rescale(quotient, Multiplier(factor.significand, int(factor.exponent) + exponent - room))
        return output.store(jnp.where(b == 0, a * 256, steps))

    return integer_call(node, run)


@exact("SQUARED_DIFFERENCE", types=(INT8,))
def squared_difference(node: Node) -> Call:
    left, right, output = grids(node, 0, 1)
    unit, extra_bits = 2 * float(max(left.scale, right.scale)), 7
    factor = multiplier(unit * unit / (4**extra_bits * float(output.scale)))

    def run(a: Array, b: Array) -> Array:
        a, b = _on_scale(a, left, unit, extra_bits), _on_scale(b, right, unit, extra_bits)
        a, b = jnp.broadcast_arrays(a, b)
        return output.store(rescale((a - b) * (a - b), factor))

    return integer_call(node, run)


@exact(*COMPARISONS, types=BYTES)
def compare(node: Node) -> Call:
    """The references round both sides to 1/256, so values closer than that may count as equal."""
    if len(node.inputs) != 2:
        raise NoIntegerForm
    left, right = map(grid, node.inputs)
    if left.type not in BYTES or right.type not in BYTES:
        raise NoIntegerForm

    def run(a: Array, b: Array) -> Array:
        a, b = wide(_on_scale(a, left, 1, 8)), wide(_on_scale(b, right, 1, 8))
        return COMPARISONS[node.operator.kind](*jnp.broadcast_arrays(a, b))

    return integer_call(node, run)


@exact("PRELU")
def prelu(node: Node) -> Call:
    source, output = grids(node, 0)
    alpha = node.inputs[1] if len(node.inputs) == 2 else None
    if alpha is None or not is_real(alpha) or (alpha.quantization and alpha.quantization.details_type):
        raise NoIntegerForm
    scales, zero_points = table(alpha, len(alpha.shape))
    precision = np.float64 if output.type is INT16 else np.float32
    above = multiplier(source.scale / output.scale)
    below = multiplier((source.scale * scales).astype(precision) / precision(output.scale))

    def run(x: Array, slopes: Array, zero: Array, *factor: Array) -> Array:
        x, slopes, zero, *parts = jnp.broadcast_arrays(source.centred(x), slopes, zero, *factor)
        negative = rescale(wide(x) * (wide(slopes) - zero), Multiplier(*parts))
        return output.store(jnp.where(x >= 0, wide(rescale(x, above)), negative))

    return integer_call(node, run, dict(enumerate((zero_points, *below), 2)))
