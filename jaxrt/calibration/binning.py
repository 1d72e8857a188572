"""Count one record's values on the device, and add the records up.

Only a window of the bins leaves the device: the sixteen doublings that end at the record's largest
magnitude. Smaller values count as zero, as they would on a 16-bit grid. The window depends on that
record alone, so the sums do not depend on order, batches or shards.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..runtime.frame import Hook
from ..runtime.model import Model
from ..runtime.runner import Finish, Runner, Settings
from .extremes import LOWEST
from .histograms import BIN_LIMIT, MANTISSA_BITS, SHIFT, Histogram

_DOUBLINGS = 16
_REACH = _DOUBLINGS << MANTISSA_BITS  # a window's slots are _REACH +- the bin above its base
_LEFT_OUT = 0
_BATCH_BYTES = 1 << 26


class Window(NamedTuple):
    base: Any
    counts: Any


def spacing(size: int, limit: int) -> int:
    """A step that picks at most `limit` of `size` values, and meets every channel and position."""
    stride = max(1, -(-size // limit))
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def count(values: Any, weight: Any = 1) -> Window:
    """Each value counts `weight` times. NaN, infinities and the lowest float are left out."""
    values = jnp.asarray(values).astype(np.float32).reshape(-1)
    bits = lax.bitcast_convert_type(values, np.int32)
    magnitudes = (bits & 0x7FFFFFFF) >> SHIFT
    kept = (magnitudes < BIN_LIMIT) & (values != LOWEST)
    top = jnp.where(kept, magnitudes, 0).max(initial=0)
    base = jnp.maximum((top >> MANTISSA_BITS) + 1 - _DOUBLINGS, 0) << MANTISSA_BITS
    above = jnp.maximum(magnitudes - base, 0)
    slots = jnp.where(kept, _REACH + jnp.where(bits < 0, -above, above), _LEFT_OUT)
    return Window(base, _added(slots, jnp.asarray(weight, np.int32)))


def merge(first: Window, second: Window) -> Window:
    base = jnp.maximum(first.base, second.base)
    above = np.arange(-_REACH, _REACH, dtype=np.int32)

    def moved(window: Window) -> Any:
        slots = _REACH + np.sign(above) * jnp.maximum(abs(above) - (base - window.base), 0)
        return _added(slots.at[_LEFT_OUT].set(_LEFT_OUT), window.counts)

    return Window(base, moved(first) + moved(second))


def runner_with_room(windows: int, model: Model, hook: Hook, finish: Finish, settings: Settings) -> Runner:
    """A graph of many small tensors takes large batches, whose windows would fill the memory."""
    fitting = 1 << max(0, (_BATCH_BYTES // (8 * _REACH * max(1, windows))).bit_length() - 1)
    runner = Runner(model, hook, finish, settings)
    if settings.batch_size or runner.batch_size(tuple(t.shape for t in model.inputs)) <= fitting:
        return runner
    return Runner(model, hook, finish, replace(settings, batch_size=fitting))


def _added(slots: Any, amounts: Any) -> Any:
    return jnp.zeros(2 * _REACH, np.int32).at[slots].add(amounts, mode="promise_in_bounds")


class Totals:
    """One tensor's windows, summed by base: there are few, however many records come."""

    def __init__(self) -> None:
        self._by_base: dict[int, np.ndarray] = {}

    def add(self, windows: Window) -> None:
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
