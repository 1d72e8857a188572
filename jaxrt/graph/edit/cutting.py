"""The part of a graph between some tensors and others, as a graph of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...errors import DataError, quoted
from ..names import unique_names
from ..records import OMITTED, Graph, Operator, Signature, Subgraph
from ..tensor import Tensor, Usage
from ..types import TensorType

# Other metadata counts operators or describes the old inputs and outputs, or might for all we know.
_STILL_TRUE = ("min_runtime_version",)
_ONLY_READ = ("VAR_HANDLE", "READ_VARIABLE")
_TABLE_TENSORS = ("scales", "zero_points")  # blockwise weights keep these in other tensors


def cut_graph(graph: Graph, entry: int, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Subgraph `entry` between these tensors, then the subgraphs that it still calls.

    Tensors take their unique names, which so stay the same although the numbering changes.
    """
    named = graph.with_tensors(
        {(s, i): replace(graph.subgraphs[s].tensors[i], name=n) for (s, i), n in unique_names(graph).items()}
    )
    whole = named.subgraphs[entry]
    _check_ends(whole, inputs, outputs)
    kept = _needed_operators(named, whole, set(inputs), outputs)
    _check_inputs_suffice(whole, kept, inputs, outputs)
    part = _between(whole, kept, inputs, outputs)
    subgraphs = tuple(part if s == entry else subgraph for s, subgraph in enumerate(named.subgraphs))
    order = {s: new for new, s in enumerate(Graph(subgraphs).reachable(entry))}
    buffers = {0: 0}
    renumbered = tuple(_renumbered(subgraphs[s], order, buffers) for s in order)
    return Graph(
        renumbered,
        signatures=tuple(
            _signature(s, whole, renumbered[0]) for s in graph.signatures if s.subgraph == entry
        ),
        metadata=tuple(replace(m, buffer=0) for m in graph.metadata if m.name in _STILL_TRUE),
        description=graph.description,
        version=graph.version,
        buffer_count=len(buffers),
    )


def _check_ends(whole: Subgraph, inputs: Sequence[int], outputs: Sequence[int]) -> None:
    if not outputs:
        raise DataError("a cut needs at least one output")
    for position, index in enumerate(inputs):
        if index in inputs[:position]:
            raise DataError(f"tensor {quoted(whole.tensors[index].name)} is an input of the cut twice")


def _needed_operators(
    graph: Graph, whole: Subgraph, given: set[int], outputs: Sequence[int]
) -> list[Operator]:
    """Those that the outputs depend on, also through state that one writes and another reads."""
    state = [_state_of(graph, whole, op) for op in whole.operators]
    writers = [p for p, op in enumerate(whole.operators) if state[p] and op.kind not in _ONLY_READ]
    kept: set[int] = set()

    def definers(indices: Iterable[int]) -> list[int]:
        found = (whole.tensors[index].defined_by for index in indices if index >= 0 and index not in given)
        return [position for position in found if position is not None]

    pending = definers(outputs)
    while pending:
        if (position := pending.pop()) not in kept:
            kept.add(position)
            pending += definers(whole.operators[position].inputs)
            pending += (writer for writer in writers if state[writer] & state[position])
    return [whole.operators[position] for position in sorted(kept)]


def _state_of(graph: Graph, whole: Subgraph, op: Operator) -> set[object]:
    """The variable tensors and resource variables that an operator may touch."""

    def resources(operators: Iterable[Operator]) -> set[object]:
        handles = (other.options for other in operators if other.kind == "VAR_HANDLE")
        return {(handle.get("container") or "", handle.get("shared_name") or "") for handle in handles}

    called = {s for callee in op.callees for s in graph.reachable(callee)}
    found = resources(other for s in called for other in graph.subgraphs[s].operators)
    for tensor in (whole.tensors[index] for index in op.inputs if index >= 0):
        if tensor.is_variable:
            found.add(tensor.index)
        elif tensor.type is TensorType.RESOURCE and tensor.defined_by is not None:
            # A handle that came through a branch or a loop may be any.
            found |= resources([whole.operators[tensor.defined_by]]) or resources(whole.operators)
    return found


