"""Cut out the part of a graph between given input and output tensors, as a graph of its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...errors import DataError, quoted
from ..names import unique_names
from ..records import Graph, Operator, Signature, Subgraph
from ..tensor import Tensor, Usage
from ..types import TensorType
from .draft import Draft, Value
from .opening import close_draft

# Other metadata counts operators or describes the old inputs and outputs, or might for all we know.
_STILL_TRUE = ("min_runtime_version",)
_ONLY_READ = ("VAR_HANDLE", "READ_VARIABLE")


def cut_graph(graph: Graph, entry: int, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """Subgraph `entry` between these tensors, then the subgraphs that it still calls.

    Tensors take their unique names, which so stay the same although the numbering changes.
    """
    named = graph.with_tensors(
        {(s, i): replace(graph.subgraphs[s].tensors[i], name=n) for (s, i), n in unique_names(graph).items()}
    )
    whole = named.subgraphs[entry]
    _check_ends(whole, inputs, outputs)
    draft = Draft(whole, entry)
    old_inputs, ends = set(draft.inputs), [draft.values[index] for index in inputs]
    fresh = {end: end.copy(raw=None, sparsity=None, is_variable=False, usage=Usage.INPUT) for end in ends}
    for op in draft.originals:
        op.inputs = [fresh.get(value, value) if value else None for value in op.inputs]
        op.pin(False)
    for end in ends:  # its operator may stay for the sake of other outputs
        end.update(name=f"{end.name}/unused")
    draft.inputs = list(fresh.values())
    draft.outputs = [fresh.get(draft.values[index], draft.values[index]) for index in outputs]
    _pin_writers_of_state(named, draft)
    _check_inputs_suffice(draft, old_inputs)

    part, _ = close_draft(draft)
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


def _pin_writers_of_state(graph: Graph, draft: Draft) -> None:
    """The outputs also depend on whatever writes the state that their operators touch."""
    state = {op: found for op in draft.originals if (found := _state_of(graph, draft.subgraph, op.operator))}
    while True:
        touched = set().union(*(state[op] for op in state if op.is_live))
        writers = [op for op in state if op.kind not in _ONLY_READ and state[op] & touched and not op.is_live]
        if not writers:
            return
        for op in writers:
            op.pin()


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


def _check_inputs_suffice(draft: Draft, old_inputs: set[Value]) -> None:
    """Name the tensors that pass the cut by, such as a skip connection, rather than the model's inputs."""
    if not (origins := [value for value in draft.values if value in old_inputs and value.uses]):
        return
    inside, outside = set(draft.inputs), set(origins)
    crossing: list[Value] = []
    for op in draft.operators():
        if inside.intersection(op.sources):
            inside.update(op.outputs)
            crossing += (value for value in op.sources if value in outside)
        elif outside.intersection(op.sources):
            outside.update(op.outputs)
    crossing += (value for value in draft.outputs if value in outside)
    wanted = origins if all(value.is_output for value in crossing) else dict.fromkeys(crossing)
    listed = ", ".join(quoted(value.name) for value in wanted)
    raise DataError(f"the outputs of this cut also depend on {listed}; add that to its inputs")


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
