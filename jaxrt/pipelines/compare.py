"""Run two models side by side, and say where they part."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from ..analysis import grids, structure
from ..analysis.joint import as_float, join
from ..analysis.matching import Matching, holds_reals, match
from ..analysis.measures import Fence, Measurer, Measures
from ..analysis.report.records import Layer, Output, Report, own_snr
from ..analysis.totals import LayerTotals, OutputTotals, check_scored
from ..calibration.statistics.binning import runner_with_room
from ..circle.sources import Source
from ..data.conversion import for_input
from ..data.inputs import located
from ..data.labels import check_count, check_rest, read_labels
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError, JaxrtError, ModelError, quoted, warn
from ..graph import Subgraph, Tensor
from ..graph.batch import Batch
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
    `labels` is a sequence of class numbers, a .npy file or a text file with one a line; it adds accuracy.

        report = jaxrt.compare(model, quantized, data)
        print(report.layers[0].name)  # the layer that adds the most error
        report.save_html("report.html")
    """
    settings = RunOptions(device, batch_size, carry_state)
    return run_comparison(first, second, data, labels, outputs_only, data_options, settings, progress)[0]


@dataclass(frozen=True, eq=False)
class _Pair:
    models: tuple[Model, Model]
    matching: Matching
    joint: Model
    measurer: Measurer


def run_comparison(
    first: Model | Source,
    second: Model | Source,
    data: Any,
    labels: Any,
    outputs_only: bool,
    options: DataOptions | None,
    settings: RunOptions,
    progress: bool,
) -> tuple[Report, Timing]:
    pair = _pair(as_model(first), as_model(second), outputs_only)
    started = time.perf_counter()
    labels = None if labels is None else read_labels(labels)
    limit = None
    if labels is not None and isinstance(options, DataOptions) and options.format != "random":
        # A label too many shifts them all, and only the whole data set's count shows it.
        limit, options = options.limit, replace(options, limit=None)
    records, read_as = _open(data, pair.models[0], options)
    limit, total = limit or records.limit, records.source.count
    if labels is not None and total is not None:
        check_count(labels, total, limit=limit)
    records, rest = records.split(limit) if labels is not None and limit else (records, None)

    outputs = [OutputTotals(tensor.name) for tensor, _ in pair.matching.outputs]
    layers = LayerTotals(len(pair.measurer.spans), pair.measurer.joint.copies)
    runner = runner_with_room(len(pair.measurer.spans), pair.joint, Fence(), pair.measurer, settings)
    count = 0
    with progress_bar(records.count, progress) as bar:
        for batch, measures in _stream(pair, runner, records, read_as, settings):
            start, count = count, count + batch.count
            if labels is not None:
                check_count(labels, count, may_exceed=True)
            for output, measured in zip(outputs, measures.outputs, strict=True):
                output.add(batch.count, measured, None if labels is None else labels[start:count])
            if labels is not None:
                check_scored(outputs, labels)
            layers.add(batch.count, measures.layers)
            bar.update(batch.count)
    if labels is not None and total is None:
        if rest is not None and count == limit:
            check_rest(labels, rest)
        else:
            check_count(labels, count)

    names = [os.fsdecode(m) if isinstance(m, str | os.PathLike) else None for m in (first, second)]
    report = _report(pair, names, count, [output.output() for output in outputs], layers)
    for message in report.warnings:
        warn(message)
    return report, Timing(count, runner.device, runner.compile_seconds, time.perf_counter() - started)


def _pair(first: Model, second: Model, outputs_only: bool) -> _Pair:
    """Kept with the second model, so that comparing them again compiles nothing."""
    key = _Pair, outputs_only
    if (known := cache_of(second).get(key)) and known[0]() is first:
        return _Pair((first, second), *known[1:])
    for side, model in zip(_SIDES, (first, second), strict=True):
        try:
            executable_of(model).program  # noqa: B018 (so that errors name this model's own operators)
        except JaxrtError as error:
            raise type(error)(f"the {side} model: {error}") from error
    matching = match(_main(first), _main(second), with_layers=not outputs_only)
    joint = join(first.graph, executable_of(first).entry, second.graph, executable_of(second).entry, matching)
    spans = tuple(grids.covered(theirs) for _, theirs in matching.real_layers)
    measurer = Measurer(joint, spans)
    parts = matching, Model(joint.graph), measurer
    cache_of(second)[key] = weakref.ref(first), *parts  # neither model, or they would outlive their last use
    return _Pair((first, second), *parts)


