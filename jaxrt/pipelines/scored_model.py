"""Run one of an evaluation's models on labelled batches, and keep its figures."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..accuracy.work import work_by_width
from ..analysis.report.scores import Score
from ..analysis.scoring import Likeness, Marked, Marker, is_probability, with_labels
from ..analysis.task_metrics import TaskMetrics
from ..circle import serialize_graph
from ..data.conversion import for_input
from ..data.inputs import located
from ..errors import ModelError, UnsupportedError, quoted
from ..graph import Tensor
from ..graph.batch import Batch
from ..io.file_kinds import kind_of
from ..quantization.simulated import Fence
from ..runtime.frame import Hook
from ..runtime.model import Model, edited, executable_of
from ..runtime.runner import Runner, RunOptions


class ScoredModel:
    """`position` is that of the output which counts."""

    def __init__(
        self,
        name: str,
        model: Model,
        position: int,
        metric: str | None,
        is_compared: bool,
        settings: RunOptions,
    ) -> None:
        self.name, self.model, self.output = name, model, model.outputs[position]
        self.task = TaskMetrics(metric) if metric else None
        self.likeness, self._non_finite = Likeness(), 0
        executable = executable_of(model)
        executable.program  # noqa: B018 (so that errors have the file's own operator numbers)
        hook = Fence() if any(t.is_quantized_activation for t in executable.subgraph.tensors) else Hook()
        marker = Marker(metric, is_probability(executable.subgraph, self.output), is_compared)
        self.runner = Runner(edited(model, with_labels, position), hook, marker, settings)

    def run(self, batches: Iterable[Batch], read_as: Sequence[Tensor]) -> Iterator[Marked]:
        """The batches' inputs were read for the tensors `read_as`, and end in the labels."""
        pairs = list(zip(_partners(self.model.inputs, read_as), self.model.inputs, strict=True))

        def converted(batch: Batch) -> Batch:
            with located(f"records {batch.start} to {batch.start + batch.count - 1}"):
                inputs = [for_input(batch.inputs[n], read_as[n], tensor) for n, tensor in pairs]
            return replace(batch, inputs=(*inputs, batch.inputs[-1]))

        for batch, marked in self.runner.stream(map(converted, batches)):
            self._non_finite += int(marked.marks.broken.sum())
            if self.task:
                self.task.add(marked.marks, batch.inputs[-1], batch.start)
            yield marked

    def score(self, source: Any) -> tuple[Score, list[str]]:
        """The figures, and what they do not say. `source` is where the model came from."""
        value, interval, ties, shift = self.task.result() if self.task else (None, None, 0, 0)
        notes = []
        if self.task and shift:
            notes.append(
                f"{quoted(self.name)} has {self.task.classes} classes and the labels count from "
                f"{int(shift < 0)}, so each label is taken one {'higher' if shift > 0 else 'lower'}"
            )
        if self._non_finite:
            rows = f"{self._non_finite:,} row(s) of scores"
            notes.append(f"{quoted(self.name)} gives NaN in {rows}, which count as wrong")
        score = Score(
            name=self.name,
            output=self.output.name,
            value=value,
            interval=interval,
            agreement=self.likeness.agreement,
            cosine=self.likeness.cosine,
            ties=ties,
            non_finite=self._non_finite,
            bytes=self._size(source),
            work=work_by_width(executable_of(self.model).subgraph),
        )
        return score, notes

    def _size(self, source: Any) -> int | None:
        with suppress(OSError):  # the file may have gone since
            if isinstance(source, str | os.PathLike) and kind_of(source).format == "flatbuffer":
                return os.path.getsize(source)
        with suppress(UnsupportedError):  # a newer schema's options run, but cannot be written
            return len(serialize_graph(self.model.graph))
        return None


def _partners(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[int]:
    """Each input's position among the others: by name if that settles all of them, and else its own."""
    names, other_names = ([tensor.name for tensor in side] for side in (tensors, others))
    if len(names) != len(other_names):
        raise ModelError(f"it has {len(names)} input(s), but the records are for {len(other_names)}")
    is_named = sorted(names) == sorted(set(other_names))
    return list(map(other_names.index, names)) if is_named else list(range(len(names)))
