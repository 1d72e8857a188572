"""Take out of each bias the mean error that rounding its filter adds (Nagel et al., 2019)."""

from dataclasses import replace

import jax
import numpy as np

from ..graph import Graph
from ..ops.core.binding import with_options
from ..ops.core.node import Node
from ..ops.core.registry import KERNELS
from ..quantization.rules import FILTERED
from .tuning.context import Context
from .twin.twin_graph import WEIGHTS, Params


def own_biases(context: Context) -> dict[int, str]:
    """By position among the layers, the name of each bias that has a value per channel and one reader."""
    twin, found = context.twin, {}
    for position, op in enumerate(context.twin_network.operators):
        layout, tensors = FILTERED[op.kind], twin.executable.subgraph.tensors
        place = twin.entry, dict(enumerate(op.inputs)).get(layout.bias, -1)
        name = twin.executable.names.get(place)
        if name in twin.weight_places and (place in twin.bias_factors or place not in twin.quantized):
            bias, filter = tensors[place[1]], tensors[op.inputs[layout.filter]]
            if len(bias.used_by) == 1 and bias.shape == filter.shape[layout.axis : layout.axis + 1]:
                found[position] = name
    return found


def correct_biases(context: Context) -> Params:
    """A layer is linear up to its activation, so its mean error is its output for the mean input."""
    twin, float_weights, params = context.twin, context.float_weights, context.twin.stored_params()
    weights, subgraph = params[WEIGHTS], twin.executable.subgraph
    unfused = (
        replace(op, options={**op.options, "fused_activation_function": "NONE"}) for op in subgraph.operators
    )
    linear, layers, operands = Graph((replace(subgraph, operators=tuple(unfused)),)), {}, {}
    for position, bias in own_biases(context).items():
        layer = Node(linear, 0, context.twin_network.layers[position])
        op, mean_input = layer.operator, context.means.inputs[position]
        filter = twin.executable.names[twin.entry, op.inputs[1]]
        is_shaped = op.kind != "TRANSPOSE_CONV" or subgraph.tensors[op.inputs[0]].raw is not None
        if filter in float_weights and mean_input is not None and is_shaped:
            layers[bias], operands[bias] = layer, (mean_input, weights[filter] - float_weights[filter])
    errors = jax.jit(lambda operands: {b: _mean_output(layers[b], *operands[b]) for b in layers})(operands)
    for bias, error in errors.items():
        weights[bias] = float_weights.get(bias, weights[bias]) - np.nan_to_num(np.asarray(error))
    return params


def _mean_output(node: Node, x: jax.Array, filter: jax.Array) -> jax.Array:
    kind, shape = node.operator.kind, node.inputs[0]
    operands = (shape.data, filter, x) if shape and kind == "TRANSPOSE_CONV" else (x, filter)
    (y,) = with_options(KERNELS[kind], node)(*operands, require=lambda *_: None)
    return y.mean(range(y.ndim - 1))
