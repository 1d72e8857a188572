"""Run the records through the model in this process, and accumulate the statistics."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat

from ..backends.devices import find_devices
from ..data.records import Records
from ..graph.batch import Batch
from ..graph.fingerprint import fingerprint
from ..io.signals import check_signals
from ..runtime.model import Model, cache_of, executable_of
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import Attempt, Runner, RunOptions
from .accumulator import Accumulator
from .results import Collector
from .statistics.binning import COUNTS_BYTES, runner_with_room
from .statistics.observer import Observer
from .statistics.reduction_plan import Plan, quick_plan
from .statistics.statistic import Statistic

_PATIENCE = 3  # batches in a row that had to be measured twice, before the quick plan is given up


@dataclass(frozen=True)
class Request:
    """What to measure and how: the same for every shard and worker."""

    settings: RunOptions
    statistics: tuple[Statistic, ...] = ()  # besides the extremes; bound to the graph
    prepare_worker: Callable[[], None] | None = None  # run in another process, before it loads the model


def fingerprint_and_plan(model: Model) -> tuple[str, Plan]:
    """Both take a pass over the weights, and so are kept with the model."""
    if __name__ not in (kept := cache_of(model)):
        kept[__name__] = fingerprint(model.graph), quick_plan(model.graph, executable_of(model).entry)
    return kept[__name__]


def measure(model: Model, records: Records, request: Request, collector: Collector, progress: bool) -> Timing:
    """The collector gets all that is done, however the pass ends."""
    started, settings = time.perf_counter(), request.settings
    windows = sum(statistic.record_bytes(model.graph) for statistic in request.statistics) // COUNTS_BYTES
    runners: list[Runner] = []

    @cache
    def runner_for(plan: Plan) -> Runner:
        observer = Observer(plan, request.statistics, find_devices(settings.device)[0].platform)
        runners.append(runner_with_room(windows, model, observer, observer, settings))
        return runners[-1]

    # A record cannot be measured twice once the state has moved on.
    quick = runner_for(() if settings.plain or settings.carry_state else fingerprint_and_plan(model)[1])
    totals = Accumulator(model.graph, request.statistics, collector, records.start)
    quick.state = dict(totals.state)
    if quick.device.platform != "cpu":
        records = records.as_pixels()  # a quarter of the bytes to copy
    batches = records.batches(quick.batch_size, totals.unread.__setitem__)
    try:
        with progress_bar(records.count, progress, collector.count) as bar:
            for attempt, streak in _attempts(quick, partial(runner_for, ()), batches, totals.streak):
                is_due, before = collector.tick(), totals.stop
                totals.update(attempt, streak, quick.state, records.skips_bad)
                del attempt  # its records would stay in memory while the next batch runs
                quick.state = dict(totals.state)
                check_signals()
                bar.update(totals.stop - before)
                if is_due:
                    totals.flush()
                    collector.save()
        totals.finish()
    finally:
        totals.flush()
    compiling = sum(runner.compile_seconds for runner in runners)
    return Timing(totals.rows, quick.device, compiling, time.perf_counter() - started)


def _attempts(
    quick: Runner, safe: Callable[[], Runner], batches: Iterable[Batch], streak: int
) -> Iterator[tuple[Attempt, int]]:
    """Each batch by the quick plan where that holds and with masks otherwise, and the streak after it.

    The two may round differently, so which one a batch gets depends on the data alone, and not on
    how many were under way when the quick one was given up.
    """
    remaining = iter(batches)

    def while_quick_pays() -> Iterator[Batch]:
        while streak < _PATIENCE and (batch := next(remaining, None)):
            yield batch

    for attempt in quick.attempts(while_quick_pays()):
        is_doubtful = streak >= _PATIENCE or (attempt.values and attempt.values[0].doubtful.any())
        streak = min(streak + 1, _PATIENCE) if is_doubtful else 0
        yield from zip(safe().attempts([attempt.batch]) if is_doubtful else [attempt], repeat(streak))
        del attempt
    if streak >= _PATIENCE:
        yield from zip(safe().attempts(remaining), repeat(streak))
