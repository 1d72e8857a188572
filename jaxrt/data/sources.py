"""The ways in which a form of data gives its records, and how each fills batches."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np

from ..errors import DataError
from ..graph.batch import Batch, Shapes
from ..io.snapshots import Watch, aligned_empty
from .inputs import Record, error_at

SizeFor = Callable[[Shapes], int]
Batches = Generator[Batch, None, None]
Read = Callable[[int, Record | None], Record]
"""Reads record i. It is offered the record's place in the batch, and may fill and return that."""
Chunk = tuple[int, tuple[np.ndarray, ...]]
"""A number of records, stacked."""
Skip = Callable[[int, str], None]
"""Is told the number of a record that cannot be read, and why. Without one, that is an error."""


class Source(Protocol):
    @property
    def count(self) -> int | None: ...

    @property
    def repeatable(self) -> bool:
        """Whether another pass is sure to give the same records."""

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        """The records from `start` to before `stop`, which is at most `count`."""


@dataclass(frozen=True)
class Indexed:
    """Records that are read one at a time, in any order. `open` holds what one pass needs."""

    count: int
    open: Callable[[], AbstractContextManager[Read]]
    place: Callable[[int], str]
    watch: Watch | None = None  # on the files of single records
    repeatable = True

    @classmethod
    def of(cls, count: int, read: Callable[[int], Record], place: Callable[[int], str]) -> "Indexed":
        return cls(count, lambda: nullcontext(lambda index, _: read(index)), place)

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        stop = self.count if stop is None else stop
        filler = _Filler(size_for, start, stop)
        with self.open() as read:
            for index in range(start, stop):
                slot = filler.slot()
                try:
                    record = read(index, slot)
                except (DataError, OSError) as error:
                    yield from filler.pass_over(error_at(self.place(index), error), skip)
                    continue
                if record is not slot:
                    yield from filler.add(1, tuple(array[None] for array in record))
                elif filler.advance(1):
                    yield from filler.flush()
        yield from filler.flush()


@dataclass(frozen=True)
class Sliced:
    """Records of equal shapes that are already stacked: a batch is a slice."""

    count: int
    shapes: Shapes
    open: Callable[[], AbstractContextManager[Callable[[int, int], tuple[np.ndarray, ...]]]]
    repeatable = True

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        stop = self.count if stop is None else stop
        size = size_for(self.shapes)
        with self.open() as read:
            for first in range(start, stop, size):
                end = min(first + size, stop)
                try:
                    arrays = read(first, end)
                except DataError:
                    if skip is None:
                        raise
                    singly = Indexed.of(
                        stop, lambda i: tuple(x[0, ...] for x in read(i, i + 1)), lambda _: ""
                    )
                    yield from singly.batches(size_for, first, stop, skip)
                    return
                yield Batch(first, end - first, arrays)


@dataclass(frozen=True)
class Streamed:
    """Records that come in order, some at a time. An error stands for one record that is bad."""

    chunks: Callable[[], Generator[Chunk | DataError, None, None]]
    count: int | None = None
    repeatable: bool = False

    def batches(self, size_for: SizeFor, start: int, stop: int | None, skip: Skip | None = None) -> Batches:
        filler, position = _Filler(size_for, start, stop), 0
        with closing(self.chunks()) as chunks:
            try:
                for chunk in chunks:
                    count, arrays = (1, ()) if isinstance(chunk, DataError) else chunk
                    end = count if stop is None else min(count, stop - position)
                    if isinstance(chunk, DataError):
                        if position >= start or skip is None:
                            yield from filler.pass_over(chunk, skip)
                    elif (before := max(0, start - position)) < end:
                        yield from filler.add(end - before, tuple(array[before:] for array in arrays))
                    position += count
                    if stop is not None and position >= stop:
                        break
            except Exception:
                yield from filler.flush()
                raise
        yield from filler.flush()


@dataclass(frozen=True)
class Held:
    """Records that were read elsewhere. They keep their numbers, can be pickled, and come all at once."""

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


class _Filler:
    """Gathers records into batches. A batch is handed over for good: its memory is never reused."""

    def __init__(self, size_for: SizeFor, start: int, stop: int | None) -> None:
        self._size_for, self._stop = size_for, stop
        self._shapes: Shapes | None = None
        self._dtypes: list[np.dtype[Any]] = []
        self._arrays: tuple[np.ndarray, ...] | None = None
        self._start = start
        self._filled = self._size = self._room = 0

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
        if count and shapes != self._shapes:
            yield from self.flush()
            self._shapes, self._dtypes = shapes, [array.dtype for array in arrays]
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

    def pass_over(self, error: DataError, skip: Skip | None) -> Iterator[Batch]:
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
                aligned_empty((self._room, *shape), dtype)
                for shape, dtype in zip(shapes, self._dtypes, strict=True)
            )
        return self._arrays
