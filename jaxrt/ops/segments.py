"""Reductions over the rows that share a segment id."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .operands import as_indices, one_size, sizes
from .reductions import limits, without_nan
from .registry import Require, operator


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
    return _combine("multiply", 1, x, ids, one_size(count), require)


@operator("UNSORTED_SEGMENT_MAX", host=(2,))
def unsorted_segment_max(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    lowest = limits(x.dtype)[0]
    return _combine("max", lowest, without_nan(x, lowest), ids, one_size(count), require)


@operator("UNSORTED_SEGMENT_MIN", host=(2,))
def unsorted_segment_min(x: Array, ids: Array, count: np.ndarray, *, require: Require) -> Array:
    highest = limits(x.dtype)[1]
    return _combine("min", highest, without_nan(x, highest), ids, one_size(count), require)


def _combine(method: str, empty: Any, x: Array, ids: Any, count: int, require: Require) -> Array:
    """Rows with a negative id belong to no segment."""
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError("the shape of its segment ids must begin the shape of its data")
    ids = as_indices(ids)
    require(ids < count, f"a segment id is not below the number of segments, {count}")
    segments = jnp.full((count, *x.shape[ids.ndim :]), empty, x.dtype)
    return getattr(segments.at[ids], method)(x, mode="drop", wrap_negative_indices=False)
