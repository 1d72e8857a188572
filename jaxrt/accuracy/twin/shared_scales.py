"""Group the tensors that must share a scale in training, and find the scales that must not change."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...graph import Graph, Tensor, TensorType, Usage
from ...graph.kinds import kinds
from ...graph.names import Place
from ...ops.core.node import Node
from ...ops.quantized.values import limits, table
from ...ops.quantized.via_float import is_real
from ...quantization.rules import FILTERED, FLOAT_ONLY, ONE, TFLITE, WHOLE_NUMBERS
from .unquantized import integer_layer, nodes_of

_FIXED_OUTPUT = {*ONE.fixed, *TFLITE.fixed, *WHOLE_NUMBERS}
# Whole numbers, and kernels that take only some scales.
_FIXED_OPERANDS = FLOAT_ONLY | kinds("CAST EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")


@dataclass(frozen=True, eq=False)
class ScaleGroup:
    """Tensors that share a scale and a zero point, which broadcast against their values."""

    name: str
    places: tuple[Place, ...]
    scale: np.ndarray
    zero_point: np.ndarray
    low: int
    high: int
    is_fixed: bool
    is_symmetric: bool

    @property
    def is_fine(self) -> bool:
        """Of more than 8 bits, where rounding costs little beside clipping."""
        return self.high - self.low > 255


def find_scale_groups(
    graph: Graph,
    entry: int,
    tensors: Mapping[Place, Tensor],
    weights: Collection[Place],
    names: Mapping[Place, str],
    kept: Collection[Place],
) -> tuple[list[ScaleGroup], dict[Place, tuple[Place, Place]]]:
    """The groups of the quantized `tensors`; and for each bias, the input and filter that give its scale.

    Of the constants, only the `weights` may change. The scales of the `kept` tensors are fixed.
    """
    nodes = nodes_of(graph, entry)
    factors: dict[Place, list[tuple[Place, Place]]] = defaultdict(list)
    for node in nodes:
        if layer := integer_layer(node):
            data, filter, bias = ((node.subgraph, tensor.index) for tensor in layer)
            factors[bias].append((data, filter))
    group_of = _sharing(nodes, {place: tensor for place, tensor in tensors.items() if place not in factors})

    fixed = {*kept, *(place for node in nodes for place in _fixed_by(node))}
    fixed |= {place for place, tensor in tensors.items() if _is_fixed(tensor, place in weights)}
    for s in graph.reachable(entry)[1:]:  # nothing rescales a tensor on its way into or out of a subgraph
        fixed |= {(s, index) for index in (*graph.subgraphs[s].inputs, *graph.subgraphs[s].outputs)}
    biases = {}
    for bias, pairs in factors.items():
        operands = {place for pair in pairs for place in pair}
        if bias in weights and operands <= group_of.keys():
            biases[bias] = pairs[0]
        if bias not in biases or len(set(pairs)) > 1:  # one stored bias could not follow them all
            fixed |= operands
    fixed |= _converted_from_fixed(nodes, group_of)

    filters = {
        (n.subgraph, n.operator.inputs[1]) for n in nodes if n.operator.kind in FILTERED and n.inputs[1:]
    }
    groups = [
        _scale_group(
            names[places[0]], places, tensors, not fixed.isdisjoint(places), not filters.isdisjoint(places)
        )
        for places in dict.fromkeys(group_of.values())
    ]
    return groups, biases


def _sharing(nodes: list[Node], tensors: Mapping[Place, Tensor]) -> dict[Place, tuple[Place, ...]]:
    """Group each operator's inputs and outputs that have equal scales and zero points.

    That keeps every such rule of any quantizer, without a list of them. Equality by chance does no harm.
    """
    group_of: dict[Place, tuple[Place, ...]] = {place: (place,) for place in tensors}
    for node in (node for node in nodes if node.operator.kind not in FILTERED):
        inputs, outputs = (
            [place for index in side if (place := (node.subgraph, index)) in tensors]
            for side in (node.operator.inputs, node.operator.outputs)
        )
        for source, result in ((source, result) for source in inputs for result in outputs):
            if _have_equal_scales(tensors[source], tensors[result]):
                group = tuple(sorted({*group_of[source], *group_of[result]}))
                group_of |= dict.fromkeys(group, group)
    return group_of


def _have_equal_scales(a: Tensor, b: Tensor) -> bool:
    return a.type is b.type and table(a)[0].size == 1 and all(map(np.array_equal, table(a), table(b)))


def _has_fixed_output(node: Node) -> bool:
    op = node.operator
    return op.kind in _FIXED_OUTPUT or op.options.get("fused_activation_function") == "TANH"


def _fixed_by(node: Node) -> Iterator[Place]:
    op, operands = node.operator, [tensor for tensor in (*node.inputs, *node.outputs) if tensor]
    is_opaque = op.callees or op.intermediates or any(tensor.is_variable for tensor in operands)
    # Scales by channel form no group, so they stay equal across an operator only if none of them changes.
    by_channel = op.kind in TFLITE.forwarding and any(_has_channels(tensor) for tensor in operands)
    keeps_bias = op.kind in FILTERED and not integer_layer(node) and any(map(_is_wide, node.inputs[2:]))
    if op.kind in _FIXED_OPERANDS or is_opaque or by_channel or keeps_bias:
        yield from ((node.subgraph, tensor.index) for tensor in operands)
    elif _has_fixed_output(node):
        yield from ((node.subgraph, tensor.index) for tensor in node.outputs)


def _has_channels(tensor: Tensor) -> bool:
    return tensor.quantization is not None and len(tensor.quantization.scale) > 1


def _is_wide(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.type.is_integer and not is_real(tensor)


def _is_fixed(tensor: Tensor, is_weight: bool) -> bool:
    if not is_real(tensor):
        return True
    if tensor.usage is Usage.CONSTANT:
        return not is_weight
    scale = table(tensor)[0]
    # Some int16 kernels shift instead of multiplying, and need a power of two.
    return scale.size > 1 or not scale or (tensor.type is TensorType.INT16 and math.frexp(scale)[0] == 0.5)


def _converted_from_fixed(nodes: list[Node], group_of: Mapping[Place, tuple[Place, ...]]) -> set[Place]:
    """A LOGISTIC's output has its fixed scale in the next layer's type, too."""
    found: set[Place] = set()
    for node in nodes:
        s, op = node.subgraph, node.operator
        if _has_fixed_output(node) or (op.kind == "QUANTIZE" and (s, op.inputs[0]) in found):
            found.update(place for index in op.outputs for place in group_of.get((s, index), ()))
    return found


def _scale_group(
    name: str, places: tuple[Place, ...], tensors: Mapping[Place, Tensor], is_fixed: bool, is_filter: bool
) -> ScaleGroup:
    first = tensors[places[0]]
    scale, zero_point = table(first, len(first.shape))
    low, high = limits(first)
    constants = [tensors[place] for place in places if tensors[place].usage is Usage.CONSTANT]
    is_centred = low < 0 and not zero_point.any()
    if is_centred and constants:  # symmetric weights leave the lowest integer unused
        low = min(-high, *(int(constant.data.min(initial=0)) for constant in constants))
    is_symmetric = first.type is TensorType.INT16 or (is_centred and bool(constants or is_filter))
    is_fixed = is_fixed or not ((low <= zero_point) & (zero_point <= high)).all()
    return ScaleGroup(name, places, scale, zero_point.astype(np.float32), low, high, is_fixed, is_symmetric)
