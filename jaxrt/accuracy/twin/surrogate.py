"""The twin's float pass: it takes its values from the integer model, and supplies their derivatives."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph.names import Place
from ...runtime.evaluator import Evaluator
from ...runtime.program import Step
from ...runtime.speed_passes import optimize
from .rounding import Rounding, Steps
from .structure import Blueprint
from .unquantized import nodes_of

# How fast each curve flattens: its slope falls as exp(-rate * distance).
_RATES = {"SOFTMAX": 1.0, "LOG_SOFTMAX": 1.0, "LOGISTIC": 1.0, "TANH": 2.0}
_TRUE_UP_TO, _TAIL = 10, 4  # float32 still tells 1 - exp(-14) from 1


@jax.custom_jvp
def _with_value(x: Array, value: Array) -> Array:
    """`value`, with the derivative of `x`."""
    return value


_with_value.defjvp(lambda primals, tangents: (_with_value(*primals), tangents[0]))


@dataclass(frozen=True, eq=False)
class _Pinning(Rounding):
    """The extras are the grids, and the integer model's values. No slope of the `unclipped` is cut off."""

    unclipped: frozenset[Place] = frozenset()

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        steps: Mapping[Place, Steps] = extras[0]
        rounded, _ = super().visit(place, value, steps)
        value = _with_value(value, rounded) if place in self.unclipped else rounded
        if place in extras[1] and not isinstance(value, np.ndarray):  # a shape must stay known
            value = _with_value(value, extras[1][place])
        return value, value if place in self.noted else None


def surrogate(blueprint: Blueprint, noted: frozenset[Place] = frozenset()) -> Evaluator:
    hook = _Pinning(blueprint.rounded, noted, _squashed(blueprint))
    program = blueprint.executable.program
    bodies = {
        s: replace(body, steps=tuple(_with_tails(step, blueprint.rounded) for step in body.steps))
        for s, body in program.bodies.items()
    }
    return Evaluator(optimize(replace(program, bodies=bodies), jax.default_backend(), hook.freedom), hook)


def _squashed(blueprint: Blueprint) -> frozenset[Place]:
    """Probabilities and the like. One that rounds to 1 lies past the end of its grid, yet is no outlier."""
    found: set[Place] = set()
    for node in nodes_of(blueprint.graph, blueprint.entry):
        op, s = node.operator, node.subgraph
        outputs = {(s, index) for index in op.outputs}
        only_moves = op.kind == "QUANTIZE" or outputs.isdisjoint(blueprint.rounded)
        is_curve = op.kind in _RATES or op.options.get("fused_activation_function") == "TANH"
        if is_curve or (only_moves and any((s, index) in found for index in op.inputs)):
            found |= outputs & blueprint.ties.grid_of.keys()
    return frozenset(found)


def _with_tails(step: Step, rounded: frozenset[Place]) -> Step:
    """Far out, a float32 curve is flat too. There its slope is taken nearer in, keeping the logits' order."""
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
