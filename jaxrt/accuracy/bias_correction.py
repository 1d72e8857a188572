"""Take out of each bias the mean error that rounding its filter adds (Nagel et al., 2019)."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from ..graph import Graph
from ..ops.core.binding import with_options
from ..ops.core.node import Node
from ..ops.core.registry import KERNELS
from ..quantization.rules import FILTERED
from .tuning.teacher import Survey, Teacher
from .twin.structure import WEIGHTS, Blueprint, Params


def own_biases(blueprint: Blueprint, teacher: Teacher) -> dict[int, str]:
    """By position among the layers, the name of each bias that has a value per channel and one reader."""
    names = {place: name for name, place in blueprint.weight_places.items()}
    found = {}
    for position, op in enumerate(teacher.student.operators):
        layout, tensors = FILTERED[op.kind], blueprint.executable.subgraph.tensors
        place = blueprint.entry, dict(enumerate(op.inputs)).get(layout.bias, -1)
        if place in names and (place in blueprint.ties.biases or place not in blueprint.tensors):
            bias, filter = tensors[place[1]], tensors[op.inputs[layout.filter]]
            if len(bias.used_by) == 1 and bias.shape == filter.shape[layout.axis : layout.axis + 1]:
                found[position] = names[place]
    return found


def corrected(
    blueprint: Blueprint, teacher: Teacher, survey: Survey, originals: Mapping[str, np.ndarray]
) -> Params:
    """A layer is linear up to its activation, so its mean error is its answer to the mean input."""
    params, entry = blueprint.stored_params(), blueprint.entry
    names = {place: name for name, place in blueprint.weight_places.items()}
    weights, subgraph = params[WEIGHTS], blueprint.executable.subgraph
    linear, layers, operands = _without_activations(blueprint.executable.graph, entry), {}, {}
    for position, bias in own_biases(blueprint, teacher).items():
        op = teacher.student.operators[position]
        filter = names.get((entry, op.inputs[1]), "")
        is_shaped = op.kind != "TRANSPOSE_CONV" or subgraph.tensors[op.inputs[0]].raw is not None
        if filter in originals and survey.inputs[position] is not None and is_shaped:
            layers[bias] = Node(linear, 0, teacher.student.layers[position])
            operands[bias] = survey.inputs[position], weights[filter] - originals[filter]
    errors = jax.jit(lambda operands: {b: _mean_output(layers[b], *operands[b]) for b in layers})(operands)
    for bias, error in errors.items():
        weights[bias] = originals.get(bias, weights[bias]) - np.nan_to_num(np.asarray(error))
    return params


def _mean_output(node: Node, x: jax.Array, filter: jax.Array) -> jax.Array:
    kind, shape = node.operator.kind, node.inputs[0]
    operands = (shape.data, filter, x) if shape and kind == "TRANSPOSE_CONV" else (x, filter)
    (y,) = with_options(KERNELS[kind], node)(*operands, require=lambda *_: None)
    return y.mean(range(y.ndim - 1))


def _without_activations(graph: Graph, entry: int) -> Graph:
    """The entry subgraph alone, and with nothing fused."""
    subgraph, linear = graph.subgraphs[entry], {"fused_activation_function": "NONE"}
    operators = tuple(replace(op, options={**op.options, **linear}) for op in subgraph.operators)
    return Graph((replace(subgraph, operators=operators),))
