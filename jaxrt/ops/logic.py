"""Comparisons, Boolean operators and selection."""

import jax.numpy as jnp
from jax import Array

from .core.registry import operator


@operator("EQUAL")
def equal(a: Array, b: Array) -> Array:
    return a == b


@operator("NOT_EQUAL")
def not_equal(a: Array, b: Array) -> Array:
    return a != b


@operator("LESS")
def less(a: Array, b: Array) -> Array:
    return a < b


@operator("LESS_EQUAL")
def less_equal(a: Array, b: Array) -> Array:
    return a <= b


@operator("GREATER")
def greater(a: Array, b: Array) -> Array:
    return a > b


@operator("GREATER_EQUAL")
def greater_equal(a: Array, b: Array) -> Array:
    return a >= b


@operator("LOGICAL_AND")
def logical_and(a: Array, b: Array) -> Array:
    return jnp.logical_and(a, b)


@operator("LOGICAL_OR")
def logical_or(a: Array, b: Array) -> Array:
    return jnp.logical_or(a, b)


@operator("SELECT")
def select(condition: Array, a: Array, b: Array) -> Array:
    """A vector of conditions chooses along the first axis, where broadcasting would take the last."""
    if a.size == b.size == condition.size == 1:
        return jnp.where(condition.reshape(()), a, b)
    if a.shape != b.shape or (condition.size != 1 and condition.shape not in (a.shape, a.shape[:1])):
        raise ValueError(
            "it does not broadcast, except that its condition may be a scalar or one for each row"
        )
    if condition.size == 1:
        condition = condition.reshape(())
    elif condition.ndim == 1:
        condition = jnp.expand_dims(condition, range(1, a.ndim))
    return jnp.where(condition, a, b)


@operator("SELECT_V2")
def select_v2(condition: Array, a: Array, b: Array) -> Array:
    return jnp.where(condition, a, b)
