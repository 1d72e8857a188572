"""Compare two models on the same records, at their outputs and layer by layer."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..accuracy.rewrites import rewritten_like
from ..analysis.comparison import Comparison
from ..analysis.layer_measures import LayerMetrics
from ..analysis.matching import Matching
from ..analysis.metrics import OutputMetrics
from ..analysis.report.records import Report
from ..analysis.task_metrics import guessing
from ..analysis.token_measures import TokenMeasures
from ..data.conversion import for_input
from ..data.inputs import located
from ..data.labels import Labels
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError, JaxrtError, ModelError, quoted, warn
from ..graph import Tensor
from ..graph.batch import Batch
from ..quantization.simulated import Fence
from ..runtime.executable import Executable
from ..runtime.model import AnyModel, Model, as_model, cache_of, executable_of
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import Runner, RunOptions, output_runner
from .real_records import labelled, open_real_records

_SIDES = ("first", "second")


def compare(
    first: AnyModel,
    second: AnyModel,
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
    `labels`, or those that the data carries, add accuracy; they are as for `evaluate`.

        report = jaxrt.compare(model, quantized, data)
        print(report.layers[0].name)  # the layer that adds the most error
        report.save_html("report.html")
    """
    running = {"device": device, "batch_size": batch_size, "carry_state": carry_state}
    return timed_compare(first, second, data, labels, outputs_only, data_options, progress, **running)[0]


def timed_compare(
    first: AnyModel,
    second: AnyModel,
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
    records, read_as = open_real_records(data, models[0], options)
    # Labels that the data carries may be for another task, as class folders are for a denoiser.
    optional = suppress(DataError) if labels is None else nullcontext()
    truth = None
    with optional:
        records, truth = labelled(records, data, models[0], labels)

    outputs = [OutputMetrics(tensor.name) for tensor, _ in comparison.matching.outputs]
    tokens = np.zeros((len(outputs), len(TokenMeasures._fields)))
    layers = LayerMetrics(len(comparison.spans), comparison.joint.copies)
    runner = Runner(joint, Fence(), comparison.measure, settings)
    stream, count = _stream(models, comparison.matching, runner, records, read_as, settings), 0
    with progress_bar(records.count, progress) as bar:
        for batch, (output_errors, token_measures, layer_measures) in stream:
            count += batch.count
            expected = None
            with optional:
                expected = _class_of_each(truth, batch) if truth else None
            for output, errors in zip(outputs, output_errors, strict=True):
                output.can_score &= errors is not None and expected is not None
                if errors is not None:
                    output.add(errors, expected)
            if labels is not None and expected is not None:
                _check_scored(outputs, expected)
            for number, measures in token_measures.items():
                tokens[number] += np.sum(measures, axis=1, dtype=np.float64)
            if layer_measures is not None:
                layers.add(batch.count, layer_measures)
            bar.update(batch.count)
    if truth:
        truth.check_all_used(count)

    given = zip(_SIDES, (first, second), strict=True)
    names = [os.fsdecode(m) if isinstance(m, str | os.PathLike) else f"{side} model" for side, m in given]
    summaries = [
        replace(o.summary(), **TokenMeasures(*t).means()) for o, t in zip(outputs, tokens, strict=True)
    ]
    report = comparison.report(names, count, summaries, layers)
    if labels is None:  # Nobody has said that the data's own are numbered as the model's classes are.
        doubts = [
            guessing(max(summary.first_accuracy, summary.second_accuracy or 0), 1 / output.classes)
            for output, summary in zip(outputs, summaries, strict=True)
            if output.classes > 1 and summary.first_accuracy is not None
        ]
        if doubts and all(doubts):
            doubt = f"by the labels in {records.name}, {doubts[0]}"
            report = replace(report, warnings=(*report.warnings, doubt))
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


def _class_of_each(truth: Labels, batch: Batch) -> np.ndarray:
    if (labels := truth.of(batch)).ndim > 1:
        raise DataError(
            f"a record has {labels.shape[1]} labels, expected one class number for each record. "
            "`jaxrt evaluate` scores tokens."
        )
    return labels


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
