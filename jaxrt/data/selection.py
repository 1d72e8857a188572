"""Choose the records that `limit`, `sample` and `part` ask for. They keep the data set's order."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import DataError, quoted, warn
from .catalog import Catalog
from .options import DataOptions, part_bounds
from .sources import Chunk, Indexed, Read, Sliced, Source, Streamed

_LEAST_SORTED = 16  # fewer labels may be in order by chance


def choose(catalog: Catalog, options: DataOptions) -> Catalog:
    """The catalog with `chosen`, unless the first records will do."""
    count = catalog.count or 0
    takes_first = options.part is None and options.sample is None
    if not count or (takes_first and (catalog.is_cut or count <= (options.limit or count))):
        return catalog
    groups = _groups(catalog)
    if takes_first and not is_grouped(groups):
        return catalog
    numbers = np.arange(count)
    if options.part is not None:
        # Two commands must agree about a part. So it depends on no seed, and on no array of labels, which
        # one of them may lack: `x` for calibration and `(x, y)` for scoring.
        order = _spread_order(groups if catalog.files else np.zeros(count, int), [0])
        numbers = order[slice(*part_bounds(options.part, count))]
        if not len(numbers):
            raise DataError(f"--part {quoted(options.part)} takes none of the {count} record(s)")
    spread = _spread_order(groups[numbers], [0] if options.sample is None else [1, options.seed])
    return replace(catalog, chosen=np.sort(numbers[spread[: options.sample or options.limit]]))


def select(source: Source, options: DataOptions) -> Source:
    """A source of just the chosen records, numbered from 0, with the whole data set's catalog."""
    catalog = source.catalog or Catalog(source.count)
    if catalog.chosen is not None:  # A reader of files chooses by itself, to leave the others alone.
        return source
    if isinstance(source, Streamed) and (options.part or options.sample):
        if not source.repeatable:
            raise DataError(
                "`part` and `sample` need a path, arrays or a list: an iterator or a loader may give another "
                "order each time. Split its data set instead, or shuffle it and set `limit`"
            )
        catalog = replace(catalog, count=sum(map(_length, source.chunks())))
    catalog = choose(catalog, options)
    return replace(source if catalog.chosen is None else _take(source, catalog.chosen), catalog=catalog)


def is_grouped(labels: Sequence[Any] | np.ndarray) -> bool:
    """Whether there are several classes, and one comes after another."""
    values = np.asarray(labels)
    return 1 < len(np.unique(values)) == 1 + np.count_nonzero(values[1:] != values[:-1])


def warn_if_sorted(labels: Sequence[Any] | np.ndarray) -> None:
    """Given the labels of the first records, where a limit could not be spread."""
    if len(labels) >= _LEAST_SORTED and {np.ndim(label) for label in labels} == {0}:
        values = np.asarray(labels)
        if values.dtype != object and np.all(values[1:] >= values[:-1]):
            warn(
                f"the data seems sorted by class, and the limit takes its first {len(values)} records, of "
                f"{len(np.unique(values))} class(es). Use --sample (sample=) instead, or shuffle a loader"
            )


def _groups(catalog: Catalog) -> np.ndarray:
    """A number for each record's class. They are all alike if the data does not tell."""
    labels = np.asarray(catalog.groups)
    if catalog.labels and not labels.size:
        with suppress(DataError):  # Labels that nobody has asked for may be anything.
            labels = np.asarray(catalog.labels())
    if labels.size != catalog.count or labels.dtype == object:
        return np.zeros(catalog.count or 0, int)
    return np.unique(labels.reshape(-1), return_inverse=True)[1]


def _spread_order(groups: np.ndarray, seed: list[int]) -> np.ndarray:
    """A shuffle in which any stretch has each group in proportion to its size (systematic sampling)."""
    sizes = np.bincount(groups)
    # NumPy promises the same raw bits in every version, but not the same `permutation`.
    draws = np.random.PCG64(seed).random_raw(len(groups) + len(sizes)) / 2.0**64
    order = np.lexsort((draws[: len(groups)], groups))
    ranks = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    places = (ranks + draws[len(groups) :][groups[order]]) / sizes[groups[order]]
    return order[np.argsort(places, kind="stable")]


def _take(source: Source, chosen: np.ndarray) -> Indexed | Streamed:
    numbers = chosen.tolist()
    if isinstance(source, Streamed):
        return Streamed(lambda: _chosen_chunks(source, set(numbers)), len(numbers), repeatable=True)
    indexed = source.singly() if isinstance(source, Sliced) else source

    def open_reader(stack: ExitStack) -> Read:
        read = indexed.open(stack)
        return lambda index, slot: read(numbers[index], slot)

    return Indexed(len(numbers), open_reader, lambda index: indexed.place(numbers[index]), indexed.watch)


def _chosen_chunks(source: Streamed, numbers: set[int]) -> Generator[Chunk | DataError, None, None]:
    position = 0
    with closing(source.chunks()) as chunks:
        for chunk in chunks:
            for row in (row for row in range(_length(chunk)) if position + row in numbers):
                yield chunk if isinstance(chunk, DataError) else (1, tuple(x[row, None] for x in chunk[1]))
            position += _length(chunk)


def _length(chunk: Chunk | DataError) -> int:
    return 1 if isinstance(chunk, DataError) else chunk[0]