def _check_inputs_suffice(
    whole: Subgraph, kept: Sequence[Operator], inputs: Sequence[int], outputs: Sequence[int]
) -> None:
    """Name the tensors that pass the cut by, such as a skip connection, rather than the model's inputs."""
    inside, outside = set(inputs), set(whole.inputs).difference(inputs)
    crossing: list[int] = []
    for op in kept:
        if inside.intersection(op.inputs):
            inside.update(op.outputs)
            crossing += (index for index in op.inputs if index in outside)
        elif outside.intersection(op.inputs):
            outside.update(set(op.outputs).difference(inputs))
    crossing += (index for index in outputs if index in outside)
    if not crossing:  # what is left can reach the outputs only through state
        crossing = [index for op in kept for index in op.inputs if index in outside & set(whole.inputs)]
    if crossing:
        origins = [index for index in whole.inputs if index in outside]
        origins = [index for index in origins if index in outputs or any(index in op.inputs for op in kept)]
        wanted = origins if set(crossing) <= set(outputs) else dict.fromkeys(crossing)
        listed = ", ".join(quoted(whole.tensors[index].name) for index in wanted)
        raise DataError(f"the outputs of this cut also depend on {listed}; add that to its inputs")


def _between(
    whole: Subgraph, kept: Sequence[Operator], inputs: Sequence[int], outputs: Sequence[int]
) -> Subgraph:
    """With only the tensors that are still in use."""
    tensors, operators = list(whole.tensors), []
    for op in kept:
        written = list(op.outputs)
        for position, index in enumerate(written):
            if index in inputs:  # the operator stays for the sake of its other outputs
                tensors.append(replace(tensors[index], name=f"{tensors[index].name}/unused"))
                written[position] = len(tensors) - 1
        operators.append(replace(op, outputs=tuple(written)))
    for index in inputs:
        tensors[index] = replace(tensors[index], raw=None, sparsity=None, is_variable=False)

    used = {*inputs, *outputs, *(i for op in operators for i in (*op.inputs, *op.outputs, *op.intermediates))}
    used.update([index for i in used - {OMITTED} for index in _table_tensors(tensors[i]).values()])
    numbers = {old: new for new, old in enumerate(sorted(used & set(range(len(tensors)))))}

    def moved(indices: Iterable[int]) -> tuple[int, ...]:
        return tuple(numbers.get(index, OMITTED) for index in indices)

    def with_moved_table(tensor: Tensor) -> Tensor:
        if not (tensor.quantization and (links := _table_tensors(tensor))):
            return tensor
        details = {**tensor.quantization.details, **dict(zip(links, moved(links.values()), strict=True))}
        return replace(tensor, quantization=replace(tensor.quantization, details=details))

    return replace(
        whole,
        tensors=tuple(with_moved_table(tensors[index]) for index in numbers),
        operators=tuple(
            replace(
                op, inputs=moved(op.inputs), outputs=moved(op.outputs), intermediates=moved(op.intermediates)
            )
            for op in operators
        ),
        inputs=moved(inputs),
        outputs=moved(outputs),
    )


def _table_tensors(tensor: Tensor) -> dict[str, int]:
    details = tensor.quantization.details if tensor.quantization else {}
    return {key: details[key] for key in _TABLE_TENSORS if key in details}


def _renumbered(subgraph: Subgraph, order: Mapping[int, int], buffers: dict[int, int]) -> Subgraph:
    """Its callees by `order`. Tensors that shared a buffer still do, and `buffers` notes its new number."""

    def tensor(old: Tensor) -> Tensor:
        stores = old.raw is not None and old.usage is not Usage.INPUT
        return replace(old, buffer=buffers.setdefault(old.buffer, len(buffers)) if stores else 0)

    def operator(old: Operator) -> Operator:
        options = {
            name: order[v] if name.endswith("_subgraph_index") else v for name, v in old.options.items()
        }
        return replace(old, options=options, code_index=None, debug_metadata_index=-1)

    return replace(
        subgraph,
        tensors=tuple(map(tensor, subgraph.tensors)),
        operators=tuple(map(operator, subgraph.operators)),
        debug_metadata_index=-1,
    )


def _signature(old: Signature, whole: Subgraph, part: Subgraph) -> Signature:
    """Ends that stay keep the signature's names for them; new ones go by their tensors' names."""

    def ends(before: Iterable[tuple[str, int]], now: Iterable[Tensor]) -> tuple[tuple[str, int], ...]:
        aliases = {whole.tensors[index].name: alias for alias, index in before}
        return tuple({aliases.get(tensor.name, tensor.name): tensor.index for tensor in now}.items())

    return Signature(old.key, 0, ends(old.inputs, part.input_tensors), ends(old.outputs, part.output_tensors))
