"""Zip archives, read with no trust in their names or sizes. Nothing is ever extracted to disk."""

import io
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from .. import limits
from ..errors import ModelError, UnsupportedError, quoted, warn
from ..io.file_kinds import ZIP_DAMAGE
from .verified import Contents

_END_RECORD = b"PK\x05\x06"
_CHUNK_BYTES = 1 << 20
# Python's zipfile puts no bound on what one read of the other methods unpacks.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class InMemory(io.RawIOBase):
    """A file over `contents`. BytesIO would copy a memoryview."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._position = contents, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._contents))[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self._contents[self._position : None if size < 0 else self._position + size])
        self._position += len(data)
        return data


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (*ZIP_DAMAGE, zlib.error) as error:
        raise ModelError(f"{what} is truncated or damaged ({str(error) or 'it ends early'})") from error


def open_archive(contents: Contents) -> zipfile.ZipFile:
    with _reading("the zip archive"):
        archive = zipfile.ZipFile(InMemory(contents))
    limits.require("count", len(archive.infolist()), "the number of files in the zip archive")
    return archive


def chunks_of(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Never more than the size that the member declares. Its checksum is tested at the end."""
    name = f"{quoted(member.filename)} in the zip archive"
    if stat.S_ISLNK(member.external_attr >> 16):
        raise ModelError(f"{name} is a symbolic link. Pack the file itself.")
    if member.flag_bits & 1:
        raise UnsupportedError(f"{name} is encrypted. Unpack it first.")
    if member.compress_type not in _METHODS:
        raise UnsupportedError(
            f"{name} is compressed with method {member.compress_type}, expected deflate. Unpack it first."
        )
    with _reading(name), archive.open(member) as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def appended_archive(contents: Contents) -> bytes:
    """TFLite's metadata tools append label files to a model as a zip archive."""
    if contents[-22:-18] != _END_RECORD:
        return b""
    try:
        start = min((member.header_offset for member in open_archive(contents).infolist()), default=None)
    except ModelError:
        start = -1
    if start is not None and not 0 < start < len(contents):
        warn("the zip archive of label files at the end of the model is damaged; saving will leave it out")
        return b""
    return b"" if start is None else bytes(contents[start:])


def append_archive(archive: bytes, file: BinaryIO) -> None:
    """Member by member, because an archive holds offsets from the start of the whole file."""
    try:
        old = open_archive(archive)
        size = sum(member.file_size for member in old.infolist())
        limits.require_unpacked(size, len(archive), "their unpacked size")
        # Of a name that repeats, readers see only the last.
        members = {member.filename: member for member in old.infolist()}
        with zipfile.ZipFile(file, "a") as new:
            for member in members.values():
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type, copy.external_attr = member.compress_type, member.external_attr
                data = b"".join(chunks_of(old, member))
                with new.open(copy, "w", force_zip64=len(data) > zipfile.ZIP64_LIMIT // 2) as target:
                    target.write(data)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"the label files at the end of the model cannot be copied: {error}") from error
