"""Keep a calibration's pieces on disk as they come, and go on from them after a stop."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...data.records import Records
from ...errors import DataError, JaxrtError, quoted, warn
from ...io.files import PathLike, atomic_path, exclusive, writing
from ...io.signals import STOPS, interruptible, uninterrupted
from ..ledger import Ledger
from ..pieces import Piece, Pile, joined
from .file_format import read_checkpoint, write_head, write_piece
from .resuming import check_terms, records_after

INTERVAL_SECONDS = 10.0
WORK_PER_SAVE = 100  # on a slow disk, the interval grows to so many times what a save takes
_LONGEST_INTERVAL_SECONDS = 600  # lest one stall of a file server leave hours unsaved
_DISPENSABLE_SECONDS = 60


@contextmanager
def checkpoint_at(path: PathLike, resume: bool, advice: str) -> Iterator["Checkpoint"]:
    """If the block fails or is stopped, what is done is saved, and `advice` says how to go on."""
    with ExitStack() as signals, exclusive(path):
        checkpoint = Checkpoint(path, resume, signals)
        try:
            yield checkpoint
        except BaseException as error:
            checkpoint.rescue(isinstance(error, STOPS), advice)
            raise


class Checkpoint(Ledger):
    needs_checksums = True

    def __init__(self, path: PathLike, resume: bool, signals: ExitStack) -> None:
        super().__init__()
        self._path, self._signals = path, signals
        self._terms: Mapping[str, Any] | None = None
        self._earlier = Pile()  # what has been through `save`; the newer pieces are in `_pile`
        self._written = self._size = 0  # how many of those the file holds, in how many bytes
        self._is_advanced = self._is_watching = self._has_warned = False
        self._started = time.monotonic()
        self._due = self._started + INTERVAL_SECONDS
        if os.path.exists(path):
            self._open(resume)

    @property
    def pieces(self) -> list[Piece]:
        return self._earlier.pieces + self._pile.pieces

    def remaining(self, records: Records, terms: Callable[[], Mapping[str, Any]], progress: bool) -> Records:
        before, self._terms = self._terms, terms()
        if before is None:
            return records
        if progress:
            print(
                f"checking the {self.count:,} record(s) of {quoted(self._path)}, to resume", file=sys.stderr
            )
        try:
            check_terms(before, self._terms)
            return records_after(self.pieces, records)
        except DataError as error:
            raise DataError(
                f"cannot resume from {quoted(self._path)}: {error}. "
                "Repeat the run as it was, or delete that file to start afresh."
            ) from error

    def tick(self) -> bool:
        if not self._is_watching:  # no sooner, since a handler would have to wait for the compiler
            self._is_watching = True
            self._signals.enter_context(interruptible())
        return time.monotonic() >= self._due

    @uninterrupted
    def add(self, piece: Piece) -> None:
        self._is_advanced |= piece.stop > piece.start
        super().add(piece)

    @uninterrupted
    def save(self) -> None:
        """A failure is no reason to give up the run, which may well finish."""
        started = time.monotonic()
        if self._pile.pieces:
            if self._earlier.add(joined(self._pile.pieces)):
                self._written = 0
            self._pile = Pile()
        try:
            if self._written < len(self._earlier.pieces):
                self._write()
        except JaxrtError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"{error}. The latest work is not in the checkpoint, and a stop would lose it.")
        now = time.monotonic()
        self._due = now + min(
            max(INTERVAL_SECONDS, WORK_PER_SAVE * (now - started)), _LONGEST_INTERVAL_SECONDS
        )

    @uninterrupted
    def rescue(self, is_stopped: bool, advice: str) -> None:
        """A short run that fails by itself leaves no file."""
        if self._is_advanced and (is_stopped or time.monotonic() - self._started >= INTERVAL_SECONDS):
            self.save()
            if self._written == len(self._earlier.pieces):
                warn(f"the first {self.count:,} record(s) are saved in {quoted(self._path)}. {advice}")

    def remove(self) -> None:
        """Once the result is safe elsewhere."""
        self._is_advanced = False
        with writing(self._path):
            Path(self._path).unlink(missing_ok=True)

    def _open(self, resume: bool) -> None:
        saved, name = read_checkpoint(self._path), quoted(self._path)
        if not resume:
            if saved.seconds >= _DISPENSABLE_SECONDS:
                raise JaxrtError(
                    f"{name} holds {saved.seconds / 60:,.0f} minute(s) of an unfinished run. "
                    "Add --resume to go on with it, or delete it to start afresh."
                )
            warn(f"starting afresh; --resume would have gone on from {name}, at less than a minute")
            return
        if saved.is_torn:
            warn(f"the end of {name} is torn, so the records that it was for are measured again")
        if saved.pieces:
            for piece in saved.pieces:
                self._earlier.add(piece)
            self._terms, self._size = saved.terms, saved.size
            self._written = len(saved.pieces) if self._earlier.pieces == saved.pieces else 0
            self._started -= saved.seconds

    def _write(self) -> None:
        assert self._terms is not None
        if self._written and not os.path.exists(self._path):
            self._written = 0
        with ExitStack() as stack:
            stack.enter_context(writing(self._path))
            if self._written:
                file = stack.enter_context(open(self._path, "r+b"))
                file.seek(self._size)
                file.truncate()
            else:
                file = stack.enter_context(open(stack.enter_context(atomic_path(self._path)), "w+b"))
                write_head(file, self._terms)
            for piece in self._earlier.pieces[self._written :]:
                write_piece(file, piece, round(time.monotonic() - self._started, 1))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._written, self._size = len(self._earlier.pieces), size
