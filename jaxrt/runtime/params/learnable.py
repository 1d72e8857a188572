"""Decide which constants are learnable weights, and which are masks, epsilons or tables."""

from collections.abc import Iterator

import numpy as np

from ...graph import Graph, Operator, Subgraph, Tensor, TensorType, Usage
from ...graph.kinds import MASK_LEVEL, REARRANGING
from ...graph.names import Place
from ...ops.core.registry import KERNELS

_STORED_AS = (TensorType.FLOAT32, TensorType.FLOAT16, TensorType.BFLOAT16)
_ELEMENTWISE = ("ADD", "SUB", "MUL", "DIV", "CUSTOM:AddV2")
_MAY_READ_MASKS = (*_ELEMENTWISE, "GATHER", "EMBEDDING_LOOKUP", "BATCH_MATMUL")
# A weight may reach its reader through these.
_CARRIERS = REARRANGING | {"DEQUANTIZE"}
_TWO_VALUED_MASK_LEVEL = 100  # a table of zero and one other value is a mask from this size on
_SAMPLED_ABOVE, _RUNS, _RUN = 1 << 22, 32, 1 << 13  # values


def learnable_places(graph: Graph, entry: int) -> list[Place]:
    """Dense float constants that every reader takes as a weight."""
    return [
        (s, tensor.index)
        for s in sorted(graph.reachable(entry))
        for tensor in graph.subgraphs[s].tensors
        if tensor.usage is Usage.CONSTANT
        and tensor.type in _STORED_AS
        and tensor.size
        and not (tensor.sparsity or tensor.compression)
        and _is_weight(graph, s, tensor)
    ]


def _is_weight(graph: Graph, s: int, constant: Tensor) -> bool:
    readings = list(_readings(graph, (s, constant.index)))
    for subgraph, op, position in readings:
        kernel = KERNELS.get(op.label)
        if kernel is None or position not in kernel.weights:
            return False
        if op.label in _ELEMENTWISE and not _is_scale_or_bias(constant, subgraph, op):
            return False
    may_be_mask = any(op.label in _MAY_READ_MASKS for _, op, _ in readings)
    return bool(readings) and not (may_be_mask and _is_mask(constant.data))


def _readings(graph: Graph, start: Place) -> Iterator[tuple[Subgraph, Operator, int]]:
    """The operators that compute with a tensor's values, and as which of their inputs."""
    places = [start]
    for s, index in places:
        subgraph = graph.subgraphs[s]
        for op in (subgraph.operators[reader] for reader in subgraph.tensors[index].used_by):
            for position in (p for p, operand in enumerate(op.inputs) if operand == index):
                onward = _handed_on(graph, s, op, position)
                if onward is None:
                    yield subgraph, op, position
                places += [place for place in onward or () if place[1] >= 0 and place not in places]


def _handed_on(graph: Graph, s: int, op: Operator, position: int) -> list[Place] | None:
    """Where an operator puts an input without computing with it; None if it does more."""
    if op.kind in _CARRIERS and position == 0:
        return [(s, output) for output in op.outputs]
    position -= op.kind == "IF"
    if position < 0 or not op.callees or any(position >= len(graph.subgraphs[c].inputs) for c in op.callees):
        return None
    inner = [(callee, graph.subgraphs[callee].inputs[position]) for callee in op.callees]
    if op.kind != "WHILE":
        return None if any(index in graph.subgraphs[c].outputs for c, index in inner) else inner
    # Converters pass a recurrent cell's weights in as loop variables, which the body leaves unchanged.
    body, index = inner[-1]
    if [p for p, output in enumerate(graph.subgraphs[body].outputs) if output == index] != [position]:
        return None
    return inner + [(s, output) for output in op.outputs[position : position + 1]]


def _is_scale_or_bias(constant: Tensor, subgraph: Subgraph, op: Operator) -> bool:
    """One value per channel. A scalar is an epsilon or a fixed factor; a table is a mask or a rotation."""
    if sum(size > 1 for size in constant.shape) != 1:
        return False
    readers = {subgraph.operators[p].kind for i in op.outputs if i >= 0 for p in subgraph.tensors[i].used_by}
    # An attention mask that hides nothing is all zeros. A classifier's bias has fewer axes.
    return not (readers == {"SOFTMAX"} and len(constant.shape) > 2 and not constant.data.any())


def _is_mask(stored: np.ndarray) -> bool:
    """A sample clears a large embedding table, most of whose pages no record ever reads."""
    if stored.size > _SAMPLED_ABOVE:
        flat, starts = stored.reshape(-1), np.linspace(0, stored.size - _RUN, _RUNS, dtype=np.int64)
        sample = np.concatenate([flat[start : start + _RUN] for start in starts]).astype(np.float32)
        if ((sample.min() < sample) & (sample < sample.max())).any() and not _has_mask_values(sample):
            return False
    return _has_mask_values(stored)


def _has_mask_values(stored: np.ndarray) -> bool:
    values = stored.astype(np.float32, copy=False)
    low, high = values.min(), values.max()
    if not (np.isfinite(high) and low > MASK_LEVEL):
        return True
    other = low + high
    is_level = other == 1 or abs(other) >= _TWO_VALUED_MASK_LEVEL
    return bool(0 in (low, high) and is_level and ((values == 0) | (values == other)).all())
