"""Stand in for ONE's tflite2circle: convert a TFLite model to Circle."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import ModelError, quoted
from ...graph import Graph
from ...io.files import check_output
from .conventions import VERBOSE, Flag, stand_in

_FLAGS = [VERBOSE, Flag("tflite", "The TFLite model."), Flag("circle", "The Circle model to write.")]


@stand_in("tflite2circle", _FLAGS, usage_to_stderr=True)
def command(verbose: bool, tflite: str, circle: str) -> None:
    """Convert TFLite to Circle, with ONE's flags.

    Like ONE's tool, and unlike `jaxrt convert`, it sorts inputs and outputs by their signature's names.
    """
    from ...circle import read_graph, write_graph

    check_output(circle, [tflite])
    try:
        graph = read_graph(tflite)
    except ModelError as error:
        raise ModelError(f"Failed to verify tflite {quoted(tflite)}: {error}") from error
    graph = replace(_in_signature_order(graph), description="ONE-tflite2circle")
    write_graph(graph, circle, tflite=False)  # whatever the name ends in


def _in_signature_order(graph: Graph) -> Graph:
    # An operator passes a subgraph its inputs by position, so that order must stay.
    called = {s for subgraph in graph.subgraphs for op in subgraph.operators for s in op.callees}
    subgraphs = list(graph.subgraphs)
    for signature in graph.signatures:
        if signature.subgraph not in called:
            old = subgraphs[signature.subgraph]
            inputs, outputs = _by_name(old.inputs, signature.inputs), _by_name(old.outputs, signature.outputs)
            subgraphs[signature.subgraph] = replace(old, inputs=inputs, outputs=outputs)
    return replace(graph, subgraphs=tuple(subgraphs))


def _by_name(indices: tuple[int, ...], named: Sequence[tuple[str, int]]) -> tuple[int, ...]:
    """A signature that names other tensors than these leaves them as they are."""
    ordered = tuple(index for _, index in sorted(named))
    return ordered if sorted(ordered) == sorted(indices) else indices
