"""Match the tensors of subgraphs that run one network, as prefill and decode do, by their equal weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from ..graph import Graph
from ..graph.edit.draft import Draft, Op, Value
from ..graph.edit.opening import open_drafts
from ..graph.ends import entry_points
from ..graph.kinds import COPYING, TABLE_POSITION, kinds
from ..graph.sharing import BytePool
from .rules import FILTERED

Setting = TypeVar("Setting")
_WEIGHT_AT = dict.fromkeys([*FILTERED, "BATCH_MATMUL"], 1) | TABLE_POSITION
_MOVING = COPYING | kinds(
    """SPLIT SPLIT_V UNPACK PACK CONCATENATION PAD GATHER DYNAMIC_UPDATE_SLICE SELECT SELECT_V2 QUANTIZE
    DEQUANTIZE"""
)


def moves_values(op: Op) -> bool:
    """Whether its outputs hold only values of its inputs, and no constant such as a mask's."""
    return op.kind in _MOVING and not any(value.is_constant and value.is_float for value in op.sources)


def counterparts(drafts: Sequence[Draft]) -> list[list[Value]]:
    """Groups of tensors that hold the same quantity: each draft's result of one computation, and its copies.

    A layer is known by its weights, and any other operator by its kind and the layers that feed it. Masks,
    positions and the cache come differently to each subgraph, so what no weight precedes is passed over.
    """
    weights = _weights_by_op(drafts)
    numbers: dict[Hashable, int] = {}
    groups: dict[int, list[Value]] = defaultdict(list)
    for draft in drafts:
        known: dict[Value, int] = {}
        seen = Counter[Hashable]()
        for op in draft.operators():
            sources = frozenset(known[value] for value in op.sources if value in known)
            if op not in weights and len(sources) == 1 and moves_values(op):
                known |= dict.fromkeys(op.outputs, min(sources))
            elif op in weights or sources:
                what = op.kind, weights.get(op, sources)
                seen[what] += 1
                for position, value in enumerate(op.outputs):
                    known[value] = numbers.setdefault((what, seen[what], position), len(numbers))
            for value in (v for v in op.outputs if not (v.type.is_float or v.is_quantized)):
                known.pop(value, None)  # a shape or an index
        for value, number in known.items():
            groups[number].append(value)
    return list(groups.values())


def _weights_by_op(drafts: Sequence[Draft]) -> dict[Op, Hashable]:
    """Equal weights get equal keys. A table that one subgraph alone looks up, as of positions, has none."""
    pool, found = BytePool(), dict[Op, Hashable]()
    users: dict[Hashable, set[Draft]] = defaultdict(set)
    for draft in drafts:
        for op in draft.operators():
            weight = op.input(_WEIGHT_AT[op.kind]) if op.kind in _WEIGHT_AT else None
            if weight and weight.is_constant and weight.tensor.raw is not None:
                found[op] = weight.tensor.shape, id(pool.first_like(weight.tensor.raw))
                users[op.kind, found[op]].add(draft)
    return {op: key for op, key in found.items() if op.kind in FILTERED or len(users[op.kind, key]) > 1}


def counterpart_operators(graph: Graph, drafts: Sequence[Draft], entry: int) -> list[list[Op]]:
    """Groups of operators that do one computation in several subgraphs. One of `entry` comes first."""
    points = sorted(entry_points(graph), key=lambda s: s != entry)
    if len(points) < 2:
        return []
    computed = (
        [op for value in group if (op := value.producer) and not _only_copies(op, group)]
        for group in counterparts([drafts[s] for s in points])
    )
    return [group for group in computed if len(group) > 1]


def _only_copies(op: Op, group: list[Value]) -> bool:
    return any(value in group for value in op.sources)


def shared_layers(graph: Graph, drafts: Sequence[Draft], entry: int) -> list[list[Op]]:
    """The groups of `counterpart_operators` that have one filter."""
    groups = counterpart_operators(graph, drafts, entry)
    return [ops for ops in groups if ops[0].kind in FILTERED and ops[0].sources[1].is_constant]


def count_shared_layers(graph: Graph) -> int:
    return sum(len(ops) - 1 for ops in shared_layers(graph, open_drafts(graph), 0))


def with_counterparts(layers: Mapping[str, Setting], graph: Graph, entry: int) -> Mapping[str, Setting]:
    """Settings by layer name, in which a layer's setting also holds for it in the other subgraphs."""
    settings = dict(layers)
    for ops in counterpart_operators(graph, open_drafts(graph), entry) if layers else ():
        names = [value.name for op in ops for value in op.outputs]
        if given := [layers[name] for name in names if name in layers]:
            settings |= dict.fromkeys(names, given[0])
    return settings
