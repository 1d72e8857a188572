"""Reductions over the rows that share a segment id."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.checks import check_size
from .core.operands import as_indices, one_size, sizes
from .core.registry import Require, operator
from .reductions import limits, without_nan


@operator("SEGMENT_SUM", host=(1,))
def segment_sum(x: Array, ids: np.ndarray, *, require: Require) -> Array:
    listed = sizes(ids)
    if listed != sorted(listed):
        raise ValueError("its segment ids are not sorted")
    return _combine("add", 0, x, ids, max(listed, default=-1) + 1, require)


@operator("UNSORTED_SEGMENT_SUM", host=(2,))
def unsorted_segment_sum(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    return _combine("add", 0, x, ids, one_size(count), require)


@operator("UNSORTED_SEGMENT_PROD", host=(2,))
def unsorted_segment_prod(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    # A scatter would do, but JAX cannot differentiate one that multiplies into a place twice.
    check_size((one_size(count), *x.shape), x.dtype, "its table of factors")
    segments = jnp.arange(one_size(count), dtype=np.int32)
    rows = _checked(ids, x, segments.size, require).reshape(-1, *[1] * (x.ndim - ids.ndim))
    belongs = segments.reshape(-1, *[1] * rows.ndim) == rows
    return jnp.where(belongs, x.reshape(ids.size, *x.shape[ids.ndim :]), 1).prod(1, x.dtype)


@operator("UNSORTED_SEGMENT_MAX", host=(2,))
def unsorted_segment_max(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    lowest = limits(x.dtype)[0]
    return _combine("max", lowest, without_nan(x, lowest), ids, one_size(count), require)


@operator("UNSORTED_SEGMENT_MIN", host=(2,))
def unsorted_segment_min(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    highest = limits(x.dtype)[1]
    return _combine("min", highest, without_nan(x, highest), ids, one_size(count), require)


def _combine(method: str, empty: Any, x: Array, ids: Any, count: int, require: Require) -> Array:
    places = jnp.full((count, *x.shape[ids.ndim :]), empty, x.dtype).at[_checked(ids, x, count, require)]
    return getattr(places, method)(x, mode="drop", wrap_negative_indices=False)


def _checked(ids: Any, x: Array, count: int, require: Require) -> Array:
    """A negative id is allowed: its row belongs to no segment."""
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError("the shape of its segment ids must begin the shape of its data")
    ids = as_indices(ids)
    require(ids < count, f"a segment id is not below the number of segments, {count}")
    return ids
