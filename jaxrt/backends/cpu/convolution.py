"""CONV_2D in the forms that XLA's CPU backend runs quickly. benchmarks/speed.py set the thresholds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.convolution import convolve
from ...ops.core.fused import activate
from ...ops.linear import add_bias, project
from . import winograd
from .gradients import filters_pull, image_pull
from .image_kernels import MAX_TAPS, Allowed, Form, Shape
from .pullback import with_pulls
from .rows import by_rows
from .window import Window

_THIN = 16  # channels, up to which XLA's library has no quick convolution
_LANES = 8


def convolution(shape: Shape, image: Shape, options: Mapping[str, Any], allowed: Allowed) -> Form:
    """For OHWI filters of `shape`, on an image that is declared as `image`."""
    window, outputs, depth = Window.of(shape[1:3], options), shape[0], shape[3]
    is_plain = image[3:] == (depth,) and window.dilations == (1, 1) and window.padding in ("SAME", "VALID")
    is_pointwise = is_plain and window.size == window.strides == (1, 1)
    if not allowed.inference:
        return _with_bias(_projection() if is_pointwise else _direct(window))

    terms = depth * shape[1] * shape[2]
    is_first_layer = depth <= 4 and outputs <= 32 and terms <= MAX_TAPS
    if is_plain and min(window.strides) > 0 and outputs % _LANES == 0 and (terms <= _THIN or is_first_layer):
        return _with_bias(_spelled_out(window))
    # Winograd takes long to compile, which a thin layer repays only on a larger image.
    least_side = 4 if min(depth, outputs) >= 2 * _THIN else 16
    is_large = min(depth, outputs) >= _THIN and not any(0 <= size < least_side for size in image[1:3])
    if is_pointwise:
        form = Form(jnp.matmul, lambda filters: filters.reshape(outputs, depth).T)
    elif is_plain and allowed.finite and is_large and window.size == (3, 3) and window.strides == (1, 1):
        # Larger tiles take four times the room of the filters, which must stay in cache.
        form = _winograd(window, 4 if depth * outputs <= 128 * 128 else 2)
    else:
        form = _direct(window)
    return _with_bias_by_rows(form)


def _with_bias(form: Form) -> Form:
    def compute(x: Array, filters: Array, bias: Array | None = None) -> Array:
        return add_bias(form.compute(x, filters), bias)

    return replace(form, compute=compute)


def _with_bias_by_rows(form: Form) -> Form:
    def compute(
        x: Array, filters: Array, bias: Array | None = None, *, fused_activation_function: str = "NONE"
    ) -> Array:
        y = form.compute(x, filters)
        if bias is None or bias.shape != y.shape[-1:]:
            return activate(add_bias(y, bias), fused_activation_function)
        return by_rows(lambda y, bias: activate(y + bias, fused_activation_function), y, bias)

    return replace(form, compute=compute)


def _projection() -> Form:
    """With filters as they are stored, so that neither they nor their gradient is transposed."""
    return Form(lambda x, filters: project(x, filters[:, 0, 0]))


def _direct(window: Window) -> Form:
    def forward(x: Array, filters: Array) -> Array:
        return convolve(x, filters, "HWIO", window.padding, window.strides, window.dilations)

    def compute(x: Array, filters: Array) -> Array:
        can_pull = window.dilations == (1, 1) and x.shape[-1] == filters.shape[2]
        y = with_pulls(
            forward,
            partial(image_pull, window) if can_pull and max(window.strides) > 1 else None,
            partial(filters_pull, window) if can_pull and filters.shape[3] <= _THIN else None,
        )(x, filters)
        # XLA's CPU library (jaxlib 0.10) can miscompute a convolution that it has fused with a padding of
        # the same tensor and a later reduction. It cannot fuse across a selection, even an idle one.
        return jnp.where(jnp.isnan(y), np.float32(np.nan), y)

    # With filters in any other order, XLA falls back on a loop that is ten times slower.
    return Form(compute, lambda filters: filters.transpose(1, 2, 3, 0))


def _spelled_out(window: Window) -> Form:
    """A short sum, term by term. That makes one loop with the bias and the activation, and copies nothing."""

    def compute(x: Array, filters: Array) -> Array:
        x = lax.optimization_barrier(x)  # or its padding takes in the slicing of the batch, and is slow
        cells = (tap[..., c : c + 1] for tap in window.taps(x, on_rows=True) for c in range(x.shape[3]))
        return reduce(jnp.add, (cell * filters[n] for n, cell in enumerate(cells)))

    return Form(compute, lambda filters: filters.reshape(len(filters), -1).T)


def _winograd(window: Window, tile: int) -> Form:
    return Form(
        lambda x, matrices: winograd.convolve(x, matrices, window.pads(x), tile),
        lambda filters: winograd.transform_filters(filters, tile),
    )
