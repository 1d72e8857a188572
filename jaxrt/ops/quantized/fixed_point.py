"""Fixed-point multiplication with gemmlowp's rounding, on NumPy or traced arrays.

Where the references' 32-bit integers would wrap, these functions go on in 64 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .values import round_away


class Multiplier(NamedTuple):
    """significand * 2 ** (exponent - 31), for one tensor or for each channel."""

    significand: Any
    exponent: Any


def multiplier(real: Any) -> Multiplier:
    """The nearest with 31 significant bits. Below 2 ** -32 it is zero."""
    fraction, exponent = np.frexp(np.asarray(real, np.float64).clip(max=2.0**30 * 1.5))
    significand = round_away(np.ldexp(fraction, 31))
    carried = significand == 2**31
    significand, exponent = np.where(carried, 2**30, significand), exponent + carried
    kept = exponent >= -31
    return Multiplier(np.asarray(significand * kept, np.int32), np.asarray(exponent * kept, np.int32))


def array_library(*values: Any) -> Any:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def wide(x: Any) -> Any:
    return array_library(x).asarray(x).astype(np.int64)


def high_product(a: Any, b: Any, bits: int = 32) -> Any:
    """a * b / 2 ** (bits - 1) with ties upward: the product of two fractions of `bits` bits."""
    return (wide(a) * wide(b) + (1 << bits - 2)) >> bits - 1


def shift_right(x: Any, count: Any) -> Any:
    """x / 2 ** count with ties away from zero, in the type of `x`, whose lowest value it must not hold.

    The sign goes in before the shift, since LLVM may shift a bare product wrongly: see `guard_product`.
    """
    count = array_library(count).asarray(count).astype(x.dtype)
    mask = ~(-1 << count)
    x = x - ((x < 0).astype(x.dtype) & mask)
    return (x >> count) + ((x & mask) > mask >> 1).astype(x.dtype)


def saturate(x: Any, bits: int) -> Any:
    return x.clip(-(1 << bits - 1), (1 << bits - 1) - 1)


def shift_left(x: Any, count: Any, bits: int = 32) -> Any:
    """x * 2 ** count, saturating."""
    return saturate(wide(x) << count, bits)


def rescale(x: Any, by: Multiplier) -> Any:
    """x * by, rounded twice: once in the product, once in the shift."""
    if x.dtype == np.int32 and array_library(by.exponent) is np and np.all(by.exponent <= 0):
        return scale_down(x, by)
    xp = array_library(x, *by)
    exponent = wide(by.exponent)
    # A value that grows from past 2 ** 31 saturates any output.
    x = xp.where(exponent > 0, saturate(wide(x), 32), wide(x)) << exponent.clip(0, 31)
    product = (x >> 31) * wide(by.significand) + high_product(x & 2**31 - 1, by.significand)
    return shift_right(product, (-exponent).clip(0, 62))


def scale_down(x: Any, by: Multiplier) -> Any:
    """`rescale` at its fastest, for int32 values and multipliers below one."""
    return shift_right(high_product(x, by.significand).astype(np.int32), -by.exponent)


def rescale_coarsely(x: Any, by: Multiplier) -> Any:
    """The references' form for 64-bit sums: 15 bits of the multiplier, and one rounding with ties upward."""
    significand = ((wide(by.significand) + (1 << 15)) >> 16).clip(max=0x7FFF)
    count = (15 - wide(by.exponent)).clip(min=1)
    return (saturate(wide(x), 49) * significand + (1 << count - 1)) >> count


def divide_rounding(x: Any, count: Any) -> Any:
    """x / count with ties away from zero."""
    return array_library(x).sign(x) * ((abs(x) + count // 2) // count)


def bit_length(x: Any) -> Any:
    """Of integers that are not negative."""
    return 64 - lax.clz(wide(x)) if array_library(x) is jnp else wide(np.frexp(x)[1])


def single(x: Any) -> jax.Array:
    """A float64 rounded to single precision.

    Where a reference works in float32, each step is taken in float64 and rounded here: the result is
    the same, and XLA can neither fuse two steps into one rounding nor approximate a division.
    """
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
