"""Find the float weights that a quantized model's were rounded from."""

from collections import defaultdict

import numpy as np

from ...errors import ModelError, quoted
from ...graph import Graph, Usage
from ...graph.names import Place
from ...ops.quantized.values import table
from ...quantization.preparation import open_float_drafts
from ...quantization.rewriting import close_drafts
from .structure import Blueprint

_WITHIN_CELL = 0.49  # of a step: near enough to a tie, yet float32 tells it from one at 16 bits


def with_plain_weights(graph: Graph) -> Graph:
    """The float model as the quantizer sees it."""
    return close_drafts(graph, open_float_drafts(graph))


def original_weights(blueprint: Blueprint, plain: Graph) -> dict[str, np.ndarray]:
    """For each quantized weight, the constant of its name and shape; the nearest, of several."""
    constants = defaultdict(list)
    for s, subgraph in enumerate(plain.subgraphs):
        for tensor in subgraph.tensors:
            if tensor.usage is Usage.CONSTANT and tensor.type.is_float:
                constants[s, tensor.name, tensor.size].append(tensor)
    found = {}
    for name, stored in blueprint.executable.stored_params().items():
        place = blueprint.weight_places[name]
        alike = constants[place[0], blueprint.tensor(place).name, stored.size]
        if alike and place in blueprint.tensors:
            candidates = [tensor.data.astype(np.float32).reshape(stored.shape) for tensor in alike]
            found[name] = min(candidates, key=lambda values: abs(values - stored).sum(dtype=np.float64))
    return found


def unrounded_start(blueprint: Blueprint, original: Graph) -> dict[str, np.ndarray]:
    """The original weights, held to where they round to the stored integers."""
    originals = original_weights(blueprint, with_plain_weights(original))
    stored, start = blueprint.executable.stored_params(), {}
    for name, place in blueprint.weight_places.items():
        if place in blueprint.ties.grid_of:
            step = blueprint.ties.grid_of[place].scale
            if name not in originals or np.mean(abs(originals[name] - stored[name]) <= 2 * step) < 0.5:
                problem = "other values for" if name in originals else "no float weights named"
                raise ModelError(
                    f"the original has {problem} {quoted(name)}. Give the float model that this one was "
                    "quantized from, without equalization, or leave it out."
                )
        elif name in originals and place in blueprint.ties.biases:
            # Past this many steps, a float32 has no fraction to give, and the stored integer must stand.
            step = _bias_step(blueprint, place) * (abs(blueprint.tensor(place).data) < 2**15)
        else:
            continue
        reach = np.float32(_WITHIN_CELL) * step
        start[name] = np.clip(originals[name], stored[name] - reach, stored[name] + reach)
    return start


def _bias_step(blueprint: Blueprint, place: Place) -> np.ndarray:
    data, filter = blueprint.ties.biases[place]
    return table(blueprint.tensors[data])[0] * table(blueprint.tensors[filter])[0]
