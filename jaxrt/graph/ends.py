"""The inputs and outputs of a graph's subgraphs, and ties between those that hand values on."""

from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple, TypeVar

from .records import Graph
from .tensor import Tensor

Side = Literal["input", "output"]
Member = TypeVar("Member", bound=Hashable)


class End(NamedTuple):
    """An input or an output, by its position, which no rewrite changes."""

    subgraph: int
    side: Side
    position: int

    def tensor(self, graph: Graph) -> Tensor:
        subgraph = graph.subgraphs[self.subgraph]
        return subgraph.tensors[
            (subgraph.inputs if self.side == "input" else subgraph.outputs)[self.position]
        ]

    def names(self, graph: Graph) -> list[str]:
        """Those that signatures give it, and last its tensor's."""
        tensor = self.tensor(graph)
        own = (s for s in graph.signatures if s.subgraph == self.subgraph)
        pairs = (pair for s in own for pair in (s.inputs if self.side == "input" else s.outputs))
        return [*(name for name, index in pairs if index == tensor.index), tensor.name]


Tie = tuple[End, ...]
"""Outputs, and the inputs that an application copies them to. All need one type, scale and zero point."""


def ends_of(graph: Graph, subgraph: int, side: Side) -> list[End]:
    own = graph.subgraphs[subgraph]
    return [End(subgraph, side, p) for p in range(len(own.inputs if side == "input" else own.outputs))]


def entry_points(graph: Graph) -> list[int]:
    """The subgraphs that no operator calls."""
    callees = {callee for subgraph in graph.subgraphs for op in subgraph.operators for callee in op.callees}
    return [s for s in range(len(graph.subgraphs)) if s not in callees]


def key_of(graph: Graph, subgraph: int) -> str:
    """What users call a subgraph: its signature's key, or else its number."""
    return next((s.key for s in graph.signatures if s.subgraph == subgraph), str(subgraph))


def merged(groups: Iterable[Iterable[Member]]) -> list[tuple[Member, ...]]:
    """Groups that have a member in common become one."""
    group_of: dict[Member, list[Member]] = {}
    for group in groups:
        parts = {id(part): part for member in group for part in [group_of.setdefault(member, [member])]}
        largest, *others = sorted(parts.values(), key=len, reverse=True)
        for part in others:
            largest += part
            group_of |= dict.fromkeys(part, largest)
    return [tuple(group) for group in {id(group): group for group in group_of.values()}.values()]
