"""Open data of any format as a stream of records that fit a model."""

import math
import os
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from ..errors import DataError, JaxrtWarning
from ..graph import Graph, Tensor
from ..io.snapshots import Watch
from .catalog import Catalog
from .formats.arrays import files_behind
from .formats.choice import reader_for
from .inputs import Inputs, Record
from .options import DataOptions
from .read_ahead import read_ahead
from .selection import select
from .sources import Batches, Chunk, Held, Indexed, SizeFor, Skip, Source, Streamed
from .spool import spooled

_SPOOL_VALUES = 1 << 18


@dataclass(frozen=True)
class Origin:
    """What another process needs to open the same records."""

    path: str | None  # None for random data
    options: DataOptions
    working_directory: str
    skips_bad: bool

    def open(self, graph: Graph, entry: int) -> "Records":
        path = self.path and os.path.join(self.working_directory, self.path)
        return _open(path, graph, entry, self.options, self.skips_bad, self.working_directory)


@dataclass(frozen=True)
class Records:
    """Iterate for one record at a time, or take `batches`. Data without any is an error.

    These are the data set's records from number `start` to before `limit`, under its own numbers. Where the
    options choose other records than the first, those are the data set, and the catalog tells which they are.
    """

    source: Source | Held
    name: str
    limit: int | None = None
    start: int = field(default=0, kw_only=True)
    origin: Origin | None = field(default=None, kw_only=True)  # None if only this process can read them
    skips_bad: bool = field(default=False, kw_only=True)  # whether `batches` may go on after a bad one
    watch: Watch = field(default_factory=Watch, kw_only=True)  # on the file that is read again in each pass
    inputs: Inputs | None = field(default=None, kw_only=True)  # with which the source converts
    gives_pixels: bool = field(default=False, kw_only=True)
    # For labels:
    catalog: Callable[[], Catalog] = field(default=Catalog, kw_only=True)
    options: DataOptions = field(default=DataOptions(), kw_only=True)
    outputs: tuple[Tensor, ...] = field(default=(), kw_only=True)

    @property
    def count(self) -> int | None:
        """None if only reading the records can tell."""
        stop = self._stop
        return None if self.source.count is None or stop is None else stop - self.start

    def window(self, start: int, stop: int) -> "Records":
        """Records `start` to before `stop` of the data set. A format that can seek reads no others."""
        return replace(self, start=start, limit=stop)

    def as_pixels(self) -> "Records":
        """Their batches may hold uint8 pixels as they are, with `tables` to normalize them."""
        if not (self.inputs and self.source.repeatable):  # a resumed iterator has converted some already
            return self
        self.inputs.keep_pixels()
        return replace(self, gives_pixels=True)

    def split(self, position: int) -> tuple["Records", "Records"]:
        """The records before `position`, and the rest. Those of an iterator must be read in that order."""
        head, tail = self.window(self.start, position), replace(self, start=position)
        if self.source.repeatable:
            return head, tail
        first, second = _split_stream(cast(Streamed, self.source))
        return replace(head, source=first), replace(tail, source=second)

    @contextmanager
    def counted(self) -> Iterator["Records"]:
        """The same records with a `count`, at the price of a pass over them if it is not known."""
        if self.count is not None:
            yield self
            return
        with self.replayable() as records:
            if records.count is None:
                bad: dict[int, str] = {}
                good = sum(batch.count for batch in records._batches(_spool_size, bad.__setitem__))
                source = replace(cast(Streamed, records.source), count=good + len(bad))
                records = replace(records, source=source)
            yield records

    def check_files(self) -> None:
        """Raise an error if a file has changed since this process opened it, which no worker can tell."""
        self.watch.check()
        if isinstance(self.source, Indexed) and self.source.watch:
            self.source.watch.check()

    def __iter__(self) -> Iterator[Record]:
        with closing(self._batches(lambda _: 1)) as batches:
            for batch in batches:
                yield tuple(array[0, ...] for array in batch.inputs)

    def batches(self, size_for: SizeFor, skip: Skip | None = None) -> Batches:
        """Batches of `size_for(shapes)` records, shorter at the end and before a change of shape or type.

        They are read ahead on a thread, which also calls `size_for`. Closing the iterator ends it.
        With `skips_bad`, that thread tells `skip` of each record that it cannot read, and ends a batch there.
        """
        return read_ahead(self._batches(size_for, skip))

    @contextmanager
    def replayable(self) -> Iterator["Records"]:
        """The same records, fit for several passes. An iterator or a loader is first read to disk."""
        if self.source.repeatable:
            yield self
        else:
            with spooled(partial(self._batches, _spool_size)) as source:
                yield replace(self, source=source)

    @property
    def _stop(self) -> int | None:
        return min((end for end in (self.source.count, self.limit) if end is not None), default=None)

    def _batches(self, size_for: SizeFor, skip: Skip | None = None) -> Batches:
        if self.count == 0:  # a shard may be empty, though a data set may not
            return
        is_empty = self.start == 0

        def skip_record(record: int, reason: str) -> None:
            nonlocal is_empty
            is_empty = False
            self.watch.check()
            cast(Skip, skip)(record, reason)

        on_bad = skip_record if skip and self.skips_bad else None
        self.watch.check()
        batches = self.source.batches(size_for, self.start, self._stop, on_bad)
        with closing(batches), self.watch.reading():
            for batch in batches:
                is_empty = False
                self.watch.check()
                read = self.inputs.with_tables(batch) if self.inputs else batch
                yield read if self.gives_pixels else read.normalized()
                self.watch.check()  # A shorter file would end a read from the caller's memory map in SIGBUS.
        if is_empty:
            raise DataError(f"{self.name} holds no records; an iterator can be read only once")


