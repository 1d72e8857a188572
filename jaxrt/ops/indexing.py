"""Gathers and scatters.

An index out of range is refused. Until that can be raised it is never clamped or wrapped: a gather of
floats gives NaN for it, and a scatter drops it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.checks import check_size
from .core.operands import as_indices, indices_below, one_axis, one_size, sizes
from .core.registry import Require, operator


@operator("GATHER", weights=(0,))
def gather(table: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0, require: Require) -> Array:
    axis = one_axis(axis, table.ndim)
    shared = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    if not 0 <= shared <= min(axis, indices.ndim):
        raise ValueError(f"batch_dims {batch_dims} does not fit axis {axis} and the rank of the indices")

    def take(table: Array, indices: Array) -> Array:
        return _read(table, (*[slice(None)] * (axis - shared), indices))

    for _ in range(shared):
        take = jax.vmap(take)
    return take(table, indices_below(table.shape[axis], indices, require))


@operator("EMBEDDING_LOOKUP", weights=(1,))
def embedding_lookup(indices: Array, table: Array, *, require: Require) -> Array:
    return gather(table, indices, require=require)


@operator("GATHER_ND")
def gather_nd(table: Array, indices: Array, *, require: Require) -> Array:
    if indices.shape[-1] == 0:
        return jnp.broadcast_to(table, indices.shape[:-1] + table.shape)
    return _read(table, _coordinates(indices, table.shape, require))


@operator("SCATTER_ND", host=(2,))
def scatter_nd(indices: Array, updates: Array, shape: np.ndarray, *, require: Require) -> Array:
    """Updates of one place add up."""
    zeros = jnp.zeros(sizes(shape), updates.dtype)
    expected = indices.shape[:-1] + zeros.shape[indices.shape[-1] :]
    if updates.shape != expected:
        raise ValueError(f"its updates have shape {list(updates.shape)}, expected {list(expected)}")
    places = zeros.at[_coordinates(indices, zeros.shape, require)]
    combine = places.max if updates.dtype == bool else places.add
    return combine(updates, mode="drop", wrap_negative_indices=False)


@operator("SPARSE_TO_DENSE", host=(1,))
def sparse_to_dense(
    indices: Array, shape: np.ndarray, values: Array, default: Array, *, require: Require
) -> Array:
    """Of several values for one place the last stays, which XLA's own scatter does not promise."""
    dense = sizes(shape)
    count = math.prod(indices.shape[:1])
    if values.shape not in ((), (count,)):
        raise ValueError(f"it has {count} indices, so its values must be a scalar or as many")
    places = _coordinates(indices.reshape(count, len(dense)), dense, require)
    numbers = np.arange(1, count + 1, dtype=np.int32)
    chosen = jnp.zeros(dense, np.int32).at[places].max(numbers, mode="drop", wrap_negative_indices=False)
    return jnp.concatenate([default.reshape(1), jnp.broadcast_to(values, (count,))])[chosen]


@operator("ONE_HOT", host=(1,))
def one_hot(indices: Array, depth: np.ndarray, on: Array, off: Array, *, axis: int = 0) -> Array:
    """By definition, an index out of range turns nothing on."""
    check_size((*indices.shape, one_size(depth)), np.int32, "its result")
    hot = as_indices(indices)[..., None] == jnp.arange(one_size(depth), dtype=np.int32)
    return jnp.where(jnp.moveaxis(hot, -1, axis), on.reshape(()), off.reshape(()))


def _coordinates(indices: Array, shape: Sequence[int], require: Require) -> tuple[Array, ...]:
    """An array of indices for each leading axis of `shape`, from the last axis of `indices`."""
    depth = indices.shape[-1]
    if depth > len(shape):
        raise ValueError(f"its indices name {depth} axes of {len(shape)}")
    return tuple(indices_below(shape[axis], indices[..., axis], require) for axis in range(depth))


def _read(table: Array, index: tuple[Array | slice, ...]) -> Array:
    return table.at[index].get(mode="fill", wrap_negative_indices=False)
