"""Operators that reorder, join, split or repeat values."""

from itertools import accumulate

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from .core.node import Node
from .core.operands import as_indices, axis_set, integers, one_axis, sizes
from .core.registry import Require, operator


@operator("TRANSPOSE", host=(1,))
def transpose(x: Array, permutation: np.ndarray) -> Array:
    return jnp.transpose(x, integers(permutation))


@operator("CONCATENATION")
def concatenation(*parts: Array, axis: int = 0) -> Array:
    parts = tuple(jnp.atleast_1d(part) for part in parts)
    if len(parts) > 1 and axis in (-1, parts[0].ndim - 1):
        # XLA would turn a constant part into padding of the last axis, which it can get wrong: see PAD.
        # It does so with any two parts that are left once the others prove empty or are sliced off.
        parts = tuple(map(lax.optimization_barrier, parts))
    return jnp.concatenate(parts, axis)


@operator("PACK")
def pack(*parts: Array, axis: int = 0) -> Array:
    return jnp.stack(parts, axis)


@operator("UNPACK")
def unpack(x: Array, *, axis: int = 0, node: Node) -> tuple[Array, ...]:
    _check_parts(x.shape[one_axis(axis, x.ndim)], node)
    return jnp.unstack(x, axis=axis)


@operator("SPLIT", host=(0,))
def split(axis: np.ndarray, x: Array, *, num_splits: int = 0, node: Node) -> list[Array]:
    _check_parts(num_splits, node)
    return jnp.split(x, num_splits, one_axis(axis, x.ndim))


def _check_parts(count: int, node: Node) -> None:
    """Before they are traced one by one, which a damaged count would make endless."""
    if count != len(node.outputs):
        raise ModelError(f"it lists {len(node.outputs)} outputs, but computes {count}")


@operator("SPLIT_V", "CUSTOM:SplitV", host=(1, 2))
def split_v(x: Array, size_splits: np.ndarray, axis: np.ndarray) -> list[Array]:
    along, lengths = one_axis(axis, x.ndim), integers(size_splits)
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[along] - (sum(lengths) + 1)
    if min(lengths) < 0 or sum(lengths) != x.shape[along]:
        raise ValueError(f"sizes {integers(size_splits)} do not add up to {x.shape[along]}")
    return jnp.split(x, list(accumulate(lengths[:-1])), along)


@operator("TILE", host=(1,))
def tile(x: Array, multiples: np.ndarray) -> Array:
    if multiples.size != x.ndim:
        raise ValueError(f"it has {multiples.size} multiples for {x.ndim} axes")
    return jnp.tile(x, sizes(multiples))


@operator("REVERSE_V2", host=(1,))
def reverse(x: Array, axes: np.ndarray) -> Array:
    return lax.rev(x, axis_set(axes, x.ndim))


@operator("REVERSE_SEQUENCE")
def reverse_sequence(
    x: Array, lengths: Array, *, seq_dim: int = 0, batch_dim: int = 0, require: Require
) -> Array:
    rows = jnp.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    count, longest = rows.shape[:2]
    lengths = as_indices(lengths).reshape(count, 1)
    require((lengths >= 0) & (lengths <= longest), f"a length is outside the range 0 to {longest}")
    steps = np.arange(longest, dtype=np.int32)
    sources = jnp.where(steps < lengths, lengths - 1 - steps, steps)
    reversed_rows = rows[np.arange(count, dtype=np.int32)[:, None], sources]
    return jnp.moveaxis(reversed_rows, (0, 1), (batch_dim, seq_dim))
