"""Check that a graph is well formed before anything else uses it."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter

import numpy as np

from .. import limits
from ..errors import ModelError, UnsupportedError, quoted
from .records import OMITTED, Graph, Subgraph
from .sizes import check_calls, check_expansion, check_tensor_size
from .storage import stored_count, string_offsets
from .tensor import Quantization, Tensor, Usage
from .types import TensorType

_VELA = "ethos-u"  # Arm's compiler lists the NPU's working memory among this operator's inputs
_CALLEES = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "CALL_ONCE": ("init_subgraph_index",),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
}


def validate(graph: Graph, file_size: int | None = None) -> None:
    """Raise a ModelError for the first contradiction in `graph`; past a limit, an UnsupportedError."""
    if not graph.subgraphs:
        raise ModelError("the model has no subgraph")
    allowed = limits.current()
    _check_tensors(graph, lambda tensor, _: check_tensor_size(tensor, allowed))
    for index, subgraph in enumerate(graph.subgraphs):
        try:
            _check_dataflow(subgraph)
        except ModelError as error:
            raise ModelError(f"subgraph {index}: {error}") from None
    if file_size is not None:  # before any data is read: many tensors may share it
        check_expansion(graph, file_size)
    _check_tensors(graph, _check_tensor)
    _check_calls(graph)
    _check_indices(graph.metadata_buffers, graph.buffer_count, "the list of metadata buffers", "buffer")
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
        if lacking := [name for name in _CALLEES.get(operator.kind, ()) if name not in operator.options]:
            raise ModelError(f"{owner} lacks the option {lacking[0]}, which says what it runs")
        inputs = [index for index in operator.inputs if index != OMITTED]
        outputs = [index for index in operator.outputs if index != OMITTED]
        _check_indices([*inputs, *outputs, *operator.intermediates], len(tensors), owner, "tensor")
        for index in inputs:
            is_scratch = operator.custom_code == _VELA and tensors[index].usage is Usage.UNDEFINED
            if index not in origin and not is_scratch:
                raise ModelError(f"{owner} reads tensor {quoted(tensors[index].name)} before it is defined")
        for index in outputs:
            define(index, owner)


def _check_tensors(graph: Graph, check: Callable[[Tensor, Subgraph], None]) -> None:
    for index, subgraph in enumerate(graph.subgraphs):
        for tensor in subgraph.tensors:
            try:
                check(tensor, subgraph)
            except (ModelError, UnsupportedError) as error:
                position = (
                    next(iter(tensor.used_by), None) if tensor.defined_by is None else tensor.defined_by
                )
                place = f"subgraph {index}"
                if position is not None:
                    place += f", operator {position} ({subgraph.operators[position].label})"
                raise type(error)(f"{place}: {error}") from None


def _check_tensor(tensor: Tensor, subgraph: Subgraph) -> None:
    if tensor.shape_signature and len(tensor.shape_signature) != len(tensor.shape):
        raise ModelError(f"tensor {tensor.describe()} has a shape of another rank, {list(tensor.shape)}")
    is_stored = tensor.usage in (Usage.CONSTANT, Usage.VARIABLE)
    if min(tensor.shape, default=0) < (0 if is_stored else -1) or min(tensor.signature, default=0) < -1:
        shape = min(tensor.shape, tensor.signature, key=min)
        raise ModelError(f"tensor {quoted(tensor.name)} has a negative dimension: {list(shape)}")
    if is_stored and tensor.raw is not None and not tensor.compression:
        _check_data(tensor, tensor.raw)
    if tensor.quantization and tensor.is_quantized:
        _check_quantization(tensor, tensor.quantization, subgraph)


def _check_data(tensor: Tensor, raw: np.ndarray) -> None:
    owner = f"{'variable' if tensor.is_variable else 'constant'} {quoted(tensor.name)}"
    try:
        count = stored_count(tensor.shape, tensor.sparsity) if tensor.sparsity else tensor.size
        if tensor.type is TensorType.STRING and (found := string_offsets(raw).size - 1) != count:
            raise ValueError(f"it holds {found} strings, expected {count}")
        needed = tensor.type.byte_size(count)
        # ONE's recipes leave a sparse tensor's buffer at its dense size.
        if needed is not None and (raw.size < needed if tensor.sparsity else raw.size != needed):
            raise ValueError(f"it holds {raw.size} bytes, expected {needed}")
    except ValueError as error:
        form = " sparse" if tensor.sparsity else ""
        raise ModelError(f"{owner} is{form} {tensor.type}{list(tensor.shape)}, but {error}") from None


def _check_quantization(tensor: Tensor, table: Quantization, subgraph: Subgraph) -> None:
    if table.details_type == "BlockwiseQuantization":
        owner = f"the blockwise quantization of tensor {tensor.describe()}"
        scales, zero_points = table.details.get("scales", -1), table.details.get("zero_points", -1)
        _check_indices([scales, max(zero_points, 0)], len(subgraph.tensors), owner, "tensor")
    if table.details_type:
        return
    count = len(table.scale)
    if len(table.zero_point) not in (0, 1, count):
        raise ModelError(
            f"tensor {tensor.describe()} has {count} scales, but {len(table.zero_point)} zero points"
        )
    is_constant = tensor.usage is Usage.CONSTANT
    shape = tensor.shape if is_constant else tensor.signature
    if count > 1 and (shape or is_constant):  # an activation's empty shape may be of unknown rank
        axis = table.axis if len(shape) > 1 else 0  # converters leave a filter's axis on its bias
        if not 0 <= axis < len(shape) or shape[axis] not in (count, -1):
            raise ModelError(f"tensor {tensor.describe()} has {count} scales along axis {axis}")


def _check_calls(graph: Graph) -> None:
    calls: dict[int, list[int]] = {}
    for index, subgraph in enumerate(graph.subgraphs):
        calls[index] = []
        for position, operator in enumerate(subgraph.operators):
            owner = f"operator {position} ({operator.label}) of subgraph {index}"
            _check_indices(operator.callees, len(graph.subgraphs), owner, "subgraph")
            calls[index] += operator.callees
    try:
        callees_first = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself, directly or through others") from None
    check_calls(graph, calls, callees_first)
