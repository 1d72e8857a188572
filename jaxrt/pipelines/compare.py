"""Compare two models on the same records, at their outputs and layer by layer."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from ..accuracy.rewrites import rewritten_like
from ..analysis.comparison import Comparison
from ..analysis.joint import as_float
from ..analysis.layer_measures import LayerMetrics
from ..analysis.matching import Matching, holds_reals
from ..analysis.metrics import OutputMetrics
from ..analysis.report.records import Report
from ..calibration.statistics.binning import runner_with_room
from ..circle.sources import Source
from ..data.conversion import for_input
from ..data.inputs import located
from ..data.labels import labels_for
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError, JaxrtError, ModelError, quoted, warn
from ..graph import Tensor
from ..graph.batch import Batch
from ..quantization.simulated import Fence
from ..runtime.executable import Executable
from ..runtime.model import Model, as_model, cache_of, executable_of
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import Runner, RunOptions, output_runner
from .records import open_records

_SIDES = ("first", "second")


def compare(
    first: Model | Source,
    second: Model | Source,
    data: Any,
    *,
    labels: Any = None,
    outputs_only: bool = False,
    data_options: DataOptions | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    carry_state: bool = False,
    progress: bool = False,
) -> Report:
    """How far `second` is from `first`, at each output and at each layer whose name both have.

    Either model may be float, fake-quantized or integer. `data` is as for `calibrate`, and is read once.
    `labels` adds accuracy: a sequence, or a file of class numbers or of file names and classes.

        report = jaxrt.compare(model, quantized, data)
        print(report.layers[0].name)  # the layer that adds the most error
        report.save_html("report.html")
    """
    running = {"device": device, "batch_size": batch_size, "carry_state": carry_state}
    return timed_compare(first, second, data, labels, outputs_only, data_options, progress, **running)[0]


def timed_compare(
    first: Model | Source,
    second: Model | Source,
    data: Any,
    labels: Any,
    outputs_only: bool,
    data_options: DataOptions | None,
    progress: bool,
    **running: Any,
) -> tuple[Report, Timing]:
    settings, options = RunOptions(**running), data_options
    models = as_model(first), as_model(second)
    comparison, joint = _prepared(*models, with_layers=not outputs_only)
    started = time.perf_counter()
    records, read_as = _open(data, models[0], options)
    truth = None if labels is None else labels_for(records, labels)

    outputs = [OutputMetrics(tensor.name) for tensor, _ in comparison.matching.outputs]
    layers = LayerMetrics(len(comparison.spans), comparison.joint.copies)
    runner = runner_with_room(len(comparison.spans), joint, Fence(), comparison.measure, settings)
    stream, count = _stream(models, comparison.matching, runner, records, read_as, settings), 0
    with progress_bar(records.count, progress) as bar:
        for batch, (output_errors, layer_measures) in stream:
            count += batch.count
            classes = truth.of(batch) if truth else None
            if classes is not None and classes.ndim > 1:
                raise DataError(
                    "compare needs one class number for each record; `jaxrt evaluate` scores tokens"
                )
            for output, errors in zip(outputs, output_errors, strict=True):
                if errors is None:
                    output.can_score = False
                else:
                    output.add(errors, classes)
            if classes is not None:
                _check_scored(outputs, classes)
            if layer_measures is not None:
                layers.add(batch.count, layer_measures)
            bar.update(batch.count)
    if truth:
        truth.check_all_used(count)

    given = zip(_SIDES, (first, second), strict=True)
    names = [os.fsdecode(m) if isinstance(m, str | os.PathLike) else f"{side} model" for side, m in given]
    report = comparison.report(names, count, [output.summary() for output in outputs], layers)
    for message in report.warnings:
        warn(message)
    return report, Timing(count, runner.device, runner.compile_seconds, time.perf_counter() - started)


def _prepared(first: Model, second: Model, with_layers: bool) -> tuple[Comparison, Model]:
    """The comparison and its joint model. `second` keeps them, so that comparing again compiles nothing."""
    key = Comparison, with_layers
    if (known := cache_of(second).get(key)) and known[0]() is first:
        return known[1:]
    for side, model in zip(_SIDES, (first, second), strict=True):
        with _naming(side):
            executable_of(model).program  # noqa: B018 (so that errors name this model's own operators)
    sides = []
    for model, other in ((first, second), (second, first)):
        entry = executable_of(model).entry
        # An integer model's layers are those of its rewritten float one.
        sides.append(
            Executable(rewritten_like(model.graph, other.graph, entry) if with_layers else model.graph, entry)
        )
    comparison = Comparison(sides[0], sides[1], with_layers)
    known = cache_of(second)[key] = weakref.ref(first), comparison, Model(comparison.joint.graph)
    return known[1:]


@contextmanager
def _naming(side: str) -> Iterator[None]:
    try:
        yield
    except JaxrtError as error:
        raise type(error)(f"the {side} model: {error}") from error


def _check_scored(outputs: list[OutputMetrics], labels: np.ndarray) -> None:
    if not any(output.can_score for output in outputs):
        found = ", ".join(
            f"{quoted(o.name)} has {o.classes} scores" if o.classes else f"{quoted(o.name)} is no such vector"
            for o in outputs
        )
        raise DataError(
            f"the labels run up to {labels.max()}, but no output has a score for each class: {found}. "
            "Accuracy needs one vector of scores, or one class number, per record; classes count from 0."
        )


def _open(data: Any, model: Model, options: DataOptions | None) -> tuple[Records, tuple[Tensor, ...]]:
    """The records, and the input tensors that they were read for. Floats stay so, for each model to round."""
    records = open_records(data, model, options)
    entry = executable_of(model).entry
    floats = {(entry, t.index): as_float(t) for t in model.inputs if t.is_quantized and holds_reals(t)}
    if not floats or records is data:
        return records, model.inputs
    sample = data
    if not records.source.repeatable:  # It may give each item only once.
        items = iter(data() if callable(data) and not isinstance(data, Iterable) else data)
        sample = list(islice(items, 1))
        data = chain(sample, items)
        records = open_records(data, model, options)
    float_ended = Model(model.graph.with_tensors(floats), subgraph=entry)
    try:
        real = open_records(sample, float_ended, options)
        next(iter(replace(real, limit=1)))
    except DataError:
        return records, model.inputs  # the records are stored integers
    return real if sample is data else open_records(data, float_ended, options), float_ended.inputs


def _stream(
    models: Sequence[Model],
    matching: Matching,
    runner: Runner,
    records: Records,
    read_as: Sequence[Tensor],
    settings: RunOptions,
) -> Iterator[tuple[Batch, Any]]:
    """Run the joint model on the records, converted for each side's inputs."""
    running: deque[Batch] = deque()
    input_errors: list[JaxrtError] = []

    def for_both() -> Iterator[Batch]:
        try:
            for batch in records.batches(lambda shapes: runner.batch_size(shapes + shapes)):
                inputs: list[np.ndarray] = []
                for side, targets in zip(_SIDES, zip(*matching.inputs, strict=True), strict=False):
                    last = batch.start + batch.count - 1
                    with located(f"records {batch.start} to {last}, for the {side} model"):
                        inputs += map(for_input, batch.inputs, read_as, targets)
                running.append(replace(batch, inputs=tuple(inputs)))
                yield running[-1]
        except JaxrtError as error:
            input_errors.append(error)
            raise

    try:
        for batch, measures in runner.stream(for_both()):
            if running[0].start + running[0].count == batch.start + batch.count:
                running.popleft()
            yield batch, measures
    except JaxrtError as error:
        if input_errors:
            raise
        _run_separately(models, matching, list(running), settings)
        raise ModelError(
            f"each model runs, but the second's layers do not take the first's values ({error}). "
            "Their names seem to mean other things; compare with --outputs-only (outputs_only=True)."
        ) from error


def _run_separately(
    models: Sequence[Model], matching: Matching, batches: list[Batch], settings: RunOptions
) -> None:
    """Raise the error of the model that fails by itself, if any: it has that model's operator numbers."""
    for number, (side, model) in enumerate(zip(_SIDES, models, strict=True)):
        tensors = [both[number] for both in matching.inputs]
        order = [number * len(tensors) + tensors.index(tensor) for tensor in model.inputs]
        own = [replace(batch, inputs=tuple(batch.inputs[i] for i in order)) for batch in batches]
        size = max((batch.count for batch in batches), default=1)
        with _naming(side):
            deque(output_runner(model, replace(settings, batch_size=size)).stream(own), maxlen=0)