def _split_stream(source: Streamed) -> tuple[Streamed, Streamed]:
    """Two sources that share one iterator. The second begins with the last chunk that the first read."""
    chunks, seen = source.chunks(), list[Chunk | DataError]()

    def first() -> Generator[Chunk | DataError, None, None]:
        passed = 0
        for chunk in chunks:
            seen[:] = (passed, ()), chunk
            passed += 1 if isinstance(chunk, DataError) else chunk[0]
            yield chunk

    def second() -> Generator[Chunk | DataError, None, None]:
        with closing(chunks):
            yield from seen
            yield from chunks

    return replace(source, chunks=first), replace(source, chunks=second)


def records_for_subgraph(
    data: Any, graph: Graph, entry: int, options: DataOptions | None = None, *, skips_bad: bool = False
) -> Records:
    """`data` is a path, arrays, or an iterable of records; see docs/data.md. Records pass through."""
    if isinstance(data, Records):
        return data
    options = options or DataOptions()
    if not isinstance(options, DataOptions):
        raise DataError(f"data_options is a {type(options).__name__}, expected jaxrt.DataOptions(...)")
    records = _open(data, graph, entry, options, skips_bad)
    if data is None or _is_stored(data):
        with suppress(FileNotFoundError):  # the working directory may have been deleted
            return replace(records, origin=Origin(data and os.fspath(data), options, os.getcwd(), skips_bad))
    return records


def _is_stored(data: Any) -> bool:
    """Whether `data` is a path that means the same to another process, as a pipe or /dev/stdin does not."""
    if not isinstance(data, str | os.PathLike):
        return False
    is_private = os.fspath(data).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
    return not is_private and (os.path.isfile(data) or os.path.isdir(data))


def _open(
    data: Any, graph: Graph, entry: int, options: DataOptions, skips_bad: bool, working_directory: str = ""
) -> Records:
    inputs = Inputs(graph, entry, options, working_directory, skips_bad)
    watch = Watch([data] if _is_stored(data) and os.path.isfile(data) else files_behind(data))
    with watch.reading():
        read, name = reader_for(data, inputs)
        source = select(read(inputs), options)
    if source.count == 0:
        raise DataError(f"{name} holds no records")

    def catalog() -> Catalog:
        if not cast(Catalog, source.catalog).is_cut:
            return cast(Catalog, source.catalog)
        with warnings.catch_warnings(action="ignore", category=JaxrtWarning):  # They have been given.
            whole = read(Inputs(graph, entry, replace(options, limit=None), working_directory, skips_bad))
        return cast(Catalog, whole.catalog)

    labelling: dict[str, Any] = {"catalog": catalog, "options": options, "outputs": inputs.outputs}
    return Records(source, name, options.limit, skips_bad=skips_bad, watch=watch, inputs=inputs, **labelling)


def size_within(values: int, records: int) -> SizeFor:
    """Batches of at most so many values and records, but of one record at least."""
    return lambda shapes: max(1, min(records, values // max(1, sum(map(math.prod, shapes)))))


_spool_size = size_within(_SPOOL_VALUES, _SPOOL_VALUES)
