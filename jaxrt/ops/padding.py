"""Operators that add a border."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .operands import size_pairs
from .registry import operator


@operator("PAD", "PADV2", host=(1,))
def pad(x: Array, paddings: np.ndarray, value: Array | None = None) -> Array:
    border = np.zeros((), x.dtype) if value is None else value.reshape(()).astype(x.dtype)
    return lax.pad(x, border, [(before, after, 0) for before, after in size_pairs(paddings, x.ndim)])


@operator("MIRROR_PAD", host=(1,))
def mirror_pad(x: Array, paddings: np.ndarray, *, mode: str = "REFLECT") -> Array:
    pairs = size_pairs(paddings, x.ndim)
    skipped = {"REFLECT": 1, "SYMMETRIC": 0}[mode]
    if any(max(pair) > max(size - skipped, 0) for pair, size in zip(pairs, x.shape, strict=True)):
        raise ValueError(f"paddings {paddings.tolist()} are wider than what {mode} can mirror")
    return jnp.pad(x, pairs, mode.lower()) if pairs else x
