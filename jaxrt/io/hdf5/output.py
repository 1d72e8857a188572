"""Write HDF5 without ever letting the library see a write fail: it then crashes as it closes the file."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from ..signals import check_signals, interruptible, uninterrupted


@contextmanager
def hdf5_output(path: Path, mode: str, **options: Any) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """The file, and a function that raises the OSError of a failed write, as the end of the block does.

    A long loop must call that function as it goes.
    """
    with interruptible(), _UnfailingFile(path, "w+" if mode == "w" else "r+") as disk:
        with h5py.File(disk, mode, **options) as file:
            yield file, disk.check
        disk.check()


class _UnfailingFile(io.FileIO):
    """Once a write has failed, it keeps the rest in memory, since the library may read them back."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        check_signals()
        if self._error:
            raise self._error

    @uninterrupted
    def write(self, buffer: Any) -> int:
        rest = content = memoryview(buffer).cast("B")
        try:
            while rest and not self._error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)  # whose frames would hold the library's buffer
        if rest:
            self._unwritten.append((self.seek(len(rest), io.SEEK_CUR) - len(rest), bytes(rest)))
        return len(content)

    @uninterrupted
    def readinto(self, buffer: Any) -> int:
        start, content = self.tell(), memoryview(buffer).cast("B")
        content[:] = self.read(len(content)).ljust(len(content), b"\0")
        for offset, written in self._unwritten:
            low, high = max(start, offset), min(start + len(content), offset + len(written))
            if low < high:
                content[low - start : high - start] = written[low - offset : high - offset]
        return len(content)

    @uninterrupted
    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._error = self._error or error
        return size or 0
