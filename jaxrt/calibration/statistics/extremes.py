"""The minimum and maximum of every tensor in each record: the statistic that is always taken."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...graph.names import Place
from ...ranges.summaries import RecordRanges
from .reduction_plan import BOUND, Derived, Measured, Plan, Reduction
from .statistic import Statistic

LOWEST = np.finfo(np.float32).min
NAN, INFINITE, AT_LOWEST, ALL_NAN = range(4)
INF = np.float32(np.inf)
_GROUP = 32
_MASKED = Measured(Reduction.MASKED)
_ROW = 1 << 14  # XLA reduces a longer row with two GPU kernels
_FEW, _MOST_ROWS = 128, 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extremes:
    """With nothing to measure, `low` is +inf and `high` -inf. They may be vectors, which `pack` reduces.

    `total` is the sum of the values, which is not finite if one of them is not. `counts` is indexed by
    NAN, INFINITE, AT_LOWEST and ALL_NAN. Either is None where it was not taken. With `blocks`, the arrays
    have a row for each of those tensors, whose own notes are empty.
    """

    low: Any
    high: Any
    total: Any = None
    counts: Any = None
    size: int = field(default=0, metadata={"static": True})
    blocks: tuple[Place, ...] = field(default=(), metadata={"static": True})


class _Origin(NamedTuple):
    """A range is the one measured at `position`, with each of its ends clipped to an interval."""

    position: int
    low: tuple[float, ...] = (-math.inf, math.inf)
    high: tuple[float, ...] = (-math.inf, math.inf)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedExtremes:
    """Those of all tensors. `origins` finds `places` in `lows` and `highs`; `counts` follows `counted`."""

    lows: Any
    highs: Any
    counts: Any
    doubtful: Any  # the plan may not hold for this record: measure it again without one
    places: tuple[Place, ...] = field(metadata={"static": True})
    origins: tuple[_Origin, ...] = field(metadata={"static": True})
    counted: tuple[Place, ...] = field(metadata={"static": True})


@dataclass(frozen=True)
class RecordExtremes(Statistic):
    """With an empty plan, every float tensor is masked, which is right whatever the values are."""

    name: str = "extremes"
    plan: Plan = ()
    platform: str = "cpu"

    @cached_property
    def _planned(self) -> dict[Place, Measured | Derived]:
        return dict(self.plan)

    def observe(self, values: Any, place: Place, extremes: None) -> Extremes:
        how = self._planned.get(place, _MASKED)
        if not jnp.issubdtype(values.dtype, jnp.floating):
            return _plain(values, with_total=False)
        if isinstance(how, Derived):
            return Extremes(None, None, size=math.prod(values.shape))
        if how.reduction is Reduction.MASKED:
            return _masked(values)
        if self.platform == "gpu" and how.order is not None and values.size:
            return _by_rows(values, how)
        return _plain(values, how.reduction is Reduction.GUARDED)

    def treatment(self, place: Place) -> Hashable:
        how = self._planned.get(place)
        return Derived if isinstance(how, Derived) else how

    def combine(self, first: Extremes, second: Extremes) -> Extremes:
        def added(a: Any, b: Any) -> Any:
            return b if a is None else a if b is None else a + b

        low, high = jnp.minimum(first.low, second.low), jnp.maximum(first.high, second.high)
        total, counts = added(first.total, second.total), added(first.counts, second.counts)
        return Extremes(low, high, total, counts, first.size)

    def blank(self, like: Extremes) -> Extremes:
        return replace(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like), low=INF, high=-INF)

    def pack(self, notes: dict[Place, Extremes]) -> PackedExtremes:
        places = tuple(sorted(notes))
        measured = [place for place in places if notes[place].low is not None and not notes[place].blocks]
        alone, stacked = [notes[p] for p in measured], [notes[p] for p in places if notes[p].blocks]
        measured += [place for note in stacked for place in note.blocks]
        lows = _joined([note.low for note in alone], [note.low for note in stacked], lax.reduce_min, INF)
        highs = _joined([note.high for note in alone], [note.high for note in stacked], lax.reduce_max, -INF)
        unmasked = [place in self._planned and notes[place].counts is None for place in measured]
        in_bounds = (lows > -BOUND) & (highs < BOUND)
        sums = [[note.total for note in some if note.total is not None] for some in (alone, stacked)]
        totals = _joined(sums[0], sums[1], lax.reduce_sum, np.float32(0))
        doubtful = jnp.any(np.array(unmasked, bool) & ~in_bounds) | ~jnp.all(jnp.isfinite(totals))

        origins = {place: _Origin(position) for position, place in enumerate(measured)}
        for place, how in self.plan:
            if isinstance(how, Derived) and place in notes and place not in origins:
                origins[place], notes[place] = _derive(
                    how, origins[how.source], notes[how.source], notes[place]
                )
        counted = tuple(place for place in places if notes[place].counts is not None)
        counts = _stack([notes[place].counts for place in counted]).astype(np.int32).reshape(-1, 4)
        return PackedExtremes(
            lows, highs, counts, doubtful, places, tuple(origins[p] for p in places), counted
        )

    def init(self) -> list[RecordRanges]:
        """A block for each batch follows. They all count what is left out in this one."""
        rows = np.zeros((0, len(self.sources)), np.float32)
        return [RecordRanges(rows, rows, np.zeros(0, np.int64), np.zeros((len(self.sources), 3), np.int64))]

    def update(self, state: list[RecordRanges], packed: PackedExtremes, records: np.ndarray) -> None:
        counted, columns = ([self.columns[p] for p in places] for places in (packed.counted, packed.places))
        state[0].left_out[counted] += packed.counts[..., :ALL_NAN].sum(axis=0, dtype=np.int64)
        both = np.full((2, len(records), len(self.sources)), np.nan, np.float32)
        positions = [origin.position for origin in packed.origins]
        ends = (
            np.array([(*origin.low, *origin.high) for origin in packed.origins], np.float32).reshape(-1, 4).T
        )
        lows, highs = packed.lows[:, positions].clip(*ends[:2]), packed.highs[:, positions].clip(*ends[2:])
        both[..., columns] = np.where(lows <= highs, (lows, highs), np.nan)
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
    axes = tuple(range(values.ndim))
    values = values.astype(np.uint8) if values.dtype == bool else values
    total = lax.reduce_sum(values.astype(np.float32), axes) if with_total else None
    low, high = lax.reduce_min(values, axes), lax.reduce_max(values, axes)
    return Extremes(low.astype(np.float32), high.astype(np.float32), total, size=size)


def _by_rows(values: Any, how: Measured) -> Extremes:
    """Like `_plain`, in one pass that a GPU fuses with the tensor's producer. A NaN shows as -inf.

    A second kernel would finish the reduction of each large tensor. This leaves the extremes of its rows
    instead, and a small tensor's very values, for `pack` to finish for all tensors at once.
    """
    values, size = jnp.asarray(values).astype(np.float32), values.size
    if how.order and len(how.order) == values.ndim:
        values = values.transpose(how.order)
    rows = values.reshape(_row_count(values.shape), -1)
    lowest = jnp.where(jnp.isnan(rows), -INF, rows) if how.reduction is Reduction.GUARDED else rows
    return Extremes(lax.reduce_min(lowest, (1,)), lax.reduce_max(rows, (1,)), size=size)


def _row_count(shape: tuple[int, ...]) -> int:
    """At best a multiple of the outermost axis, which lets XLA share a kernel with a layer norm's sums."""
    size = math.prod(shape)
    if size <= _FEW:
        return size
    outermost = next(length for length in shape if length > 1)
    counts = (1, *range(outermost, _MOST_ROWS + 1, outermost), *range(2, _MOST_ROWS + 1))
    return next((count for count in counts if size % count == 0 and size <= count * _ROW), 1)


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


