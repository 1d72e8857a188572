"""Any form of data as a stream of records that fit a model."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..errors import DataError
from ..runtime.batch import Shapes
from ..runtime.model import Model, executable_of
from .forms import open_source
from .inputs import Inputs, Record
from .options import DataOptions
from .read_ahead import read_ahead
from .sources import Batches, SizeFor, Source
from .spool import spooled

_SPOOL_VALUES = 1 << 18


@dataclass(frozen=True)
class Records:
    """Iterate for one record at a time, or take `batches`. There is always at least one, or an error."""

    source: Source
    name: str
    limit: int | None = None

    @property
    def count(self) -> int | None:
        """None if only reading the records can tell."""
        count = self.source.count
        return count if count is None or self.limit is None else min(count, self.limit)

    def __iter__(self) -> Iterator[Record]:
        with closing(self._batches(lambda _: 1)) as batches:
            for batch in batches:
                yield tuple(array[0, ...] for array in batch.inputs)

    def batches(self, size_for: SizeFor) -> Batches:
        """Batches of `size_for(shapes)` records, shorter at the end and before a change of shape.

        They are read ahead on a thread, which also calls `size_for`. Closing the iterator ends it.
        """
        return read_ahead(self._batches(size_for))

    @contextmanager
    def replayable(self) -> Iterator["Records"]:
        """The same records, fit for several passes. An iterator or a loader is first read to disk."""
        if self.source.repeatable:
            yield self
        else:
            with closing(self._batches(_spool_size)) as batches, spooled(batches) as source:
                yield replace(self, source=source)

    def _batches(self, size_for: SizeFor) -> Batches:
        is_empty = True
        with closing(self.source.batches(size_for, self.count or self.limit)) as batches:
            for batch in batches:
                is_empty = False
                yield batch
        if is_empty:
            raise DataError(f"{self.name} holds no records; an iterator can be read only once")


def open_records(data: Any, model: Model, options: DataOptions | None = None) -> Records:
    """`data` is a path, arrays, or an iterable of records; see docs/data.md. Records pass through."""
    if isinstance(data, Records):
        return data
    executable = executable_of(model)
    inputs = Inputs(executable.graph, executable.entry, options or DataOptions())
    source, name = open_source(data, inputs)
    if source.count == 0:
        raise DataError(f"{name} holds no records")
    return Records(source, name, inputs.options.limit)


def _spool_size(shapes: Shapes) -> int:
    return max(1, _SPOOL_VALUES // (1 + sum(map(math.prod, shapes))))