def _main(model: Model) -> Subgraph:
    return executable_of(model).subgraph


def _open(data: Any, model: Model, options: DataOptions | None) -> tuple[Records, tuple[Tensor, ...]]:
    """The records, and the inputs whose types they have. Real values stay real, for each model to round."""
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
    twin = Model(model.graph.with_tensors(floats), subgraph=entry)
    try:
        real = open_records(sample, twin, options)
        next(iter(replace(real, limit=1)))
    except DataError:
        return records, model.inputs  # the records are stored integers
    return real if sample is data else open_records(data, twin, options), twin.inputs


def _stream(
    pair: _Pair, runner: Runner, records: Records, read_as: tuple[Tensor, ...], settings: RunOptions
) -> Iterator[tuple[Batch, Measures]]:
    running: deque[Batch] = deque()
    input_errors: list[JaxrtError] = []

    def for_both() -> Iterator[Batch]:
        try:
            for batch in records.batches(lambda shapes: runner.batch_size(shapes + shapes)):
                inputs: list[np.ndarray] = []
                for side, targets in zip(_SIDES, zip(*pair.matching.inputs, strict=True), strict=False):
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
        _blame(pair, list(running), settings)
        raise ModelError(
            f"each model runs, but the second's layers do not take the first's values ({error}). "
            "Their names seem to mean other things; compare with --outputs-only (outputs_only=True)."
        ) from error


def _blame(pair: _Pair, batches: list[Batch], settings: RunOptions) -> None:
    """Run each model by itself, for an error that has its own operator numbers."""
    for number, (side, model) in enumerate(zip(_SIDES, pair.models, strict=True)):
        tensors = [both[number] for both in pair.matching.inputs]
        order = [number * len(tensors) + tensors.index(tensor) for tensor in model.inputs]
        own = [replace(batch, inputs=tuple(batch.inputs[i] for i in order)) for batch in batches]
        size = max((batch.count for batch in batches), default=1)
        try:
            deque(output_runner(model, replace(settings, batch_size=size)).stream(own), maxlen=0)
        except JaxrtError as error:
            raise type(error)(f"the {side} model: {error}") from error


def _report(
    pair: _Pair, names: list[str | None], count: int, outputs: list[Output], totals: LayerTotals
) -> Report:
    second = _main(pair.models[1])
    depths = structure.depths(_main(pair.models[0]))
    matched = pair.matching.real_layers
    layers = []
    for number, ((ours, theirs), span) in enumerate(zip(matched, pair.measurer.spans, strict=True)):
        position = theirs[0].defined_by
        layers.append(
            totals.layer(
                number,
                name=ours[0].name,
                operator="input" if position is None else second.operators[position].label,
                position=position,
                depth=depths[ours[0].index],
                type=str(grids.stored_as(theirs).type),
                range=span and span[:2],
            )
        )
    warnings = [*grids.bias_faults(second), *_doubts(pair.matching, count, outputs, layers)]
    return Report(
        names[0] or "first model",
        names[1] or "second model",
        count,
        tuple(outputs),
        tuple(sorted(layers, key=_badness)),
        *pair.matching.unmatched,
        tuple(warnings),
    )


def _badness(layer: Layer) -> tuple[float, int]:
    snr = own_snr(layer)
    return np.inf if snr is None else snr, layer.depth


def _doubts(matching: Matching, count: int, outputs: list[Output], layers: list[Layer]) -> Iterator[str]:
    for output, (a, b) in zip(outputs, matching.outputs, strict=True):
        if output.records < count:
            yield (
                f"outputs {a.describe()} and {b.describe()} differ in shape for {count - output.records} of "
                f"{count} records, which their figures leave out"
            )
        elif output.snr is None:
            yield f"output {quoted(output.name)} of the first model has no finite value to compare with"
    everything: list[Layer | Output] = [*layers, *outputs]
    if broken := next((item for item in everything if item.non_finite), None):
        yield (
            "the second model has NaN, infinite or huge values where the first has none, first in "
            f"{quoted(broken.name)}. They count as zero in the figures."
        )
    if matching.unmatched[0] and len(layers) <= len(matching.inputs) + len(matching.outputs):
        yield "no inner layer has the same name and shape in both models, so only their ends are compared"
