"""Spot an input and an output that look like a cache or a recurrent state, but have no tie."""

from collections.abc import Iterator, Sequence

from ..graph import Graph, Subgraph
from ..graph.ends import End, Tie, ends_of, entry_points
from ..graph.kinds import REARRANGING
from .naming import holds_reals
from .slots import candidate_pairs, candidate_slots

_UPDATES = ("CONCATENATION", "DYNAMIC_UPDATE_SLICE")


def untied_pairs(graph: Graph, ties: Sequence[Tie]) -> Iterator[tuple[End, End]]:
    """Each as (output, input)."""
    tie_of = {end: tie for tie in ties for end in tie}
    for prefill, decode in candidate_pairs(graph, ties):
        for slot in next(candidate_slots(graph, prefill, decode, ties)):
            yield from (
                (end, slot.past) for end in (slot.filled, slot.new) if slot.past not in tie_of.get(end, ())
            )
    for s in entry_points(graph):
        outputs, inputs = (
            [end for end in ends_of(graph, s, side) if end not in tie_of and holds_reals(end.tensor(graph))]
            for side in ("output", "input")
        )
        subgraph = graph.subgraphs[s]
        # A state goes beside a signal, on both sides of a network.
        has_weights = any(tensor.raw is not None and len(tensor.shape) > 1 for tensor in subgraph.tensors)
        for input in inputs if has_weights and min(len(subgraph.inputs), len(subgraph.outputs)) > 1 else ():
            tensor = input.tensor(graph)
            updated = _updated_with(subgraph, tensor.index)
            for output in outputs:
                result = output.tensor(graph)
                is_alike = result.shape == tensor.shape and len(tensor.shape) > 1
                is_alike &= input.position > 0 and output.position > 0
                if is_alike or (len(result.shape) > 2 and _origin(subgraph, result.index) in updated):
                    yield output, input


def _updated_with(subgraph: Subgraph, index: int) -> set[int]:
    """What an input is joined to, and the results of that."""
    readers = (subgraph.operators[reader] for reader in subgraph.tensors[index].used_by)
    return {_origin(subgraph, i) for op in readers if op.kind in _UPDATES for i in (*op.inputs, *op.outputs)}


def _origin(subgraph: Subgraph, index: int) -> int:
    while (writer := subgraph.tensors[index].defined_by) is not None:
        if subgraph.operators[writer].kind not in REARRANGING:
            break
        index = subgraph.operators[writer].inputs[0]
    return index
