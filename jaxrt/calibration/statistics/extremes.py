"""One tensor's minimum and maximum, reduced on the device."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LOWEST = np.finfo(np.float32).min
NAN, INFINITE, AT_LOWEST, ALL_NAN = range(4)
_INF = np.float32(np.inf)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extremes:
    """With nothing to measure, `low` is +inf and `high` -inf.

    `total` is the sum of the values, which is not finite if one of them is not. `counts` is indexed by
    NAN, INFINITE, AT_LOWEST and ALL_NAN. Either is None where it was not taken.
    """

    low: Any
    high: Any
    total: Any = None
    counts: Any = None
    size: int = field(default=0, metadata={"static": True})


def plain_extremes(values: Any, *, with_total: bool) -> Extremes:
    """Quick, but only right for finite values: XLA's reductions return anything when there is a NaN."""
    size = math.prod(values.shape)
    if size == 0:
        return Extremes(_INF, -_INF)
    values = jnp.asarray(values)
    total = values.sum(dtype=np.float32) if with_total else None
    return Extremes(values.min().astype(np.float32), values.max().astype(np.float32), total, size=size)


def masked_extremes(values: Any) -> Extremes:
    """Leaves out, and counts, NaN, infinities and the lowest float."""
    values = jnp.asarray(values).astype(np.float32).reshape(-1)
    kinds = jnp.isnan(values), jnp.isinf(values), values == LOWEST
    kept = ~(kinds[0] | kinds[1] | kinds[2])

    def combine(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    operands = (
        jnp.where(kept, values, _INF),
        jnp.where(kept, values, -_INF),
        *(k.astype(np.int32) for k in kinds),
    )
    low, high, *counts = lax.reduce(operands, (_INF, -_INF, *[np.int32(0)] * 3), combine, (0,))
    all_nan = (counts[NAN] == values.size) & (values.size > 0)
    return Extremes(low, high, None, jnp.stack([*counts, all_nan.astype(np.int32)]), values.size)


def merge(first: Extremes, second: Extremes) -> Extremes:
    def added(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else a + b

    return Extremes(
        jnp.minimum(first.low, second.low),
        jnp.maximum(first.high, second.high),
        added(first.total, second.total),
        added(first.counts, second.counts),
        first.size,
    )


def blank(like: Extremes) -> Extremes:
    total, counts = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), (like.total, like.counts))
    return Extremes(_INF, -_INF, total, counts, like.size)
