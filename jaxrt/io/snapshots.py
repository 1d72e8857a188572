"""Read files that someone may overwrite meanwhile: take a copy, or notice the change."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from ..errors import JaxrtError, quoted
from .files import PathLike

_ALIGNMENT = 64  # What XLA's CPU client needs to use an array without copying it.


class Watch:
    """Files as they were when this was made."""

    def __init__(self, paths: Iterable[PathLike] = ()) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def check(self, paths: Iterable[PathLike] | None = None) -> None:
        """Of all the files by default. It raises no DataError, which would pass for one bad record."""
        for path in self._stamps if paths is None else paths:
            if _stamp(path) != self._stamps[path]:
                raise JaxrtError(
                    f"{quoted(path)} changed while its records were in use. Run again once it is complete."
                )

    @contextmanager
    def reading(self, paths: Iterable[PathLike] | None = None) -> Iterator[None]:
        """A change is also the better explanation of any error in the block."""
        try:
            yield
        except Exception:
            self.check(paths)
            raise
        self.check(paths)


def snapshot(file: BinaryIO) -> memoryview:
    """All of a regular file, read-only. A memory map would follow the file, or end in SIGBUS."""
    before = _stamp(file.fileno())
    contents = aligned_empty([file.seek(0, os.SEEK_END)], np.dtype(np.uint8)).data
    file.seek(0)
    if file.readinto(contents) != len(contents) or _stamp(file.fileno()) != before:  # type: ignore[attr-defined]
        raise JaxrtError("it changed while it was being read. Try again once it is complete.")
    return contents.toreadonly()


def aligned_empty(shape: Iterable[int], dtype: np.dtype[Any]) -> np.ndarray:
    shape = tuple(shape)
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


def _stamp(file: PathLike | int) -> tuple[int, ...] | None:
    """A copy may set a file's time of modification back, but not that of its status.

    An open file is spared the latter, which also moves when another is renamed over it, harmlessly.
    """
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, 0 if isinstance(file, int) else status.st_ctime_ns
