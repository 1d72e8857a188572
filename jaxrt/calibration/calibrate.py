"""Run records through a model and keep the range of every tensor."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ..circle.sources import Source
from ..data.options import DataOptions
from ..data.records import Records, open_records
from ..errors import UnsupportedError
from ..graph import Usage
from ..graph.fingerprint import fingerprint
from ..runtime.batch import Batch
from ..runtime.model import Model, as_model, cache_of, executable_of
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import Runner, Settings
from .binning import runner_with_room
from .details import Detailed, Details
from .dispatch import Spread, measure_on
from .ranges import Ranges, columns_of, ranges_of
from .recording import Measured, Recorder
from .sharding import Shard, check_shard, share_of
from .shortcuts import Plan, quick_plan
from .tally import Tally

_PATIENCE = 3  # batches in a row that had to be done twice, before the quick way is given up


def calibrate(
    model: Model | Source,
    data: Any,
    *,
    histograms: bool = False,
    channels: bool = False,
    data_options: DataOptions | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    precision: str = "float32",
    plain: bool = False,
    carry_state: bool = False,
    shard: Shard | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Ranges:
    """The minimum and maximum of every input and operator output, for each record of `data`.

    `data` is a path, an array of records, a tuple or dict of the model's inputs, or any iterable of records.
    NaN, infinities and the lowest float are left out of the ranges, and counted.

    `histograms` also counts each float tensor's values, for the methods "value_percentile", "entropy" and
    "mse". `channels` also keeps the extremes of each position along its last axis.

    `device` is "cpu" or "gpu"; the best there is by default. Recurrent state starts fresh for each
    record, unless `carry_state` hands it from one to the next. `progress` shows a bar on a terminal.
    `precision` "tf32" or "bf16" lets a GPU round the factors of products. `plain` leaves out every
    rewrite and shortcut that is there for speed.

    `shard=(i, n)` measures only part i of n, counted from 0, for `Ranges.merge` to join. An `executor`
    shares the records out over its workers.
    """
    model = as_model(model)
    request = Request(Settings(device, batch_size, carry_state, plain, precision), histograms, channels)
    check_splitting(request.settings, shard, executor is not None)
    check_calibratable(model)
    return record_share(model, open_records(data, model, data_options), request, shard, executor, progress)[0]


@dataclass(frozen=True)
class Request:
    """What to measure and how: the same for every shard and worker."""

    settings: Settings
    histograms: bool
    channels: bool


def check_splitting(settings: Settings, shard: Shard | None, has_executor: bool) -> None:
    if shard is not None:
        check_shard(shard)
    if settings.carry_state and (shard is not None or has_executor):
        raise UnsupportedError(
            "with --carry-state (carry_state=True) each record depends on the one before, so the records "
            "cannot be split over shards or workers. Calibrate them in one run."
        )


def record_share(
    model: Model,
    records: Records,
    request: Request,
    shard: Shard | None,
    executor: Executor | None,
    progress: bool,
) -> tuple[Ranges, Timing | Spread | str]:
    """The ranges, and a line that says how it went."""
    summary: Timing | Spread | str
    with nullcontext((records, None)) if shard is None else share_of(records, shard) as (share, total):
        if share.count == 0:
            ranges, summary = _no_runs(model, request), f"this shard holds none of the {total} record(s)"
        elif executor is None:
            ranges, summary = _record(model, share, request, progress)
        else:
            ranges, summary = measure_on(executor, model, share, partial(_measure, request), progress)
    return replace(ranges, total_records=total), summary


def _record(model: Model, records: Records, request: Request, progress: bool) -> tuple[Ranges, Timing]:
    return record_ranges(
        model, records, request.settings, progress, histograms=request.histograms, channels=request.channels
    )


def _measure(request: Request, model: Model, records: Records) -> Ranges:
    return _record(model, records, request, False)[0]


def _no_runs(model: Model, request: Request) -> Ranges:
    count = len(columns_of(model.graph))
    table, left_out = np.zeros((0, count), np.float32), np.zeros((count, 3), np.int64)
    details = Details(model.graph, executable_of(model).entry, request.histograms, request.channels)
    return details.added_to(ranges_of(model.graph, table, table, np.zeros(0, np.int64), left_out))


def check_calibratable(model: Model) -> None:
    executable = executable_of(model)
    for s in executable.graph.reachable(executable.entry):
        for tensor in executable.graph.subgraphs[s].tensors:
            if (
                tensor.is_quantized
                and tensor.usage in (Usage.INPUT, Usage.OUTPUT)
                and not _is_weight(model, s, tensor)
            ):
                raise UnsupportedError(
                    f"the model has quantized activations, such as {tensor.describe()}, so it cannot be "
                    "calibrated. Calibrate the float model that it was made from."
                )
    executable.program  # noqa: B018 (names the unsupported operators before any data is read)


def _is_weight(model: Model, s: int, tensor: Any) -> bool:
    """Whether constants alone give the tensor, as DENSIFY gives a sparse int8 filter."""
    subgraph = executable_of(model).graph.subgraphs[s]
    if tensor.usage is not Usage.OUTPUT:
        return tensor.usage is Usage.CONSTANT
    sources = subgraph.operators[tensor.defined_by].inputs
    return bool(sources) and all(_is_weight(model, s, subgraph.tensors[i]) for i in sources if i >= 0)


@dataclass(frozen=True)
class _Facts:
    """What takes a pass over the weights, and so is kept with the model."""

    fingerprint: str
    plan: Plan


def _facts(model: Model) -> _Facts:
    if _Facts not in cache_of(model):
        graph = model.graph
        cache_of(model)[_Facts] = _Facts(fingerprint(graph), quick_plan(graph, executable_of(model).entry))
    return cache_of(model)[_Facts]


def record_ranges(
    model: Model,
    records: Records,
    settings: Settings,
    progress: bool,
    *,
    histograms: bool = False,
    channels: bool = False,
) -> tuple[Ranges, Timing]:
    started = time.perf_counter()
    facts = _facts(model)
    runners: list[Runner] = []
    details = Details(model.graph, executable_of(model).entry, histograms, channels)

    @cache
    def runner_for(plan: Plan) -> Runner:
        recorder = details.around(Recorder(plan))
        runners.append(runner_with_room(details.windows, model, recorder, recorder, settings))
        return runners[-1]

    # A record cannot be done twice once the state has moved on.
    first = runner_for(() if settings.plain or settings.carry_state else facts.plan)

    def measure(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Measured | Detailed]]:
        remaining, streak = iter(batches), 0

        def while_quick_pays() -> Iterator[Batch]:
            while streak < _PATIENCE and (batch := next(remaining, None)):
                yield batch

        for batch, measured in first.stream(while_quick_pays()):
            doubtful = measured.doubtful.any()
            streak = streak + 1 if doubtful or streak >= _PATIENCE else 0
            yield from runner_for(()).stream([batch]) if doubtful else [(batch, measured)]
        if streak >= _PATIENCE:
            yield from runner_for(()).stream(remaining)

    tally = Tally(model.graph)
    with progress_bar(records.count, progress) as bar:
        for batch, measured in measure(records.batches(first.batch_size)):
            numbers = batch.start + np.arange(batch.count)
            tally.add(numbers, details.take(numbers, measured))
            bar.update(batch.count)
    ranges = details.added_to(tally.ranges(facts.fingerprint))
    compiling = sum(runner.compile_seconds for runner in runners)
    return ranges, Timing(len(ranges.records), first.device, compiling, time.perf_counter() - started)
