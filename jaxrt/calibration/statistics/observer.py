"""The hook that shows every tensor to the statistics."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...graph.names import Place
from ...runtime.frame import Freedom, Hook, Result
from .extremes import RecordExtremes
from .reduction_plan import Plan
from .statistic import Statistic


@dataclass(frozen=True)
class Observer(Hook):
    """Its note on a tensor is a tuple: that of the extremes, then each statistic's or None."""

    plan: Plan = ()
    statistics: tuple[Statistic, ...] = ()
    platform: str = "cpu"

    @cached_property
    def _all(self) -> tuple[Statistic, ...]:
        return RecordExtremes(plan=self.plan, platform=self.platform), *self.statistics

    @property
    def freedom(self) -> Freedom:
        return Freedom.ASSUME_FINITE if self.plan else Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            return value, None
        extremes = self._all[0].observe(value, place, None)
        if not (self.statistics and jnp.issubdtype(value.dtype, jnp.floating)):
            return value, (extremes, *[None] * len(self.statistics))
        values = jnp.asarray(value).astype(np.float32)
        others = (s.observe(values, place, extremes) if place in s.columns else None for s in self.statistics)
        return value, (extremes, *others)

    def treatment(self, place: Place) -> Hashable:
        others = (place in s.columns and (s.treatment(place),) for s in self.statistics)
        return self._all[0].treatment(place), *others

    def unstack(self, places: Sequence[Place], notes: Any) -> dict[Place, Any]:
        """The extremes stay in one piece, since XLA would compile a kernel for each slice."""
        if notes[0].low is None or notes[0].counts is not None:
            return super().unstack(places, notes)
        empty = replace(notes[0], low=None, high=None, total=None)
        apart = super().unstack(places, (empty, *notes[1:]))
        return apart | {places[0]: (replace(notes[0], blocks=tuple(places)), *apart[places[0]][1:])}

    def merge(self, first: Any, second: Any) -> Any:
        notes = zip(self._all, first, second, strict=True)
        return tuple(None if a is None else statistic.combine(a, b) for statistic, a, b in notes)

    def blank(self, like: Any) -> Any:
        return tuple(None if note is None else s.blank(note) for s, note in zip(self._all, like, strict=True))

    def __call__(self, result: Result) -> tuple[Any, ...]:
        return tuple(
            statistic.pack({place: note[i] for place, note in result.notes.items() if note[i] is not None})
            for i, statistic in enumerate(self._all)
        )
