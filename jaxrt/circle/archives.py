"""Read zip archives in memory and within the limits, and keep the one that may end a TFLite file."""

import io
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from .. import limits
from ..errors import ModelError, UnsupportedError, quoted, warn
from ..io.file_kinds import ZIP_DAMAGE
from .verifier import Contents

_END_RECORD = b"PK\x05\x06"
# Python's zipfile puts no bound on what one read of the other methods unpacks.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (*ZIP_DAMAGE, zlib.error) as error:
        raise ModelError(f"{what} is truncated or damaged ({str(error) or 'it ends early'})") from error


def open_archive(file: BinaryIO) -> zipfile.ZipFile:
    with _reading("the zip archive"):
        archive = zipfile.ZipFile(file)
    limits.require("count", len(archive.infolist()), "the number of files in the zip archive")
    return archive


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Not `archive.read`, which may unpack gigabytes before it notices that the declared size is false."""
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
        return file.read(member.file_size + 1)  # reaching the end tests the checksum


def read_members(contents: bytes, what: str) -> Iterator[tuple[zipfile.ZipInfo, bytes]]:
    """Of a name that repeats, only the last, as readers see it. `what` names the total size in an error."""
    archive = open_archive(io.BytesIO(contents))
    limits.require_unpacked(sum(member.file_size for member in archive.infolist()), len(contents), what)
    for member in {member.filename: member for member in archive.infolist()}.values():
        yield member, read_member(archive, member)


def appended_archive(contents: Contents) -> bytes:
    """The zip archive of label files that TFLite's metadata tools append to a model, if there is one."""
    if contents[-22:-18] != _END_RECORD:
        return b""
    with suppress(ModelError):
        offsets = [member.header_offset for member in open_archive(io.BytesIO(contents)).infolist()]
        if not offsets:
            return b""
        if 0 < min(offsets) < len(contents):
            return bytes(contents[min(offsets) :])
    warn("the zip archive of label files at the end of the model is damaged; saving will leave it out")
    return b""


def append_archive(archive: bytes, file: BinaryIO) -> None:
    """Copy member by member, because an archive holds offsets from the start of the whole file."""
    try:
        with zipfile.ZipFile(file, "a") as new:
            for member, data in read_members(archive, "their unpacked size"):
                copy = zipfile.ZipInfo(member.filename, member.date_time)
                copy.compress_type, copy.external_attr = member.compress_type, member.external_attr
                new.writestr(copy, data)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"the label files at the end of the model cannot be copied: {error}") from error
