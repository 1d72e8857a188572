"""Rotate a float model's residual streams and heads of values. Its function stays as it is."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ...graph import Graph
from ...graph.edit.draft import Draft, Op
from ...graph.edit.opening import close_drafts, open_drafts
from ...optimizer.building import name_new_tensors
from ...quantization.embeddings import is_tied
from ...runtime.progress import progress_bar
from ..blocks.job import Job
from ..layers import is_layer, layer_key
from .matrices import learned_matrix, mixing_matrix
from .pairs import value_heads
from .spaces import Space, Turned, rotate
from .streams import is_bridge, residual_streams

_LEAST_SIZE = 4
_MOST_VALUES = 1 << 27  # of the weights that one matrix is learned from


@dataclass(frozen=True)
class Rotated:
    graph: Graph
    streams: int  # the layers of the entry subgraph that write or read a rotated stream
    heads: int


def rotated(graph: Graph, job: Job, seed: int, steps: int = 0) -> Rotated:
    """Subgraphs that share weights turn alike. With `steps`, the matrices are learned."""
    drafts = open_drafts(graph)
    streams = _shared_alike(drafts, [residual_streams(draft) for draft in drafts])
    if not any(streams):
        drafts = open_drafts(graph)  # without bridges
    heads = _shared_alike(drafts, [value_heads(draft, job.parts) for draft in drafts])
    learners: dict[Hashable, list[Space]] = {}  # the spaces that each matrix is learned from
    for own in (streams[job.entry], *streams):
        for size in {space.size for space in own}:
            learners.setdefault(size, [space for space in own if space.size == size])
    spaces = {size: [space for own in streams for space in own if space.size == size] for size in learners}
    key = cache(layer_key)  # a head goes by its layer as it is before any turn
    for space in (space for own in heads for space in own):
        name = key(space.layers[0]), space.operands[0].channels
        spaces.setdefault(name, []).append(space)
        learners.setdefault(name, [space])

    with progress_bar(steps * len(spaces), job.progress and steps > 0, unit="steps of rotation") as bar:
        for number, (label, alike) in enumerate(spaces.items()):
            matrix, turned = mixing_matrix(alike[0].size, seed), Turned()
            if steps:
                learn = partial(_learned, learners[label], matrix, steps, bar.update)
                (matrix,) = job.checkpoint.kept(f"rotation {number}", learn)
            for space in alike:
                rotate(space, matrix, turned)
    name_new_tensors(graph, drafts)
    layers = {op for space in streams[job.entry] for op in space.layers}
    return Rotated(close_drafts(graph, drafts) if spaces else graph, len(layers), len(heads[job.entry]))


def _shared_alike(drafts: Sequence[Draft], found: list[list[Space]]) -> list[list[Space]]:
    """Without the spaces of a layer whose weights another one has too, and cannot turn."""
    found, key = [[space for space in own if space.size >= _LEAST_SIZE] for own in found], cache(layer_key)
    while len(drafts) > 1:
        turning = {op for own in found for space in own for op in space.layers}
        layers = (op for draft in drafts for op in draft.operators() if is_layer(op))
        fixed = {key(op) for op in layers if op not in turning}
        kept = [[space for space in own if fixed.isdisjoint(map(key, space.layers))] for own in found]
        if list(map(len, kept)) == list(map(len, found)):
            break
        found = kept
    return found


def _learned(
    spaces: Sequence[Space], start: np.ndarray, steps: int, on_step: Callable[[], object]
) -> list[np.ndarray]:
    def counts(op: Op) -> bool:  # tables and bridges keep 8 bits
        return op.kind == "FULLY_CONNECTED" and not is_tied(op) and not is_bridge(op)

    operands = [o for space in spaces for o in space.operands if o.position == 1 and counts(o.op)]
    parts = [operand.vectors() for operand in operands]
    stride = 1 + sum(part.size for part in parts) // _MOST_VALUES
    vectors = np.concatenate([part[::stride] for part in parts] or [start])
    return [learned_matrix(vectors, start, steps, on_step)]
