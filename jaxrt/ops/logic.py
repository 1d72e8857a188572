"""Comparisons, Boolean operators and selection."""

from operator import eq, ge, gt, le, lt, ne

import jax.numpy as jnp
from jax import Array

from .core.registry import operator

COMPARISONS = {"EQUAL": eq, "NOT_EQUAL": ne, "LESS": lt, "LESS_EQUAL": le, "GREATER": gt, "GREATER_EQUAL": ge}
for _label, _compare in COMPARISONS.items():
    operator(_label)(_compare)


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
