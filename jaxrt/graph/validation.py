"""What must hold of a graph before anything else may trust it."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from ..errors import ModelError, quoted
from .records import OMITTED, Graph, Subgraph
from .tensor import Tensor, Usage


def validate(graph: Graph) -> None:
    """Raise a ModelError for the first contradiction in `graph`."""
    if not graph.subgraphs:
        raise ModelError("the model has no subgraph")
    for index, subgraph in enumerate(graph.subgraphs):
        try:
            _check_dataflow(subgraph)
            for tensor in subgraph.tensors:
                _check_tensor(tensor)
        except ModelError as error:
            raise ModelError(f"subgraph {index}: {error}") from None
    _check_calls(graph)
    for signature in graph.signatures:
        owner = f"signature {quoted(signature.key)}"
        _check_indices([signature.subgraph], len(graph.subgraphs), owner, "subgraph")
        tensors = [index for _, index in signature.inputs + signature.outputs]
        _check_indices(tensors, len(graph.subgraphs[signature.subgraph].tensors), owner, "tensor")


def _check_indices(indices: Iterable[int], count: int, owner: str, noun: str) -> None:
    for index in indices:
        if not 0 <= index < count:
            raise ModelError(f"{owner} refers to {noun} {index}, but there are only {count}")


def _check_dataflow(subgraph: Subgraph) -> None:
    tensors = subgraph.tensors
    _check_indices(subgraph.inputs + subgraph.outputs, len(tensors), "its input or output list", "tensor")
    origin = {t.index: t.usage.value for t in tensors if t.usage in (Usage.CONSTANT, Usage.VARIABLE)}

    def define(index: int, definer: str) -> None:
        if index in origin:
            name = quoted(tensors[index].name)
            raise ModelError(f"tensor {name} is defined twice: by {origin[index]} and by {definer}")
        origin[index] = definer

    for position, index in enumerate(subgraph.inputs):
        define(index, f"input {position}")
    for position, operator in enumerate(subgraph.operators):
        owner = f"operator {position} ({operator.label})"
        inputs = [index for index in operator.inputs if index != OMITTED]
        outputs = [index for index in operator.outputs if index != OMITTED]
        _check_indices([*inputs, *outputs, *operator.intermediates], len(tensors), owner, "tensor")
        for index in inputs:
            if index not in origin:
                raise ModelError(f"{owner} reads tensor {quoted(tensors[index].name)} before it is defined")
        for index in outputs:
            define(index, owner)


def _check_tensor(tensor: Tensor) -> None:
    if tensor.shape_signature and len(tensor.shape_signature) != len(tensor.shape):
        raise ModelError(f"tensor {tensor.describe()} has a shape of another rank, {list(tensor.shape)}")
    if tensor.usage is not Usage.CONSTANT or tensor.raw is None:
        return
    if min(tensor.shape, default=0) < 0:
        raise ModelError(f"constant {tensor.describe()} has a negative dimension")
    needed = tensor.type.byte_size(tensor.size)
    if tensor.sparsity is None and not tensor.compression and needed not in (None, tensor.raw.size):
        raise ModelError(f"constant {tensor.describe()} holds {tensor.raw.size} bytes, expected {needed}")


def _check_calls(graph: Graph) -> None:
    calls: dict[int, list[int]] = {}
    for index, subgraph in enumerate(graph.subgraphs):
        calls[index] = []
        for position, operator in enumerate(subgraph.operators):
            owner = f"operator {position} ({operator.label}) of subgraph {index}"
            _check_indices(operator.callees, len(graph.subgraphs), owner, "subgraph")
            calls[index] += operator.callees
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself, directly or through others") from None
