"""Run records through a model and keep the range of every tensor."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..calibration.appending import appended, earlier_ranges
from ..calibration.checkpoint.resuming import machine_terms
from ..calibration.checkpoint.saving import checkpoint_at
from ..calibration.dequantizing import in_real_units
from ..calibration.ledger import Ledger
from ..calibration.measuring import Request, facts_of, measure
from ..calibration.parallel.dispatch import Spread, measure_on, relay
from ..calibration.parallel.sharding import Shard, check_shard, share_of
from ..calibration.statistics.details import Details
from ..calibration.tally import Tally, warn_of_nan
from ..circle.sources import Source
from ..data.options import DataOptions
from ..data.records import Records
from ..errors import DataError, UnsupportedError
from ..io.files import PathLike, check_output, command_scope
from ..ranges.ranges import Ranges
from ..ranges.skipping import report_skipped
from ..runtime.model import Model, as_model, executable_of
from ..runtime.progress import Timing
from ..runtime.runner import RunOptions
from .records import open_records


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
    inputs = [given for given in (model, data, append_to) if isinstance(given, str | os.PathLike)]
    with _ledger_at(checkpoint, inputs) as ledger:
        model = as_model(model)
        request = Request(RunOptions(device, batch_size, carry_state, plain, precision), histograms, channels)
        check_splitting(request.settings, shard, executor is not None, append_to is not None)
        check_calibratable(model)
        earlier = None
        if append_to is not None:
            earlier, request = earlier_ranges(append_to, model.graph, request)
        records = open_records(data, model, data_options, skips_bad=skip_bad_records)
        ranges, _ = record_share(model, records, request, shard, executor, ledger, progress)
        ledger.save()
    return ranges if earlier is None else appended(earlier, ranges, allow_repeats)


@contextmanager
def _ledger_at(checkpoint: PathLike | None, inputs: list[Any]) -> Iterator[Ledger]:
    if checkpoint is None:
        yield Ledger()
        return
    if not isinstance(checkpoint, str | os.PathLike):
        raise DataError(f"the checkpoint is a {type(checkpoint).__name__}, expected the path of a file")
    with command_scope():
        check_output(checkpoint, inputs)
        with checkpoint_at(checkpoint, True, "Repeat the call to go on.") as ledger:
            yield ledger


def check_splitting(settings: RunOptions, shard: Shard | None, has_executor: bool, appends: bool) -> None:
    if shard is not None:
        check_shard(shard)
    if shard is not None and appends:
        raise UnsupportedError(
            "a shard keeps its records' numbers, so it cannot be appended. "
            "Merge the shards, and join the result to the earlier file with `jaxrt merge --renumber`."
        )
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
    ledger: Ledger,
    progress: bool,
) -> tuple[Ranges, Timing | Spread | str]:
    """The ranges, and a line that says how it went."""
    summary: Timing | Spread | str
    graph, entry = model.graph, executable_of(model).entry
    request = replace(request, checksums=ledger.needs_checksums)
    with share_of(records, shard) as (share, split):
        rest = ledger.remaining(share, lambda: _terms(model, share, request, shard, executor), progress)
        if share.count == 0:
            ledger.add(Tally(graph, Details(graph, entry, False, False), share.start).piece())
            summary = f"this shard holds none of the {split['total_records']} record(s)"
        elif rest.count == 0:
            summary = "the checkpoint held every record"
        elif executor is None:
            summary = measure(model, rest, request, ledger, progress)
        else:
            summary = measure_on(executor, model, rest, request, ledger, progress)
    whole = ledger.whole()
    relay(whole.warnings)
    warn_of_nan(whole)
    report_skipped(whole.skipped, len(whole.records), is_all=shard is None or shard[1] == 1)
    ranges = whole.ranges(graph, facts_of(model).fingerprint, request.histograms, request.channels)
    return replace(in_real_units(ranges, graph), **split), summary


def record_ranges(model: Model, records: Records, settings: RunOptions, progress: bool) -> tuple[Ranges, Any]:
    """Ranges alone, of all the records, in this process."""
    return record_share(model, records, Request(settings), None, None, Ledger(), progress)


def _terms(
    model: Model, records: Records, request: Request, shard: Shard | None, executor: Executor | None
) -> dict[str, Any]:
    """All that the result depends on besides the records' values, as JSON."""
    settings = request.settings
    return {
        "model": facts_of(model).fingerprint,
        "subgraph": executable_of(model).entry,
        "shard": shard and f"{shard[0]}/{shard[1]}",
        "first_record": records.start,
        "records": records.count and int(records.count),
        "histograms": bool(request.histograms),
        "channels": bool(request.channels),
        "carry_state": bool(settings.carry_state),
        "plain": bool(settings.plain),
        "precision": settings.precision,
        "batch_size": settings.batch_size and int(settings.batch_size),
        **machine_terms(settings.device, executor is not None),
    }


def check_calibratable(model: Model) -> None:
    executable_of(model).program  # noqa: B018 (names the unsupported operators before any data is read)
