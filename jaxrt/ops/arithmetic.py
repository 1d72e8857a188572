"""Elementwise operators of two operands, with NumPy's broadcasting."""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from .core.derivatives import flat_where_singular
from .core.registry import Require, operator
from .core.rounding import exact_quotient


@operator("ADD", "CUSTOM:AddV2", weights=(0, 1))
def add(a: Array, b: Array) -> Array:
    return a + b


@operator("ADD_N")
def add_n(*terms: Array) -> Array:
    if len({term.shape for term in terms}) > 1:
        raise ValueError("its inputs must have one shape")
    return reduce(jnp.add, terms)


@operator("SUB", weights=(0, 1))
def sub(a: Array, b: Array) -> Array:
    return a - b


@operator("MUL", weights=(0, 1))
def mul(a: Array, b: Array) -> Array:
    return guard_product(a * b)


def guard_product(x: Array) -> Array:
    """`x`, in a form that the compiler does not take for a product.

    Where the factors of a 64-bit product fit 16 bits, and its upper bits are narrowed to 16, the LLVM in
    jaxlib 0.10 loses the sign (x86's combinePMULH). It cannot tell that n * (n + 1) is even.
    """
    if x.dtype != jnp.int64:
        return x
    n = lax.population_count(x)
    return x - (n * (n + 1) & 1)  # a borrow may reach every bit, where a sum with an even x reaches one


@operator("DIV", weights=(0, 1))
def div(a: Array, b: Array, *, require: Require) -> Array:
    if not _is_integer(a):
        return flat_where_singular(exact_quotient)(a, b)
    require(b != 0, "division by zero")
    return lax.div(*jnp.broadcast_arrays(a, b))


@operator("FLOOR_DIV")
def floor_div(a: Array, b: Array, *, require: Require) -> Array:
    require(b != 0, "division by zero")
    if _is_integer(a):
        return a // b
    # The reference divides in double, so a quotient just below a whole number must not round up to it.
    whole = jnp.floor(exact_quotient(a, b))
    exact = lax.stop_gradient(a // b)
    return jnp.where(jnp.isfinite(b) & (exact < whole), exact, whole)


@operator("FLOOR_MOD")
def floor_mod(a: Array, b: Array, *, require: Require) -> Array:
    if _is_integer(a):
        require(b != 0, "division by zero")
    return a % b


@operator("POW")
def power(base: Array, exponent: Array, *, require: Require) -> Array:
    if _is_integer(base):
        require(exponent >= 0, "an integer is raised to a negative power")
    return guard_product(flat_where_singular(jnp.power)(base, exponent))


@operator("SQUARED_DIFFERENCE")
def squared_difference(a: Array, b: Array) -> Array:
    return jnp.square(a - b)


@operator("MAXIMUM")
def maximum(a: Array, b: Array) -> Array:
    return jnp.maximum(a, b)


@operator("MINIMUM")
def minimum(a: Array, b: Array) -> Array:
    return jnp.minimum(a, b)


@operator("ATAN2")
def atan2(y: Array, x: Array) -> Array:
    return flat_where_singular(jnp.arctan2)(y, x)


@operator("BITWISE_XOR")
def bitwise_xor(a: Array, b: Array) -> Array:
    return a ^ b


@operator("RIGHT_SHIFT")
def right_shift(x: Array, count: Array) -> Array:
    return x >> jnp.clip(count, 0, 8 * x.dtype.itemsize - 1)


def _is_integer(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)
