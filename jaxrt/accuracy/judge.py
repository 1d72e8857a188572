"""Measure how far a candidate model's outputs are from the float model's, on records kept in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np

from ..analysis.metrics import OutputMetrics, as_real, errors_of, ordinary
from ..analysis.token_measures import holds_logits, measure_tokens
from ..data.conversion import for_input
from ..data.records import Records
from ..graph.batch import Batch
from ..graph.edit.draft import Draft
from ..quantization.embeddings import heads
from ..quantization.simulated import Fence
from ..runtime.frame import Hook
from ..runtime.model import Model, executable_of
from ..runtime.runner import Runner, RunOptions, output_runner, outputs_of

_VALUES_AT_ONCE = 1 << 15  # so that the float64 copies stay in the cache
_tokens = jax.jit(measure_tokens)


class Judge:
    """Runs the float `model` on the records once, and keeps both them and its outputs.

    Only the outputs at `positions` count; by default, all.

        judge = Judge(model, records, RunOptions())
        cosines = [output.summary().cosine for output in judge.measure(quantized)]
    """

    def __init__(
        self,
        model: Model,
        records: Records | Iterable[Batch],
        settings: RunOptions,
        positions: Sequence[int] = (),
    ) -> None:
        self._model, self.settings = model, settings
        self._positions = positions or range(len(model.outputs))
        outputs, subgraph = [model.outputs[p] for p in self._positions], executable_of(model).subgraph
        scored = {head.outputs[0].tensor.index for head in heads(Draft(subgraph))}  # perhaps for one token
        self._vocabularies = [
            y.shape[-1] if holds_logits(y, subgraph) or y.index in scored else 0 for y in outputs
        ]
        runner = output_runner(model, settings)
        if isinstance(records, Records):
            batches: Iterable[Batch] = records.batches(runner.batch_size)
        else:
            batches = (part for batch in records for part in batch.split(runner.batch_size(batch.shapes)))
        self.batches: list[Batch] = []
        self.expected: list[list[np.ndarray]] = []  # by record, then by output that counts
        for batch, found in runner.stream(batches):
            self.batches.append(batch)
            self.expected += self._by_record(model, batch, found)

    def power(self, position: int) -> float:
        """An output's sum of squares in one record, on average; 0 for one that does not count."""
        if position not in self._positions:
            return 0.0
        column = [record[self._positions.index(position)] for record in self.expected]
        return float(np.mean([np.square(y[ordinary(y)], dtype=np.float64).sum() for y in column]))

    def measure(
        self, candidate: Model, hook: Hook | None = None, extras: Any = None, limit: int | None = None
    ) -> list[OutputMetrics]:
        """Each output's metrics, on the first `limit` records. The candidate's ends may be integer or float.

        It runs in its own arithmetic, unless a `hook`, with its `extras`, changes the values.
        """
        runner = Runner(candidate, hook or Fence(), outputs_of, self.settings, extras)
        metrics = [OutputMetrics(self._model.outputs[position].name) for position in self._positions]
        expected = iter(self.expected)
        for batch, outputs in runner.stream(self._inputs_for(candidate, limit or len(self.expected))):
            found = self._by_record(candidate, batch, outputs)
            step = max(1, _VALUES_AT_ONCE // max(1, sum(values.size for values in found[0])))
            for part in (found[start : start + step] for start in range(0, batch.count, step)):
                sides = list(islice(expected, len(part))), part
                for column, output in enumerate(metrics):
                    a, b = (np.stack([record[column] for record in side]) for side in sides)
                    fits = a.shape == b.shape  # a shape may depend on values
                    output.add(errors_of(a, b if fits else np.zeros_like(a)), misshapen=not fits)
                    if fits and (vocabulary := self._vocabularies[column]):
                        means = [
                            _tokens(*np.reshape(pair, (2, -1, vocabulary))).means()
                            for pair in zip(a, b, strict=True)
                        ]
                        output.add_figures({name: np.array([m[name] for m in means]) for name in means[0]})
        return metrics

    def _inputs_for(self, candidate: Model, count: int) -> Iterator[Batch]:
        for batch in self.batches:
            if count > 0:
                inputs = tuple(map(for_input, batch.inputs, self._model.inputs, candidate.inputs))
                yield replace(batch, inputs=inputs).split(count)[0]
            count -= batch.count

    def _by_record(self, model: Model, batch: Batch, outputs: Sequence[Any]) -> list[list[np.ndarray]]:
        counted = [(np.asarray(outputs[position]), model.outputs[position]) for position in self._positions]
        return [[as_real(y[row, ...], tensor).ravel() for y, tensor in counted] for row in range(batch.count)]
