"""Names that tell a graph's tensors apart, although a file may repeat them."""

from collections import Counter

from .records import Graph

Place = tuple[int, int]
"""Where a tensor is: (subgraph, index)."""


def unique_names(graph: Graph) -> dict[Place, str]:
    """A name that repeats gets `#index`; outside the first subgraph, `#subgraph.index`.

    Names in the first subgraph do not depend on what the others hold.
    """
    in_first = Counter(tensor.name for tensor in graph.tensors)
    in_all = Counter(tensor.name for subgraph in graph.subgraphs for tensor in subgraph.tensors)
    taken = set(in_all)
    names = {}
    for s, subgraph in enumerate(graph.subgraphs):
        for tensor in subgraph.tensors:
            name = tensor.name
            if (in_all if s else in_first)[name] > 1:
                while name in taken:
                    name += f"#{s}.{tensor.index}" if s else f"#{tensor.index}"
                taken.add(name)
            names[s, tensor.index] = name
    return names


def input_positions(graph: Graph, entry: int) -> dict[str, int]:
    """Each name that an input goes by: its tensor's, and those that signatures give it."""
    subgraph = graph.subgraphs[entry]
    positions = {tensor.name: position for position, tensor in enumerate(subgraph.input_tensors)}
    for signature in graph.signatures:
        if signature.subgraph == entry:
            positions |= {
                name: subgraph.inputs.index(i) for name, i in signature.inputs if i in subgraph.inputs
            }
    return positions
