"""Operators that read a shape, give values another one, or make a tensor from one."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.checks import check_size
from .core.node import Node
from .core.operands import axis_set, integers, one_axis, sizes
from .core.registry import operator


@operator("SHAPE", raw_types=True)
def shape_of(x: Array) -> np.ndarray:
    return np.array(x.shape, np.int64)


@operator("RANK", raw_types=True)
def rank_of(x: Array) -> np.ndarray:
    return np.array(x.ndim, np.int32)


@operator("RESHAPE", host=(1,))
def reshape(
    x: Array, shape: np.ndarray | None = None, *, new_shape: tuple[int, ...] | None = None, node: Node
) -> Array:
    """The shape is the second input if that is a vector, else the option, else the output tensor's."""
    if shape is not None and shape.ndim == 1:
        target = integers(shape)
    elif new_shape is None:
        target = list(node.outputs[0].shape_signature or node.outputs[0].shape)
    else:
        target = [] if new_shape == (0,) and x.size else list(new_shape)  # old files write a scalar as [0]
    if any(size < -1 for size in target):
        raise ValueError(f"the new shape {target} has a size below -1")
    if 0 in target and target.count(-1) == 1:
        # Without elements to count, the free size follows from the sizes that are not zero.
        target[target.index(-1)] = math.prod(filter(None, x.shape)) // -math.prod(filter(None, target))
    return x.reshape(target)


@operator("SQUEEZE")
def squeeze(x: Array, *, squeeze_dims: tuple[int, ...] | None = None) -> Array:
    return jnp.squeeze(x, axis_set(np.array(squeeze_dims), x.ndim) if squeeze_dims else None)


@operator("EXPAND_DIMS", host=(1,))
def expand_dims(x: Array, axis: np.ndarray) -> Array:
    return jnp.expand_dims(x, one_axis(axis, x.ndim + 1))


@operator("BROADCAST_TO", "CUSTOM:BroadcastTo", host=(1,))
def broadcast_to(x: Array, shape: np.ndarray) -> Array:
    return jnp.broadcast_to(x, sizes(shape))


@operator("BROADCAST_ARGS", host=(0, 1))
def broadcast_args(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.array(np.broadcast_shapes(sizes(first), sizes(second)), first.dtype)


@operator("FILL", host=(0,))
def fill(shape: np.ndarray, value: Array) -> Array:
    return jnp.broadcast_to(value.reshape(()), sizes(shape))


@operator("RANGE", host=(0, 1, 2))
def arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Array | np.ndarray:
    first, end, step = (value.reshape(())[()] for value in (start, limit, delta))
    if not ((step > 0 and first <= end) or (step < 0 and first >= end)):
        raise ValueError(f"steps of {step} do not lead from {first} to {end}")
    is_float = start.dtype.kind == "f"
    count = math.ceil((end - first) / step) if is_float else -((int(first) - int(end)) // int(step))
    check_size((count,), start.dtype, "its result")
    if not is_float:
        return jnp.arange(count, dtype=start.dtype) * step + first
    # The reference adds step after step, and its rounding errors add up too.
    steps = np.full(count, step)
    steps[:1] = first
    return np.cumsum(steps)
