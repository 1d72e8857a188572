"""Reduce the rows that a layer multiplies to what scaling and rounding need. The device does the products."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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


def products(x: np.ndarray, q: np.ndarray, skip_drift: np.ndarray | None, centred: bool) -> Products:
    """Each is [groups, rows, channels]. `centred` is for layers whose bias can take the mean error."""
    x, q = _finite(x), _finite(q)
    weights = _row_weights(x)

    def mean_of(rows: np.ndarray) -> np.ndarray:
        return (weights[:, None] @ rows)[:, 0] * centred

    mean = mean_of(q)
    q_centred = q - mean[:, None] if centred else q
    weighted = jnp.asarray(weights[..., None] * q_centred)

    def with_q(rows: np.ndarray) -> np.ndarray:
        return np.asarray(_by_rows(rows, weighted))  # one side being centred is enough

    drift, skip = x - q, None if skip_drift is None else _finite(skip_drift)
    by_skip = (None, None) if skip is None else (with_q(skip), mean_of(skip))
    return Products(with_q(q_centred), with_q(drift), mean, mean_of(drift), *by_skip)


def input_channels(x: np.ndarray) -> Channels:
    x = _finite(x)
    return Channels(x.min(0), x.max(0), _row_weights(x) @ np.square(x))


def output_channels(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, skip: np.ndarray | None) -> Outputs:
    """An error counts against the sum with `skip`, if there is one."""
    rows = slice(max(1, _MOST_OUTPUTS // len(weights)))
    y = np.asarray(_projected(_finite(x[rows]), weights)) + bias
    power = _powers(y if skip is None else y + _finite(skip[rows])).astype(np.float64)
    floor = power.mean() * 1e-12 + np.median(power) / 100 + 1e-30  # padding may be all zeros
    return Outputs(y.min(0), y.max(0), (1 / np.maximum(power, floor)).mean())


_by_rows = jax.jit(partial(jnp.einsum, "gri,grj->gij", precision="highest"))
_projected = jax.jit(partial(jnp.einsum, "ri,oi->ro"))


def _row_weights(x: np.ndarray) -> np.ndarray:
    """A transformer parks huge values in a few tokens, and those would outweigh all the others."""
    power = _powers(x)
    usual = _LOUD * np.median(power, axis=-1, keepdims=True)
    weights = np.sqrt(np.divide(usual, power, out=np.ones_like(power), where=(power > usual) & (usual > 0)))
    return weights / weights.sum(-1, keepdims=True)


def _powers(rows: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", rows, rows)


def _finite(x: np.ndarray) -> np.ndarray:
    return x if np.isfinite(x).all() else np.nan_to_num(x, posinf=0, neginf=0)
