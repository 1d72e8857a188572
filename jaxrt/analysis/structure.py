"""Read facts off a graph's edges: each tensor's depth, where masks may be, and which layers are copies."""

import numpy as np

from ..graph import Operator, Subgraph, Usage
from ..graph.kinds import COPYING, REARRANGING, kinds
from .matching import CONVERSIONS, Chain
from .scales import keeps_scale

_HANDING_MASKS_ON = COPYING.union(
    CONVERSIONS, kinds("ADD SUB MUL DIV MINIMUM SELECT SELECT_V2 CAST CONCATENATION")
)


def depths(subgraph: Subgraph) -> dict[int, int]:
    """The longest path from an input to each tensor."""
    found = dict.fromkeys(subgraph.inputs, 0)
    for op in subgraph.operators:
        found.update(dict.fromkeys(op.outputs, 1 + max((found.get(i, 0) for i in op.inputs), default=0)))
        found.pop(-1, None)
    return found


def before_softmax(subgraph: Subgraph) -> set[int]:
    """The tensors in which a value below MASK_LEVEL is a mask, which a quantizer may clip at no cost."""
    found: set[int] = set()
    for op in reversed(subgraph.operators):
        if op.kind in ("SOFTMAX", "EXP") or (op.kind in _HANDING_MASKS_ON and found.intersection(op.outputs)):
            found.update(op.inputs)
    return found


def rearranged(first: Subgraph, second: Subgraph, layers: list[tuple[Chain, Chain]]) -> dict[int, int]:
    """Map each layer that both models only reshape or transpose from another to that one, by number."""
    numbers = {(ours[-1].index, theirs[-1].index): number for number, (ours, theirs) in enumerate(layers)}
    sources: dict[int, int] = {}
    for number, (ours, theirs) in enumerate(layers):
        a, b = _rearranging(first, ours), _rearranging(second, theirs)
        if a and b and a.kind == b.kind and (source := numbers.get((a.inputs[0], b.inputs[0]))) is not None:
            orders = first.tensors[a.inputs[-1]], second.tensors[b.inputs[-1]]
            if a.kind != "TRANSPOSE" or (
                all(t.usage is Usage.CONSTANT for t in orders)
                and np.array_equal(orders[0].data, orders[1].data)
            ):
                sources[number] = sources.get(source, source)
    return sources


def _rearranging(subgraph: Subgraph, chain: Chain) -> Operator | None:
    tensor = chain[0]
    if len(chain) > 1 or tensor.defined_by is None:
        return None
    op = subgraph.operators[tensor.defined_by]
    is_exact = tensor.type.is_float or keeps_scale(op, tensor, subgraph.tensors)
    return op if op.kind in REARRANGING and is_exact else None
