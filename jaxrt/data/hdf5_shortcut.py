"""Copy HDF5 records straight from the file, where they are stored just like one that the library has read.

Opening a group and a dataset through the library costs about as much as running a small model. But
records written by one loop have the same object headers, byte for byte, apart from the address of their
values. So the library checks one record, and those that match it need only a copy. Anything else, from a
newer file layout to damage, is not an error here: that record just goes through the library.

The structures are those of the HDF5 File Format Specification: version 1 object headers and B-trees, symbol
table nodes and local heaps. They are what h5py and the C library write unless told otherwise.
"""

import mmap
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .inputs import Record

_HEADER = struct.Struct("<BxH4xI4x")  # version, message count, bytes of messages
_MESSAGE = struct.Struct("<HH4x")  # type, bytes
_PAIR = struct.Struct("<QQ")
_TREE = struct.Struct("<8s24xQ")  # signature, type, level and child count; first child
_HEAP = struct.Struct("<8s16xQ")  # signature and version; address of the names
_SYMBOL = struct.Struct("<QQI20x")  # offset of the name, address of the object, cache type
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x08, 0x10, 0x11
_ONE_LEAF = b"TREE\0\0\1\0"
_CONTIGUOUS = b"\3\1"
_NOT_AS_EXPECTED = (struct.error, ValueError, TypeError, OverflowError)
_MAPPED_BYTES = 8 << 20
_ATTEMPTS = 4


class Shortcut:
    def __init__(self, memory: mmap.mmap, names: Sequence[bytes], start: int, end: int) -> None:
        """Values may lie from `start` to before `end`."""
        self._memory, self._start, self._end = memory, start, end
        self._names = [name + b"\0" for name in names]
        self._node = b"SNOD\1\0" + len(names).to_bytes(2, "little")
        # For each input, the header's bytes before and after the address of the values.
        self._templates: list[tuple[bytes, bytes]] | None = None
        self._attempts, self._mapped = _ATTEMPTS, 0

    def forget(self) -> None:
        self._templates = None

    def learn(self, group: int, offsets: Iterable[int | None]) -> None:
        """The library has read the record at this address unconverted, with its values at `offsets`."""
        self._templates = None
        if self._attempts:
            self._attempts -= 1
            try:
                self._templates = list(map(self._template, self._datasets(group), offsets))
            except _NOT_AS_EXPECTED:
                return

    def read(self, group: int, slot: Record) -> bool:
        """Fill `slot`, and tell whether that was possible."""
        if self._templates is None:
            return False
        memory = self._memory
        try:
            for start, (before, after), target in zip(
                self._datasets(group), self._templates, slot, strict=True
            ):
                middle = start + len(before)
                if memory[start:middle] != before or memory[middle + 8 : middle + 8 + len(after)] != after:
                    return False
                offset = _PAIR.unpack_from(memory, middle)[0]
                if not self._start <= offset <= self._end - target.nbytes:
                    return False
                target[...] = np.ndarray(target.shape, target.dtype, memory, offset)
                self._mapped += target.nbytes + 2048
        except _NOT_AS_EXPECTED:
            return False
        self._attempts = _ATTEMPTS
        if self._mapped > _MAPPED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            memory.madvise(mmap.MADV_DONTNEED)  # Or the whole file would come to count as our memory.
            self._mapped = 0
        return True

    def _datasets(self, group: int) -> list[int]:
        """The addresses of a group's members, which must be hard links named 0, 1 and so on, and no more."""
        memory = self._memory
        for kind, position in self._messages(group):
            if kind == _SYMBOL_TABLE:
                tree, heap = _PAIR.unpack_from(memory, position)
                break
        else:
            raise ValueError
        tree_kind, node = _TREE.unpack_from(memory, tree)
        heap_kind, names = _HEAP.unpack_from(memory, heap)
        if tree_kind != _ONE_LEAF or heap_kind != b"HEAP\0\0\0\0" or memory[node : node + 8] != self._node:
            raise ValueError
        addresses = []
        for index, name in enumerate(self._names):
            offset, address, cache = _SYMBOL.unpack_from(memory, node + 8 + index * _SYMBOL.size)
            if cache or memory[names + offset : names + offset + len(name)] != name:
                raise ValueError
            addresses.append(address)
        return addresses

    def _messages(self, header: int) -> Iterator[tuple[int, int]]:
        """The type and position of each message of an object header."""
        version, count, size = _HEADER.unpack_from(self._memory, header)
        blocks = [(header + _HEADER.size, size)] if version == 1 else []
        for position, size in blocks:
            end = position + size
            while position < end and count:
                kind, length = _MESSAGE.unpack_from(self._memory, position)
                position, count = position + _MESSAGE.size, count - 1
                if kind == _CONTINUATION:
                    blocks.append(_PAIR.unpack_from(self._memory, position))
                yield kind, position
                position += length

    def _template(self, header: int, offset: int | None) -> tuple[bytes, bytes]:
        memory, messages = self._memory, dict(self._messages(header))
        if _LAYOUT not in messages or _CONTINUATION in messages:
            raise ValueError
        middle = messages[_LAYOUT] + len(_CONTIGUOUS)
        if memory[middle - 2 : middle] != _CONTIGUOUS or _PAIR.unpack_from(memory, middle)[0] != offset:
            raise ValueError
        end = header + _HEADER.size + _HEADER.unpack_from(memory, header)[2]
        return memory[header:middle], memory[middle + 8 : end]
