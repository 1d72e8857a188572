"""Measure some of the records on an executor's worker.

A task gives the same outcome wherever and however often it runs, so an executor may repeat it. A process
keeps what it has loaded, and a task carries the model only after some worker has said that it lacks it.
"""

import os
import pickle
import socket
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version

from ...data.records import Records
from ...data.sources import Held
from ...errors import DataError, JaxrtError, JaxrtWarning, printable
from ...runtime.model import Model, executable_of
from ..measuring import Request, measure
from ..results import Collector, PartialResult, checksum_at, merge_results

_KEPT_JOBS = 2


@dataclass(frozen=True)
class Job:
    model: Model
    records: Records | None  # None where the tasks bring their own
    request: Request
    skips_bad: bool
    needs_checksums: bool


@dataclass(frozen=True)
class Task:
    key: str  # of its job
    start: int
    stop: int
    held: Held | None = None
    job: tuple[str, bytes] | None = None  # from `pickled`


@dataclass(frozen=True)
class Outcome:
    """With neither a result nor an error, the worker asks for the job."""

    worker: str
    result: PartialResult | None = None
    error: JaxrtError | None = None
    warnings: tuple[str, ...] = ()


def pickled(job: Job) -> tuple[str, bytes]:
    """For another process, with jaxrt's version: only the same one can unpickle these classes."""
    records, entry = job.records, executable_of(job.model).entry
    data = records and (records.origin, records.start, _sample(records, records.start))
    content = job.model.graph, entry, job.request, job.skips_bad, job.needs_checksums, data
    return version("jaxrt"), pickle.dumps(content, protocol=5)


def _unpickled(sender: str, content: bytes) -> Job:
    if sender != (own := version("jaxrt")):
        raise JaxrtError(f"it has jaxrt {own}, but the caller has {sender}. Install the same one.")
    graph, entry, request, skips_bad, needs_checksums, data = pickle.loads(content)
    if request.prepare_worker:
        request.prepare_worker()
    model, records = Model(graph, subgraph=entry), None
    if data:
        origin, first, sample = data
        try:
            records = origin.open(graph, entry)
            if records.source.count != sample[0] or _sample(records, first) != sample:
                raise DataError(f"{records.name} holds other records there than it does for the caller")
        except (DataError, OSError) as error:
            raise DataError(f"{error}. Every worker must see the same data under the same path.") from error
    return Job(model, records, request, skips_bad, needs_checksums)


def _sample(records: Records, number: int) -> tuple[int | None, int | None]:
    """Enough to notice a stale or partial copy of the data: its length, and one record's checksum."""
    return records.source.count, checksum_at(records, number)


_shared: dict[str, tuple[int, Job]] = {}  # by this process, with its id, to its own threads
_received: dict[str, Job] = {}
_one_at_a_time = threading.Lock()  # a task uses every core, and warnings are caught for the whole process


@contextmanager
def shared_with_threads(key: str, job: Job) -> Iterator[None]:
    """Threads of this process use the caller's own model, and what is compiled for it."""
    _shared[key] = os.getpid(), job
    try:
        yield
    finally:
        del _shared[key]


def run_task(task: Task) -> Outcome:
    worker = f"{printable(socket.gethostname())}, process {os.getpid()}"
    if any(owner != os.getpid() for owner, _ in list(_shared.values())):
        advice = 'Give the pool mp_context=multiprocessing.get_context("spawn").'
        return Outcome(worker, error=JaxrtError(f"JAX hangs in a forked process. {advice}"))
    with _one_at_a_time:
        if own := _shared.get(task.key):
            return _measured(own[1], task, worker)
        if task.key not in _received:
            if task.job is None:
                return Outcome(worker)
            try:
                with warnings.catch_warnings(action="ignore", category=JaxrtWarning):  # the caller had these
                    _received[task.key] = _unpickled(*task.job)
            except JaxrtError as error:
                return Outcome(worker, error=type(error)(f"the worker on {worker}: {error}"))
            for key in list(_received)[:-_KEPT_JOBS]:
                del _received[key]
        with warnings.catch_warnings(record=True, action="always", category=JaxrtWarning) as caught:
            outcome = _measured(_received[task.key], task, worker)
        return replace(outcome, warnings=tuple(str(warning.message) for warning in caught))


def _measured(job: Job, task: Task, worker: str) -> Outcome:
    records = Records(task.held, "the data", skips_bad=job.skips_bad) if task.held else job.records
    assert records is not None
    collector = Collector(job.needs_checksums)
    try:
        measure(job.model, records.window(task.start, task.stop), job.request, collector, False)
        return Outcome(worker, merge_results(collector.parts))
    except JaxrtError as error:
        return Outcome(worker, error=error)
