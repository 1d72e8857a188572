"""Operators that add a border."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .core.operands import size_pairs
from .core.registry import operator
from .layout import concatenation


@operator("PAD", "PADV2", host=(1,))
def pad(x: Array, paddings: np.ndarray, value: Array | None = None) -> Array:
    border = np.zeros((), x.dtype) if value is None else value.reshape(()).astype(x.dtype)
    margins = [(before, after, 0) for before, after in size_pairs(paddings, x.ndim)]
    if not any(map(any, margins[-1:])):
        return lax.pad(x, border, margins)
    # XLA's CPU backend (jaxlib 0.10) computes wrong values when it fuses padding of the last axis with a
    # convolution of the same tensor and a later reduction. It gets a concatenation right.
    x = lax.pad(x, border, [*margins[:-1], (0, 0, 0)])
    before, after = (jnp.broadcast_to(border, (*x.shape[:-1], size)) for size in margins[-1][:2])
    return concatenation(*(part for part in (before, x, after) if part.shape[-1]), axis=-1)


@operator("MIRROR_PAD", host=(1,))
def mirror_pad(x: Array, paddings: np.ndarray, *, mode: str = "REFLECT") -> Array:
    pairs = size_pairs(paddings, x.ndim)
    skipped = {"REFLECT": 1, "SYMMETRIC": 0}[mode]
    if any(max(pair) > max(size - skipped, 0) for pair, size in zip(pairs, x.shape, strict=True)):
        raise ValueError(f"paddings {paddings.tolist()} are wider than what {mode} can mirror")
    return jnp.pad(x, pairs, mode.lower()) if pairs else x
