"""Image resizing. Source coordinates are worked out on the host, in float32 as TFLite does."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import ModelError
from .core.checks import check_size
from .core.registry import operator

_HALF = np.float32(0.5)


@operator("RESIZE_BILINEAR", host=(1,))
def resize_bilinear(
    x: Array, size: np.ndarray, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    for axis, count in new_sizes(x, size):
        lower, upper, fraction = bilinear_taps(x.shape[axis], count, align_corners, half_pixel_centers)
        weight = fraction.reshape([-1 if a == axis else 1 for a in range(x.ndim)])
        x = _take(x, lower, axis) * (1 - weight) + _take(x, upper, axis) * weight
    return x


@operator("RESIZE_NEAREST_NEIGHBOR", host=(1,))
def resize_nearest_neighbor(
    x: Array, size: np.ndarray, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    for axis, count in new_sizes(x, size):
        source = scaled_cells(x.shape[axis], count, align_corners, half_pixel_centers).astype(np.float64)
        nearest = np.floor(source + 0.5 if align_corners else source)
        x = _take(x, np.minimum(nearest, x.shape[axis] - 1).astype(np.int32), axis)
    return x


def bilinear_taps(
    old: int, new: int, align_corners: bool, half_pixel_centers: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each new cell: the old cell below it, the one above, and the weight of the one above."""
    source = scaled_cells(old, new, align_corners, half_pixel_centers)
    source = np.clip(source - _HALF if half_pixel_centers else source, 0, old - 1)
    lower = np.floor(source)
    return lower.astype(np.int32), np.ceil(source).astype(np.int32), source - lower


def scaled_cells(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> np.ndarray:
    ends = 1 if align_corners and new > 1 else 0
    cells = np.arange(new, dtype=np.float32)
    return (cells + _HALF if half_pixel_centers else cells) * (
        np.float32(old - ends) / np.float32(new - ends)
    )


def new_sizes(x: Array, size: np.ndarray) -> list[tuple[int, int]]:
    """(axis, cells). Width goes first, so that the pass that writes the most takes whole rows."""
    if x.ndim != 4 or 0 in x.shape[1:3]:
        raise ModelError(f"its input has shape {list(x.shape)}, expected an image of rank 4")
    if size.size != 2 or size.min() < 1:
        raise ModelError(f"its new size is {size.tolist()}, expected a positive height and width")
    height, width = size.reshape(-1).tolist()
    check_size((x.shape[0], height, width, x.shape[3]), x.dtype, "its result")
    return [(2, width), (1, height)]


def _take(x: Array, cells: np.ndarray, axis: int) -> Array:
    return jnp.asarray(x).at[(slice(None),) * axis + (cells,)].get(mode="promise_in_bounds")
