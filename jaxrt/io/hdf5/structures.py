"""Check the structures of an HDF5 file before the library gets to see them.

Most have no checksum, and the library trusts them: it spins on a heap whose free list is a loop, recurses
through a tree that holds itself, and reads past its buffers for a size that is wrong. So an object is checked
here just before the library opens it. What does have a checksum (the indexes of large new-style groups and of
new-style chunks, and shared messages) is left to the library. Damage raises ValueError.
"""

import math
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ...errors import DataError
from . import messages as messages
from .messages import Fields, require

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SOFT_LINK, OUTWARD_LINK = -1, -2  # in place of a member's address
_CODES = {2: "H", 4: "I", 8: "Q"}
_GROUP_TREE, _CHUNK_TREE = 0, 1
_SHARED = 2  # the flag of a message that only points at its content
_NO_FREE_BLOCK = 1
_GLOBAL_HEAP = b"GCOL\1"
_SCAN_BYTES = 1 << 22
_LARGE_GROUP = 1000
_MESSAGE = struct.Struct("<HHB3x")  # kind, bytes, flags
_REPEATABLE = (0, messages.LINK, messages.ATTRIBUTE)


Listings = dict[tuple[int, ...], dict[int, dict[bytes, int]]]
"""For each state of a file, the members of its large groups by the group's address."""


class Checked(NamedTuple):
    members: dict[bytes, int] | None = None  # of an old-style group; the library must list another's
    is_chunked: bool = False


