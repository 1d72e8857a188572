"""Narrow each range to what its readers pass on, so that a value which none can see sets no scale.

The padding before a max pool is the usual case: the pool's range goes back to it, and it saturates.
"""

import numpy as np

from ..graph.edit.draft import Draft, Op, Range, Value, floats
from .masks import bounds_of
from .rules import COMPARISONS, LITERT, picks
from .scales import FLOAT32
from .weights import float_constants


def inherit_ranges(draft: Draft) -> None:
    """What is only picked from a tensor needs no recorded range of its own."""
    for op in filter(picks, draft.operators()):
        for value in floats(op.outputs):
            if value.range is None and (bounds := floats(op.sources)[0].range):
                value.set_range(bounds)


def narrow_ranges(draft: Draft) -> None:
    ops = draft.operators()
    own = {value: bounds_of(value) for op in ops for value in floats(op.sources)}
    for value in reversed(floats(draft.activations())):
        if value.range and value.uses:
            lows, highs = zip(*(_passed_on(value, op, p, own) for op, p in value.uses), strict=True)
            value.set_range((min(lows), max(highs)))
    for op in (op for op in ops if op.kind in ("ADD", "SUB")):
        for position, constant in float_constants(op):
            values, (low, high) = constant.tensor.data, _term_bounds(op, position, own)
            if (values < min(low, 0)).any() or (values > max(high, 0)).any():
                op.inputs[position] = constant.storing(values.clip(min(low, 0), max(high, 0)), FLOAT32)


def _passed_on(value: Value, reader: Op, position: int, own: dict[Value, Range]) -> Range:
    if reader.kind in COMPARISONS:  # on one grid, equal values stay equal
        lows, highs = zip(*(own[side] for side in reader.sources if not side.is_constant), strict=True)
        return min(lows), max(highs)
    results = [result.range for result in floats(reader.outputs) if result.range]
    if not results or len(results) < len(floats(reader.outputs)):
        return bounds_of(value)
    if picks(reader):
        return min(low for low, _ in results), max(high for _, high in results)
    if reader.kind in LITERT.joining and reader.activation == "NONE":
        limits = results[0]
    elif reader.kind in ("ADD", "SUB"):
        limits = _term_bounds(reader, position, own)
    else:
        return bounds_of(value)
    low, high = np.clip(bounds_of(value), *limits)
    return low, high


def _term_bounds(op: Op, position: int, own: dict[Value, Range]) -> Range:
    """Beyond these, the result is out of its range whatever the other term is."""
    other, result = op.sources[1 - position], op.outputs[0].range
    if result is None or op.activation in ("TANH", "SIGN_BIT") or not (other.is_constant or other.range):
        return -np.inf, np.inf
    # A grid holds zero, so either may be that much wider than its range.
    low, high = min(result[0], 0), max(result[1], 0)
    other_low, other_high = own.get(other) or bounds_of(other)
    other_low, other_high = min(other_low, 0), max(other_high, 0)
    if op.kind == "ADD":
        return low - other_high, high - other_low
    return (other_low - high, other_high - low) if position else (low + other_low, high + other_high)
