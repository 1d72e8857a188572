"""The minimum and maximum of every tensor in each record: the statistic that is always taken."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...graph.names import Place
from ...ranges.summaries import RecordRanges
from .reduction_plan import BOUND, Derived, Plan, Reduction
from .statistic import Statistic

LOWEST = np.finfo(np.float32).min
NAN, INFINITE, AT_LOWEST, ALL_NAN = range(4)
INF = np.float32(np.inf)
_GROUP = 32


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedExtremes:
    """Those of all tensors. `lows` and `highs` follow `places`, and `counts` follows `counted`."""

    lows: Any
    highs: Any
    counts: Any
    doubtful: Any  # the plan may not hold for this record: measure it again without one
    places: tuple[Place, ...] = field(metadata={"static": True})
    counted: tuple[Place, ...] = field(metadata={"static": True})


@dataclass(frozen=True)
class RecordExtremes(Statistic):
    """With an empty plan, every float tensor is masked, which is right whatever the values are."""

    name: str = "extremes"
    plan: Plan = ()

    @cached_property
    def _reductions(self) -> dict[Place, Reduction | Derived]:
        return dict(self.plan)

    def observe(self, values: Any, place: Place, extremes: None) -> Extremes:
        is_float = jnp.issubdtype(values.dtype, jnp.floating)
        how = self._reductions.get(place, Reduction.MASKED) if is_float else Reduction.PLAIN
        if isinstance(how, Derived):
            return Extremes(None, None, size=math.prod(values.shape))
        return _masked(values) if how is Reduction.MASKED else _plain(values, how is Reduction.GUARDED)

    def combine(self, first: Extremes, second: Extremes) -> Extremes:
        def added(a: Any, b: Any) -> Any:
            return b if a is None else a if b is None else a + b

        low, high = jnp.minimum(first.low, second.low), jnp.maximum(first.high, second.high)
        total, counts = added(first.total, second.total), added(first.counts, second.counts)
        return Extremes(low, high, total, counts, first.size)

    def blank(self, like: Extremes) -> Extremes:
        return replace(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like), low=INF, high=-INF)

    def pack(self, notes: dict[Place, Extremes]) -> PackedExtremes:
        for place, how in self.plan:
            if isinstance(how, Derived) and place in notes:
                notes[place] = _derive(how, notes[how.source], notes[place].size)
        places = tuple(sorted(notes))
        counted = tuple(place for place in places if notes[place].counts is not None)
        lows, highs = _stack([notes[p].low for p in places]), _stack([notes[p].high for p in places])
        unmasked = [self._reductions.get(place) in (Reduction.PLAIN, Reduction.GUARDED) for place in places]
        in_bounds = (lows > -BOUND) & (highs < BOUND)
        totals = _stack([note.total for note in notes.values() if note.total is not None])
        counts = _stack([notes[place].counts for place in counted]).astype(np.int32).reshape(-1, 4)
        doubtful = jnp.any(np.array(unmasked, bool) & ~in_bounds) | ~jnp.all(jnp.isfinite(totals))
        return PackedExtremes(lows, highs, counts, doubtful, places, counted)

    def init(self) -> list[RecordRanges]:
        """A block for each batch follows. They all count what is left out in this one."""
        rows = np.zeros((0, len(self.sources)), np.float32)
        return [RecordRanges(rows, rows, np.zeros(0, np.int64), np.zeros((len(self.sources), 3), np.int64))]

    def update(self, state: list[RecordRanges], packed: PackedExtremes, records: np.ndarray) -> None:
        counted, columns = ([self.columns[p] for p in places] for places in (packed.counted, packed.places))
        state[0].left_out[counted] += packed.counts[..., :ALL_NAN].sum(axis=0, dtype=np.int64)
        both = np.full((2, len(records), len(self.sources)), np.nan, np.float32)
        both[..., columns] = np.where(packed.lows <= packed.highs, (packed.lows, packed.highs), np.nan)
        state.append(RecordRanges(both[0], both[1], records, np.zeros((), np.int64)))

    def result(self, state: list[RecordRanges]) -> RecordRanges:
        return RecordRanges.merge(state)


def is_kept(values: Any) -> Any:
    return jnp.isfinite(values) & (values != LOWEST)


def _plain(values: Any, with_total: bool) -> Extremes:
    """Quick, but only right for finite values: XLA's reductions return anything when there is a NaN."""
    size = math.prod(values.shape)
    if size == 0:
        return Extremes(INF, -INF)
    values = jnp.asarray(values)
    total = values.sum(dtype=np.float32) if with_total else None
    return Extremes(values.min().astype(np.float32), values.max().astype(np.float32), total, size=size)


def _masked(values: Any) -> Extremes:
    """Leaves out, and counts, NaN, infinities and the lowest float."""
    values = jnp.asarray(values).astype(np.float32).reshape(-1)
    kinds = jnp.isnan(values), jnp.isinf(values), values == LOWEST
    kept = ~(kinds[0] | kinds[1] | kinds[2])

    def combine(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
        return lax.min(a[0], b[0]), lax.max(a[1], b[1]), *map(lax.add, a[2:], b[2:])

    operands = (
        jnp.where(kept, values, INF),
        jnp.where(kept, values, -INF),
        *(k.astype(np.int32) for k in kinds),
    )
    low, high, *counts = lax.reduce(operands, (INF, -INF, *[np.int32(0)] * 3), combine, (0,))
    all_nan = (counts[NAN] == values.size) & (values.size > 0)
    return Extremes(low, high, None, jnp.stack([*counts, all_nan.astype(np.int32)]), values.size)


def _stack(values: list[Any]) -> Any:
    """In groups, because XLA's compile time is quadratic in the operands of one concatenation."""
    if len(values) <= _GROUP:
        return jnp.stack(values) if values else jnp.zeros(0, np.float32)
    groups = [jnp.stack(values[start : start + _GROUP]) for start in range(0, len(values), _GROUP)]
    return jnp.concatenate(lax.optimization_barrier(groups))


def _derive(how: Derived, source: Extremes, size: int) -> Extremes:
    derived = replace(source, total=None, size=size)
    if how.low is not None and size:
        low, high = (jnp.clip(bound, how.low, how.high) for bound in (source.low, source.high))
        return replace(derived, low=low, high=high)
    if how.padding is None or size == source.size:
        return derived
    if np.isfinite(how.padding) and how.padding != LOWEST:
        padding = np.float32(how.padding)
        return replace(derived, low=jnp.minimum(source.low, padding), high=jnp.maximum(source.high, padding))
    counts = np.zeros(4, np.int32)
    counts[AT_LOWEST if how.padding == LOWEST else INFINITE] = size - source.size
    return replace(derived, counts=counts)
