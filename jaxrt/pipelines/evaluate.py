"""Score models side by side, in one pass over the records."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import tee
from typing import Any

import jax
import numpy as np

from ..analysis.next_tokens import IGNORED, as_next_tokens, next_tokens, token_inputs
from ..analysis.report.scores import Score, Scores
from ..analysis.scoring import Marked, likely_outputs, output_named
from ..analysis.task_metrics import METRICS, PERPLEXITY
from ..data.labels import Labels
from ..data.options import DataOptions
from ..errors import DataError, JaxrtError, ModelError, quoted, warn
from ..graph.batch import Batch, Shapes
from ..runtime.model import AnyModel, Model, as_model
from ..runtime.progress import progress_bar
from ..runtime.runner import RunOptions
from .real_records import labelled, open_real_records
from .scored_model import ScoredModel

_NO_METRIC = "none"


def evaluate(
    models: AnyModel | Sequence[AnyModel] | Mapping[str, AnyModel],
    data: Any,
    *,
    labels: Any = None,
    metric: str | None = None,
    output: str | int | None = None,
    data_options: DataOptions | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    carry_state: bool = False,
    progress: bool = False,
) -> Scores:
    """Score a model, a list of them, or a dict of them by name, on the same records.

    `metric` is "top1" (the default, given labels), "top5", "perplexity" or "none". Without `labels`, those
    that the data carries are taken; a language model needs none. Each model after the first also gets its
    agreement and cosine with the first. `output` chooses one of several, by position or name.

        scores = jaxrt.evaluate([model, quantized], "val/")
        print(scores)
        scores[1].value, scores[1].interval
    """
    settings = RunOptions(device=device, batch_size=batch_size, carry_state=carry_state)
    return evaluate_with(as_model, models, data, labels, metric, output, data_options, settings, progress)


def evaluate_with(
    load: Callable[[Any], Model],
    given: Any,
    data: Any,
    labels: Any,
    metric: str | None,
    output: str | int | None,
    options: DataOptions | None,
    settings: RunOptions,
    progress: bool,
) -> Scores:
    if metric not in (None, *METRICS, _NO_METRIC):
        raise JaxrtError(f"the metric is one of {', '.join(METRICS)} or {_NO_METRIC}, not {metric!r}")
    if metric == _NO_METRIC and labels is not None:
        raise DataError(f"the metric {_NO_METRIC} has no use for labels; leave out one of the two")
    names, sources = _named(given)
    models = list(map(load, sources))
    readers = _readers(models, data, options)
    for reader in dict.fromkeys(readers) if metric != _NO_METRIC else ():
        reader.records, reader.labels = labelled(reader.records, data, reader.model, labels)
    metric = _settled(metric, readers[0], len(models))
    settings = replace(settings, total_records=readers[0].records.count)

    def naming(name: str) -> AbstractContextManager[None]:
        return _naming(name) if models[1:] else nullcontext()

    scored, scores, notes = list[ScoredModel](), list[Score](), list[str]()
    for name, model in zip(names, models, strict=True):
        with naming(name):
            position = _position(name, model, scored[0] if scored else None, output, metric, notes)
            scored.append(ScoredModel(name, model, position, metric, len(models) > 1, settings))
    count = _run(scored, readers, metric, naming, progress)
    for each, source in zip(scored, sources, strict=True):
        with naming(each.name):
            score, remarks = each.score(source)
        scores.append(score)
        notes += remarks
    notes += _doubts(scored, scores)
    for note in notes:
        warn(note)
    return Scores(metric, count, tuple(scores), tuple(notes))


def _named(models: Any) -> tuple[list[str], list[Any]]:
    if isinstance(models, Mapping):
        names, sources = list(map(str, models)), list(models.values())
    else:
        sources = list(models) if isinstance(models, list | tuple) else [models]
        names = [
            os.fsdecode(source) if _is_path(source) else f"model {n}" for n, source in enumerate(sources)
        ]
    if not sources:
        raise ModelError("there is no model to evaluate")
    return names, sources


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except JaxrtError as error:
        raise type(error)(f"{quoted(name)}: {error}") from error


class _Reader:
    """The records and their labels, opened for one model's inputs."""

    def __init__(self, model: Model, data: Any, options: DataOptions | None) -> None:
        self.records, self.read_as = open_real_records(data, model, options)
        self.model = model
        self.labels: Labels | None = None

    def batches(self, models: Sequence[ScoredModel], metric: str | None) -> Generator[Batch, None, None]:
        """Each with its labels as a last input."""

        def size_for(shapes: Shapes) -> int:
            return min(model.runner.batch_size((*shapes, (1,))) for model in models)

        count = 0
        with closing(self.records.batches(size_for)) as batches:
            for batch in batches:
                count += batch.count
                yield replace(batch, inputs=(*batch.inputs, self._labels_of(batch, metric).astype(np.int32)))
        if self.labels:
            self.labels.check_all_used(count)

    def _labels_of(self, batch: Batch, metric: str | None) -> np.ndarray:
        if metric is None:
            return np.full((batch.count, 1), IGNORED)
        if self.labels is None:
            return next_tokens(self.read_as, batch.inputs).reshape(batch.count, -1)
        return as_next_tokens(self.labels.of(batch).reshape(batch.count, -1), self.read_as, batch.inputs)


