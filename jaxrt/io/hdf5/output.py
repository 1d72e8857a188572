"""Write HDF5 without ever letting the library see a write fail: it then crashes as it closes the file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import h5py

from ..signals import check_signals, interruptible, uninterrupted


@contextmanager
def hdf5_output(path: Path, mode: str, **options: Any) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """The file, and a function that raises the OSError of a failed write, as the end of the block does.

    A long loop must call that function as it goes.
    """
    with interruptible(), open(path, "w+b" if mode == "w" else "r+b", buffering=0) as raw:
        disk = _Disk(raw)
        with h5py.File(disk, mode, **options) as file:
            yield file, disk.check
        disk.check()


class _Disk:
    """Once a write has failed, it keeps the rest in memory, since the library may read them back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position, self._size = file, 0, os.fstat(file.fileno()).st_size
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        check_signals()
        if self._error:
            raise self._error

    @uninterrupted
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    @uninterrupted
    def tell(self) -> int:
        return self._position

    @uninterrupted
    def write(self, buffer: Any) -> int:
        rest = content = memoryview(buffer).cast("B")
        try:
            self._file.seek(self._position)
            while rest and not self._error:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)  # whose frames would hold the library's buffer
        if self._error:
            self._unwritten.append((self._position, bytes(content)))
        self._position += len(content)
        self._size = max(self._size, self._position)
        return len(content)

    @uninterrupted
    def read(self, size: int) -> bytes:
        start = self._position
        self._file.seek(start)
        content = bytearray(self._file.read(size).ljust(size, b"\0"))
        for offset, written in self._unwritten:
            low, high = max(start, offset), min(start + size, offset + len(written))
            if low < high:
                content[low - start : high - start] = written[low - offset : high - offset]
        self._position += size
        return bytes(content)

    @uninterrupted
    def truncate(self, size: int) -> None:
        self._size = size
        try:
            self._file.truncate(size)
        except OSError as error:
            self._error = self._error or error

    @uninterrupted
    def flush(self) -> None:
        """Nothing is buffered."""
