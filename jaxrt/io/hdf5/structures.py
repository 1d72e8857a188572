"""Check the structures of an HDF5 file before the library gets to see them.

Most have no checksum, and the library trusts them: it spins on a heap whose free list is a loop, recurses
through a tree that holds itself, and reads past its buffers for a size that is wrong. So an object is checked
here just before the library opens it. What does have a checksum (the indexes of large new-style groups and of
new-style chunks, and shared messages) is left to the library, as are types, fill values and attributes, which
it decodes safely. Damage raises ValueError.
"""

import math
import os
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO, NamedTuple

from ...errors import DataError
from ..file_kinds import HDF5_MAGIC, hdf5_start
from . import messages
from .messages import Fields, require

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
    address: int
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
        if (base := hdf5_start(file)) is None:
            raise ValueError("it has no HDF5 signature")
        self.base = base
        fields = Fields(self._bytes_at(len(HDF5_MAGIC), 120))
        version = fields.number(1)
        require(version <= 3, f"its superblock has the unknown version {version}")
        fields.take(4 if version < 2 else 0)
        self._address, self._length = self.sizes = fields.number(1), fields.number(1)
        require(self._address in _CODES and self._length in _CODES, "its addresses have an unknown size")
        fields.take((9, 13, 1, 1)[version])
        self._undefined = 256**self._address - 1
        stored_base, extension, end, last = fields.numbers(*[self._address] * 4)
        self.end, self.start = end - stored_base, len(HDF5_MAGIC) + fields.position
        require(self.base + self.end <= size, f"it has {size:,} of its {self.base + self.end:,} bytes")
        require(version >= 2 or last == self._undefined, "it is one of several files of a set")
        self.root = last if version >= 2 else fields.numbers(self._length, self._address)[1]
        self._has_shared_messages = extension != self._undefined
        self._symbol = struct.Struct(f"<{_CODES[self._length]}{_CODES[self._address]}I4xI12x")
        if extension != self._undefined:
            self.check(extension)

    def check(self, address: int) -> Checked:
        """Check what the library reads to open an object, to list its members and to find its values."""
        found: dict[int, bytes | None] = {}
        for kind, flags, message in self._messages(address):
            require(kind in _REPEATABLE or kind not in found, "an object is described twice")
            found[kind] = self._shared(kind, message) if flags & _SHARED else message
        if messages.SYMBOL_TABLE in found:
            require(messages.LINK_INFO not in found, "a group is of two kinds")
            members = self._listings.get(address) or self._members(
                Fields(found[messages.SYMBOL_TABLE] or b"")
            )
            if len(members) >= _LARGE_GROUP:
                self._listings[address] = members
            return Checked(address, members)
        if messages.DATASPACE in found and messages.DATATYPE in found:
            return Checked(address, is_chunked=self._check_dataset(found))
        return Checked(address)

    def check_strings(self, address: int) -> None:
        """Check what the library needs to read an object's attributes that are strings of variable length."""
        heaps = self._global_heaps
        for kind, flags, message in self._messages(address):
            is_own = kind == messages.ATTRIBUTE and not flags & _SHARED
            if is_own and (place := messages.string_attribute(message, self._address)):
                length, heap, index = place
                require(not heap or heaps.get(heap, {}).get(index) == length, "a string is not in its heap")

    @cached_property
    def _global_heaps(self) -> dict[int, dict[int, int]]:
        """Found by a search of the file, since not all attributes lie in their object's header."""
        heaps = {}
        for start in range(0, self.end, _SCAN_BYTES):
            block, position = self._bytes_at(start, _SCAN_BYTES + len(_GLOBAL_HEAP) - 1), -1
            while (position := block.find(_GLOBAL_HEAP, position + 1)) >= 0:
                heaps[start + position] = self._global_heap(start + position)
        return heaps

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
        size, (rank, count) = int.from_bytes(type[4:8], "little"), messages.dataspace(space, self._length)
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

    def _global_heap(self, address: int) -> dict[int, int]:
        """The size of each object in it, by index."""
        head = 16  # of the heap and of each object in it
        heap = self._read(address, Fields(self._read(address, head), 8).number(self._length))
        fields, sizes = Fields(heap, head), {}
        while fields.position + head <= len(heap):
            index, _, size, _ = fields.numbers(2, 6, self._length, 8 - self._length)
            require(index not in sizes and (index or size >= head), "a heap of strings is garbled")
            sizes[index] = size
            fields.padded(size if index else size - head, 8)  # Number 0 is the free space.
        return sizes


def never_written() -> DataError:
    return DataError(
        "it has a dataset whose values, or some of them, were never written. Did its writer finish? "
        "If zeros are meant, write them"
    )
