"""Which constants are learnable weights."""

import numpy as np

from ..graph import Graph, Tensor, TensorType, Usage
from ..graph.names import Place
from ..ops.registry import KERNELS

_STORED_AS = (TensorType.FLOAT32, TensorType.FLOAT16, TensorType.BFLOAT16)
_ELEMENTWISE = ("ADD", "SUB", "MUL", "DIV", "CUSTOM:AddV2")
# A weight may reach its reader through these.
_CARRIERS = ("DEQUANTIZE", "RESHAPE", "TRANSPOSE", "EXPAND_DIMS", "SQUEEZE")
_MASK_LEVEL = -1e4  # the mildest additive attention mask in common use


def learnable_places(graph: Graph, entry: int) -> list[Place]:
    """Dense float constants that every reader takes as a weight."""
    return [
        (s, tensor.index)
        for s in graph.reachable(entry)
        for tensor in graph.subgraphs[s].tensors
        if tensor.usage is Usage.CONSTANT
        and tensor.type in _STORED_AS
        and tensor.size
        and not (tensor.sparsity or tensor.compression)
        and _read_as_weight(graph, s, tensor.index, tensor)
    ]


def _read_as_weight(graph: Graph, s: int, index: int, constant: Tensor) -> bool:
    subgraph = graph.subgraphs[s]
    readers = [subgraph.operators[position] for position in subgraph.tensors[index].used_by]
    for op in readers:
        kernel = KERNELS.get(op.label)
        for position in (p for p, operand in enumerate(op.inputs) if operand == index):
            if op.kind in _CARRIERS and position == 0:
                holds = all(_read_as_weight(graph, s, output, constant) for output in op.outputs)
            elif op.kind == "WHILE":  # converters pass a recurrent cell's weights in as loop variables
                holds = _read_by_loop(graph, op.options.get("body_subgraph_index", s), position, constant)
            else:
                holds = kernel is not None and position in kernel.weights
                holds = holds and (op.label not in _ELEMENTWISE or _is_scale_or_bias(constant))
            if not holds:
                return False
    return bool(readers)


def _read_by_loop(graph: Graph, body: int, position: int, constant: Tensor) -> bool:
    inputs, outputs = graph.subgraphs[body].inputs, graph.subgraphs[body].outputs
    unchanged = position < len(inputs) and outputs[position : position + 1] == (inputs[position],)
    return unchanged and _read_as_weight(graph, body, inputs[position], constant)


def _is_scale_or_bias(constant: Tensor) -> bool:
    """One value per channel. A scalar is an epsilon or a fixed factor; a table is a mask or a rotation."""
    if sum(size > 1 for size in constant.shape) != 1:
        return False
    values = constant.data.astype(np.float32)
    if not np.isfinite(values).all() or values.min() <= _MASK_LEVEL:
        return False
    return np.unique(values).tolist() != [0, 1]
