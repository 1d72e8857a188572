"""Find the float weights that a quantized model's were rounded from."""

from collections import defaultdict

import numpy as np

from ...errors import ModelError, quoted
from ...graph import Graph, Usage
from ...graph.edit.opening import close_drafts
from ...quantization.preparation import open_float_drafts
from .twin_graph import TwinGraph
from .unquantized import bias_scale

_NEARLY_HALF = 0.49  # of a step: at 16 bits, float32 still tells it from a half


def with_plain_weights(graph: Graph) -> Graph:
    """The float model as the quantizer sees it, with its weights decoded to float32."""
    return close_drafts(graph, open_float_drafts(graph))


def find_float_weights(twin: TwinGraph, plain: Graph) -> dict[str, np.ndarray]:
    """For each quantized weight, the constant of its name and shape; the nearest, of several."""
    constants = defaultdict(list)
    for s, subgraph in enumerate(plain.subgraphs):
        for tensor in subgraph.tensors:
            if tensor.usage is Usage.CONSTANT and tensor.type.is_float:
                constants[s, tensor.name, tensor.size].append(tensor)
    found = {}
    for name, stored in twin.executable.stored_params().items():
        place = twin.weight_places[name]
        alike = constants[place[0], twin.tensor(place).name, stored.size]
        if alike and place in twin.quantized:
            candidates = [tensor.data.astype(np.float32).reshape(stored.shape) for tensor in alike]
            found[name] = min(candidates, key=lambda values: abs(values - stored).sum(dtype=np.float64))
    return found


def unrounded_start(twin: TwinGraph, original: Graph) -> dict[str, np.ndarray]:
    """The original's weights, clipped so that they round to the stored integers."""
    float_weights = find_float_weights(twin, with_plain_weights(original))
    stored, start = twin.executable.stored_params(), {}
    for name, place in twin.weight_places.items():
        if place in twin.group_of:
            step = twin.group_of[place].scale
            if (
                name not in float_weights
                or np.mean(abs(float_weights[name] - stored[name]) <= 2 * step) < 0.5
            ):
                problem = "other values for" if name in float_weights else "no float weights named"
                raise ModelError(
                    f"the original has {problem} {quoted(name)}. Give the float model that this one was "
                    "quantized from, or leave it out, as for one that was equalized or rotated."
                )
        elif name in float_weights and place in twin.bias_factors:
            # Past this many steps, a float32 has no fraction to give, and the stored integer must stand.
            scale = bias_scale(*map(twin.tensor, twin.bias_factors[place]))
            step = scale * (abs(twin.tensor(place).data) < 2**15)
        else:
            continue
        reach = np.float32(_NEARLY_HALF) * step
        start[name] = np.clip(float_weights[name], stored[name] - reach, stored[name] + reach)
    return start
