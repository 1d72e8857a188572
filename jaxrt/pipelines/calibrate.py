"""Run records through a model and keep the range of every tensor."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from ..calibration.accumulator import Accumulator
from ..calibration.appending import appended, earlier_ranges
from ..calibration.checkpoint.resuming import settings_of
from ..calibration.checkpoint.saving import Checkpoint, checkpoint_at
from ..calibration.finishing import report, to_ranges
from ..calibration.measuring import Request, fingerprint_and_plan, measure
from ..calibration.parallel.cluster import cluster_executor
from ..calibration.parallel.dispatch import measure_on
from ..calibration.parallel.sharding import Shard, check_splitting, share_of
from ..calibration.results import Collector, merge_results
from ..calibration.statistics.options import OPTIONS
from ..calibration.statistics.statistic import Statistic
from ..circle import write_graph
from ..data.options import DataOptions
from ..errors import DataError, JaxrtError
from ..graph import Graph
from ..graph.names import unique_names
from ..io.files import PathLike, check_output, checkpoint_of, command_scope, together
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..ranges.table import columns_of, summaries_of
from ..runtime.model import AnyModel, Model, as_model, executable_of, load
from ..runtime.runner import RunOptions
from .records import open_records


def calibrate(
    model: AnyModel,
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
    checkpoint: PathLike | None = None,
    append_to: Ranges | PathLike | None = None,
    allow_repeats: bool = False,
    skip_bad_records: bool = False,
    progress: bool = False,
) -> Ranges:
    """The minimum and maximum of every input and operator output, for each record of `data`.

    `data` is a path, an array of records, a tuple or dict of the model's inputs, or any iterable of records.
    NaN, infinities and the lowest float are left out of the ranges, and counted. A quantized tensor's range
    is that of the real numbers which its integers stand for.

    `histograms` also counts each float tensor's values, for the methods "value_percentile", "entropy" and
    "mse". `channels` also keeps the extremes of each position along its last axis.

    `device` is "cpu" or "gpu"; the best there is by default. Recurrent state starts fresh for each
    record, unless `carry_state` hands it from one to the next. `progress` shows a bar on a terminal.
    `precision` "tf32" or "bf16" lets a GPU round the factors of products. `plain` leaves out every
    rewrite and shortcut that is there for speed.

    `shard=(i, n)` measures only part i of n, counted from 0, for `Ranges.merge` to join. An `executor`
    shares the records out over its workers.

    `checkpoint` names a file that keeps the work as it goes. If it exists, the run resumes from it; delete
    it once the result is saved. With `append_to`, the result holds those earlier runs and then the new
    ones; what it already holds is not added again, unless `allow_repeats`. `skip_bad_records` leaves out
    what cannot be read or run, and lists it in the result's `skipped`.
    """
    return calibrate_with([], **locals())


def calibrate_with(
    statistics: Sequence[Statistic], model: AnyModel, data: Any, checkpoint: Any = None, **options: Any
) -> Ranges:
    """`calibrate` with further statistics, whose results `summaries_by_tensor` gives."""
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise DataError(f"the checkpoint is a {type(checkpoint).__name__}, expected the path of a file")
    with ExitStack() as stack:
        collector = Collector()
        if checkpoint is not None:
            stack.enter_context(command_scope())
            inputs = model, data, options.get("append_to")
            check_output(checkpoint, [given for given in inputs if isinstance(given, str | os.PathLike)])
            collector = stack.enter_context(checkpoint_at(checkpoint, True, "Repeat the call to go on."))
        ranges, _ = _run(statistics, as_model(model), data, collector, **options)
        collector.save()
    return ranges


def summaries_by_tensor(ranges: Ranges, graph: Graph, statistic: str) -> dict[str, Any]:
    """The results of the statistic of that name, under the names that `Model.activations` uses."""
    places, names = list(columns_of(graph)), unique_names(graph)
    return {names[places[column]]: item for column, item in summaries_of(ranges)[statistic].items()}


def calibrate_files(
    model_path: str,
    data: Any,
    output: str,
    *,
    output_model: str | None,
    estimator: Estimator,
    dtype: str,
    table_only: bool,
    resume: bool,
    append: bool,
    signature: str | None,
    subgraph: int | None,
    **options: Any,
) -> str:
    """`jaxrt calibrate`, with a checkpoint beside the output. Returns a line that says how it went."""
    path = checkpoint_of(output)
    for written in (output, path):
        check_output(written, [model_path, data])
    if output_model:
        check_output(output_model, [model_path, data, output, path])
    check_splitting(options["shard"], options["cluster"] is not None, append, options["carry_state"])
    options["histograms"] |= estimator.needs_histograms
    with checkpoint_at(path, resume, "To go on, repeat the command with --resume.") as checkpoint:
        model = load(model_path, signature=signature, subgraph=subgraph)
        earlier = output if append and os.path.exists(output) else None
        ranges, outcome = _run([], model, data, checkpoint, append_to=earlier, progress=True, **options)
        with together():
            ranges.save(output, runs=not table_only)
            if output_model:
                write_graph(embed_graph(model.graph, ranges, estimator, dtype=dtype), output_model)
        checkpoint.remove()
    return outcome


def _run(
    statistics: Sequence[Statistic],
    model: Model,
    data: Any,
    collector: Collector,
    *,
    data_options: DataOptions | None = None,
    shard: Shard | None = None,
    executor: Executor | None = None,
    cluster: str | None = None,
    prepare_worker: Any = None,
    append_to: Ranges | PathLike | None = None,
    allow_repeats: bool = False,
    skip_bad_records: bool = False,
    progress: bool = False,
    **options: Any,
) -> tuple[Ranges, str]:
    """The steps of every calibration. `options` are the keys of OPTIONS and the fields of RunOptions."""
    statistics = [*(statistic for key, statistic in OPTIONS.items() if options.pop(key, False)), *statistics]
    if len({statistic.name for statistic in statistics} - {"extremes"}) < len(statistics):
        raise JaxrtError("every statistic needs a name of its own")
    settings, graph, entry = RunOptions(**options), model.graph, executable_of(model).entry
    check_splitting(shard, executor is not None, append_to is not None, settings.carry_state)
    check_calibratable(model)
    if append_to is not None:
        append_to, statistics = earlier_ranges(append_to, graph, statistics)
    bound = tuple(statistic.bind(graph, entry) for statistic in statistics)
    records = open_records(data, model, data_options, skips_bad=skip_bad_records)
    workers = nullcontext(executor) if cluster is None else cluster_executor(cluster)
    with workers as executor, share_of(records, shard) as (share, shard_facts):
        rest, total = share, shard_facts.get("total_records", share.count)
        request = Request(replace(settings, total_records=total), bound, prepare_worker)
        if isinstance(collector, Checkpoint):
            now = settings_of(model, share, request, shard, executor is not None)
            rest = collector.remaining(share, now, progress)
        if share.count == 0:
            Accumulator(graph, request.statistics, collector, share.start).flush()
            outcome = f"this shard holds none of the {shard_facts['total_records']} record(s)"
        elif rest.count == 0:
            outcome = "the checkpoint held every record"
        elif executor is None:
            outcome = str(measure(model, rest, request, collector, progress))
        else:
            outcome = measure_on(executor, model, rest, request, collector, progress)
    result = merge_results(collector.parts)
    report(result, is_all=shard is None or shard[1] == 1)
    result = replace(result, summaries={s.name: result.summaries.get(s.name, {}) for s in statistics})
    ranges = replace(to_ranges(result, graph, fingerprint_and_plan(model)[0]), **shard_facts)
    return ranges if append_to is None else appended(append_to, ranges, allow_repeats), outcome


def check_calibratable(model: Model) -> None:
    executable_of(model).program  # noqa: B018 (names the unsupported operators before any data is read)
