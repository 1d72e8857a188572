"""Save a calibration's partial results as they come, and resume from them after a stop."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...data.records import Records
from ...errors import DataError, JaxrtError, quoted, warn
from ...io.files import PathLike, atomic_path, exclusive, writing
from ...io.signals import STOPS, interruptible, uninterrupted
from ..results import Collector, PartialResult, merge_results
from .file_format import read_checkpoint, write_head, write_part
from .resuming import check_settings, records_after

INTERVAL_SECONDS = 10.0
WORK_PER_SAVE = 100  # on a slow disk, the interval grows to so many times what a save takes
_LONGEST_INTERVAL_SECONDS = 600  # or one stall of a file server could leave hours unsaved
_DISPENSABLE_SECONDS = 60


@contextmanager
def checkpoint_at(path: PathLike, resume: bool, advice: str) -> Iterator["Checkpoint"]:
    """If the block fails or is stopped, what is done is saved, and `advice` says how to go on."""
    with ExitStack() as signals, exclusive(path):
        checkpoint = Checkpoint(path, resume, signals)
        try:
            yield checkpoint
        except BaseException as error:
            checkpoint.save_after_failure(isinstance(error, STOPS), advice)
            raise


class Checkpoint(Collector):
    def __init__(self, path: PathLike, resume: bool, signals: ExitStack) -> None:
        super().__init__(needs_checksums=True)
        self._path, self._name, self._signals = path, quoted(path), signals
        self._settings: Mapping[str, Any] | None = None
        self._saved = Collector()  # what has been through `save`
        self._unsaved = Collector()
        self._written: list[PartialResult] = []  # what the file holds, in `_size` bytes
        self._size = 0
        self._has_new_work = self._handles_signals = self._has_warned = False
        self._started = time.monotonic()
        self._due = self._started + INTERVAL_SECONDS
        if os.path.exists(path):
            self._open(resume)

    def remaining(self, records: Records, settings: Mapping[str, Any], progress: bool) -> Records:
        """The records that are still to be measured."""
        before, self._settings = self._settings, settings
        if before is None:
            return records
        if progress:
            print(f"checking the {self.count:,} record(s) of {self._name}, to resume", file=sys.stderr)
        try:
            check_settings(before, self._settings)
            return records_after(self.parts, records)
        except DataError as error:
            raise DataError(
                f"cannot resume from {self._name}: {error}. "
                "Repeat the run as it was, or delete that file to start afresh."
            ) from error

    def tick(self) -> bool:
        if not self._handles_signals:  # no sooner, since a handler would have to wait for the compiler
            self._handles_signals = True
            self._signals.enter_context(interruptible())
        return time.monotonic() >= self._due

    @uninterrupted
    def add(self, part: PartialResult) -> None:
        self._has_new_work |= part.stop > part.start
        self._unsaved.add(part)
        self.parts = self._saved.parts + self._unsaved.parts

    @uninterrupted
    def save(self) -> None:
        """A failure is no reason to give up the run, which may well finish."""
        started = time.monotonic()
        if self._unsaved.parts:
            self._saved.add(merge_results(self._unsaved.parts))
            self._unsaved, self.parts = Collector(), list(self._saved.parts)
        try:
            if self._written != self.parts:
                self._write()
        except JaxrtError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"{error}. The latest work is not in the checkpoint, and a stop would lose it.")
        now = time.monotonic()
        interval = max(INTERVAL_SECONDS, WORK_PER_SAVE * (now - started))
        self._due = now + min(interval, _LONGEST_INTERVAL_SECONDS)

    @uninterrupted
    def save_after_failure(self, is_stopped: bool, advice: str) -> None:
        """A short run that fails by itself leaves no file."""
        if self._has_new_work and (is_stopped or time.monotonic() - self._started >= INTERVAL_SECONDS):
            self.save()
            if self._written == self.parts:
                warn(f"the first {self.count:,} record(s) are saved in {self._name}. {advice}")

    def remove(self) -> None:
        """Once the result is safe elsewhere."""
        self._has_new_work = False
        with writing(self._path):
            Path(self._path).unlink(missing_ok=True)

    def _open(self, resume: bool) -> None:
        saved = read_checkpoint(self._path)
        if not resume:
            if saved.seconds >= _DISPENSABLE_SECONDS:
                raise JaxrtError(
                    f"{self._name} holds {saved.seconds / 60:,.0f} minute(s) of an unfinished run. "
                    "Add --resume to go on with it, or delete it to start afresh."
                )
            warn(f"starting afresh; --resume would have gone on from {self._name}, at less than a minute")
            return
        if saved.is_torn:
            warn(f"the end of {self._name} is torn, so the records that it was for are measured again")
        if saved.parts:
            for part in saved.parts:
                self._saved.add(part)
            self._settings, self._size, self._written = saved.settings, saved.size, saved.parts
            self.parts = list(self._saved.parts)
            self._started -= saved.seconds

    def _write(self) -> None:
        assert self._settings is not None
        kept = len(self._written)  # the file is added to, unless its parts have been merged since
        if not (self._size and self.parts[:kept] == self._written and os.path.exists(self._path)):
            kept = 0
        with ExitStack() as stack:
            stack.enter_context(writing(self._path))
            if kept:
                file = stack.enter_context(open(self._path, "r+b"))
                file.seek(self._size)
                file.truncate()
            else:
                file = stack.enter_context(open(stack.enter_context(atomic_path(self._path)), "w+b"))
                write_head(file, self._settings)
            for part in self.parts[kept:]:
                write_part(file, part, round(time.monotonic() - self._started, 1))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._written, self._size = list(self.parts), size
