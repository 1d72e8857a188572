"""Read the operands that hold axes, sizes and indices."""

from typing import Any

import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from .registry import Require


def integers(values: np.ndarray) -> list[int]:
    if values.dtype.kind not in "iu":
        raise ValueError(f"an axis, size or index is {values.dtype}, expected an integer")
    return values.ravel().tolist()


def sizes(values: np.ndarray) -> list[int]:
    listed = integers(values)
    if any(size < 0 for size in listed):
        raise ValueError(f"sizes {listed} must not be negative")
    return listed


def one_size(value: np.ndarray) -> int:
    return sizes(value.reshape(()))[0]


def one_axis(axis: np.ndarray | int, rank: int) -> int:
    return normalize_axis_index(integers(np.reshape(axis, ()))[0], rank)


def axis_set(axes: np.ndarray, rank: int) -> tuple[int, ...]:
    """Converters may list an axis twice."""
    return tuple(sorted({normalize_axis_index(axis, rank) for axis in integers(axes)}))


def size_pairs(values: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Paddings or crops: what comes before and after on each of `count` axes."""
    if values.size != 2 * count:
        raise ValueError(f"paddings or crops have shape {list(values.shape)}, expected [{count}, 2]")
    listed = sizes(values)
    return list(zip(listed[::2], listed[1::2], strict=True))


def as_indices(indices: Any) -> Array:
    """Wide enough to be compared with the size of any axis."""
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices are {indices.dtype}, expected integers")
    return indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices


def indices_below(size: int, indices: Array, require: Require) -> Array:
    indices = as_indices(indices)
    require((indices >= 0) & (indices < size), f"an index is outside the range 0 to {size - 1}")
    return indices