def _joined(alone: list[Any], stacked: list[Any], reduce: Any, neutral: np.float32) -> Any:
    """A vector with one value for each of `alone`, and then for each row of `stacked`."""
    if any(map(jnp.ndim, alone)):
        width = max(map(jnp.size, alone))
        alone = [lax.pad(jnp.ravel(part), neutral, [(0, width - jnp.size(part), 0)]) for part in alone]
    parts = [reduce(part, (1,)) if part.ndim > 1 else part for part in (_stack(alone), *stacked)]
    return jnp.concatenate(parts) if stacked else parts[0]


def _derive(how: Derived, origin: _Origin, source: Extremes, note: Extremes) -> tuple[_Origin, Extremes]:
    """Worked out while tracing, and applied on the host: a derived range costs the device nothing."""
    note = replace(note, counts=source.counts)
    if how.low is not None and note.size:
        low, high = (tuple(np.clip(ends, how.low, how.high).tolist()) for ends in (origin.low, origin.high))
        return _Origin(origin.position, low, high), note
    if how.padding is None or note.size == source.size:
        return origin, note
    if np.isfinite(how.padding) and how.padding != LOWEST:
        low = tuple(min(end, how.padding) for end in origin.low)
        return _Origin(origin.position, low, tuple(max(end, how.padding) for end in origin.high)), note
    counts = np.zeros(4, np.int32)
    counts[AT_LOWEST if how.padding == LOWEST else INFINITE] = note.size - source.size
    return origin, replace(note, counts=counts)
