"""Make records for decode out of prefill's: run prefill, and hand decode the cache at several positions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph import Graph
from ..runtime.model import Model
from .slots import ANY, dims
from .stepping import Arrays, Convention, run, run_on_real

_WORK, _STEPS = 5e9, (64, 512)  # multiply-adds over all steps; the fewest and the most steps
_STEPS_PER_RECORD, _MOST_LENGTHS = 8, 4  # a cache that grows is compiled for at each length


@dataclass(frozen=True)
class Sample:
    """A record of prefill, with its number, the float cache that it gave, and where decode is to step in."""

    number: int
    record: Arrays
    filled: Mapping[int, np.ndarray]
    positions: Sequence[int]


@dataclass(frozen=True)
class Feed:
    """`expected` has the float decode's outputs for each step of the first sample."""

    convention: Convention
    samples: Sequence[Sample]
    expected: Sequence[Arrays]

    @property
    def numbers(self) -> list[int]:
        """For each of `records`, that of the record which it was made from."""
        return [sample.number for sample in self.samples for _ in sample.positions]

    def records(self, graph: Graph) -> Iterator[tuple[np.ndarray, ...]]:
        for sample in self.samples:
            yield from _steps(self.convention, graph, sample, sample.filled)

    def outputs_of(self, graph: Graph) -> list[Arrays]:
        """What `graph` makes of the steps that `expected` is for, with the cache from its own prefill."""
        convention, sample = self.convention, self.samples[0]
        filled = dict(enumerate(run_on_real(Model(graph, subgraph=convention.prefill), sample.record)))
        decode = Model(graph, subgraph=convention.decode)
        return [run(decode, inputs) for inputs in _steps(convention, graph, sample, filled)]


def affordable_records(graph: Graph) -> int:
    """A step takes about one multiply-add for each weight."""
    weights = sum(tensor.size for tensor in graph.tensors if tensor.raw is not None)
    return int(np.clip(_WORK / max(weights, 1), *_STEPS)) // _STEPS_PER_RECORD


def make_feed(convention: Convention, prefill: Model, decode: Model, records: Mapping[int, Arrays]) -> Feed:
    graph, samples, random = prefill.graph, [], np.random.default_rng(0)
    grows = any(ANY in dims(slot.past.tensor(graph)) for slot in convention.slots)
    for number, record in records.items():
        outputs = run_on_real(prefill, record)
        last = int(min(convention.length(record), convention.limit(graph))) - 1
        if grows:
            chosen = np.minimum(4 ** np.arange(_MOST_LENGTHS), last)
        else:  # the first token's activations are often far the largest
            inner = random.permutation(last + 1)[: _STEPS_PER_RECORD - 2]
            chosen = np.array([0, last, *inner])
        filled = {slot.filled.position: outputs[slot.filled.position] for slot in convention.slots}
        samples.append(Sample(number, record, filled, np.unique(chosen).tolist()))
    expected = [run(decode, inputs) for inputs in _steps(convention, graph, samples[0], samples[0].filled)]
    return Feed(convention, samples, expected)


def _steps(
    convention: Convention, graph: Graph, sample: Sample, filled: Mapping[int, np.ndarray]
) -> Iterator[tuple[np.ndarray, ...]]:
    for position in sample.positions:
        cache = convention.cache_before(graph, filled, position)
        yield convention.decode_inputs(graph, cache, convention.step_in(sample.record, position))
