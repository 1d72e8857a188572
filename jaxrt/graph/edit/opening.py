"""Open a graph for editing, and turn the edited drafts back into a valid graph."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..records import OMITTED, Graph, Operator, Signature, Subgraph
from ..tensor import Tensor
from .draft import Draft, Op, Value, new_constant
from .metadata import updated_metadata


def open_drafts(graph: Graph) -> list[Draft]:
    drafts = [Draft(subgraph, index) for index, subgraph in enumerate(graph.subgraphs)]
    for draft in drafts:
        for op in draft.operators():
            if op.kind == "RESHAPE" and op.input(1) is None:
                _add_shape_operand(op)
    return drafts


def _add_shape_operand(op: Op) -> None:
    """ONE does so on reading a model, and its back ends rely on it."""
    shape = op.operator.options.get("new_shape") or op.outputs[0].tensor.signature
    op.inputs = [op.inputs[0], new_constant("Reshape/shape", np.array(shape, np.int32))]


def close_drafts(graph: Graph, drafts: Sequence[Draft]) -> Graph:
    subgraphs, numberings = zip(*(close_draft(draft, merges_copies=True) for draft in drafts), strict=True)
    signatures = tuple(_signature(s, drafts[s.subgraph], numberings[s.subgraph]) for s in graph.signatures)
    metadata = graph.metadata
    if list(map(_layout, subgraphs)) != list(map(_layout, graph.subgraphs)):
        metadata = updated_metadata(metadata, [op.origin for op in drafts[0].operators()])
    return replace(graph, subgraphs=subgraphs, signatures=signatures, metadata=metadata, operator_codes=())


def _layout(subgraph: Subgraph) -> object:
    return [t.type for t in subgraph.tensors], [(op.kind, op.inputs) for op in subgraph.operators]


def close_draft(draft: Draft, merges_copies: bool = False) -> tuple[Subgraph, dict[Value, int]]:
    """The subgraph, with only the tensors that are in use, and the index that each has in it.

    `merges_copies` makes one tensor again of a constant's copies that came out alike. It knows copies by
    their index and name, so it is only for a draft whose tensors all come from one subgraph.
    """
    ops = draft.operators()
    used = dict.fromkeys([*draft.inputs, *(value for op in ops for value in op.operands), *draft.outputs])
    used |= dict.fromkeys(value for op in ops for value in op.intermediates)
    used |= dict.fromkeys(
        table for value in used if value.table.details for table in value.block_tables.values()
    )

    tensors: list[Tensor] = []
    number: dict[Value, int] = {}
    copies: dict[tuple[int, str], list[int]] = defaultdict(list)
    for value in sorted(used, key=lambda value: (value.tensor.index < 0, value.tensor.index)):
        siblings = copies[value.tensor.index, value.name] if merges_copies and value.is_constant else []
        number[value] = next((i for i in siblings if _alike(tensors[i], value.tensor)), len(tensors))
        if number[value] == len(tensors):
            siblings.append(len(tensors))
            tensors.append(value.tensor)

    for value, index in number.items():
        if value.table.details:
            details = {**value.table.details, **{k: number[v] for k, v in value.block_tables.items()}}
            tensors[index] = replace(value.tensor, quantization=replace(value.table, details=details))
    operators = tuple(_numbered(op, number) for op in ops)
    inputs, outputs = (tuple(number[value] for value in side) for side in (draft.inputs, draft.outputs))
    subgraph = replace(
        draft.subgraph, tensors=tuple(tensors), operators=operators, inputs=inputs, outputs=outputs
    )
    return subgraph, number


def _numbered(op: Op, number: dict[Value, int]) -> Operator:
    outputs = [number[value] for value in op.outputs]
    for position in (p for p, index in enumerate(op.operator.outputs) if index == OMITTED):
        outputs.insert(position, OMITTED)
    return replace(
        op.operator,
        inputs=tuple(number[value] if value else OMITTED for value in op.inputs),
        outputs=tuple(outputs),
        intermediates=tuple(number[value] for value in op.intermediates),
    )


def _alike(a: Tensor, b: Tensor) -> bool:
    if (a.type, a.shape, a.quantization) != (b.type, b.shape, b.quantization):
        return False
    return a.raw is b.raw or (a.raw is not None and b.raw is not None and np.array_equal(a.raw, b.raw))


def _signature(signature: Signature, draft: Draft, number: dict[Value, int]) -> Signature:
    kept = dict(enumerate(draft.values))
    results = kept | dict(zip(draft.subgraph.outputs, draft.outputs, strict=True))
    return replace(
        signature,
        inputs=tuple((name, number[kept[i]]) for name, i in signature.inputs if kept[i] in number),
        outputs=tuple((name, number[results[i]]) for name, i in signature.outputs if results[i] in number),
    )
