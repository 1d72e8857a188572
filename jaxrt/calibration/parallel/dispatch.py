"""Share the records out over an executor's workers, and collect the results."""

import math
import time
import uuid
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

from ...data.records import Records, size_within
from ...data.sources import Held
from ...errors import JaxrtError, printable
from ...graph.batch import Batch
from ...io.signals import check_signals
from ...runtime.model import Model
from ...runtime.progress import progress_bar
from ..finishing import relay
from ..measuring import Request
from ..results import Collector
from .workers import Job, Outcome, Task, pickled, run_task, shared_with_threads

_SENT_VALUES = 1 << 21  # in the records that travel with a task
_UNCOUNTED_TASK = 256  # records, where their number is not known


def measure_on(
    executor: Executor, model: Model, records: Records, request: Request, collector: Collector, progress: bool
) -> str:
    """Like `measuring.measure`, on the executor. Returns a line that says how it went."""
    if not isinstance(executor, Executor):
        raise JaxrtError(
            f"the executor is a {type(executor).__name__}, expected a concurrent.futures.Executor. "
            "For Dask, pass client.get_executor()."
        )
    started, key = time.perf_counter(), uuid.uuid4().hex
    stored = records if records.origin else None
    job = Job(model, stored, request, records.skips_bad, collector.needs_checksums)
    workers, rows, done = set(), 0, collector.count
    with (
        shared_with_threads(key, job),
        closing(_tasks(key, records, done)) as tasks,
        closing(_outcomes(executor, job, tasks)) as outcomes,
        progress_bar(records.count, progress, done) as bar,
    ):
        for task, outcome in outcomes:
            records.watch.check()
            if outcome.error:
                relay([*(text for part in collector.parts for text in part.warnings), *outcome.warnings])
                raise outcome.error
            assert outcome.result is not None
            is_due = collector.tick()
            collector.add(replace(outcome.result, warnings=outcome.warnings))
            check_signals()
            if is_due:
                collector.save()
            workers.add(outcome.worker)
            rows += len(outcome.result.extremes.records)
            bar.update(task.stop - task.start)
    records.check_files()
    return f"{rows:,} record(s) on {len(workers)} worker(s) in {time.perf_counter() - started:.1f} s"


def _tasks(key: str, records: Records, done: int) -> Generator[Task, None, None]:
    """A resumed run, which has `done` records already, gets the tasks that the unbroken one had left."""
    count = records.count
    # Near the square root: enough tasks to keep many workers even, each long enough to be worth sending.
    size = _UNCOUNTED_TASK if count is None else 1 << math.isqrt(done + count - 1).bit_length()
    if records.origin and count:
        end = records.start + count
        yield from (Task(key, start, min(start + size, end)) for start in range(records.start, end, size))
        return

    unread: dict[int, str] = {}
    reached = records.start

    def task_for(batch: Batch) -> Task:
        before = {record: unread.pop(record) for record in range(reached, batch.start)}
        return Task(key, reached, batch.start + batch.count, Held(batch, before))

    with closing(records.batches(size_within(_SENT_VALUES, size), unread.__setitem__)) as batches:
        for batch in batches:
            yield task_for(batch)
            reached = batch.start + batch.count
    if unread:
        yield task_for(Batch(reached + len(unread), 0, ()))


def _outcomes(
    executor: Executor, job: Job, tasks: Iterator[Task]
) -> Generator[tuple[Task, Outcome], None, None]:
    """In order, so that the first failure is the one that a single process would meet.

    An executor does not tell how many workers it has. Each one that answers makes room for two more tasks,
    which keeps all busy without reading far ahead.
    """
    pickled_job = cache(lambda: pickled(job))
    running: dict[Future[Outcome], tuple[int, Task]] = {}
    finished: dict[int, tuple[Task, Outcome]] = {}
    workers: set[str] = set()
    numbered, turn, has_failed = enumerate(tasks), 0, False

    def submit(number: int, task: Task) -> None:
        with _blaming_executor(task):
            running[executor.submit(run_task, task)] = number, task

    try:
        while True:
            while not has_failed and len(running) < 2 * len(workers) + 2 and (item := next(numbered, None)):
                submit(*item)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, task = running.pop(future)
                with _blaming_executor(task):
                    outcome = future.result()
                workers.add(outcome.worker)
                if outcome.result is None and outcome.error is None:
                    submit(number, replace(task, job=pickled_job()))
                else:
                    finished[number] = replace(task, held=None), outcome
                    has_failed |= outcome.error is not None
            while turn in finished:
                yield finished.pop(turn)
                turn += 1
    finally:
        for future in running:
            future.cancel()


@contextmanager
def _blaming_executor(task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        found = printable(f"{type(error).__name__}: {error}".removesuffix(": "))
        raise JaxrtError(
            f"the executor failed on records {task.start} to {task.stop - 1} ({found}). "
            "Check that it is still running, and that its workers have enough memory and can import jaxrt."
        ) from error
