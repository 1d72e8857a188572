"""Write HDF5 groups and float32 pairs as plain bytes, by the HDF5 File Format Specification.

The library takes some 200 us to make one dataset, which is more than a small model's inference. These are
the format's oldest structures: every release reads them, and they hold no checksums, so a piece can be
copied to another place in the file by adding to its addresses.
"""

import struct
from collections.abc import Mapping, Sequence

from ..file_kinds import HDF5_MAGIC

SUPERBLOCK_SIZE = 96
_UNDEFINED = 2**64 - 1
_NO_FREE_BLOCK = 1
_LEAF_K, _TREE_K = 4, 16  # the library's defaults; a node has room for twice as many
_ENTRY_SIZE = 40
_LEAF_SIZE = 8 + 2 * _LEAF_K * _ENTRY_SIZE
_TREE_SIZE = 32 + 2 * _TREE_K * 16
_DATASPACE, _DATATYPE, _FILL_VALUE, _LAYOUT, _SYMBOL_TABLE = 1, 3, 5, 8, 17


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _object_header(messages: Mapping[int, bytes]) -> bytes:
    """Version 1, with one link to it."""
    body = b"".join(
        struct.pack("<HH4x", kind, len(_padded(data))) + _padded(data) for kind, data in messages.items()
    )
    return struct.pack("<BxHII4x", 1, len(messages), 1, len(body)) + body


_PAIR = _object_header(
    {
        _DATASPACE: struct.pack("<BB6xQ", 1, 1, 2),  # rank 1, length 2
        _DATATYPE: struct.pack("<4BIHH4BI", 0x11, 0x20, 31, 0, 4, 0, 32, 23, 8, 0, 23, 127),  # IEEE_F32LE
        _FILL_VALUE: struct.pack("<4B", 2, 1, 2, 0),  # allocated early, no fill value
        _LAYOUT: struct.pack("<BBH2f", 3, 0, 8, 0, 0),  # compact: the values lie in the header
    }
)
PAIR_VALUES = len(_PAIR) - 12  # where the two values lie in a pair's header
_GROUP_START = _object_header({_SYMBOL_TABLE: bytes(16)})[:-16]


def superblock(root: int, end: int) -> bytes:
    """Version 0, with 8-byte addresses and lengths."""
    sizes = struct.pack("<5xBBxHH4x", 8, 8, _LEAF_K, _TREE_K)
    return HDF5_MAGIC + sizes + struct.pack("<6Q24x", 0, _UNDEFINED, end, _UNDEFINED, 0, root)


class Image:
    """A piece of a file that begins at address `base`. Its methods add an object and return its address."""

    def __init__(self, base: int = 0) -> None:
        self.base = base
        self.data = bytearray()
        self.addresses: list[int] = []  # which 8-byte words of `data` hold an address

    @property
    def end(self) -> int:
        return self.base + len(self.data)

    def pair(self) -> int:
        """A dataset of two zeros."""
        return self._add(_PAIR)

    def group(self, children: Mapping[str, int]) -> int:
        """A group that links each name to the object at an address."""
        heap, links = bytearray(8), []  # the heap begins with the empty name
        for name in sorted(children):
            links.append((len(heap), children[name]))
            heap += _padded(name.encode("ascii") + b"\0")
        heap_address = self._add(
            struct.pack("<4s4x3Q", b"HEAP", len(heap), _NO_FREE_BLOCK, self.end + 32) + heap, [3]
        )
        nodes = [self._leaf(links[i : i + 2 * _LEAF_K]) for i in range(0, len(links), 2 * _LEAF_K)]
        level = 0
        while level == 0 or len(nodes) > 1:
            nodes, level = self._tree_level(nodes, level), level + 1
        return self._add(_GROUP_START + struct.pack("<QQ", nodes[0][1], heap_address), [3, 4])

    def _add(self, data: bytes, address_words: Sequence[int] = ()) -> int:
        address, first_word = self.end, len(self.data) // 8
        self.addresses += [first_word + word for word in address_words]
        self.data += data
        return address

    def _leaf(self, links: list[tuple[int, int]]) -> tuple[int, int]:
        """Takes and returns what B-trees are made of: (heap offset of the last name, address)."""
        data = struct.pack("<4sBxH", b"SNOD", 1, len(links))
        data += b"".join([struct.pack("<QQ24x", *link) for link in links])
        return links[-1][0], self._add(data.ljust(_LEAF_SIZE, b"\0"), range(2, len(data) // 8, 5))

    def _tree_level(self, children: list[tuple[int, int]], level: int) -> list[tuple[int, int]]:
        nodes, key = [], 0
        starts = range(0, max(len(children), 1), 2 * _TREE_K)  # an empty group still has its root
        for start in starts:
            own = children[start : start + 2 * _TREE_K]
            left = _UNDEFINED if start == starts[0] else self.end - _TREE_SIZE
            right = _UNDEFINED if start == starts[-1] else self.end + _TREE_SIZE
            data = struct.pack("<4sxBH3Q", b"TREE", level, len(own), left, right, key)
            for key, address in own:
                data += struct.pack("<QQ", address, key)
            siblings = [word for word, address in ((1, left), (2, right)) if address != _UNDEFINED]
            words = [*siblings, *range(4, len(data) // 8, 2)]
            nodes.append((key, self._add(data.ljust(_TREE_SIZE, b"\0"), words)))
        return nodes
