"""The hook that measures every tensor, and the few numbers that leave the device for each record."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...graph.names import Place
from ...runtime.frame import Freedom, Hook, Result
from . import extremes
from .extremes import AT_LOWEST, INFINITE, LOWEST, Extremes
from .shortcuts import BOUND, Derived, Plan, Way

_GROUP = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measured:
    """`lows` and `highs` follow `places`, and `counts` follows `counted`."""

    lows: Any
    highs: Any
    counts: Any
    doubtful: Any  # a shortcut may not hold for this record: measure it again without any
    places: tuple[Place, ...] = field(metadata={"static": True})
    counted: tuple[Place, ...] = field(metadata={"static": True})


@dataclass(frozen=True)
class Recorder(Hook):
    """With an empty plan, every float tensor is masked, which is right whatever the values are."""

    plan: Plan = ()

    @cached_property
    def _ways(self) -> dict[Place, Way | Derived]:
        return dict(self.plan)

    @property
    def freedom(self) -> Freedom:
        return Freedom.ASSUME_FINITE if self.plan else Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Extremes | None]:
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            return value, None
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return value, extremes.plain_extremes(value, with_total=False)
        way = self._ways.get(place, Way.MASKED)
        if isinstance(way, Derived):
            return value, Extremes(None, None, size=math.prod(value.shape))
        if way is Way.MASKED:
            return value, extremes.masked_extremes(value)
        return value, extremes.plain_extremes(value, with_total=way is Way.GUARDED)

    def merge(self, first: Extremes, second: Extremes) -> Extremes:
        return extremes.merge(first, second)

    def blank(self, like: Extremes) -> Extremes:
        return extremes.blank(like)

    def __call__(self, result: Result) -> Measured:
        notes: dict[Place, Extremes] = dict(result.notes)
        for place, way in self.plan:
            if isinstance(way, Derived) and place in notes:
                notes[place] = _derive(way, notes[way.source], notes[place].size)
        places = tuple(sorted(notes))
        counted = tuple(place for place in places if notes[place].counts is not None)
        lows, highs = _stack([notes[p].low for p in places]), _stack([notes[p].high for p in places])
        unmasked = np.array([self._ways.get(place) in (Way.PLAIN, Way.GUARDED) for place in places], bool)
        in_bounds = (lows > -BOUND) & (highs < BOUND)
        totals = _stack([note.total for note in notes.values() if note.total is not None])
        return Measured(
            lows,
            highs,
            _stack([notes[place].counts for place in counted]).astype(np.int32).reshape(-1, 4),
            jnp.any(unmasked & ~in_bounds) | ~jnp.all(jnp.isfinite(totals)),
            places,
            counted,
        )


def _stack(values: list[Any]) -> Any:
    """In groups, because XLA's compile time is quadratic in the operands of one concatenation."""
    if len(values) <= _GROUP:
        return jnp.stack(values) if values else jnp.zeros(0, np.float32)
    groups = [jnp.stack(values[start : start + _GROUP]) for start in range(0, len(values), _GROUP)]
    return jnp.concatenate(lax.optimization_barrier(groups))


def _derive(way: Derived, source: Extremes, size: int) -> Extremes:
    derived = replace(source, total=None, size=size)
    if way.low is not None and size:
        low, high = (jnp.clip(bound, way.low, way.high) for bound in (source.low, source.high))
        return replace(derived, low=low, high=high)
    if way.padding is None or size == source.size:
        return derived
    if np.isfinite(way.padding) and way.padding != LOWEST:
        padding = np.float32(way.padding)
        return replace(derived, low=jnp.minimum(source.low, padding), high=jnp.maximum(source.high, padding))
    counts = np.zeros(4, np.int32)
    counts[AT_LOWEST if way.padding == LOWEST else INFINITE] = size - source.size
    return replace(derived, counts=counts)
