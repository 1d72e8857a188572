"""Draw a seeded sample of the records that fits in memory, and hold a part of it out."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...data.inputs import Record
from ...data.records import Records, size_within
from ...errors import DataError, warn
from ...graph.batch import Batch, Shapes
from ...runtime.model import Model
from ...runtime.progress import progress_bar

MOST_RECORDS = 1280
MOST_BYTES = 1 << 29
FULL_STEP = 8  # records; a large model takes fewer
_MOST_SHAPES = 8  # each is compiled for
_HELD_OUT = 5  # one record in so many


def draw_sample(
    records: Records, model: Model, random: np.random.Generator, progress: bool
) -> tuple[list[Batch], list[Batch]]:
    """The records to fit and those to judge by: a batch for each shape, the fullest first."""
    kept = _shuffled(records, sum(4 * tensor.size for tensor in model.outputs), random, progress)
    if len(kept) < 2:
        raise DataError(
            f"tuning needs at least 2 records without NaN, one to fit and one to judge the result by, but "
            f"{records.name} has {len(kept)}. A few hundred are best."
        )
    count = max(1, len(kept) // _HELD_OUT)
    fitted = _by_shape(kept[count:])
    if left_out := sum(batch.count for batch in fitted[_MOST_SHAPES:]):
        warn(
            f"the records have {len(fitted)} shapes, and tuning fits only the {_MOST_SHAPES} most common, "
            f"which leaves {left_out} records out. Pad or resize them to fewer shapes."
        )
    return fitted[:_MOST_SHAPES], _by_shape(kept[:count])


def pick_records(records: Records, *wanted: Sequence[int]) -> list[list[Batch]]:
    """For each list of numbers, those records in that order, by shape. Any that holds NaN is left out."""
    numbers, found = set().union(*wanted), {}
    for batch in records.window(records.start, max(numbers) + 1).batches(size_within(1 << 20, 256)):
        for row in (row for row in range(batch.count) if batch.start + row in numbers):
            if not any(x.dtype.kind == "f" and np.isnan(x[row]).any() for x in batch.inputs):
                found[batch.start + row] = tuple(x[row, ...].copy() for x in batch.inputs)
    return [_by_shape([found[number] for number in each if number in found]) for each in wanted]


def _shuffled(
    records: Records, output_bytes: int, random: np.random.Generator, progress: bool
) -> list[Record]:
    """Reservoir sampling: each record gets a random key, and those with the highest keys stay."""
    heap: list[tuple[float, int, Record]] = []
    size, least_key = 0, 0.0

    def bytes_of(record: Record) -> int:
        return output_bytes + sum(array.nbytes for array in record)

    with progress_bar(records.count, progress) as bar:
        for number, record in enumerate(records):
            bar.update()
            key = random.random()
            if key < least_key or any(x.dtype.kind == "f" and np.isnan(x).any() for x in record):
                continue
            heapq.heappush(heap, (key, number, tuple(array.copy() for array in record)))
            size += bytes_of(record)
            while len(heap) > MOST_RECORDS or (size > MOST_BYTES and len(heap) > 2):
                least_key, _, dropped = heapq.heappop(heap)
                size -= bytes_of(dropped)
    return [record for *_, record in sorted(heap, reverse=True)]


def _by_shape(records: Sequence[Record]) -> list[Batch]:
    alike: dict[Shapes, list[Record]] = defaultdict(list)
    for record in records:
        alike[tuple(array.shape for array in record)].append(record)
    batches = [Batch(0, len(rows), tuple(map(np.stack, zip(*rows, strict=True)))) for rows in alike.values()]
    return sorted(batches, key=lambda batch: -batch.count)


def rows_of(batch: Batch, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(array[rows] for array in batch.inputs)


def minibatches(
    batches: Sequence[Batch], size: int, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, ...]]:
    """An endless stream. Each round has every record once, and a few twice to fill a shape's last batch."""
    while True:
        chosen = []
        for batch in batches:
            width = min(size, batch.count)
            order = np.resize(random.permutation(batch.count), (-(-batch.count // width), width))
            chosen += [(batch, rows) for rows in order]
        for position in random.permutation(len(chosen)):
            yield rows_of(*chosen[position])
