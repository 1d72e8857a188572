"""Find constants with equal bytes, so that a file stores them once."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from .records import Graph
from .tensor import Tensor, Usage

_SAMPLED = 4093  # bytes; a prime, so that they do not all lie at one place in a number


class BytePool:
    """Gives one array for all that have the same bytes."""

    def __init__(self) -> None:
        self._by_sample: dict[tuple[int, bytes], list[np.ndarray]] = defaultdict(list)

    def first_like(self, raw: np.ndarray) -> np.ndarray:
        sample = raw[np.linspace(0, raw.size - 1, _SAMPLED, dtype=np.int64)] if raw.size > _SAMPLED else raw
        known = self._by_sample[raw.size, sample.tobytes()]
        for other in known:
            if other is raw or np.array_equal(other, raw):
                return other
        known.append(raw)
        return raw


def with_shared_constants(graph: Graph) -> Graph:
    """Equal constants get one buffer, within a subgraph and across them. They stay tensors of their own."""
    pool, groups = BytePool(), defaultdict[int, list[tuple[int, Tensor]]](list)
    for s, subgraph in enumerate(graph.subgraphs):
        for tensor in subgraph.tensors:
            if tensor.usage is Usage.CONSTANT and tensor.raw is not None:
                groups[id(pool.first_like(tensor.raw))].append((s, tensor))
    repeated = [group for group in groups.values() if len(group) > 1]
    changed = {
        (s, tensor.index): replace(tensor, raw=group[0][1].raw, buffer=buffer)
        for buffer, group in enumerate(repeated, graph.buffer_count)
        for s, tensor in group
    }
    return replace(graph.with_tensors(changed), buffer_count=graph.buffer_count + len(repeated))
