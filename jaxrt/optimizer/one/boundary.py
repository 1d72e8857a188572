"""Change what a model takes and returns: a batch of one, or other tensors as outputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import jax

from ...errors import JaxrtError, quoted
from ...graph import Graph, Tensor, Usage
from ...graph.edit.opening import close_drafts, open_drafts
from ...graph.names import unique_names
from ...runtime.model import Model


def with_single_batch(graph: Graph) -> Graph:
    """It is `graph` itself if no input has an unknown first dimension."""
    dynamic = [tensor for tensor in graph.subgraphs[0].input_tensors if tensor.signature[:1] == (-1,)]
    if not dynamic:
        return graph
    for tensor in (tensor for tensor in dynamic if len(tensor.shape) != 4):
        raise JaxrtError(
            f"--dynamic_batch_to_single_batch takes only inputs of rank 4, as in ONE, not {tensor.describe()}"
        )
    graph = graph.with_tensors({(0, t.index): _with_signature(t, (1, *t.signature[1:])) for t in dynamic})
    return graph.with_tensors(_inferred(graph))


def _with_signature(tensor: Tensor, signature: tuple[int, ...]) -> Tensor:
    shape = tuple(tensor.shape[axis] if size < 0 else size for axis, size in enumerate(signature))
    return replace(
        tensor, shape=shape, shape_signature=signature if -1 in signature else None, has_shape=True
    )


def _inferred(graph: Graph) -> dict[tuple[int, int], Tensor]:
    """The first subgraph's tensors with their true shapes; none if a shape is still not known beforehand."""
    inputs, names = graph.subgraphs[0].input_tensors, unique_names(graph)
    with suppress(JaxrtError), jax.enable_x64():
        if all(-1 not in tensor.signature for tensor in inputs):
            shapes = jax.eval_shape(
                Model(graph, subgraph=0).activations,
                *(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in inputs),
            )
            written = [t for t in graph.tensors if t.usage is Usage.OUTPUT and names[0, t.index] in shapes]
            return {(0, t.index): _with_signature(t, shapes[names[0, t.index]].shape) for t in written}
    return {}


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """Each takes the place of one of the first subgraph's outputs. What none of them needs is dropped."""
    drafts = open_drafts(graph)
    main = drafts[0]
    if len(names) != len(main.outputs):
        raise JaxrtError(
            f"--change_outputs names {len(names)} tensors, expected {len(main.outputs)}: as many as the "
            "model has outputs"
        )
    unique = unique_names(graph)
    known = {unique[0, value.tensor.index]: value for value in main.values if value.producer}
    for name in (name for name in names if name not in known):
        repeats = [quoted(key) for key, value in known.items() if value.name == name]
        problem = f"is the name of several; say {' or '.join(repeats)}" if repeats else "no operator writes"
        raise JaxrtError(f"--change_outputs names the tensor {quoted(name)}, which {problem}")
    main.outputs = [known[name] for name in names]
    return close_drafts(graph, drafts)
