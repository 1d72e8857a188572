"""What an executor runs: a piece of the records in, their ranges out.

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

from ...data.records import Origin, Records
from ...data.sources import Held
from ...errors import DataError, JaxrtError, JaxrtWarning, printable
from ...graph import Graph
from ...runtime.model import Model, executable_of
from ..ledger import Ledger
from ..measuring import Request, measure
from ..pieces import UNREAD, Piece, checksums_of

_KEPT_JOBS = 2


@dataclass(frozen=True)
class Job:
    model: Model
    records: Records | None  # None where the tasks bring their own
    request: Request
    skips_bad: bool


@dataclass(frozen=True)
class Task:
    key: str  # of its job
    start: int
    stop: int
    held: Held | None = None
    parcel: "Parcel | None" = None


@dataclass(frozen=True)
class Outcome:
    """With neither a piece nor an error, the worker asks for the parcel."""

    worker: str
    piece: Piece | None = None
    error: JaxrtError | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Parcel:
    """A job on its way to another process. Its classes are unpickled only by the version that made them."""

    version: str
    content: bytes

    @classmethod
    def of(cls, job: Job) -> "Parcel":
        origin = job.records.origin if job.records else None
        mark = _mark(job.records, job.records.start) if job.records else None
        content = _Content(
            job.model.graph, executable_of(job.model).entry, job.request, job.skips_bad, origin, mark
        )
        return cls(version("jaxrt"), pickle.dumps(content, protocol=5))

    def open(self) -> Job:
        if self.version != (own := version("jaxrt")):
            raise JaxrtError(f"it has jaxrt {own}, but the caller has {self.version}. Install the same one.")
        content: _Content = pickle.loads(self.content)
        if content.request.prepare_worker:
            content.request.prepare_worker()
        model = Model(content.graph, subgraph=content.entry)
        if content.origin is None or content.mark is None:
            return Job(model, None, content.request, content.skips_bad)
        try:
            records = content.origin.open(content.graph, content.entry)
            mark = content.mark
            if records.source.count != mark.total or _mark(records, mark.record) != mark:
                raise DataError(f"{records.name} holds other records there than it does for the caller")
        except (DataError, OSError) as error:
            raise DataError(f"{error}. Every worker must see the same data under the same path.") from error
        return Job(model, records, content.request, content.skips_bad)


@dataclass(frozen=True)
class _Mark:
    """Enough to notice a stale or partial copy of the data: its length, and one record."""

    total: int | None
    record: int
    checksum: int


@dataclass(frozen=True)
class _Content:
    graph: Graph
    entry: int
    request: Request
    skips_bad: bool
    origin: Origin | None
    mark: _Mark | None


_lent: dict[str, tuple[int, Job]] = {}  # by this process, with its id, to its own threads
_received: dict[str, Job] = {}
_one_at_a_time = threading.Lock()  # a piece uses every core, and warnings are caught for the whole process


@contextmanager
def lent(key: str, job: Job) -> Iterator[None]:
    """Threads of this process use the caller's own model, and what is compiled for it."""
    _lent[key] = os.getpid(), job
    try:
        yield
    finally:
        del _lent[key]


def perform(task: Task) -> Outcome:
    worker = f"{printable(socket.gethostname())}, process {os.getpid()}"
    if any(lender != os.getpid() for lender, _ in list(_lent.values())):
        advice = 'Give the pool mp_context=multiprocessing.get_context("spawn").'
        return Outcome(worker, error=JaxrtError(f"JAX hangs in a forked process. {advice}"))
    with _one_at_a_time:
        if own := _lent.get(task.key):
            return _measured(own[1], task, worker)
        if task.key not in _received:
            if task.parcel is None:
                return Outcome(worker)
            try:
                with warnings.catch_warnings(action="ignore", category=JaxrtWarning):  # the caller had these
                    _received[task.key] = task.parcel.open()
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
    ledger = Ledger()
    try:
        measure(job.model, records.window(task.start, task.stop), job.request, ledger, False)
        return Outcome(worker, ledger.whole())
    except JaxrtError as error:
        return Outcome(worker, error=error)


def _mark(records: Records, number: int) -> _Mark:
    batches = list(records.window(number, number + 1).batches(lambda _: 1, lambda *_: None))
    return _Mark(records.source.count, number, int(checksums_of(batches[0])[0]) if batches else UNREAD)
