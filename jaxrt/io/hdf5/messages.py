"""Parse the messages of an HDF5 object's header, by the HDF5 File Format Specification.

Each function takes a message's bytes, and raises ValueError if they contradict themselves.
"""

import math
from functools import lru_cache
from typing import NamedTuple

DATASPACE, LINK_INFO, DATATYPE, LINK, EXTERNAL_FILES, LAYOUT = 1, 2, 3, 6, 7, 8
FILTERS, ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, LAST_KIND = 11, 12, 16, 17, 24
COMPACT, CONTIGUOUS, CHUNKED, VIRTUAL = range(4)
_VARIABLE_STRING = 0x0109  # a type's class, and the first of its bits


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


class Fields:
    """Reads the fields of a structure one after another."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError("a structure ends before its fields do")
        return self.data[start : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def numbers(self, *sizes: int) -> list[int]:
        return [self.number(size) for size in sizes]

    def padded(self, size: int, multiple: int) -> bytes:
        return self.take(size + -size % multiple)[:size]


@lru_cache(maxsize=256)
def dataspace(message: bytes, length_size: int) -> tuple[int, int]:
    """The rank, and the number of values."""
    fields = Fields(message)
    version, rank, flags, kind = fields.numbers(1, 1, 1, 1)
    fields.take(4 if version == 1 else 0)
    shape = fields.numbers(*[length_size] * rank)
    largest = fields.numbers(*[length_size] * rank) if flags & 1 else shape
    require(all(map(int.__le__, shape, largest)), "a shape is above its own maximum")
    require(math.prod(filter(None, shape)) < 2**56, "a shape is absurdly large")
    return rank, 0 if (version, kind) == (2, 2) else math.prod(shape)


def string_attribute(message: bytes, address_size: int) -> list[int] | None:
    """If it holds a string of variable length: that length, the heap's address and the index in the heap."""
    fields = Fields(message)
    version, _, *sizes = fields.numbers(1, 1, 2, 2, 2)
    fields.take(version == 3)
    _, type, _ = (fields.padded(size, 8 if version == 1 else 1) for size in sizes)
    is_string = int.from_bytes(type[:2], "little") & 0x0F0F == _VARIABLE_STRING
    require(not is_string or type[12:16] == b"\1\0\0\0", "a string's characters are not single bytes")
    return fields.numbers(4, address_size, 4) if is_string and fields.position < len(message) else None


class Layout(NamedTuple):
    kind: int
    address: int | None = None  # of contiguous values, or of a version 1 tree of chunks
    size: int | None = None  # of compact or contiguous values
    chunk: tuple[int, ...] = ()  # its shape, and then the bytes of one value


def layout(message: bytes, address_size: int, length_size: int) -> Layout:
    fields = Fields(message)
    version = fields.number(1)
    if version < 3:
        rank, kind, _ = fields.numbers(1, 1, 5)
        address = None if kind == COMPACT else fields.number(address_size)
        lengths = tuple(fields.numbers(*[4] * rank))
        size = len(fields.take(fields.number(4))) if kind == COMPACT else None
        return Layout(kind, address, size, lengths if kind == CHUNKED else ())
    kind = fields.number(1)
    if kind == COMPACT:
        return Layout(kind, size=len(fields.take(fields.number(2))))
    if kind == CONTIGUOUS:
        return Layout(kind, fields.number(address_size), fields.number(length_size))
    if kind == CHUNKED and version == 3:
        rank, address = fields.numbers(1, address_size)
        return Layout(kind, address, chunk=tuple(fields.numbers(*[4] * rank)))
    if kind == CHUNKED:
        _, rank, width = fields.numbers(1, 1, 1)
        return Layout(kind, chunk=tuple(fields.numbers(*[width] * rank)))
    return Layout(kind)
