"""Allocate the arrays of batches, and fill large ones on several threads."""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from ..io.snapshots import aligned_empty

Item = TypeVar("Item")
Result = TypeVar("Result")

THREADS = min(os.cpu_count() or 1, 32)
_RECYCLED_BYTES = range(1 << 25, 1 << 28)  # malloc itself recycles smaller blocks
_PIECE_VALUES = 1 << 17  # a piece's doubles stay in a core's cache
_SHARED_BYTES = 1 << 24  # for less, starting threads costs more than it saves
_spare: deque[memoryview] = deque(maxlen=2)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """A large array takes over the memory of one that is gone, since fresh pages cost more than reading."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _RECYCLED_BYTES:
        return aligned_empty(shape, dtype)
    memory = _spare_block(size) or aligned_empty([size], np.dtype(np.uint8)).data
    owner = np.frombuffer(memory, np.uint8)  # the base of every view
    weakref.finalize(owner, _spare.append, memory)
    return owner.view(dtype).reshape(shape)


def _spare_block(size: int) -> memoryview | None:
    with suppress(IndexError):  # another thread may take one meanwhile
        for _ in range(len(_spare)):
            if len(block := _spare.popleft()) == size:
                return block
            _spare.append(block)
    return None


def on_threads(function: Callable[[Item], Result], items: Sequence[Item], size: int) -> list[Result]:
    """`function` of each item, in order. The cores share the work if it covers many bytes: `size` in all."""
    if size < _SHARED_BYTES:
        return list(map(function, items))
    step = -(-len(items) // THREADS)
    shares = [items[start : start + step] for start in range(0, len(items), step)]
    with ThreadPoolExecutor(THREADS, "jaxrt-helper") as pool:
        return [result for share in pool.map(lambda s: list(map(function, s)), shares) for result in share]


def in_pieces(convert: Callable[[np.ndarray], np.ndarray], records: np.ndarray) -> np.ndarray:
    """`convert(records)`, for a function that takes each record by itself and keeps its shape."""
    step = max(1, _PIECE_VALUES * len(records) // max(1, records.size))
    if len(records) < 32 * step:
        return convert(records)
    result = empty(records.shape, convert(records[:1]).dtype)

    def fill(start: int) -> None:
        result[start : start + step] = convert(records[start : start + step])

    on_threads(fill, range(0, len(records), step), 8 * records.size)
    return result
