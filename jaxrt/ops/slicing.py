"""Operators that read or replace a box of values.

A start that is known only at run time, such as a loop counter, stays traced wherever it cannot change
the size of the result.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .core.operands import as_indices, integers
from .core.registry import Require, on_host, operator


@operator("SLICE", host=(2,), known=(1,))
def slice_box(x: Array, begin: Any, size: np.ndarray, *, require: Require) -> Array:
    lengths = integers(size)
    if not begin.size == len(lengths) == x.ndim:
        raise ValueError(f"it has {begin.size} starts and {len(lengths)} sizes for {x.ndim} axes")
    if not isinstance(begin, np.ndarray) and -1 not in lengths:
        begin = as_indices(begin).ravel()
        room = np.subtract(x.shape, lengths).astype(np.int32)
        require((begin >= 0) & (begin <= room), f"a slice of size {lengths} leaves the shape {list(x.shape)}")
        return lax.dynamic_slice(x, list(begin), lengths, allow_negative_indices=False)
    starts = integers(on_host(begin))
    ends = [whole if n == -1 else start + n for start, n, whole in zip(starts, lengths, x.shape, strict=True)]
    return lax.slice(x, starts, ends)


@operator("STRIDED_SLICE", host=(3,), known=(1, 2))
def strided_slice(
    x: Array,
    begin: Any,
    end: Any,
    strides: np.ndarray,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
    require: Require,
) -> Array:
    """Python's `x[...]`, with an entry for each stride. With `offset`, ends count from their starts."""
    steps = integers(strides)
    if not begin.shape == end.shape == (len(steps),):
        raise ValueError("its starts, ends and strides must be vectors of one length")
    if ellipsis_mask & (ellipsis_mask - 1):
        raise ValueError("it has more than one ellipsis")
    named = sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in range(len(steps)))
    if named > x.ndim:
        raise ValueError(f"it slices {named} axes of {x.ndim}")
    axis, unnamed = 0, x.ndim - named
    for entry, step in enumerate(steps):
        bit = 1 << entry
        start = np.int32(0 if step > 0 else -1) if begin_mask & bit else begin[entry]
        if ellipsis_mask & bit:
            axis += unnamed
        elif new_axis_mask & bit:
            x, axis = jnp.expand_dims(x, axis), axis + 1
        elif shrink_axis_mask & bit:
            x = _take_run(x, axis, start, range(1), require).squeeze(axis)
        elif offset and not end_mask & bit:
            x, axis = _take_run(x, axis, start, range(0, on_host(end)[entry], step), require), axis + 1
        else:
            first = None if begin_mask & bit else on_host(begin)[entry]
            stop = None if end_mask & bit else on_host(end)[entry]
            x, axis = _take_range(x, axis, range(x.shape[axis])[first:stop:step]), axis + 1
    return x


def _take_run(x: Array, axis: int, start: Any, offsets: range, require: Require) -> Array:
    """The cells at fixed `offsets` from a start that may be traced."""
    size, span = x.shape[axis], abs(offsets[-1]) + 1 if offsets else 0
    start = as_indices(start)
    lowest = start + (start < 0) * np.int32(size) - (span - 1 if offsets.step < 0 else 0)
    require(
        (lowest >= 0) & (lowest <= size - span), f"a slice of length {span} leaves an axis of size {size}"
    )
    box = lax.dynamic_slice_in_dim(x, lowest, span, axis, allow_negative_indices=False)
    return _take_range(box, axis, range(span)[:: offsets.step])


def _take_range(x: Array, axis: int, taken: range) -> Array:
    if taken == range(x.shape[axis]):
        return x
    if not taken:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    first, last = sorted((taken[0], taken[-1]))
    part = lax.slice_in_dim(x, first, last + 1, abs(taken.step), axis)
    return lax.rev(part, (axis,)) if taken.step < 0 else part


@operator("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(x: Array, update: Array, starts: Array) -> Array:
    """By definition, starts are clamped so that the update fits."""
    if update.shape[-1:] != x.shape[-1:]:
        # XLA would turn an update of a constant into padding of the last axis: see PAD.
        x = lax.optimization_barrier(x)
    return lax.dynamic_update_slice(x, update, list(as_indices(starts)), allow_negative_indices=False)
