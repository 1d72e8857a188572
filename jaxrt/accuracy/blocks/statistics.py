"""Reduce the rows that a layer multiplies to what scaling and rounding need, on the device."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LOUD = 4  # times the median row's power
_MOST_OUTPUTS = 1 << 24


class Products(NamedTuple):
    """Means over rows, by group as in `as_matrices`. x is the float model's, and q the rounded one's."""

    covariance: Any  # of q: [groups, terms, terms]
    drift: Any  # the covariance of x - q with q
    mean: Any  # of q: [groups, terms]. Zeros, if the others are not centred
    mean_drift: Any
    skip_drift: Any  # the same two for the difference in what the output is added to, or None
    mean_skip_drift: Any


class Channels(NamedTuple):
    low: Any
    high: Any
    power: Any


class Outputs(NamedTuple):
    low: Any
    high: Any
    gain: Any  # what turns a row's squared error into a relative one


def _row_weights(x: Array) -> Array:
    """A transformer parks huge values in a few tokens, and those would outweigh all the others."""
    power = jnp.square(x).sum(-1, keepdims=True)
    usual = _LOUD * jnp.median(power, axis=-2, keepdims=True)
    weights = jnp.where(usual > 0, jnp.minimum(1, jnp.sqrt(usual / jnp.maximum(power, 1e-30))), 1)
    return weights / weights.sum(-2, keepdims=True)


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


@partial(jax.jit, static_argnames="centred")
def _products(x: Array, q: Array, skip_drift: Array | None, centred: bool) -> Products:
    x, q = _finite(x), _finite(q)
    weights = _row_weights(x)
    mean = (weights * q).sum(1) * centred
    right = weights * (q - mean[:, None])

    def with_q(rows: Array) -> tuple[Array, Array]:
        mean = (weights * rows).sum(1) * centred
        return jnp.einsum("gri,grj->gij", rows - mean[:, None], right, precision="highest"), mean

    drift, mean_drift = with_q(x - q)
    skip = (None, None) if skip_drift is None else with_q(_finite(skip_drift))
    return Products(with_q(q)[0], drift, mean, mean_drift, *skip)


def products(x: np.ndarray, q: np.ndarray, skip_drift: np.ndarray | None, centred: bool) -> Products:
    """Each is [groups, rows, channels]. `centred` is for layers whose bias can take the mean error."""
    return Products(*jax.device_get(_products(x, q, skip_drift, centred)))


@jax.jit
def _channels(x: Array) -> Channels:
    x = _finite(x)
    return Channels(x.min(0), x.max(0), (_row_weights(x) * jnp.square(x)).sum(0))


def input_channels(x: np.ndarray) -> Channels:
    return Channels(*jax.device_get(_channels(x)))


@jax.jit
def _outputs(x: Array, weights: Array, bias: Array, skip: Array | None) -> Outputs:
    y = _finite(x) @ weights.T + bias
    power = jnp.square(y if skip is None else y + _finite(skip)).sum(1)
    floor = power.mean() * 1e-12 + jnp.median(power) / 100 + 1e-30  # padding may be all zeros
    return Outputs(y.min(0), y.max(0), (1 / jnp.maximum(power, floor)).mean())


def output_channels(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, skip: np.ndarray | None) -> Outputs:
    """An error counts against the sum with `skip`, if there is one."""
    rows = slice(max(1, _MOST_OUTPUTS // len(weights)))
    return Outputs(*jax.device_get(_outputs(x[rows], weights, bias, None if skip is None else skip[rows])))
