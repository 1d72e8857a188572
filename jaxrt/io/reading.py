"""Open and read a user's file without waiting on it for ever or filling the memory with it."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

from .. import limits
from ..errors import DataError, UnsupportedError, printable
from .file_kinds import LFS_POINTER, explain
from .files import PathLike


def open_regular(path: PathLike) -> BufferedReader:
    """Open a file that must be able to seek. Merely opening a pipe would wait for a writer."""
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "it is a pipe or a device, and this format needs a regular file")
    return open(path, "rb")


def content_of(path: PathLike, most_bytes: int | None = None) -> bytes:
    """All of a regular file that holds one record or less. `most_bytes` is more than any record can take."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if most_bytes is not None and size > most_bytes:
            raise DataError(f"it has {size:,} bytes, far more than one record of this model takes")
        if most_bytes is None:
            with within_limits():
                limits.require("tensor_bytes", size, "its size")
        content = file.read() if size else b""  # The files of /proc claim to be empty, and some never end.
    # Its size may happen to fit, and then it would pass for raw values.
    if content.startswith(LFS_POINTER):
        raise DataError("it holds no values, only Git LFS's note of where they are")
    return content


@contextmanager
def within_limits() -> Iterator[None]:
    """Data that is over a limit is bad data like any other: it gets a place, and may be skipped."""
    try:
        yield
    except UnsupportedError as error:
        raise DataError(str(error)) from error


@contextmanager
def damage_as(problem: str, damage: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn what a library raises for a damaged file into a DataError that begins with `problem`."""
    try:
        with within_limits():
            yield
    except damage as error:
        raise DataError(f"{problem} ({printable(str(error))[:300]})") from error
    except MemoryError as error:
        raise DataError("its values do not fit in this machine's memory") from error


@contextmanager
def naming_mixups(path: PathLike, expected: str) -> Iterator[None]:
    """If the file is refused and is of another kind altogether, say that instead."""
    try:
        yield
    except DataError as error:
        if mixup := explain(path, expected):
            raise DataError(mixup) from error
        raise