def _readers(models: Sequence[Model], data: Any, options: DataOptions | None) -> list[_Reader]:
    """Each model's. Stored data is opened again for inputs of other shapes, such as smaller pictures."""
    is_stored = _is_path(data) and (os.path.isfile(data) or os.path.isdir(data))
    keys = [
        tuple(sorted(tensor.signature for tensor in model.inputs)) if is_stored else () for model in models
    ]
    readers = {key: _Reader(models[keys.index(key)], data, options) for key in dict.fromkeys(keys)}
    return [readers[key] for key in keys]


def _settled(metric: str | None, reader: _Reader, models: int) -> str | None:
    if metric == _NO_METRIC:
        return None
    if reader.labels:
        return metric or "top1"
    if (metric is None and models == 1) or (
        metric not in (None, PERPLEXITY) and not token_inputs(reader.read_as)
    ):
        keys = " or ".join(map(quoted, reader.records.catalog().arrays))
        raise DataError(
            f"there are no labels in {reader.records.name}, so there is nothing to score. Give --labels "
            f"(labels=){keys and f', such as its array {keys}'}, or --metric perplexity for a language "
            "model, or several models and no metric."
        )
    return metric


def _position(
    name: str,
    model: Model,
    first: ScoredModel | None,
    wanted: str | int | None,
    metric: str | None,
    notes: list[str],
) -> int:
    """Which output is scored. Converters reorder outputs, so the first model's name for it comes first."""
    names = [tensor.name for tensor in model.outputs]
    if first and names.count(first.output.name) == 1:
        return names.index(first.output.name)
    if wanted is not None:
        return output_named(model.outputs, wanted)
    position, *others = likely_outputs(model.outputs, metric)
    if others:
        notes.append(
            f"{quoted(name)} is scored at output {position}, {quoted(names[position])}. "
            f"It has {len(names)}; --output (output=) chooses."
        )
    return position


def _run(
    models: Sequence[ScoredModel],
    readers: Sequence[_Reader],
    metric: str | None,
    naming: Callable[[str], AbstractContextManager[None]],
    progress: bool,
) -> int:
    """The models keep in step, so that no more than a few batches are held. Returns the number of records."""

    def stream(
        model: ScoredModel, batches: Iterable[Batch], reader: _Reader
    ) -> Generator[Marked, None, None]:
        with naming(model.name):
            yield from model.run(batches, reader.read_as)

    streams, count = {}, 0
    with ExitStack() as stack:
        for reader in dict.fromkeys(readers):
            sharing = [model for model, own in zip(models, readers, strict=True) if own is reader]
            batches = stack.enter_context(closing(reader.batches(sharing, metric)))
            for model, copy in zip(sharing, tee(batches, len(sharing)), strict=True):
                streams[model] = stack.enter_context(closing(stream(model, copy, reader)))
        bar = stack.enter_context(progress_bar(readers[0].records.count, progress))
        for size, (first, *others) in _in_step([streams[model] for model in models]):
            for model, own in zip(models[1:], others, strict=True):
                model.likeness.add(first, own)
            count += size
            bar.update(size)
    return count


def _in_step(streams: Sequence[Iterator[Marked]]) -> Iterator[tuple[int, list[Marked]]]:
    """Each stream's next arrays, cut to the same records. Streams differ in how many come at once."""
    held: list[Any] = [next(stream, None) for stream in streams]
    while None not in held:
        sizes = [len(tree.size) for tree in held]
        size = min(sizes)
        yield size, [_rows(tree, slice(size)) for tree in held]
        held = [
            _rows(tree, slice(size, None)) if length > size else next(stream, None)
            for tree, length, stream in zip(held, sizes, streams, strict=True)
        ]
    if any(tree is not None for tree in held):
        raise DataError("the data gives the models different numbers of records; evaluate each by itself")


def _rows(tree: Any, rows: slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _doubts(models: Sequence[ScoredModel], scores: Sequence[Score]) -> list[str]:
    """A model that fails beside a sound one with as many classes is only a bad model."""
    doubts: dict[int, list[tuple[str, str | None]]] = {}
    for model, score in zip(models, scores, strict=True):
        if model.task and score.value is not None:
            doubts.setdefault(model.task.classes, []).append((model.name, model.task.doubt(score.value)))
    return [f"{quoted(alike[0][0])}: {alike[0][1]}" for alike in doubts.values() if all(d for _, d in alike)]
