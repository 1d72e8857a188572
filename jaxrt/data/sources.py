"""The kinds of source that a format's reader can return, and how each makes batches.

Every source has a `count` of records (None if unknown), is `repeatable` if another pass is sure to give the
same records, and has `batches` of those from `start` to before `stop`. Its `open` is called for each pass,
with a stack that closes the files at the end. A reader adds a `catalog` if it knows of files or labels.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from ..errors import DataError
from ..graph.batch import Batch, Shapes
from ..io.snapshots import Watch
from . import buffers
from .catalog import Catalog
from .inputs import Record, error_at

SizeFor = Callable[[Shapes], int]
Batches = Generator[Batch, None, None]
Read = Callable[[int, Record | None], Record]
"""Reads record i. It is offered the record's place in the batch, and may fill and return that.

It may also have a method `fill(i, rows)`, which is offered the rest of the batch, and returns how many
records it has put there.
"""
Chunk = tuple[int, tuple[np.ndarray, ...]]
"""A number of records, stacked."""
Skip = Callable[[int, str], None]
"""Called with the number of a record that cannot be read, and why. Without one, that is an error."""


@dataclass(frozen=True)
class Indexed:
    """Records that are read one at a time, in any order."""

    count: int
    open: Callable[[ExitStack], Read]
    place: Callable[[int], str]  # what a message calls record i
    watch: Watch | None = None  # on the files of single records
    catalog: Catalog | None = None
    repeatable = True

    @classmethod
    def of(cls, count: int, read: Callable[[int], Record], place: Callable[[int], str]) -> "Indexed":
        return cls(count, lambda _stack: lambda index, _slot: read(index), place)

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        stop = self.count if stop is None else stop
        builder = _BatchBuilder(size_for, start, stop)
        with ExitStack() as stack:
            read = self.open(stack)
            fill = getattr(read, "fill", None)
            while (index := builder.position) < stop:
                if fill and (rows := builder.rest()) and (count := fill(index, rows)):
                    if builder.advance(count):
                        yield from builder.flush()
                    continue
                slot = builder.slot()
                try:
                    record = read(index, slot)
                except (DataError, OSError) as error:
                    yield from builder.skip_record(error_at(self.place(index), error), skip)
                    continue
                if record is not slot:
                    yield from builder.add(1, tuple(array[None] for array in record))
                elif builder.advance(1):
                    yield from builder.flush()
        yield from builder.flush()


@dataclass(frozen=True)
class Sliced:
    """Records of equal shapes that are already stacked: a batch is a slice."""

    count: int
    shapes: Shapes
    open: Callable[[ExitStack], Callable[[int, int], tuple[np.ndarray, ...]]]
    catalog: Catalog | None = None
    repeatable = True

    def singly(self) -> Indexed:
        def open_reader(stack: ExitStack) -> Read:
            read = self.open(stack)
            return lambda index, _slot: tuple(array[0, ...] for array in read(index, index + 1))

        return Indexed(self.count, open_reader, lambda _: "")

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        stop = self.count if stop is None else stop
        size = size_for(self.shapes)
        with ExitStack() as stack:
            read = self.open(stack)
            for first in range(start, stop, size):
                end = min(first + size, stop)
                try:
                    arrays = read(first, end)
                except DataError:
                    if skip is None:
                        raise
                    yield from self.singly().batches(size_for, first, stop, skip)
                    return
                yield Batch(first, end - first, arrays)


@dataclass(frozen=True)
class Streamed:
    """Records that come in order, some at a time. An error stands for one record that is bad."""

    chunks: Callable[[], Generator[Chunk | DataError, None, None]]
    count: int | None = None
    repeatable: bool = False
    catalog: Catalog | None = None

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        builder, position = _BatchBuilder(size_for, start, stop), 0
        with closing(self.chunks()) as chunks:
            try:
                for chunk in chunks:
                    count, arrays = (1, ()) if isinstance(chunk, DataError) else chunk
                    end = count if stop is None else min(count, stop - position)
                    if isinstance(chunk, DataError):
                        if position >= start or skip is None:
                            yield from builder.skip_record(chunk, skip)
                    elif (before := max(0, start - position)) < end:
                        yield from builder.add(end - before, tuple(array[before:] for array in arrays))
                    position += count
                    if stop is not None and position >= stop:
                        break
            except Exception:
                yield from builder.flush()
                raise
        yield from builder.flush()


@dataclass(frozen=True)
class Held:
    """One batch that another process has read and sent here. Its records keep their numbers."""

    held: Batch
    unread: Mapping[int, str]  # the bad records just before it
    repeatable = True

    @property
    def count(self) -> int:
        return self.held.start + self.held.count

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        for record, reason in self.unread.items() if skip else ():
            cast(Skip, skip)(record, reason)
        if self.held.count:
            yield from self.held.split(size_for(self.held.shapes))


Source = Indexed | Sliced | Streamed


class _BatchBuilder:
    """Gathers records into batches. A batch is handed over for good: its memory is never reused."""

    def __init__(self, size_for: SizeFor, start: int, stop: int | None) -> None:
        self._size_for, self._stop = size_for, stop
        self._shapes: Shapes | None = None
        self._dtypes: list[np.dtype[Any]] = []
        self._arrays: tuple[np.ndarray, ...] | None = None
        self._start = start
        self._filled = self._size = self._room = 0

    @property
    def position(self) -> int:
        """The number of the next record."""
        return self._start + self._filled

    def rest(self) -> Record | None:
        """The rows of the batch that are still free."""
        if self._shapes is None:
            return None
        return tuple([array[self._filled :] for array in self._current(self._shapes)])

    def slot(self) -> Record | None:
        """Where the next record goes if it has the shapes of the last."""
        if self._shapes is None:
            return None
        return tuple([array[self._filled, ...] for array in self._current(self._shapes)])

    def advance(self, count: int) -> bool:
        """Count records that are now in place, and tell whether the batch is full."""
        self._filled += count
        return self._filled == self._room

    def add(self, count: int, arrays: tuple[np.ndarray, ...]) -> Iterator[Batch]:
        shapes = tuple([array.shape[1:] for array in arrays])
        dtypes = [array.dtype for array in arrays]
        if count and (shapes != self._shapes or dtypes != self._dtypes):
            yield from self.flush()
            self._shapes, self._dtypes = shapes, dtypes
            self._size = self._size_for(shapes)
        done = 0
        while done < count:
            targets = self._current(shapes)
            taken = min(count - done, self._room - self._filled)
            for target, array in zip(targets, arrays, strict=True):
                target[self._filled : self._filled + taken] = array[done : done + taken]
            done += taken
            if self.advance(taken):
                yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        arrays, start, count = self._arrays, self._start, self._filled
        self._arrays, self._start, self._filled = None, start + count, 0
        if count and arrays is not None:
            yield Batch(start, count, tuple(array[:count] for array in arrays))

    def skip_record(self, error: DataError, skip: Skip | None) -> Iterator[Batch]:
        """The next record is bad. A batch holds consecutive ones, so it ends here."""
        yield from self.flush()
        if skip is None:
            raise error
        skip(self._start, str(error))
        self._start += 1

    def _current(self, shapes: Shapes) -> tuple[np.ndarray, ...]:
        if self._arrays is None:
            self._room = self._size if self._stop is None else min(self._size, self._stop - self._start)
            self._arrays = tuple(
                buffers.empty((self._room, *shape), dtype)
                for shape, dtype in zip(shapes, self._dtypes, strict=True)
            )
        return self._arrays
