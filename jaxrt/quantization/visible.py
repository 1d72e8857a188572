"""For each float activation, the interval outside which no reader can tell its values apart."""

import math
from collections.abc import Mapping

import numpy as np

from ..graph.edit.draft import Draft, Op, Range, Value, floats
from ..ops.core.fused import CLAMPS
from .rules import LITERT, PICKING

EVERYTHING = (-math.inf, math.inf)
_CLAMPS = CLAMPS | {"RELU_0_TO_1": (0, 1)}
# Below these, GELU and SiLU are within a quarter of a step of zero, for an output whose range is one wide.
_GELU_LOW = {8: -3.5, 16: -4.9}
_SILU_LOW = {8: -9.2, 16: -15.2}


def visible_bounds(draft: Draft, bits: int = 8) -> dict[Value, Range]:
    """Clipping a tensor to its bounds moves no result by more than a quarter of a `bits`-bit step.

    They are infinite where nothing is known, and for a model's output. No range need be recorded.
    """
    bounds: dict[Value, Range] = {}
    for value in reversed(floats(draft.activations())):
        seen = [_seen_by(op, position, bounds, bits) for op, position in value.uses] or [EVERYTHING]
        bounds[value] = min(low for low, _ in seen), max(high for _, high in seen)
    return bounds


def _seen_by(op: Op, position: int, bounds: Mapping[Value, Range], bits: int) -> Range:
    if not op.outputs or not all(value in bounds for value in op.outputs):
        return EVERYTHING
    after = min(bounds[v][0] for v in op.outputs), max(bounds[v][1] for v in op.outputs)
    after = _before_activation(op.activation, after, bits)
    if gate := _silu_gate(op):
        return EVERYTHING if op.sources[position] is gate else (_SILU_LOW[bits], math.inf)
    if op.kind in _CLAMPS or op.kind == "TANH":
        return _before_activation(op.kind, after, bits)
    if op.kind == "LOGISTIC":
        reach = math.log(4 * 2**bits)
        return -reach, reach
    if op.kind == "HARD_SWISH":
        return -3, math.inf
    if op.kind == "GELU":
        return _GELU_LOW[bits], math.inf
    if op.kind in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM") and op.sources[1 - position].is_constant:
        return _before_constant(op.kind, position, op.sources[1 - position].tensor.data, after)
    return after if op.kind in PICKING | LITERT.joining else EVERYTHING


def _silu_gate(op: Op) -> Value | None:
    """The second factor of x * LOGISTIC(x)."""
    for x, gate in (op.sources, op.sources[::-1]) if op.kind == "MUL" else ():
        if gate.producer and gate.producer.kind == "LOGISTIC" and gate.producer.sources[0] is x:
            return gate
    return None


def _before_activation(name: str, after: Range, bits: int) -> Range:
    if name == "TANH":
        reach = math.log(4 * 2**bits) / 2
        return -reach, reach
    if name not in _CLAMPS:
        return after if name == "NONE" else EVERYTHING
    low, high = _CLAMPS[name]
    return _within(after, -math.inf if low is None else low, math.inf if high is None else high)


def _within(bounds: Range, low: float, high: float) -> Range:
    return min(max(bounds[0], low), high), max(min(bounds[1], high), low)


def _before_constant(kind: str, position: int, constant: np.ndarray, after: Range) -> Range:
    values = constant.astype(np.float64).ravel()
    if not values.size or not np.isfinite(values).all():
        return EVERYTHING
    if kind == "MAXIMUM":
        return _within(after, float(values.min()), math.inf)
    if kind == "MINIMUM":
        return _within(after, -math.inf, float(values.max()))
    ends = np.array(after)[:, None]
    if kind == "MUL":
        ends = ends / values[values != 0] if values.any() else np.array(EVERYTHING)
    elif kind == "ADD":
        ends = ends - values
    else:
        ends = values - ends if position else ends + values
    return float(ends.min()), float(ends.max())
