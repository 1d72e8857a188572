"""Copy HDF5 records straight from the file, where they are stored just like one that the library has read.

Opening a group and a dataset through the library costs about as much as running a small model. But
records written by one loop have the same object headers, byte for byte, apart from the address of their
values. So the library checks one record, and those that match it need only a copy. Anything else, from a
newer file layout to damage, is not an error here: that record just goes through the library.

The structures are those of the HDF5 File Format Specification: version 1 object headers and B-trees, symbol
table nodes and local heaps. They are what h5py and the C library write unless told otherwise.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from ...io.hdf5.messages import CONTINUATION, LAYOUT, SYMBOL_TABLE
from ..buffers import on_threads
from ..inputs import Record

_HEADER = struct.Struct("<BxH4xI4x")  # version, message count, bytes of messages
_MESSAGE = struct.Struct("<HH4x")  # type, bytes
_PAIR = struct.Struct("<QQ")
_TREE = struct.Struct("<8s24xQ")  # signature, type, level and child count; first child
_HEAP = struct.Struct("<8s16xQ")  # signature and version; address of the names
_SYMBOL = struct.Struct("<QQI20x")  # offset of the name, address of the object, cache type
_ONE_LEAF = b"TREE\0\0\1\0"
_CONTIGUOUS = b"\3\1"
_NOT_AS_EXPECTED = (struct.error, ValueError, TypeError, OverflowError, OSError)
_BLOCK, _BLOCKS_KEPT = 4096, 16  # The structures of a record lie close together, so one read gets them all.
_ATTEMPTS = 4


class FastPath:
    def __init__(self, descriptor: int, names: Sequence[bytes], start: int, end: int) -> None:
        """Values may lie from `start` to before `end`."""
        self._descriptor, self._start, self._end = descriptor, start, end
        self._blocks_from = lru_cache(_BLOCKS_KEPT)(lambda n: os.pread(descriptor, 2 * _BLOCK, n * _BLOCK))
        self._names = [name + b"\0" for name in names]
        self._node = b"SNOD\1\0" + len(names).to_bytes(2, "little")
        # For each input, the header's bytes before and after the address of the values.
        self._templates: list[tuple[bytes, bytes]] | None = None
        self._attempts = _ATTEMPTS

    def forget(self) -> None:
        self._templates = None

    def learn(self, group: int, offsets: Iterable[int | None]) -> None:
        """Take as the pattern a record that the library has read unconverted, with values at `offsets`."""
        self._templates = None
        if self._attempts:
            self._attempts -= 1
            try:
                self._templates = list(map(self._template, self._datasets(group), offsets))
            except _NOT_AS_EXPECTED:
                return

    def read(self, group: int, slot: Record) -> bool:
        """Fill `slot`, and tell whether that was possible."""
        offsets = self._offsets(group, [target.nbytes for target in slot])
        return offsets is not None and self._copy(offsets, slot)

    def read_many(self, groups: Iterable[int], rows: Record) -> int:
        """Fill `rows`, which are stacked, as far as that is possible. Returns the number of records."""
        sizes = [array[:1].nbytes for array in rows]
        found = list(takewhile(bool, (self._offsets(group, sizes) for group in groups)))

        def copy(row: int) -> bool:
            return self._copy(found[row], [array[row : row + 1] for array in rows])

        return [*on_threads(copy, range(len(found)), len(found) * sum(sizes)), False].index(False)

    def _offsets(self, group: int, sizes: Sequence[int]) -> Any:
        """Where the values of each input lie, or None if the record does not match the pattern."""
        if self._templates is None or group <= 0:
            return None
        offsets = []
        try:
            for start, (before, after), size in zip(
                self._datasets(group), self._templates, sizes, strict=True
            ):
                middle = len(before)
                header = self._bytes(start, middle + 8 + len(after))
                if header[:middle] != before or header[middle + 8 :] != after:
                    return None
                offsets.append(_PAIR.unpack_from(header, middle)[0])
                if not self._start <= offsets[-1] <= self._end - size:
                    return None
        except _NOT_AS_EXPECTED:
            return None
        return offsets

    def _copy(self, offsets: Sequence[int], targets: Sequence[Any]) -> bool:
        try:
            for offset, target in zip(offsets, targets, strict=True):
                if os.preadv(self._descriptor, [target], offset) != target.nbytes:
                    return False
        except _NOT_AS_EXPECTED:
            return False
        self._attempts = _ATTEMPTS
        return True

    def _bytes(self, address: int, size: int) -> bytes:
        if size > _BLOCK:
            return os.pread(self._descriptor, size, address)
        start = address % _BLOCK
        return self._blocks_from(address // _BLOCK)[start : start + size]

    def _fields(self, layout: struct.Struct, address: int) -> tuple[Any, ...]:
        return layout.unpack_from(self._blocks_from(address // _BLOCK), address % _BLOCK)

    def _datasets(self, group: int) -> list[int]:
        """The addresses of a group's members, which must be hard links named 0, 1 and so on, and no more."""
        for kind, position in self._messages(group):
            if kind == SYMBOL_TABLE:
                tree, heap = self._fields(_PAIR, position)
                break
        else:
            raise ValueError
        tree_kind, node = self._fields(_TREE, tree)
        heap_kind, names = self._fields(_HEAP, heap)
        if tree_kind != _ONE_LEAF or heap_kind != b"HEAP\0\0\0\0" or self._bytes(node, 8) != self._node:
            raise ValueError
        addresses = []
        for index, name in enumerate(self._names):
            offset, address, cache = self._fields(_SYMBOL, node + 8 + index * _SYMBOL.size)
            if cache or self._bytes(names + offset, len(name)) != name:
                raise ValueError
            addresses.append(address)
        return addresses

    def _messages(self, header: int) -> Iterator[tuple[int, int]]:
        """The type and position of each message of an object header."""
        version, count, size = self._fields(_HEADER, header)
        blocks = [(header + _HEADER.size, size)] if version == 1 else []
        for position, size in blocks:
            end = position + size
            while position < end and count:
                kind, length = self._fields(_MESSAGE, position)
                position, count = position + _MESSAGE.size, count - 1
                if kind == CONTINUATION:
                    blocks.append(self._fields(_PAIR, position))
                yield kind, position
                position += length

    def _template(self, header: int, offset: int | None) -> tuple[bytes, bytes]:
        messages = dict(self._messages(header))
        if LAYOUT not in messages or CONTINUATION in messages:
            raise ValueError
        middle = messages[LAYOUT] + len(_CONTIGUOUS)
        if self._bytes(middle - 2, 2) != _CONTIGUOUS or self._fields(_PAIR, middle)[0] != offset:
            raise ValueError
        whole = self._bytes(header, _HEADER.size + self._fields(_HEADER, header)[2])
        return whole[: middle - header], whole[middle - header + 8 :]
