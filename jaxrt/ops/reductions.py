"""Operators that combine or rank the values along axes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arithmetic import guard_product
from .core.operands import axis_set, one_axis, one_size
from .core.registry import operator


def reduced_axes(x: Array, axes: np.ndarray) -> tuple[int, ...]:
    """A scalar has nothing to reduce, whichever axes are named."""
    return axis_set(axes, x.ndim) if x.ndim else ()


@operator("SUM", host=(1,))
def reduce_sum(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    return jnp.sum(x, reduced_axes(x, axes), x.dtype, keepdims=keep_dims)


@operator("REDUCE_PROD", host=(1,))
def reduce_prod(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    return guard_product(jnp.prod(x, reduced_axes(x, axes), x.dtype, keepdims=keep_dims))


@operator("MEAN", host=(1,))
def mean(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    over = reduced_axes(x, axes)
    count = math.prod(x.shape[axis] for axis in over)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x.sum(over, keepdims=keep_dims) / count
    result = _integer_mean(x, over, max(count, 1))
    return jnp.expand_dims(result, over) if keep_dims else result


def _integer_mean(x: Array, axes: tuple[int, ...], count: int) -> Array:
    """Rounded toward zero. The sum is kept as a quotient and a remainder, so it needs no wider type."""

    def add(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        remainder = a[1] + b[1]
        carry = (remainder >= count).astype(remainder.dtype)
        return a[0] + b[0] + carry, remainder - carry * count

    wide = x.astype(np.int32) if x.dtype.itemsize < 4 else x
    zero = np.zeros((), wide.dtype)
    quotient, remainder = lax.reduce(jnp.divmod(wide, count), (zero, zero), add, axes)
    return (quotient + ((quotient < 0) & (remainder > 0))).astype(x.dtype)


def limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The lowest and highest finite values, where the reference kernels start a maximum and a minimum."""
    if dtype.kind == "b":
        return False, True
    info = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    return dtype.type(info.min), dtype.type(info.max)


def without_nan(x: Array, replacement: Any) -> Array:
    """The reference kernels pass over NaN in a maximum; XLA's answer for a long axis is arbitrary."""
    return jnp.where(jnp.isnan(x), replacement, x) if x.dtype.kind == "f" else x


@operator("REDUCE_MAX", host=(1,))
def reduce_max(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    lowest = limits(x.dtype)[0]
    return without_nan(x, lowest).max(reduced_axes(x, axes), keepdims=keep_dims, initial=lowest)


@operator("REDUCE_MIN", host=(1,))
def reduce_min(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    highest = limits(x.dtype)[1]
    return without_nan(x, highest).min(reduced_axes(x, axes), keepdims=keep_dims, initial=highest)


@operator("REDUCE_ANY", host=(1,))
def reduce_any(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    return jnp.any(x, reduced_axes(x, axes), keepdims=keep_dims)


@operator("REDUCE_ALL", "CUSTOM:All", host=(1,))
def reduce_all(x: Array, axes: np.ndarray, *, keep_dims: bool = False) -> Array:
    return jnp.all(x, reduced_axes(x, axes), keepdims=keep_dims)


# A 64-bit search fails under a caller's jit, so these search in int32 and get their declared type later.


@operator("ARG_MAX", host=(1,))
def arg_max(x: Array, axis: np.ndarray) -> Array:
    return lax.argmax(without_nan(x, -math.inf), one_axis(axis, x.ndim), np.int32)


@operator("ARG_MIN", host=(1,))
def arg_min(x: Array, axis: np.ndarray) -> Array:
    return lax.argmin(without_nan(x, math.inf), one_axis(axis, x.ndim), np.int32)


@operator("TOPK_V2", host=(1,))
def top_k(x: Array, k: np.ndarray) -> tuple[Array, Array]:
    # XLA ranks NaN first and -0 below 0; the reference ranks NaN last, and of two zeros the earlier first.
    _, indices = lax.top_k(without_nan(jnp.where(x == 0, 0, x), -math.inf), one_size(k))
    return jnp.take_along_axis(x, indices, -1), indices


@operator("CUMSUM", host=(1,))
def cumsum(x: Array, axis: np.ndarray, *, exclusive: bool = False, reverse: bool = False) -> Array:
    along = one_axis(axis, x.ndim)
    if exclusive:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        x = lax.pad(x, np.zeros((), x.dtype), [shift if a == along else (0, 0, 0) for a in range(x.ndim)])
    return lax.cumsum(x, along, reverse)
