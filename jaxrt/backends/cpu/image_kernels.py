"""Image operators in the forms that XLA's CPU backend runs quickly.

A form gets the operator's options whole. Where it wants its filters rearranged, that is a function of
its own, which takes NumPy and JAX arrays alike and can run once for all records.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...errors import ModelError
from ...ops.convolution import transpose_conv
from ...ops.linear import add_bias
from ...ops.resize import bilinear_taps, new_sizes, resize_bilinear
from .gradients import depthwise_filters_pull, depthwise_image_pull
from .pullback import with_pulls
from .window import Window

Shape = tuple[int, ...]
MAX_TAPS = 81  # each is a few instructions to compile


@dataclass(frozen=True)
class Form:
    compute: Callable[..., Array]
    lay_out: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Allowed:
    inference: bool  # forms with slow gradients, and those of rows.py
    finite: bool  # forms in which a NaN or an infinity spoils neighbouring outputs too


def depthwise_convolution(shape: Shape, options: Mapping[str, Any], allowed: Allowed) -> Form | None:
    """A sum of shifted slices, fifty times quicker than a grouped convolution."""
    window = Window.of(shape[1:3], options)
    if shape[0] != 1 or shape[1] * shape[2] > MAX_TAPS:
        return None

    def forward(x: Array, filters: Array) -> Array:
        rows, taps = filters.reshape(-1, shape[3]), window.taps(x, on_rows=allowed.inference)
        return reduce(jnp.add, (tap * rows[n] for n, tap in enumerate(taps)))

    pulls = partial(depthwise_image_pull, window), partial(depthwise_filters_pull, window)
    function = with_pulls(forward, *pulls) if window.dilations == (1, 1) else forward

    def compute(x: Array, filters: Array, bias: Array | None = None) -> Array:
        if shape[3] % x.shape[-1]:
            raise ModelError(f"its input has {x.shape[-1]} channels, but its filters have {shape[3]}")
        x = jnp.repeat(x, shape[3] // x.shape[-1], axis=-1)
        return add_bias(function(x, filters[0]), bias)

    return Form(compute)


def max_pool(options: Mapping[str, Any], allowed: Allowed) -> Form | None:
    window = Window.of((options.get("filter_height", 0), options.get("filter_width", 0)), options)
    if not 0 < window.size[0] * window.size[1] <= 9:
        return None

    def compute(x: Array) -> Array:
        best: Any = np.float32(-np.inf)
        for tap in window.taps(x, -np.inf, on_rows=allowed.inference):
            best = jnp.where(tap > best, tap, best)  # passes over a NaN, as the plain kernel does
        return best

    return Form(compute)


def transposed_convolution(shape: Shape, options: Mapping[str, Any]) -> Form | None:
    """Where the copies of the filter do not overlap, each input cell becomes a block of the output."""
    outputs, height, width, depth = shape
    window = Window.of(shape[1:3], options)
    if window.strides != window.size:
        return None

    def compute(size: np.ndarray, filters: Array, x: Array, bias: Array | None = None) -> Array:
        batch, rows, columns, _ = x.shape
        if size.tolist() != [batch, rows * height, columns * width, outputs]:
            return transpose_conv(
                size, filters, x, bias, padding=window.padding, stride_h=height, stride_w=width
            )
        y = x @ filters.transpose(3, 1, 2, 0).reshape(depth, -1)
        y = y.reshape(batch, rows, columns, height, width * outputs).swapaxes(2, 3)
        return add_bias(y.reshape(size.tolist()), bias)

    return Form(compute)


def enlargement(options: Mapping[str, Any], allowed: Allowed) -> Form | None:
    """Bilinear resizing by whole factors, in one pass: a cell's block blends its 3 x 3 neighbours.

    Most weights are zero, so a NaN would spread.
    """
    if not allowed.finite:
        return None
    rules = {name: options.get(name, False) for name in ("align_corners", "half_pixel_centers")}

    def compute(x: Array, size: np.ndarray) -> Array:
        (_, width), (_, height) = new_sizes(x, size)
        down, across = _blends(x.shape[1], height, rules), _blends(x.shape[2], width, rules)
        if down is None or across is None or x.shape[3] < 8 or not x.size:
            return resize_bilinear(x, size, **rules)
        # [3, 3, height, factor, width, factor], with a cell's weights for what lies outside at zero
        weights = jnp.asarray(down)[:, None, :, :, None, None] * across[None, :, None, None]
        taps = Window((3, 3), "SAME", (1, 1), (1, 1)).taps(x, on_rows=allowed.inference)
        terms = (
            tap[:, :, None, :, None] * weights[cell][..., None]
            for tap, cell in zip(taps, product(range(3), repeat=2), strict=True)
        )
        return lax.optimization_barrier(reduce(jnp.add, terms)).reshape(len(x), height, width, -1)

    return Form(compute)


def _blends(old: int, new: int, rules: Mapping[str, bool]) -> np.ndarray | None:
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
