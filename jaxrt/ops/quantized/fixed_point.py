"""Fixed-point multiplication with gemmlowp's rounding, on NumPy or traced arrays.

Where the references' 32-bit integers would wrap, these functions go on in 64 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .reuse import reused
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


class Rescaling(NamedTuple):
    """A multiplier with its roundings worked out: (x * factor + offset) >> count."""

    factor: Any
    count: Any
    offset: Any
    negative_offset: Any = None  # for x < 0, if that differs


def rounding_twice(by: Multiplier) -> Rescaling:
    """For int32 values. The product's ties go upward, and then the shift's away from zero."""
    count = 31 - wide(by.exponent)
    half, shifts = (1 << count) >> 1, count > 31
    below = half - shifts * 2**30 if np.any(shifts) else None
    return Rescaling(wide(by.significand), count, half + shifts * 2**30, below)


def rounding_coarsely(by: Multiplier) -> Rescaling:
    """The references' form for 64-bit sums: 15 bits of the multiplier, and one rounding with ties upward."""
    significand = ((wide(by.significand) + (1 << 15)) >> 16).clip(max=0x7FFF)
    count = (15 - wide(by.exponent)).clip(min=1)
    return Rescaling(significand, count, 1 << count - 1)


@reused
def apply_rescaling(x: Any, by: Rescaling) -> Any:
    offset = by.offset
    if by.negative_offset is not None:
        offset = array_library(x).where(x < 0, by.negative_offset, offset)
    return ((wide(x) if x.dtype == np.int32 else saturate(x, 49)) * by.factor + offset) >> by.count


def rescale(x: Any, by: Multiplier) -> Any:
    """x * by as int64, rounded twice: once in the product, once in the shift."""
    if array_library(*by) is jnp:
        return _rescale_any(x, by)
    return apply_rescaling(x, rounding_twice(by)) if x.dtype == np.int32 else _rescale_by_constant(x, by)


def _rescale_any(x: Any, by: Multiplier) -> Any:
    xp = array_library(x, *by)
    exponent = wide(by.exponent)
    # A value that grows from past 2 ** 31 saturates any output.
    x = xp.where(exponent > 0, saturate(wide(x), 32), wide(x)) << exponent.clip(0, 31)
    product = (x >> 31) * wide(by.significand) + high_product(x & 2**31 - 1, by.significand)
    return shift_right(product, (-exponent).clip(0, 62))


_rescale_by_constant = reused(_rescale_any)


def rescale_coarsely(x: Any, by: Multiplier) -> Any:
    return apply_rescaling(x, rounding_coarsely(by))


def as_integers(x: jax.Array, dtype: Any) -> jax.Array:
    """Whole numbers below 2 ** 51, which `dtype` must hold.

    A plain conversion saturates, so LLVM converts one value at a time. Adding a constant instead moves the
    integer into the lowest bits of the significand.
    """
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(dtype)
    is_short = x.dtype == np.float32 and np.dtype(dtype).itemsize <= 2
    shift = np.float32(1.5 * 2**23) if is_short else np.float64(1.5 * 2**52)
    bits: Any = shift.view(np.int32 if is_short else np.int64)
    return (lax.bitcast_convert_type(x.astype(shift.dtype) + shift, bits.dtype) - bits).astype(dtype)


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
