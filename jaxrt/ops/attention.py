"""Circle's transformer operators."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import softmax

from ..errors import ModelError
from .core.registry import Require, operator
from .linear import project


@operator("ROPE")
def rope(x: Array, sin: Array, cos: Array, *, mode: str = "GPT_NEOX") -> Array:
    """The tables broadcast against `x`. GPT_NEOX pairs the last axis's halves, GPT_J its neighbours."""
    if x.shape[-1] % 2 or {sin.shape[-1], cos.shape[-1]} != {x.shape[-1]}:
        found = [x.shape[-1], sin.shape[-1], cos.shape[-1]]
        raise ModelError(f"its input and tables end in dimensions {found}, expected one even number")
    if mode == "GPT_NEOX":
        first, second = jnp.split(x, 2, -1)
        turned = jnp.concatenate([-second, first], -1)
    elif mode == "GPT_J":
        turned = jnp.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    else:
        raise ModelError(f"its mode is {mode}, expected GPT_NEOX or GPT_J")
    return x * jnp.broadcast_to(cos, x.shape) + turned * jnp.broadcast_to(sin, x.shape)


@operator("ATTENTION", weights=(1, 2, 3, 4), mutates=(8, 9))
def attention(
    x: Array,
    query_weights: Array,
    key_weights: Array,
    value_weights: Array,
    output_weights: Array,
    cos: Array,
    sin: Array,
    mask: Array | None,
    keys: Array,
    values: Array,
    position: Array,
    *,
    require: Require,
) -> tuple[Array, Array, Array]:
    """One decoding step. The caches are [batch, slots, heads, depth]; a short mask hides the rest."""
    batch, slots, heads, depth = keys.shape
    if x.shape != (batch, 1, heads * depth):
        expected = [batch, 1, heads * depth]
        raise ModelError(f"its input has shape {list(x.shape)}, but its caches call for {expected}")
    seen = slots if mask is None else min(slots, mask.shape[-1])
    position = position.reshape(())
    require((position >= 0) & (position < seen), f"the position must be from 0 to {seen - 1}")

    def by_head(weights: Array) -> Array:
        return project(x, weights).reshape(batch, 1, heads, depth)

    tables = sin.reshape(-1, 1, 1, depth), cos.reshape(-1, 1, 1, depth)
    query = rope(by_head(query_weights), *tables)[:, 0]
    keys = lax.dynamic_update_slice_in_dim(keys, rope(by_head(key_weights), *tables), position, 1)
    values = lax.dynamic_update_slice_in_dim(values, by_head(value_weights), position, 1)

    if mask is None:
        mask = jnp.where(jnp.arange(seen, dtype=position.dtype) <= position, 0, -jnp.inf).astype(x.dtype)
    scores = jnp.einsum("bhd,bshd->bhs", query, keys[:, :seen]) / math.sqrt(depth)
    shares = softmax(scores + mask[..., :seen].reshape(-1, 1, seen))
    mixed = jnp.einsum("bhs,bshd->bhd", shares, values[:, :seen])
    return project(mixed.reshape(x.shape), output_weights), keys, values
