"""Operators that normalize along the last axis."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..core.binding import Call
from ..core.node import Node
from .approximations import exp_of_negative, inverse_root, log_from_one, reciprocal
from .fixed_point import (
    Multiplier,
    bit_length,
    high_product,
    multiplier,
    rescale,
    saturate,
    shift_right,
    single,
    wide,
)
from .grid import Grid, grid, grids
from .pointwise import in_float32, look_up
from .registry import BYTES, INT8, INT16, UINT8, NoIntegerForm, exact, integer_call
from .values import round_away

_GAPS = np.arange(256)


def _below_peak(x: Array) -> Array:
    """How many steps each value lies below the greatest of its row: an index into `_GAPS`."""
    return x.max(-1, keepdims=True).astype(np.int32) - x.astype(np.int32)


def _exponents(source: Grid, beta: float) -> tuple[Multiplier, int, np.ndarray, np.ndarray]:
    """The multiplier to Q5, the widest gap that fits one, and for each gap that Q5 and its exp as a Q0."""
    real = min(beta * float(source.scale) * 2**26, 2**31 - 1)
    if not real > 1:
        raise NoIntegerForm
    factor = multiplier(real)
    widest = 31 << 26 >> int(factor.exponent)
    logits = rescale(-_GAPS.clip(max=widest), factor)
    return factor, widest, logits, np.where(widest >= _GAPS, exp_of_negative(logits, 5), 0)


def _sum_of_exps(exps: np.ndarray, gaps: Array) -> Array:
    """As a Q12."""
    return look_up(shift_right(exps, 12), gaps).sum(-1, keepdims=True)


@exact("SOFTMAX", types=(INT8,))
def softmax(node: Node) -> Call:
    source, output = grid(node.inputs[0]), grid(node.outputs[0])
    bits = 16 if output.type is INT16 else 8
    if not output.matches(2.0**-bits, output.low, tolerance=1e-3):
        raise NoIntegerForm
    *_, exps = _exponents(source, node.operator.options.get("beta", 0))

    def run(x: Array) -> Array:
        gaps = _below_peak(x)
        inverse = reciprocal(_sum_of_exps(exps, gaps))
        share = high_product(inverse.significand, look_up(exps, gaps))
        return output.store(shift_right(share, 12 - bits - inverse.exponent))

    return integer_call(node, run)


@exact("SOFTMAX", types=(INT16,))
def int16_softmax(node: Node) -> Call:
    """LiteRT's, known by its output's scale. A gap of more than 10 counts as 10, so no share is quite 0."""
    source, output = grids(node, 0)
    beta = np.float32(node.operator.options.get("beta", 0))
    if not output.matches(2.0**-15, 0) or source.zero_point or not beta > 0:
        raise NoIntegerForm
    factor = multiplier(float(source.scale) * float(beta) / (10 / 65535))
    exp, inverse = _interpolated(np.exp, -10, 0), _interpolated(lambda x: 1 / (1 + x), 0, 1)

    def run(x: Array) -> Array:
        exps = exp(rescale(-_below_peak(x), factor) + 32767)
        total = exps.sum(-1, keepdims=True)
        shift = bit_length(total)
        share = inverse((((total << 31 - shift) + 2**13) >> 14) - 3 * 2**15)
        return output.store(((exps * share + (1 << shift - 2)) >> shift - 1).clip(min=0))

    return integer_call(node, run)


def _interpolated(function: Callable[[Any], Any], low: float, high: float) -> Callable[[Array], Array]:
    """As a Q0 of 16 bits, for int16 spread over an interval: 512 lines, each moved to halve its error."""
    points = function(np.linspace(low, high, 1025)) * 2**15
    ends = round_away(points[::2])
    errors = round_away((points[2::2] + ends[:-1]) / 2) - round_away(points[1::2])
    entries = saturate(wide(ends - np.append(round_away(errors / 2), 0)), 16)

    def interpolate(x: Array) -> Array:
        x = saturate(wide(x), 16) + 2**15
        below, above = look_up(entries, x >> 7), look_up(entries, (x >> 7) + 1)
        return below + (((above - below) * (x & 127) + 64) >> 7)

    return interpolate


@exact("LOG_SOFTMAX", types=(INT8,))
def log_softmax(node: Node) -> Call:
    source, output = grids(node, 0)
    if not output.matches(1 / 16, 127):
        raise NoIntegerForm
    factor, widest, logits, exps = _exponents(source, 1)
    back = multiplier(2 ** (31 - int(factor.exponent)) / int(factor.significand))

    def run(x: Array) -> Array:
        gaps = _below_peak(x)
        log_sum = log_from_one(_sum_of_exps(exps, gaps))
        too_wide = jnp.minimum(widest + 1, -rescale(log_sum - 2**31, back))
        steps = shift_right(look_up(logits, gaps) - log_sum, 22)
        return output.store(jnp.where(wide(gaps) < too_wide, steps, -256))

    return integer_call(node, run)


@exact("SOFTMAX", "LOG_SOFTMAX", types=(UINT8,))
def softmax_in_float32(node: Node) -> Call:
    """ONE's kernels take exp from a float32 table, and add a row up from left to right."""
    source, output = grids(node, 0)
    is_log = node.operator.kind == "LOG_SOFTMAX"
    beta = np.float32(1 if is_log else node.operator.options.get("beta", 0))
    if not beta >= 0:
        raise NoIntegerForm
    table = in_float32(np.exp, -source.scale * beta * _GAPS.astype(np.float32))
    step, output_step = float(source.scale), float(output.scale)

    def run(x: Array) -> Array:
        exps = look_up(table, _below_peak(x))
        columns = jnp.moveaxis(exps, -1, 0)
        total, _ = lax.scan(lambda a, b: (a + b, None), jnp.zeros_like(columns[0]), columns)
        total, stored = total[..., None].astype(np.float64), x.astype(np.float64)
        if not is_log:
            share = single(exps.astype(np.float64) * single(1 / single(total * output_step)))
            return output.store(jnp.floor(single(share + 0.5)))
        peak = single(step * stored.max(-1, keepdims=True))
        offset = single(single(peak + single(jnp.log(total))) / output_step)
        return output.store(jnp.rint(single(single(float(source.scale / output.scale) * stored) - offset)))

    return integer_call(node, run)


@exact("L2_NORMALIZATION", types=BYTES)
def l2_normalization(node: Node) -> Call:
    source, output = grids(node, 0)
    fused = node.operator.options.get("fused_activation_function", "NONE")
    if fused != "NONE" or not output.matches(1 / 128, output.low + 128):
        raise NoIntegerForm

    def run(x: Array) -> Array:
        x = wide(source.centred(x))
        factor = inverse_root((x * x).sum(-1, keepdims=True))
        if source.type is UINT8:
            return output.store(rescale(x << 7, factor))
        return output.store(rescale(x, factor._replace(exponent=factor.exponent + 7)))

    return integer_call(node, run)
