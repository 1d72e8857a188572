"""Keep a one-shot iterator's records on disk, for a method that needs several passes."""

import os
import struct
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import DataError, JaxrtError, quoted
from ..graph.batch import Batch
from .sources import Chunk, Streamed


@contextmanager
def spooled(batches: Iterable[Batch], bad: Mapping[int, str]) -> Iterator[Streamed]:
    """The file has no name, so nothing is left behind however the process ends.

    `bad` says why the batches lack some records, by the time that they have all been read.
    """
    with tempfile.TemporaryFile(prefix="jaxrt-", buffering=0) as file:
        total = 0
        dtypes: list[np.dtype[Any]] = []
        for batch in batches:
            total, dtypes = total + batch.count, [array.dtype for array in batch.inputs]
            numbers = [batch.count]
            for array in batch.inputs:
                numbers += [array.ndim, *array.shape]
            header = struct.pack(f"{1 + len(numbers)}q", len(numbers), *numbers)
            _write(file.fileno(), b"".join([header, *(array.tobytes() for array in batch.inputs)]))
        total += len(bad)
        yield Streamed(lambda: _chunks(file.fileno(), total, dtypes, bad), total, repeatable=True)


def _write(descriptor: int, content: bytes) -> None:
    rest = memoryview(content)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    except OSError as error:
        raise JaxrtError(
            f"cannot keep the records in {quoted(tempfile.gettempdir())} for a second pass: "
            f"{error.strerror}. Set TMPDIR to a folder with more room, or give the data as a file"
        ) from error


def _chunks(
    descriptor: int, total: int, dtypes: list[np.dtype[Any]], bad: Mapping[int, str]
) -> Generator[Chunk | DataError, None, None]:
    offset = 0  # Each pass keeps its own place, so that passes may overlap.

    def take(shape: list[int], dtype: Any) -> np.ndarray:
        nonlocal offset
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        offset += size
        return np.frombuffer(os.pread(descriptor, size, offset - size), dtype).reshape(shape)

    position = 0
    while position < total:
        if position in bad:
            yield DataError(bad[position])
            position += 1
            continue
        numbers = iter(take([take([], np.int64).item()], np.int64).tolist())
        count = next(numbers)
        yield count, tuple(take([next(numbers) for _ in range(next(numbers))], dtype) for dtype in dtypes)
        position += count
