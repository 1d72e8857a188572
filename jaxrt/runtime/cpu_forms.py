"""Image operators in the forms that XLA's CPU backend runs quickly.

A form gets the operator's options whole. Where it wants its filters rearranged, that is a function of
its own, which takes NumPy and JAX arrays alike and can run once for all records. The thresholds were
measured with benchmarks/speed.py.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from ..ops.convolution import convolve, transpose_conv
from ..ops.linear import add_bias
from ..ops.windows import Pads, pads, spans
from . import winograd

Pair = tuple[int, int]
Shape = tuple[int, ...]
_MAX_TAPS = 81  # each is a few instructions to compile


@dataclass(frozen=True)
class Form:
    compute: Callable[..., Array]
    lay_out: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Window:
    size: Pair
    padding: str
    strides: Pair
    dilations: Pair

    @classmethod
    def of(cls, size: tuple[int, ...], options: Mapping[str, Any]) -> "Window":
        return cls(
            (size[0], size[1]),
            options.get("padding", "SAME"),
            (options.get("stride_h", 0), options.get("stride_w", 0)),
            (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1)),
        )

    def pads(self, x: Array) -> Pads:
        return pads(self.padding, x.shape[1:-1], spans(self.size, self.dilations), self.strides)

    def counts(self, x: Array) -> list[int]:
        """The output's height and width."""
        axes = zip(x.shape[1:3], self.pads(x), spans(self.size, self.dilations), self.strides, strict=True)
        return [max(0, (size + sum(pad) - span) // stride + 1) for size, pad, span, stride in axes]

    def taps(self, x: Array, border: float = 0) -> list[Array]:
        """For each cell of the window, row by row, the cells of the image that it meets."""
        reach = [max(0, (n - 1) * stride + 1) for n, stride in zip(self.counts(x), self.strides, strict=True)]
        x = _padded(x, self.pads(x), border)
        tops, lefts = (range(0, n * step, step) for n, step in zip(self.size, self.dilations, strict=True))
        down, across = self.strides
        return [
            x[:, top : top + reach[0] : down, left : left + reach[1] : across]
            for top in tops
            for left in lefts
        ]


def _padded(x: Array, margins: Pads, border: float = 0) -> Array:
    return lax.pad(x, np.array(border, x.dtype), [(0, 0, 0), *((*pair, 0) for pair in margins), (0, 0, 0)])


def convolution(shape: Shape, image: Shape, options: Mapping[str, Any], *, finite: bool) -> Form:
    """For OHWI filters of `shape`, on an image that is declared as `image`.

    `finite` allows the forms in which a NaN or an infinity spoils neighbouring outputs too.
    """
    window, outputs, depth = Window.of(shape[1:3], options), shape[0], shape[3]
    if image[3:] == (depth,) and window.dilations == (1, 1) and window.padding in ("SAME", "VALID"):
        if window.size == window.strides == (1, 1):
            return Form(_pointwise, lambda filters: filters.reshape(outputs, depth).T)
        if (
            finite
            and depth <= 4
            and outputs <= 32
            and min(window.strides) > 0
            and shape[1] * shape[2] <= _MAX_TAPS
        ):
            return _few_channels(shape, window)
        is_large = min(depth, outputs) >= 32 and not any(0 <= size < 4 for size in image[1:3])
        if finite and is_large and window.size == (3, 3) and window.strides == (1, 1):
            # Larger tiles take four times the room of the filters, which must stay in cache.
            return _winograd(window, 4 if depth * outputs <= 128 * 128 else 2)

    def compute(x: Array, filters: Array, bias: Array | None = None) -> Array:
        y = convolve(x, filters, "HWIO", window.padding, window.strides, window.dilations)
        # XLA's CPU library (jaxlib 0.10) can miscompute a convolution that it has fused with a padding of
        # the same tensor and a later reduction. It cannot fuse across a selection, even an idle one.
        y = add_bias(y, bias)
        return jnp.where(jnp.isnan(y), np.float32(np.nan), y)

    # With filters in any other order, XLA falls back on a loop that is ten times slower.
    return Form(compute, lambda filters: filters.transpose(1, 2, 3, 0))


def _winograd(window: Window, tile: int) -> Form:
    def compute(x: Array, matrices: Array, bias: Array | None = None) -> Array:
        return add_bias(winograd.convolve(x, matrices, window.pads(x), tile), bias)

    return Form(compute, lambda filters: winograd.transform_filters(filters, tile))


def _pointwise(x: Array, matrix: Array, bias: Array | None = None) -> Array:
    return add_bias(x @ matrix, bias)


def _few_channels(shape: Shape, window: Window) -> Form:
    """A first layer: several neighbouring outputs come from one product with the patch that they share.

    The matrix has zeros where an output does not see a cell, so a NaN there would spread.
    """
    outputs, height, width, depth = shape
    down, across = window.strides
    group = min(4, 64 // outputs)
    step, patch = group * across, (group - 1) * across + width

    def lay_out(filters: Any) -> Any:
        xp, filters = filters.__array_namespace__(), filters.transpose(1, 2, 3, 0)
        shifts = [(n * across, patch - width - n * across) for n in range(group)]
        copies = [xp.pad(filters, ((0, 0), shift, (0, 0), (0, 0))) for shift in shifts]
        return xp.concatenate(copies, -1).reshape(height * patch * depth, group * outputs)

    def compute(x: Array, matrix: Array, bias: Array | None = None) -> Array:
        rows, columns = window.counts(x)
        if rows * columns == 0:
            return jnp.zeros((len(x), rows, columns, outputs), x.dtype)
        groups, blocks = -(-columns // group), -(-patch // step)
        vertical, (left, _) = window.pads(x)
        x = _padded(x, (vertical, (left, (groups + blocks - 1) * step - left - x.shape[2])))
        x = x.reshape(*x.shape[:2], groups + blocks - 1, step * depth)
        pieces = [
            x[
                :,
                top : top + (rows - 1) * down + 1 : down,
                block : block + groups,
                : (patch - block * step) * depth,
            ]
            for top in range(height)
            for block in range(blocks)
        ]
        y = jnp.concatenate(pieces, -1) @ matrix
        return add_bias(y.reshape(len(x), rows, groups * group, outputs)[:, :, :columns], bias)

    return Form(compute, lay_out)


def depthwise_convolution(shape: Shape, options: Mapping[str, Any]) -> Form | None:
    """A sum of shifted slices, fifty times quicker than a grouped convolution."""
    window = Window.of(shape[1:3], options)
    if shape[0] != 1 or shape[1] * shape[2] > _MAX_TAPS:
        return None

    def compute(x: Array, filters: Array, bias: Array | None = None) -> Array:
        if shape[3] % x.shape[-1]:
            raise ModelError(f"its input has {x.shape[-1]} channels, but its filters have {shape[3]}")
        taps = window.taps(jnp.repeat(x, shape[3] // x.shape[-1], axis=-1))
        rows = filters.reshape(-1, shape[3])
        return add_bias(reduce(jnp.add, (tap * rows[n] for n, tap in enumerate(taps))), bias)

    return Form(compute)


def max_pool(options: Mapping[str, Any]) -> Form | None:
    window = Window.of((options.get("filter_height", 0), options.get("filter_width", 0)), options)
    if not 0 < window.size[0] * window.size[1] <= 9:
        return None

    def compute(x: Array) -> Array:
        best: Any = np.float32(-np.inf)
        for tap in window.taps(x, -np.inf):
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
