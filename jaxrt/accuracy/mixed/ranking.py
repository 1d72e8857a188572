"""Rank a large model's layers by how much they need int16, from gradients instead of a run for each."""

from collections.abc import Sequence

import numpy as np

from ...graph.edit.draft import Op, Value, floats
from ...graph.edit.opening import open_drafts
from ...quantization.rules import ONE
from ...quantization.simulated import Levels
from ...runtime.model import Model
from ..judge import Judge
from ..layers import is_layer, layer_input, multiply_adds
from ..sensitivity import Importance, noise_gains
from .layers import Choice
from .planning import Planner, edge_name

_RECORDS = 8
_TYPICAL_STEPS = 16  # the size of a layer's inputs, which is not measured


def by_need(planner: Planner, choices: Sequence[Choice], judge: Judge) -> list[int] | None:
    """The choices' numbers, most needed first. None without gradients, or with layers in subgraphs."""
    draft = open_drafts(planner.graph)[planner.entry]
    layers = {op.outputs[0].name: op for op in draft.operators() if op.outputs}
    if any(name not in layers for choice in choices for name in choice.layers):
        return None
    noise = _noises(planner, list(layers.values()), floats(draft.activations()), judge)
    if not any(noise.values()):
        return None

    remaining: dict[int, set[Op | Value]] = {}
    for number, choice in enumerate(choices):
        ops = [layers[name] for name in choice.layers]
        remaining[number] = noise.keys() & {*ops, *(_source(value) for op in ops for value in op.operands)}

    def loss(number: int) -> float:
        return sum(sorted(noise[part] for part in remaining[number])) / len(choices[number].layers)

    # A tensor is rounded to uint8 once its writer or a reader is, and then costs the others nothing more.
    dropped = []
    while remaining:
        dropped.append(min(remaining, key=loss))
        noise |= dict.fromkeys(remaining.pop(dropped[-1]), 0.0)
    return dropped[::-1]


def _noises(planner: Planner, ops: list[Op], values: list[Value], judge: Judge) -> dict[Op | Value, float]:
    """In proportion to what the outputs lose when a tensor, or an operator's filter, is uint8."""
    powers = {
        name: float(np.square(Levels.of(t).scale, dtype=float).mean()) for name, t in planner.plan(()).items()
    }
    rounded = [value for value in values if value.name in powers and _source(value) is value]
    model, records = Model(planner.graph, subgraph=planner.entry), judge.batches[0].split(_RECORDS)[0]
    outputs = [Importance(judge.power(position)) for position in range(len(model.outputs))]
    gains = noise_gains(
        model, dict.fromkeys(rounded, 1), outputs, records, judge.settings.device, np.random.default_rng(0)
    )
    noise: dict[Op | Value, float] = {value: gains[value].item() * powers[value.name] for value in rounded}
    for op in (op for op in ops if is_layer(op) and op.outputs[0] in gains):
        y = op.outputs[0]
        signal = (
            _TYPICAL_STEPS**2 * powers.get(layer_input(op).name, 0) * multiply_adds(op) / abs(y.tensor.size)
        )
        noise[op] = gains[y].item() * signal * powers.get(edge_name(y.name, 1), 0)
    return noise


def _source(value: Value) -> Value:
    """What is only moved keeps the grid that it has."""
    while (op := value.producer) and op.kind in ONE.forwarding:
        if not (moved := [source for source in floats(op.sources) if not source.is_constant]):
            break
        value = moved[0]
    return value
