"""Turn an integer graph into a float one with the same tensors and operators, which rounds nothing."""

from dataclasses import replace

import numpy as np

from ...analysis.joint import as_float
from ...analysis.scales import reads_stored_values
from ...errors import UnsupportedError
from ...graph import Graph, Tensor, TensorType, Usage
from ...graph.names import Place
from ...ops.core.node import Node
from ...ops.core.registry import KERNELS
from ...ops.quantized.legacy import as_signed
from ...ops.quantized.values import real_values, table
from ...ops.quantized.via_float import is_real
from ...quantization.rules import FILTERED


def nodes_of(graph: Graph, entry: int) -> list[Node]:
    return [
        Node(graph, s, position)
        for s in graph.reachable(entry)
        for position in range(len(graph.subgraphs[s].operators))
    ]


def quantized_tensors(graph: Graph, entry: int) -> dict[Place, Tensor]:
    """The tensors whose integers stand for real numbers by a scale and a zero point, biases included."""
    found = {
        (s, tensor.index): tensor
        for s in graph.reachable(entry)
        for tensor in graph.subgraphs[s].tensors
        if is_real(tensor)
    }
    packed = {place for place, tensor in found.items() if _is_packed(tensor)}
    for node in nodes_of(graph, entry):
        op, s = node.operator, node.subgraph
        if reads_stored_values(op, graph.subgraphs[s].tensors) and not _is_cast_from_integers(node):
            raise UnsupportedError(
                f"{node.describe()} treats quantized values as bare integers, so it has no float form"
            )
        found |= {(s, tensor.index): tensor for tensor in _wide_operands(node)}
        packed |= {(s, tensor.index) for tensor in _packed_operands(node)}
    return {place: tensor for place, tensor in found.items() if place not in packed}


def _is_cast_from_integers(node: Node) -> bool:
    source = node.inputs[0]
    return node.operator.kind == "CAST" and bool(source and not source.type.is_float and not is_real(source))


def is_grouped(tensor: Tensor) -> bool:
    is_blockwise = tensor.quantization and tensor.quantization.details_type == "BlockwiseQuantization"
    return bool(is_blockwise) or tensor.type.name.startswith("GGML")


def _is_packed(tensor: Tensor) -> bool:
    """Stored in a form that only its operator decodes. It stays as it is."""
    return bool(tensor.sparsity or (tensor.quantization and tensor.quantization.details_type))


def _packed_operands(node: Node) -> list[Tensor]:
    if node.operator.kind == "DENSIFY":
        return [tensor for tensor in (*node.inputs, *node.outputs) if tensor]
    if node.operator.options.get("weights_format", "DEFAULT") != "DEFAULT":
        return [tensor for tensor in node.inputs[1:2] if tensor]
    constants = [tensor for tensor in node.inputs if tensor and tensor.usage is Usage.CONSTANT]
    return [tensor for tensor in constants if as_signed(node, tensor) is not tensor]


def _wide_operands(node: Node) -> list[Tensor]:
    """32- and 64-bit tensors that hold real numbers. On a shape or an index, a table is a leftover."""
    kind, kernel = node.operator.kind, KERNELS.get(node.operator.label)
    if kind not in ("QUANTIZE", "DEQUANTIZE") and not any(map(is_real, node.inputs)):
        return []
    operands = [
        t for p, t in enumerate(node.inputs) if kind == "DEQUANTIZE" or (kernel and p in kernel.weights)
    ]
    if kind in (*FILTERED, "BATCH_MATMUL", "QUANTIZE"):
        operands += node.outputs
    layer = integer_layer(node)
    return [tensor for tensor in operands if tensor and tensor.is_quantized] + list(
        layer[2:] if layer else ()
    )


def integer_layer(node: Node) -> tuple[Tensor, Tensor, Tensor] | None:
    """The input, filter and bias, if the operator adds a stored bias to sums of integer products."""
    layout = FILTERED.get(node.operator.kind)
    if layout is None or len(node.inputs) <= layout.bias:
        return None
    data, filter, bias = (node.inputs[position] for position in (layout.data, layout.filter, layout.bias))
    if not (data and filter and bias and is_real(data) and is_real(filter)) or _is_packed(bias):
        return None
    if bias.usage is not Usage.CONSTANT or bias.type not in (TensorType.INT32, TensorType.INT64):
        return None
    if any(tensor.quantization and tensor.quantization.details_type for tensor in (data, filter)):
        return None
    fits = table(data)[0].size == 1 and bias.size and table(filter)[0].size in (1, *bias.shape[-1:])
    return (data, filter, bias) if fits else None


def bias_scale(data: Tensor, filter: Tensor) -> np.ndarray:
    return table(data)[0] * table(filter)[0]


def unquantized(graph: Graph, entry: int, tensors: dict[Place, Tensor]) -> Graph:
    """`tensors` become float32. QUANTIZE and DEQUANTIZE stay, and hand their input on."""
    values = {
        place: real_values(tensor)
        for place, tensor in tensors.items()
        if tensor.is_quantized and (tensor.raw is not None or tensor.usage is Usage.CONSTANT)
    }
    for node in nodes_of(graph, entry):
        if layer := integer_layer(node):
            # Integer kernels ignore a bias's own scale.
            data, filter, bias = layer
            scale = bias_scale(data, filter).astype(np.float64)
            values[node.subgraph, bias.index] = np.asarray(bias.data * scale, np.float32)
    changed = {place: as_float(tensor) for place, tensor in tensors.items()}
    changed |= {place: changed[place].with_data(real) for place, real in values.items()}
    return replace(graph.with_tensors(changed), metadata=())
