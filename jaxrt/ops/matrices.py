"""Diagonals, bands and Fourier transforms over the last two axes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .core.operands import as_indices, sizes
from .core.registry import operator


@operator("MATRIX_DIAG")
def matrix_diag(diagonal: Array) -> Array:
    return matrix_set_diag(jnp.zeros((*diagonal.shape, diagonal.shape[-1]), diagonal.dtype), diagonal)


@operator("MATRIX_SET_DIAG")
def matrix_set_diag(x: Array, diagonal: Array) -> Array:
    expected = (*x.shape[:-2], min(x.shape[-2:]))
    if diagonal.shape != expected:
        raise ValueError(f"its diagonal has shape {list(diagonal.shape)}, expected {list(expected)}")
    steps = np.arange(expected[-1], dtype=np.int32)
    return x.at[..., steps, steps].set(diagonal, unique_indices=True)


@operator("CUSTOM:MatrixBandPart")
def matrix_band_part(x: Array, lower: Array, upper: Array) -> Array:
    """Keep `lower` diagonals below the main one and `upper` above it; a negative count keeps them all."""
    lower, upper = (as_indices(count).reshape(()) for count in (lower, upper))
    row, column = (lax.broadcasted_iota(np.int32, x.shape[-2:], axis) for axis in (0, 1))
    kept = ((lower < 0) | (row - column <= lower)) & ((upper < 0) | (column - row <= upper))
    return jnp.where(kept, x, np.zeros((), x.dtype))


@operator("RFFT2D", host=(1,))
def rfft2d(x: Array, lengths: np.ndarray) -> Array:
    return jnp.fft.rfft2(x, sizes(lengths))
