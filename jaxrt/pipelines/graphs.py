"""Read a model's graph for a command that does not run it."""

from ..circle.sources import Source, read_graph
from ..graph import Graph
from ..io.file_kinds import MODEL, is_pt2


def graph_of(source: Source, expected: str = MODEL) -> Graph:
    """`load(source).graph`, but without importing JAX unless a .pt2 file's conversion must be checked."""
    if not is_pt2(source):
        return read_graph(source, expected=expected)
    from ..runtime.model import load

    return load(source).graph