class Structures:
    """Addresses count from `base`, where the superblock is, and lie between `start` and `end`."""

    def __init__(self, file: BinaryIO, listings: Listings) -> None:
        status = os.fstat(file.fileno())
        self._file, size = file, status.st_size
        self._listings = listings.setdefault(
            (status.st_ino, size, status.st_mtime_ns, status.st_ctime_ns), {}
        )
        self.base = 0
        while self._bytes_at(0, len(SIGNATURE)) != SIGNATURE:
            self.base = 2 * self.base or 512
            require(self.base < size, "it has no HDF5 signature")
        fields = Fields(self._bytes_at(len(SIGNATURE), 120))
        version = fields.number(1)
        require(version <= 3, f"its superblock has the unknown version {version}")
        fields.take(4 if version < 2 else 0)
        self._address, self._length = self.sizes = fields.number(1), fields.number(1)
        require(self._address in _CODES and self._length in _CODES, "its addresses have an unknown size")
        fields.take((9, 13, 1, 1)[version])
        self._undefined = 256**self._address - 1
        stored_base, extension, end, last = fields.numbers(*[self._address] * 4)
        self.end, self.start = end - stored_base, len(SIGNATURE) + fields.position
        require(self.base + self.end <= size, f"it has {size:,} of its {self.base + self.end:,} bytes")
        require(version >= 2 or last == self._undefined, "it is one of several files of a set")
        self.root = last if version >= 2 else fields.numbers(self._length, self._address)[1]
        self._has_shared_messages = extension != self._undefined
        self._has_sound_heaps = False
        self._symbol = struct.Struct(f"<{_CODES[self._length]}{_CODES[self._address]}I4xI12x")
        if extension != self._undefined:
            self.check(extension)

    def check(self, address: int) -> Checked:
        """All that the library reads to open an object, to list or find its members, and for its values."""
        found: dict[int, bytes | None] = {}
        for kind, flags, message in self._messages(address):
            require(kind in _REPEATABLE or kind not in found, "an object is described twice")
            found[kind] = self._shared(kind, message) if flags & _SHARED else message
            if kind == messages.ATTRIBUTE and not flags & _SHARED:
                self._check_attribute(Fields(message))
        if messages.SYMBOL_TABLE in found:
            require(messages.LINK_INFO not in found, "a group is of two kinds")
            members = self._listings.get(address) or self._members(
                Fields(found[messages.SYMBOL_TABLE] or b"")
            )
            if len(members) >= _LARGE_GROUP:
                self._listings[address] = members
            return Checked(members)
        if messages.DATASPACE in found and messages.DATATYPE in found:
            return Checked(is_chunked=self._check_dataset(found))
        if type := found.get(messages.DATATYPE):
            messages.datatype(type)
        return Checked()

    def check_global_heaps(self) -> None:
        """Before reading a string of variable length. Not all attributes show here which heap they use."""
        for start in () if self._has_sound_heaps else range(0, self.end, _SCAN_BYTES):
            block, position = self._bytes_at(start, _SCAN_BYTES + len(_GLOBAL_HEAP) - 1), -1
            while (position := block.find(_GLOBAL_HEAP, position + 1)) >= 0:
                self._check_global_heap(start + position)
        self._has_sound_heaps = True

    def _bytes_at(self, address: int, size: int) -> bytes:
        self._file.seek(self.base + address)
        return self._file.read(size)

    def _require_inside(self, address: int, size: int) -> None:
        if not self.start <= address <= self.end - size:
            raise ValueError("an address or a size points outside the file")

    def _read(self, address: int, size: int) -> bytes:
        self._require_inside(address, size)
        return self._bytes_at(address, size)

    def _messages(self, address: int) -> Iterator[tuple[int, int, bytes]]:
        """The kind, flags and bytes of each message of an object's header."""
        start = self._read(address, 16)
        if is_new := start.startswith(b"OHDR\2"):
            fields = Fields(self._bytes_at(address, 34), 6 + (start[5] & 32) // 2 + (start[5] & 16) // 4)
            size = fields.number(1 << (start[5] & 3))
            blocks, prefix = (
                [(address + fields.position, size)],
                struct.Struct("<BHB" + "xx" * (start[5] >> 2 & 1)),
            )
        else:
            require(start[0] == 1, "an object's header is of an unknown kind")
            blocks, prefix = [(address + 16, int.from_bytes(start[8:12], "little"))], _MESSAGE
        room = self.end
        for block_address, size in blocks:
            block, position, room = self._read(block_address, size), 0, room - size
            require(room >= 0 and len(blocks) < 1 << 16, "an object's header has no end")
            while position + prefix.size <= size:
                kind, length, flags = prefix.unpack_from(block, position)
                position += prefix.size + length
                require(position <= size and kind <= messages.LAST_KIND, "an object's header is garbled")
                message = block[position - length : position]
                if kind != messages.CONTINUATION:
                    yield kind, flags, message
                    continue
                more, length = Fields(message).numbers(self._address, self._length)
                require(length >= 8, "an object's header is garbled")
                blocks.append((more + 4, length - 8) if is_new else (more, length))  # signature, checksum

    def _shared(self, kind: int, pointer: bytes) -> bytes | None:
        """The content of a shared message, or None if it lies in the file's heap of those."""
        fields = Fields(pointer)
        version, place = fields.numbers(1, 1)
        if (version, place) == (3, 1) and self._has_shared_messages:
            return None
        require(kind == messages.DATATYPE and version in (1, 2, 3), "a message is shared in an unknown way")
        require(version < 3 or place == 2, "a message is shared in an unknown way")
        fields.take(6 + self._length if version == 1 else 0)
        for found, flags, message in self._messages(fields.number(self._address)):
            if found == kind and not flags & _SHARED:
                return message
        raise ValueError("a shared type is missing")

    def _check_attribute(self, fields: Fields) -> None:
        version, flags, *sizes = fields.numbers(1, 1, 2, 2, 2)
        require(version in (1, 2, 3), "an attribute is of an unknown kind")
        fields.take(version == 3)
        name, *parts = (fields.padded(size, 8 if version == 1 else 1) for size in sizes)
        require(name and name.find(0) == len(name) - 1, "an attribute's name is garbled")
        type, space = (
            self._shared(kind, part) if version > 1 and flags & flag else part
            for kind, flag, part in zip((messages.DATATYPE, messages.DATASPACE), (1, 2), parts, strict=True)
        )
        if type is not None and space is not None:
            size, is_variable = messages.datatype(type)
            values = fields.take(size * messages.dataspace(space, self._length)[1])
            for start in range(0, len(values), size) if is_variable else ():
                require(Fields(values, start).number(4) < self.end, "a string is longer than the file")

    def _check_dataset(self, found: dict[int, bytes | None]) -> bool:
        """Returns whether its values lie in chunks."""
        layout = messages.layout(found.get(messages.LAYOUT) or b"", *self.sizes)
        if layout.kind == messages.VIRTUAL or messages.EXTERNAL_FILES in found:
            raise DataError("its values lie in another file, which is not read. Copy them into this one")
        is_chunked = layout.kind == messages.CHUNKED
        require(all(layout.chunk) and is_chunked == (len(layout.chunk) > 1), "a chunk has no shape")
        if is_chunked and layout.address is not None and layout.address != self._undefined:
            filters = found.get(messages.FILTERS, bytes(2))
            self._check_chunks(layout.address, layout.chunk, is_filtered=filters is None or any(filters[1:2]))
        type, space = found[messages.DATATYPE], found[messages.DATASPACE]
        if type is None or space is None:
            return is_chunked
        size, (rank, count) = messages.datatype(type).size, messages.dataspace(space, self._length)
        for kind in (messages.OLD_FILL, messages.FILL):
            if (fill := found.get(kind)) is not None:
                require(messages.fill_size(kind, fill) in (0, size), "a fill value is not of its type")
        require(
            layout.chunk[rank:] == (size,) * is_chunked, "a dataset's chunks do not fit its shape or type"
        )
        require(layout.size in (None, count * size), "a dataset's size does not fit its shape and type")
        if layout.kind == messages.CONTIGUOUS and count:
            if layout.address == self._undefined:
                raise never_written()
            self._require_inside(layout.address or 0, count * size)
        return is_chunked

    def _check_chunks(self, tree: int, chunk: tuple[int, ...], is_filtered: bool) -> None:
        for level, keys, children in self._tree(tree, _CHUNK_TREE, 8 + 8 * len(chunk)):
            for key, address in () if level else zip(keys, children, strict=False):
                self._require_inside(address, size := int.from_bytes(key[:4], "little"))
                # Without filters the library reports the full size, whatever it then reads.
                require(is_filtered or size == math.prod(chunk), "a packed chunk has lost its filters")

    def _tree(self, root: int, kind: int, key_size: int) -> Iterator[tuple[int, list[bytes], list[int]]]:
        """The level, keys and children of each node of a version 1 B-tree. Keys flank each child."""
        nodes, seen = [root], {root}
        head, step = 8 + 2 * self._address, key_size + self._address
        for level in range(self._read(root, 6)[5], -1, -1):
            row, nodes = [self._undefined, *nodes, self._undefined], []
            for left, node, right in zip(row, row[1:], row[2:], strict=False):
                fields = Fields(self._read(node, head))
                require(fields.take(6) == b"TREE" + bytes([kind, level]), "a tree's node is garbled")
                count, *sides = fields.numbers(2, self._address, self._address)
                require(sides == [left, right] and (count or node == root), "a tree's nodes do not join up")
                body = self._read(node + head, count * step + key_size)
                starts = range(0, len(body), step)
                children = [int.from_bytes(body[i + key_size : i + step], "little") for i in starts[:-1]]
                expected = len(seen) + count
                seen.update(children)
                require(len(seen) == expected and (count or not level), "a tree is tangled")
                nodes += children
                yield level, [body[i : i + key_size] for i in starts], children

    def _members(self, symbol_table: Fields) -> dict[bytes, int]:
        tree, heap_address = symbol_table.numbers(self._address, self._address)
        heap = self._local_heap(heap_address)
        names: list[bytes] = []
        addresses, room = [], len(heap)
        for level, keys, children in self._tree(tree, _GROUP_TREE, self._length):
            offsets = [int.from_bytes(key, "little") for key in keys]
            require(all(heap.find(0, offset % 2**63) >= offset for offset in offsets), "a name is missing")
            for node, last in () if level else zip(children, offsets[1:], strict=True):
                head = self._read(node, 8)
                require(head.startswith(b"SNOD\1") and any(head[6:]), "a group's table is garbled")
                symbols = self._read(node + 8, int.from_bytes(head[6:], "little") * self._symbol.size)
                for offset, address, cache, target in self._symbol.iter_unpack(symbols):
                    end = heap.find(0, offset) if offset < len(heap) else -1
                    if (room := room - (end - offset)) < 0 or end <= offset or cache > 2:
                        raise ValueError("a group's table is garbled")
                    if cache == 2:
                        require(heap.find(0, target) > target, "a link has no target")
                    names.append(heap[offset:end])
                    addresses.append(SOFT_LINK if cache == 2 else address)
                require(heap.startswith(names[-1] + b"\0", last), "a group's table has lost a name")
        require(all(map(bytes.__lt__, names, names[1:])), "a group's names are out of order")
        return dict(zip(names, addresses, strict=True))

    def _local_heap(self, address: int) -> bytes:
        fields = Fields(self._read(address, 8 + 2 * self._length + self._address))
        require(fields.take(8).startswith(b"HEAP\0"), "a group's heap is garbled")
        size, free, start = fields.numbers(self._length, self._length, self._address)
        heap, seen = self._read(start, size), set()
        while free != _NO_FREE_BLOCK:
            require(free not in seen, "a heap's free space forms a loop")
            seen.add(free)
            free = Fields(heap, free).numbers(self._length, self._length)[0]
        return heap

    def _check_global_heap(self, address: int) -> None:
        head = 16  # of the heap and of each object in it
        heap = self._read(address, Fields(self._read(address, head), 8).number(self._length))
        fields, seen = Fields(heap, head), set()
        while fields.position + head <= len(heap):
            index, _, size, _ = fields.numbers(2, 6, self._length, 8 - self._length)
            require(index not in seen and (index or size >= head), "a heap of strings is garbled")
            seen.add(index)
            fields.padded(size if index else size - head, 8)  # Number 0 is the free space.


def never_written() -> DataError:
    return DataError(
        "it has a dataset whose values, or some of them, were never written. Did its writer finish? "
        "If zeros are meant, write them"
    )
