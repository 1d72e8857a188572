"""Pooling and resizing as sums or maxima of shifted slices, which XLA's CPU backend runs quickly."""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.core.windows import Window
from ...ops.resize import bilinear_taps, new_sizes, resize_bilinear
from ..registry import Context, fast_kernel
from . import rows


@fast_kernel("MAX_POOL_2D", platform="cpu", when=lambda node: 0 < math.prod(Window.of(node).size) <= 9)
def small_max_pool(x: Array, *, node: Context) -> Array:
    best: Any = np.float32(-np.inf)
    for tap in rows.taps(node, Window.of(node), x, -np.inf):
        best = jnp.where(tap > best, tap, best)  # passes over a NaN, as the reference does
    return best


@fast_kernel("RESIZE_BILINEAR", platform="cpu", when=lambda node: node.finite)
def resize_by_whole_factors(
    x: Array,
    size: np.ndarray,
    *,
    node: Context,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Array:
    """In one pass: a cell's block blends its 3 x 3 neighbours. Most weights are zero, so a NaN spreads."""
    rules = {"align_corners": align_corners, "half_pixel_centers": half_pixel_centers}
    (_, width), (_, height) = new_sizes(x, size)
    down, across = _blends(x.shape[1], height, rules), _blends(x.shape[2], width, rules)
    if down is None or across is None or x.shape[3] < 8 or not x.size:
        return resize_bilinear(x, size, **rules)
    # [3, 3, height, factor, width, factor], with a cell's weights for what lies outside at zero
    weights = jnp.asarray(down)[:, None, :, :, None, None] * across[None, :, None, None]
    taps = zip(rows.taps(node, Window((3, 3), "SAME"), x), np.ndindex(3, 3), strict=True)
    terms = (tap[:, :, None, :, None] * weights[cell][..., None] for tap, cell in taps)
    return lax.optimization_barrier(reduce(jnp.add, terms)).reshape(len(x), height, width, -1)


def _blends(old: int, new: int, rules: dict[str, bool]) -> np.ndarray | None:
    """The weights [3, old, factor] of the cell before, the cell itself and the cell after."""
    if new % old:
        return None
    lower, upper, fraction = bilinear_taps(old, new, **rules)
    cells, weights = np.arange(new), np.zeros((3, new), np.float32)
    first = cells // (new // old) - 1
    if (lower < first).any() or (upper > first + 2).any():
        return None
    weights[lower - first, cells] = 1 - fraction
    weights[upper - first, cells] += fraction
    return weights.reshape(3, old, -1)
