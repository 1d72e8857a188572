"""Operators that look values up or find where they are."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from .core.registry import operator


@operator("WHERE", dynamic=True)
def where(condition: np.ndarray) -> np.ndarray:
    return np.argwhere(condition)


@operator("UNIQUE", dynamic=True)
def unique(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in the order of their first appearance, and each element's place among them."""
    if x.ndim != 1:
        raise ValueError("it takes a vector")
    _, first, inverse = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    appearances = np.sort(first)
    return x[appearances], np.searchsorted(appearances, first)[inverse]


@operator("BUCKETIZE")
def bucketize(x: Array, *, boundaries: tuple[float, ...] | None = None) -> Array:
    edges = np.array(boundaries or (), np.float32)
    if (edges[1:] < edges[:-1]).any():
        raise ValueError("its boundaries are not sorted")
    return edges.size - jnp.sum(x[..., None] < edges, -1, np.int32)
