"""Count one record's values in histogram bins on the device, and add the records up.

Only a window of the bins leaves the device: the sixteen doublings that end at the record's largest
magnitude. Smaller values count as zero, as they would on a 16-bit grid. The window depends on that
record alone, so the sums do not depend on order, batches or shards.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from ...ranges.histograms import BIN_LIMIT, MANTISSA_BITS, SHIFT, Histogram
from ...runtime.compiled import Finish
from ...runtime.frame import Hook
from ...runtime.model import Model
from ...runtime.runner import Runner, RunOptions
from .extremes import is_kept

_DOUBLINGS = 16
_REACH = _DOUBLINGS << MANTISSA_BITS  # a window's slots are _REACH +- the bin above its base
_SLOTS = 2 * _REACH
COUNTS_BYTES = 4 * _SLOTS
_LEFT_OUT = 0
_BATCH_BYTES = 1 << 26


class BinCounts(NamedTuple):
    """The window of bins that starts at bin `base`."""

    base: Any
    counts: Any


def spacing(size: int, limit: int) -> int:
    """A step that picks at most `limit` of `size` values, and meets every channel and position."""
    stride = max(1, -(-size // limit))
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def count(values: Any, stride: int = 1, largest: Any = None) -> BinCounts:
    """Each `stride`-th value counts `stride` times. NaN, infinities and the lowest float are left out.

    `largest` is the greatest magnitude of the others, which saves a pass if it is known.
    """
    values = jnp.asarray(values).astype(np.float32)
    if largest is None:
        largest = jnp.where(is_kept(values), jnp.abs(values), 0).max(initial=0)
    base = jnp.maximum((_bin(largest) >> MANTISSA_BITS) + 1 - _DOUBLINGS, 0) << MANTISSA_BITS

    @custom_vmap
    def counted(values: Any, bases: Any) -> Any:
        run = partial(_scattered, values, bases, stride)

        def apart() -> Any:
            # The condition always holds. It keeps XLA from fusing in what made the values, unvectorized.
            return lax.cond(bases.min() >= 0, run, lambda: jnp.zeros((*bases.shape, _SLOTS), np.int32))

        return lax.platform_dependent(cpu=apart, default=run)

    @counted.def_vmap
    def for_many(size: int, is_batched: list[bool], *arrays: Any) -> tuple[Any, bool]:
        pairs = zip(arrays, is_batched, strict=True)
        return counted(
            *(array if batched else lax.broadcast(array, (size,)) for array, batched in pairs)
        ), True

    return BinCounts(base, counted(values, base))


def _scattered(values: Any, bases: Any, stride: int) -> Any:
    """A window for each of `bases`, in one flat scatter: XLA's batched one is six times slower."""
    rows = values.reshape(bases.size, values.size // bases.size)
    rows = lax.slice_in_dim(rows, 0, None, stride, axis=1)
    above = jnp.clip(_bin(rows) - bases.reshape(-1, 1), 0, _REACH - 1)
    slots = jnp.where(is_kept(rows), _REACH + jnp.where(rows < 0, -above, above), _LEFT_OUT)
    slots += _SLOTS * lax.broadcasted_iota(np.int32, slots.shape, 0)  # custom_vmap takes no array constant
    return _added(slots.reshape(-1), stride, bases.size * _SLOTS).reshape(*bases.shape, _SLOTS)


def _bin(values: Any) -> Any:
    return (lax.bitcast_convert_type(values, np.int32) & 0x7FFFFFFF) >> SHIFT


def merge(first: BinCounts, second: BinCounts) -> BinCounts:
    base = jnp.maximum(first.base, second.base)
    above = np.arange(-_REACH, _REACH, dtype=np.int32)

    def moved(window: BinCounts) -> Any:
        slots = _REACH + np.sign(above) * jnp.maximum(abs(above) - (base - window.base), 0)
        return _added(slots.at[_LEFT_OUT].set(_LEFT_OUT), window.counts)

    return BinCounts(base, moved(first) + moved(second))


def runner_with_room(windows: int, model: Model, hook: Hook, finish: Finish, settings: RunOptions) -> Runner:
    """A runner whose batches are small enough for the memory, with so many BinCounts for each record."""
    fitting = 1 << max(0, (_BATCH_BYTES // (COUNTS_BYTES * max(1, windows))).bit_length() - 1)
    runner = Runner(model, hook, finish, settings)
    if settings.batch_size or runner.batch_size(tuple(t.shape for t in model.inputs)) <= fitting:
        return runner
    return Runner(model, hook, finish, replace(settings, batch_size=fitting))


def _added(slots: Any, amounts: Any, size: int = _SLOTS) -> Any:
    return (
        jnp.zeros(size, np.int32)
        .at[slots]
        .add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
    )


class Totals:
    """One tensor's windows, summed by base: there are few, however many records come."""

    def __init__(self) -> None:
        self._by_base: dict[int, np.ndarray] = {}

    def add(self, windows: BinCounts) -> None:
        """`windows` holds NumPy arrays stacked over records."""
        bases = set(windows.base.tolist())
        for base in bases:
            rows = windows.counts if len(bases) == 1 else windows.counts[windows.base == base]
            self._by_base[base] = rows.sum(axis=0, dtype=np.int64) + self._by_base.get(base, 0)

    def histogram(self) -> Histogram:
        counts = np.zeros(2 * BIN_LIMIT, np.int64)
        above = np.arange(1 - _REACH, _REACH)
        for base, window in self._by_base.items():
            counts[BIN_LIMIT + above + np.sign(above) * base] += window[1:]
        held = np.flatnonzero(counts)
        return Histogram(held - BIN_LIMIT, counts[held])
