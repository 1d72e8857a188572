"""One pass over the records in this process."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat

import jax
import numpy as np

from ..data.records import Records
from ..errors import JaxrtError
from ..graph.batch import Batch
from ..graph.fingerprint import fingerprint
from ..io.signals import check_signals, uninterrupted
from ..runtime.model import Model, cache_of, executable_of
from ..runtime.progress import Timing, progress_bar
from ..runtime.runner import Attempt, Runner, RunOptions
from .ledger import Ledger
from .pieces import UNREAD, Carried, checksums_of
from .statistics.binning import runner_with_room
from .statistics.details import Details
from .statistics.recording import Recorder
from .statistics.shortcuts import Plan, quick_plan
from .tally import Tally

_PATIENCE = 3  # batches in a row that had to be done twice, before the quick way is given up


@dataclass(frozen=True)
class Request:
    """What to measure and how: the same for every shard and worker."""

    settings: RunOptions
    histograms: bool = False
    channels: bool = False
    checksums: bool = False
    prepare_worker: Callable[[], None] | None = None  # run in another process, before it takes up the model


@dataclass(frozen=True)
class _Facts:
    """What takes a pass over the weights, and so is kept with the model."""

    fingerprint: str
    plan: Plan


def facts_of(model: Model) -> _Facts:
    if _Facts not in cache_of(model):
        graph = model.graph
        cache_of(model)[_Facts] = _Facts(fingerprint(graph), quick_plan(graph, executable_of(model).entry))
    return cache_of(model)[_Facts]


def measure(model: Model, records: Records, request: Request, ledger: Ledger, progress: bool) -> Timing:
    """The ledger gets at least one piece, and all that is done however the pass ends."""
    started, settings = time.perf_counter(), request.settings
    runners: list[Runner] = []
    fresh_details = partial(
        Details, model.graph, executable_of(model).entry, request.histograms, request.channels
    )

    @cache
    def runner_for(plan: Plan) -> Runner:
        details = fresh_details()
        recorder = details.around(Recorder(plan))
        runners.append(runner_with_room(details.windows, model, recorder, recorder, settings))
        return runners[-1]

    # A record cannot be done twice once the state has moved on.
    quick = runner_for(() if settings.plain or settings.carry_state else facts_of(model).plan)
    quick.state = dict(ledger.carried.state)
    clerk = _Clerk(lambda start: Tally(model.graph, fresh_details(), start), records, request, ledger)
    batches = records.batches(quick.batch_size, clerk.unread.__setitem__)
    try:
        with progress_bar(records.count, progress, ledger.count) as bar:
            for attempt, streak in _trusted(quick, partial(runner_for, ()), batches, ledger.carried.streak):
                is_due, before = ledger.tick(), clerk.tally.stop
                clerk.enter(attempt, Carried(streak, quick.state))
                del attempt  # its records would stay in memory while the next batch runs
                quick.state = dict(clerk.carried.state)
                check_signals()
                bar.update(clerk.tally.stop - before)
                if is_due:
                    clerk.hand_in()
                    ledger.save()
        clerk.finish()
    finally:
        clerk.hand_in()
    compiling = sum(runner.compile_seconds for runner in runners)
    return Timing(clerk.rows, quick.device, compiling, time.perf_counter() - started)


def _trusted(
    quick: Runner, safe: Callable[[], Runner], batches: Iterable[Batch], streak: int
) -> Iterator[tuple[Attempt, int]]:
    """Each batch by the quick way where that holds, with the streak after it.

    The two ways may round differently, so which one a batch gets depends on the data alone, and not on
    how many were under way when the quick one was given up.
    """
    remaining = iter(batches)

    def while_quick_pays() -> Iterator[Batch]:
        while streak < _PATIENCE and (batch := next(remaining, None)):
            yield batch

    for attempt in quick.attempts(while_quick_pays()):
        is_doubtful = streak >= _PATIENCE or (attempt.values is not None and attempt.values.doubtful.any())
        streak = min(streak + 1, _PATIENCE) if is_doubtful else 0
        yield from zip(safe().attempts([attempt.batch]) if is_doubtful else [attempt], repeat(streak))
        del attempt
    if streak >= _PATIENCE:
        yield from zip(safe().attempts(remaining), repeat(streak))


class _Clerk:
    """Enters whole batches in a tally, leaving out the bad records, and hands it in to the ledger."""

    def __init__(
        self, tally_from: Callable[[int], Tally], records: Records, request: Request, ledger: Ledger
    ) -> None:
        self._tally_from, self._ledger = tally_from, ledger
        self._skips_bad, self._with_checksums = records.skips_bad, request.checksums
        self._is_whole = True  # not after an exception in mid-entry, as a caller's own signal handler raises
        self.tally, self.carried, self.rows = tally_from(records.start), ledger.carried, 0
        self.unread: dict[int, str] = {}  # filled by the reading thread, ahead of the batches

    @uninterrupted
    def enter(self, attempt: Attempt, carried: Carried) -> None:
        batch, found = attempt.batch, attempt.values
        numbers = batch.start + np.arange(batch.count, dtype=np.int64)
        faults: dict[int, JaxrtError] = {
            **({} if found is None else self.tally.faults(numbers, found)),
            **attempt.faults,
        }
        if faults and not self._skips_bad:
            raise faults[min(faults)]
        if faults:
            is_good = ~np.isin(numbers, list(faults))
            numbers, found = numbers[is_good], jax.tree.map(lambda rows: rows[is_good], found)
            carried = Carried(carried.streak, self.carried.state)  # as if the record had never come
        self._is_whole = False
        if len(numbers):
            self.tally.add(numbers, found)
        self.carried, self.rows = carried, self.rows + len(numbers)
        self._advance(batch, {record: str(error) for record, error in faults.items()})
        self._is_whole = True

    @uninterrupted
    def finish(self) -> None:
        """The data may end in records that could not be read."""
        self._advance(Batch(self.tally.stop + len(self.unread), 0, ()), {})

    @uninterrupted
    def hand_in(self) -> None:
        if self._is_whole and (self.tally.stop > self.tally.start or not self._ledger.pieces):
            self._ledger.add(self.tally.piece())
            self.tally = self._tally_from(self.tally.stop)

    def _advance(self, batch: Batch, faults: dict[int, str]) -> None:
        unread = {record: self.unread.pop(record) for record in range(self.tally.stop, batch.start)}
        checksums = np.zeros(0, np.int64)
        if self._with_checksums:
            checksums = np.concatenate([np.full(len(unread), UNREAD), checksums_of(batch)])
        self.tally.advance(batch.start + batch.count, checksums, unread | faults, self.carried)
