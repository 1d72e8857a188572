"""Read and write TZA, the tensor archive of Open Image Denoise, in versions 1 and 2."""

import math
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxrt import limits
from jaxrt.errors import DataError, JaxrtError, quoted, warn
from jaxrt.io.file_kinds import TZA, explain
from jaxrt.io.files import PathLike, atomic_path
from jaxrt.io.snapshots import snapshot

MAGIC = b"\xd7\x41"
_ALIGNMENT = 64
_LEAST_ENTRY_BYTES = 3  # no name, no axis and a type
_TYPES: dict[bytes, np.dtype[Any]] = {
    b"f": np.dtype("<f4"),
    b"h": np.dtype("<f2"),
    b"b": np.dtype("i1"),
    b"B": np.dtype("u1"),
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_NAME_LENGTH = {1: "B", 2: "H"}  # by version


class TzaTensor(NamedTuple):
    values: np.ndarray
    layout: str  # a letter for each axis

    def in_circle_order(self) -> np.ndarray:
        """A filter as [out, height, width, in], whatever order its layout names. Anything else as it is."""
        if sorted(self.layout) != sorted("ohwi"):
            return self.values
        return self.values.transpose([self.layout.index(axis) for axis in "ohwi"])


def read_tza(path: PathLike) -> dict[str, np.ndarray]:
    """The tensors of an archive by name, read-only."""
    return {name: stored.values for name, stored in read_archive(path).items()}


def write_tza(tensors: Mapping[str, ArrayLike], path: PathLike, *, version: int = 2) -> None:
    """Write an archive. Version 2 holds float32, float16, int8 and uint8; version 1 widens all to float32.

    Tensors of rank 4 are labelled `oihw`, so give filters as [out, in, height, width].
    """
    arrays = {name: np.asarray(values) for name, values in tensors.items()}
    archive = {name: TzaTensor(a, "oihw" if a.ndim == 4 else "x" * a.ndim) for name, a in arrays.items()}
    write_archive(archive, path, version)


def read_archive(path: PathLike) -> dict[str, TzaTensor]:
    try:
        with open(path, "rb") as file:
            if file.read(2) != MAGIC:
                raise DataError(
                    explain(path, TZA) or "this is no TZA archive, which begins with the bytes D7 41"
                )
            entries = _entries(_Cursor(snapshot(file)))
    except OSError as error:
        raise DataError(f"cannot read {quoted(path)}: {error.strerror}") from error
    except JaxrtError as error:
        raise type(error)(f"{quoted(path)}: {error}") from None
    archive: dict[str, TzaTensor] = {}
    if repeated := [name for name, stored in entries if archive.setdefault(name, stored) is not stored]:
        more = f" and {len(repeated) - 1} more" if len(repeated) > 1 else ""
        names = quoted(repeated[0]) + more
        warn(f"{quoted(path)} repeats {names}; the first is used, as Open Image Denoise does")
    return archive


class _Cursor:
    def __init__(self, contents: memoryview) -> None:
        self.contents, self.offset = contents, 0
        self.data_bytes = 0

    def require(self, offset: int, size: int, what: str) -> None:
        if offset + size > len(self.contents):
            raise DataError(
                f"the archive is truncated or damaged: {what} needs {size} bytes at offset {offset}, but "
                f"the file has {len(self.contents)}"
            )

    def take(self, fields: str, what: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + fields)
        self.require(self.offset, layout.size, what)
        self.offset += layout.size
        return layout.unpack_from(self.contents, self.offset - layout.size)


def _entries(cursor: _Cursor) -> list[tuple[str, TzaTensor]]:
    (major,) = cursor.take("2xBx", "the header")
    if major > 2:
        raise DataError(f"the archive has version {major}, and jaxrt reads versions 1 and 2")
    if major == 2:
        (cursor.offset,) = cursor.take("Q", "the header")
        if cursor.offset < 12:
            raise DataError(f"the archive is unfinished: its header puts the table at offset {cursor.offset}")
    (count,) = cursor.take("I", "the count of tensors")
    cursor.require(cursor.offset, count * _LEAST_ENTRY_BYTES, f"a table of {count} tensors")
    limits.require("count", count, "the number of tensors")
    return [_entry(cursor, max(major, 1), f"tensor {number} of {count}") for number in range(count)]


def _entry(cursor: _Cursor, version: int, what: str) -> tuple[str, TzaTensor]:
    (length,) = cursor.take(_NAME_LENGTH[version], what)
    raw_name, rank = cursor.take(f"{length}sB", what)
    name = raw_name.decode(errors="surrogateescape")
    what = f"tensor {quoted(name[:100])}"
    *shape, layout, code = cursor.take(f"{rank}I{rank}sc", what)
    if code not in _TYPES or (version == 1 and code != b"f"):
        expected = "f" if version == 1 else "f, h, b or B"
        raise DataError(f"{what} has the type {quoted(code.decode('latin-1'))}, expected {expected}")
    dtype, count = _TYPES[code], math.prod(shape)
    if version == 2:
        (offset,) = cursor.take("Q", what)
    else:
        offset, cursor.offset = cursor.offset, cursor.offset + count * dtype.itemsize
    cursor.require(offset, count * dtype.itemsize, what)
    if count and offset < 12 and version == 2:
        raise DataError(f"the archive is damaged: the data of {what} lies in the header")
    limits.require("rank", rank, f"the rank of {what}")
    limits.require("tensor_bytes", count * dtype.itemsize, f"the size of {what}")
    cursor.data_bytes += count * dtype.itemsize  # entries may share their data
    limits.require_proportion(
        cursor.data_bytes, len(cursor.contents), f"the size of the tensors up to {what}"
    )
    try:
        values = np.frombuffer(cursor.contents, dtype, count, offset).reshape(shape)
    except ValueError as error:
        raise DataError(f"{what} has the impossible shape {shape}") from error
    if not values.flags.aligned:
        values = values.copy()
        values.flags.writeable = False
    return name, TzaTensor(values, layout.decode("latin-1"))


def write_archive(archive: Mapping[str, TzaTensor], path: PathLike, version: int) -> None:
    if version not in _NAME_LENGTH:
        raise DataError(f"there is no TZA version {version!r}; choose 1 or 2")
    entries = []
    for name, stored in archive.items():
        values = _storable(name, stored.values, version)
        entries.append((_entry_header(name, values, stored.layout, version), values))
    with atomic_path(path) as scratch, open(scratch, "wb") as file:
        file.write(MAGIC + bytes([version, 0]))
        if version == 1:  # each tensor's data follows its header
            file.write(struct.pack("<i", len(entries)))
            file.writelines(header + values.tobytes() for header, values in entries)
        else:  # the offset of the table, the data, then the table of headers and offsets
            file.write(bytes(8))
            rows = [header + _write_aligned(file, values.tobytes()) for header, values in entries]
            table = _write_aligned(file, struct.pack("<I", len(rows)) + b"".join(rows))
            file.seek(4)
            file.write(table)


def _write_aligned(file: BinaryIO, data: bytes) -> bytes:
    """Returns the offset of the data, packed."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = struct.pack("<Q", file.tell())
    file.write(data)
    return offset


def _entry_header(name: str, values: np.ndarray, layout: str, version: int) -> bytes:
    text = name.encode(errors="surrogateescape")
    try:
        sizes = struct.pack(f"<B{values.ndim}I", values.ndim, *values.shape)
        length = struct.pack(f"<{_NAME_LENGTH[version]}", len(text))
    except struct.error:
        raise DataError(
            f"tensor {quoted(name[:100])} has a name ({len(text)} bytes) or a shape {list(values.shape)} "
            f"too large for TZA version {version}"
        ) from None
    return length + text + sizes + layout.encode("latin-1") + _CODES[values.dtype]


def _storable(name: str, values: np.ndarray, version: int) -> np.ndarray:
    dtype = values.dtype.newbyteorder("<")
    if dtype in _CODES:
        return values.astype(dtype if version == 2 else "<f4", copy=False)
    if dtype.kind != "f":
        raise DataError(
            f"tensor {quoted(name)} is {values.dtype}, expected float32, float16, int8 or uint8. Cast it."
        )
    with np.errstate(over="ignore"):
        narrow = values.astype("<f4")
    if (np.isinf(narrow) != np.isinf(values)).any():
        raise DataError(f"tensor {quoted(name)} has values too large for float32, TZA's widest type")
    if not np.array_equal(narrow, values, equal_nan=True):
        warn(f"tensor {quoted(name)} was rounded from {values.dtype} to float32, TZA's widest type")
    return narrow
