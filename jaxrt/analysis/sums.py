"""The sums that a signal-to-noise ratio and a cosine come from, along the last axis."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..calibration.statistics.shortcuts import BOUND


class Sums(NamedTuple):
    """Over the values that are ordinary in the first model."""

    values: Any  # how many they are
    signal: Any  # their squares
    other: Any  # the squares of the second model's
    noise: Any  # the squares of the differences
    broken: Any  # how many are not ordinary in the second model, and count as zero


def ordinary(values: Any) -> Any:
    """Neither NaN, nor infinite, nor an attention mask."""
    return jnp.abs(values) < BOUND


def total(values: Any) -> Any:
    return values.sum(axis=-1, dtype=np.float32)


def sums_of(first: Any, second: Any) -> tuple[Sums, Any]:
    """And the differences, which are zero where the first is not ordinary."""
    kept = ordinary(first)
    a, b = jnp.where(kept, first, 0), jnp.where(kept & ordinary(second), second, 0)
    return Sums(*map(total, (kept, a * a, b * b, (a - b) ** 2, kept & ~ordinary(second)))), a - b
