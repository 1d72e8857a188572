"""Read a text file, whichever program saved it."""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import webencodings

from .. import limits
from ..errors import quoted
from .files import PathLike
from .reading import within_limits

_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_BLOCK_BYTES = 1 << 20


def read_text(path: PathLike) -> str | None:
    with open(path, "rb") as file:
        return text_of(file)


def text_of(file: BinaryIO) -> str | None:
    """All of a file or a pipe; None if it is binary. A device or a binary file is not read to its end."""
    with within_limits():
        return decode_text(_blocks(file))


def decode_text(blocks: Iterable[bytes]) -> str | None:
    """UTF-8, or what a byte-order mark says; None if binary. Other bytes survive, for file names."""
    parts = []
    try:
        for part in webencodings.iter_decode(blocks, "utf-8", "surrogateescape")[0]:
            if _CONTROL.search(part):
                return None
            parts.append(part)
    except UnicodeError:
        return None
    return "".join(parts)


def excerpt(text: str) -> str:
    return quoted(text if len(text) <= 120 else text[:117] + "...")


def _blocks(file: BinaryIO) -> Iterator[bytes]:
    lines = size = 0
    while block := file.read(_BLOCK_BYTES):
        yield block
        limits.require("count", lines := lines + block.count(b"\n"), "its number of lines")
        limits.require("archive_bytes", size, "its size")
        size += len(block)
