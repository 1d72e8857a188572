"""The twin's float pass: it takes its values from the integer model, and supplies their derivatives."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph.names import Place
from ...quantization.simulated import Rounding
from ...runtime.evaluator import Evaluator
from ...runtime.passes.speed import optimize
from ...runtime.program import Step
from .twin_graph import TwinGraph
from .unquantized import nodes_of

# How fast each curve flattens: its slope falls as exp(-rate * distance).
_RATES = {"SOFTMAX": 1.0, "LOG_SOFTMAX": 1.0, "LOGISTIC": 1.0, "TANH": 2.0}
_TRUE_UP_TO, _TAIL = 10, 4  # float32 still tells 1 - exp(-14) from 1


@jax.custom_jvp
def _with_value(x: Array, value: Array) -> Array:
    """`value`, with the derivative of `x`."""
    return value


_with_value.defjvp(lambda primals, tangents: (_with_value(*primals), tangents[0]))


@dataclass(frozen=True)
class _IntegerValues(Rounding):
    """Gives each tensor the integer model's value, with the rounding's slope, or 1 if it is `unclipped`."""

    unclipped: frozenset[Place] = frozenset()

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        levels, integer_values = extras
        rounded, _ = super().visit(place, value, levels)
        value = _with_value(value, rounded) if place in self.unclipped else rounded
        if place in integer_values and not isinstance(value, np.ndarray):  # a shape must stay known
            value = _with_value(value, integer_values[place])
        return value, value if place in self.noted else None


def surrogate(twin: TwinGraph, noted: frozenset[Place] = frozenset()) -> Evaluator:
    hook = _IntegerValues(twin.rounded, noted, unclipped=_saturating(twin))
    program = twin.executable.program
    bodies = {
        s: replace(body, steps=tuple(_with_tails(step, twin.rounded) for step in body.steps))
        for s, body in program.bodies.items()
    }
    return Evaluator(optimize(replace(program, bodies=bodies), jax.default_backend(), hook.freedom), hook)


def _saturating(twin: TwinGraph) -> frozenset[Place]:
    """The outputs of SOFTMAX and the like. A probability of 1 is past the last level, yet is no outlier."""
    found: set[Place] = set()
    for node in nodes_of(twin.graph, twin.entry):
        op, s = node.operator, node.subgraph
        outputs = {(s, index) for index in op.outputs}
        only_moves = op.kind == "QUANTIZE" or outputs.isdisjoint(twin.rounded)
        is_curve = op.kind in _RATES or op.options.get("fused_activation_function") == "TANH"
        if is_curve or (only_moves and any((s, index) in found for index in op.inputs)):
            found |= outputs & twin.group_of.keys()
    return frozenset(found)


def _with_tails(step: Step, rounded: frozenset[Place]) -> Step:
    """Take the slope of a large logit at a smaller one, where float32 is not yet flat. Their order stays."""
    node, function = step.node, step.function
    if node is None or function is None or step.kind not in _RATES or step.outputs[0] not in rounded:
        return step
    if (rate := _RATES[step.kind] * node.operator.options.get("beta", 1)) <= 0:
        return step

    def curve(x: Array, *, require: Any) -> tuple[Any, ...]:
        logits = lax.stop_gradient(x)
        logits = rate * (logits - logits.max(-1, keepdims=True) if "SOFTMAX" in step.kind else logits)
        near = logits.clip(-_TRUE_UP_TO, _TRUE_UP_TO)
        tail = _TAIL * jnp.sign(logits) * (1 - _TAIL / (_TAIL + abs(logits - near)))
        return function(_with_value(x, ((near + tail) / rate).astype(x.dtype)), require=require)

    return replace(step, function=curve)
