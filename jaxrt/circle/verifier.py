"""Check every offset and length in a flatbuffer as it is read. The Python library has no verifier."""

import struct
from typing import Any

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

Contents = bytes | memoryview

_WORD = 4
_UNSIGNED, _SIGNED, _SHORT = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<H")
_LEAST_TABLE_BYTES = 2 * _WORD  # its offset in a vector, and its own offset to a vtable


class Damage(Exception):
    """The bytes are no flatbuffer of the schema. Each caller adds its place to the message."""


class Verifier:
    """Check reads against the file's size, and limit how much is read in all.

    Many offsets may lead to one object, so a small file can pose as an endless one. Writers share a few
    strings and vectors that way, but never enough to multiply the file's size.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents, self.size = contents, len(contents)
        self._tables_left = self.size // _LEAST_TABLE_BYTES + 1024
        self._bytes_left = 4 * self.size + (1 << 20)
        self._vtables: dict[int, tuple[dict[int, int], int]] = {}
        self._spans: dict[tuple[int, int], np.ndarray] = {}

    def open(self, accessor: type, position: int) -> Any:
        """An instance of one of the bindings' classes, which reads through a checked table."""
        table = accessor()
        table._tab = _Table(self, position)
        return table

    def checked(self, table: Any) -> Any:
        """The same for a table that the bindings have returned, or None."""
        return table and self.open(type(table), table._tab.Pos)

    def require(self, start: int, size: int, what: str, alignment: int = 1) -> None:
        if start < 0 or start + size > self.size:
            raise Damage(f"{what} needs {size:,} bytes at offset {start:,}, but the file has {self.size:,}")
        if start % alignment:
            raise Damage(f"{what} lies at offset {start:,}, which is no multiple of {alignment}")

    def follow(self, position: int) -> int:
        self.require(position, _WORD, "an offset")
        (distance,) = _UNSIGNED.unpack_from(self.contents, position)
        if distance < _WORD:
            raise Damage(f"the offset at {position:,} points at itself")
        return int(position + distance)

    def vector(self, position: int, width: int, what: str = "a vector") -> tuple[int, int]:
        """The start and the length of the vector that the offset at `position` leads to."""
        start = self.follow(position)
        self.require(start, _WORD, what, _WORD)
        (length,) = _UNSIGNED.unpack_from(self.contents, start)
        self.require(start + _WORD, length * width, what)
        return start + _WORD, length

    def span(self, start: int, size: int) -> np.ndarray:
        """A view of a buffer's bytes. Buffers that share their bytes get the same array."""
        if (start, size) not in self._spans:
            self.require(start, size, "its data")
            self.spend(size=size)
            self._spans[start, size] = np.frombuffer(self.contents, np.uint8, size, start)
        return self._spans[start, size]

    def spend(self, *, tables: int = 0, size: int = 0) -> None:
        self._tables_left -= tables
        self._bytes_left -= size
        if self._tables_left < 0 or self._bytes_left < 0:
            raise Damage(f"its parts overlap, and add up to far more than the file's {self.size:,} bytes")

    def fields(self, table: int) -> dict[int, int]:
        """{place in the vtable: distance from `table`}, for the fields that are present."""
        self.require(table, _WORD, "a table", _WORD)
        vtable = table - _SIGNED.unpack_from(self.contents, table)[0]
        if vtable not in self._vtables:
            self._vtables[vtable] = self._read_vtable(vtable)
        fields, extent = self._vtables[vtable]
        self.require(table, extent, "a table")
        return fields

    def _read_vtable(self, start: int) -> tuple[dict[int, int], int]:
        self.require(start, _WORD, "a vtable", 2)
        (size,) = _SHORT.unpack_from(self.contents, start)
        if size < _WORD or size % 2:
            raise Damage(f"the vtable at offset {start:,} gives its size as {size}")
        self.require(start, size, "a vtable")
        self.spend(size=size)
        distances = struct.unpack_from(f"<{size // 2 - 2}H", self.contents, start + _WORD)
        fields = {_WORD + 2 * slot: distance for slot, distance in enumerate(distances) if distance}
        if min(fields.values(), default=_WORD) < _WORD:
            raise Damage(f"the vtable at offset {start:,} puts a field in a table's header")
        return fields, max(fields.values(), default=0) + 1


class _Table(Table):
    """The library's Table with checked reads. It is also quicker, because a vtable is decoded only once."""

    def __init__(self, file: Verifier, position: int) -> None:
        self.Bytes, self.Pos = file.contents, position
        self._file, self._fields = file, file.fields(position)

    def Offset(self, place: int) -> int:
        return self._fields.get(place, 0)

    def Get(self, flags: Any, position: int) -> Any:
        self._file.require(position, flags.bytewidth, "a field")
        return flags.py_type(flags.packer_type.unpack_from(self.Bytes, position)[0])

    def Indirect(self, position: int) -> int:
        target = self._file.follow(position)
        self._file.require(target, _WORD, "a table")
        return target

    def Union(self, other: Table, distance: int) -> None:
        other.Bytes, other.Pos = self.Bytes, self.Indirect(self.Pos + distance)

    def String(self, position: int) -> bytes:
        start, length = self._file.vector(position, 1, "a string")
        self._file.require(start, length + 1, "a string")
        if self.Bytes[start + length]:
            raise Damage(f"the string at offset {start:,} does not end where its length says")
        self._file.spend(size=length)
        return bytes(self.Bytes[start : start + length])

    def Vector(self, distance: int) -> int:
        return self._file.vector(self.Pos + distance, 1)[0]

    def VectorLen(self, distance: int) -> int:
        return self._file.vector(self.Pos + distance, 1)[1]

    def GetVectorAsNumpy(self, flags: Any, distance: int) -> np.ndarray:
        start, length = self._file.vector(self.Pos + distance, flags.bytewidth)
        self._file.spend(size=length * flags.bytewidth)
        return np.frombuffer(self.Bytes, number_types.to_numpy_type(flags), length, start)
