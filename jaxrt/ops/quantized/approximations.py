"""The fixed-point approximations of exp, 1/x, 1/sqrt(x), log, sigmoid and tanh that the references use.

Values are int64 arrays that hold numbers of `bits` bits. Qn has n integer bits beside its sign, so a
`high_product` of a Qm and a Qn is a Q(m+n). Every rounding is part of the definition.
"""

import math
from typing import Any

import numpy as np

from .fixed_point import (
    Multiplier,
    array_library,
    bit_length,
    high_product,
    saturate,
    shift_left,
    shift_right,
    wide,
)

_ONE = 2**31 - 1
_SQRT_HALF = 0.5**0.5


def _constant(real: float, integer_bits: int = 0, bits: int = 32) -> int:
    return int(shift_right(np.int64(round(real * 2 ** (31 - integer_bits))), 32 - bits))


def exp_of_negative(x: np.ndarray, integer_bits: int, bits: int = 32) -> np.ndarray:
    """As a Q0: a Taylor series for the last quarter, times a factor for each higher bit."""
    point = bits - 1 - integer_bits
    quarter = 1 << point - 2
    last = (x & quarter - 1) - quarter

    def times(a: Any, b: Any) -> Any:
        return high_product(a, b, bits)

    t = shift_left(last, integer_bits, bits) + (1 << bits - 4)  # the series is centred on -1/8
    square = times(t, t)
    higher = shift_right(times(square, square), 2) + times(square, t)
    series = t + shift_right(times(higher, _constant(1 / 3, bits=bits)) + square, 1)
    centre = _constant(math.exp(-1 / 8), bits=bits)
    result = saturate(centre + times(centre, series), bits)
    for power in range(-2, min(integer_bits, 5)):
        factor = _constant(math.exp(-(2.0**power)), bits=bits)
        result = np.where(last - x & 1 << point + power, times(result, factor), result)
    return np.select([x == 0, x < -32 << point], [(1 << bits - 1) - 1, 0], result)


def _two_over_one_plus(x: Any, bits: int) -> Any:
    """From a Q0 in [0, 1) to a Q2, by three steps of Newton's method."""
    half = (x + (1 << bits - 1)) >> 1
    guess = _constant(48 / 17, 2, bits) + high_product(half, _constant(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = (1 << bits - 3) - high_product(half, guess, bits)
        guess = guess + shift_left(high_product(guess, error, bits), 2, bits)
    return guess


def _one_over_one_plus(x: Any, bits: int = 32) -> Any:
    return shift_left(_two_over_one_plus(x, bits), 1, bits)


def reciprocal(x: Any) -> Multiplier:
    """1 / x for positive integers."""
    length = bit_length(x)
    leading = wide(x) << (32 - length).clip(min=0) >> (length - 32).clip(min=0)
    return Multiplier(_one_over_one_plus(leading - 2**31), 1 - length)


def inverse_root(x: Any) -> Multiplier:
    """1 / sqrt(x) for integers, by five steps of Newton's method. Zero counts as one."""
    xp = array_library(x)
    pairs = (bit_length(x) - 28) >> 1  # shifting by these brings x into [2 ** 27, 2 ** 29)
    half = shift_right(wide(x) << (-2 * pairs).clip(min=0) >> (2 * pairs).clip(min=0) >> 1, 1)
    guess = xp.full_like(half, _constant(1, 3))
    for _ in range(5):
        cube = shift_left(high_product(high_product(guess, guess), guess), 6)
        guess = shift_left(high_product(_constant(1.5, 3), guess) - high_product(half, cube), 3)
    root, exponent = high_product(guess, _constant(_SQRT_HALF)), -11 - pairs
    return Multiplier(
        xp.where(x > 1, root << exponent.clip(min=0), _ONE), xp.where(x > 1, exponent.clip(max=0), 0)
    )


def log_from_one(x: Any) -> Any:
    """The logarithm of a Q12 that is at least 1, as a Q5: a power of sqrt(2), and a rational function."""
    xp, root = array_library(x), 2**0.25
    excess = (bit_length(x) - 31).clip(min=0)
    x = wide(x) >> excess
    room, room_below = 31 - bit_length(x), 31 - bit_length(high_product(x, _constant(_SQRT_HALF)))
    rest = xp.minimum(
        shift_left(high_product(x << room, _constant(_SQRT_HALF)), 1), shift_left(x, room_below)
    )
    quarters = xp.maximum(4 * (11 - room) + 1, 4 * (12 - room_below) - 1) + 4 * excess

    mean, gap = (rest + _constant(1 / root) + 1) >> 1, 2 * (rest - _constant(1 / root))
    square = high_product(gap, gap)
    above = high_product(gap, rest) + high_product(high_product(gap, square), _constant(11 / 240 * root))
    slope = _constant(2 / root - root) + gap + high_product(_constant(root / 20), square)
    below = high_product(mean, slope) + high_product(_constant(root / 4), gap)
    whole = high_product(quarters << 23, _constant(math.log(2)))
    return shift_left(whole + high_product(shift_right(above, 6), _one_over_one_plus(below)), 1)


def sigmoid_16(x: np.ndarray, integer_bits: int) -> np.ndarray:
    """From 16 bits to a 16-bit Q0."""
    upper = _one_over_one_plus(exp_of_negative(-abs(x), integer_bits, 16), 16)
    return np.select([x > 0, x < 0], [upper, 2**15 - 1 - upper], 2**14)


def tanh_16(x: np.ndarray, integer_bits: int) -> np.ndarray:
    """From 16 bits to a 16-bit Q0."""
    doubled = _two_over_one_plus(exp_of_negative(-abs(x), integer_bits + 1, 16), 16)
    return np.sign(x) * shift_left(doubled - 2**13, 2, 16)
