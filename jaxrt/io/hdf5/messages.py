"""The messages in an HDF5 object's header, by the HDF5 File Format Specification.

Each function takes a message's bytes, and raises ValueError if they contradict themselves.
"""

import math
from functools import lru_cache
from typing import NamedTuple

DATASPACE, LINK_INFO, DATATYPE, OLD_FILL, FILL, LINK, EXTERNAL_FILES, LAYOUT = range(1, 9)
FILTERS, ATTRIBUTE, CONTINUATION, SYMBOL_TABLE, LAST_KIND = 11, 12, 16, 17, 24
COMPACT, CONTIGUOUS, CHUNKED, VIRTUAL = range(4)
_INTEGER, _FLOAT, _TIME, _STRING, _BITS, _OPAQUE, _COMPOUND, _REFERENCE, _ENUM, _VARIABLE, _ARRAY = range(11)
_COMPLEX = 11
_MOST_AXES = 32
_MOST_NESTING = 16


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

    def skip_name(self, multiple: int) -> None:
        end = self.data.find(0, self.position)
        require(end >= 0, "a name has no end")
        self.padded(end + 1 - self.position, multiple)


class Type(NamedTuple):
    size: int
    is_variable: bool  # then a value is a length and a place in a global heap


@lru_cache(maxsize=256)
def datatype(message: bytes) -> Type:
    return Type(_type_size(Fields(message), 0), message[0] & 15 == _VARIABLE)


def _type_size(fields: Fields, depth: int) -> int:
    first, bits, size = fields.numbers(1, 3, 4)
    version, kind, members = first >> 4, first & 15, bits & 0xFFFF
    require(1 <= version <= 5 and kind <= _COMPLEX and size and depth < _MOST_NESTING, "a type is unknown")
    name_multiple = 8 if version < 3 else 1
    if kind in (_INTEGER, _BITS):
        require(fields.numbers(2, 2) == [0, 8 * size] and size <= 16, "an integer type has unused bits")
    elif kind == _FLOAT:
        _check_float(fields, bits, size)
    elif kind == _TIME:
        fields.take(2)
    elif kind == _OPAQUE:
        fields.take(bits & 0xFF)
    elif kind == _COMPOUND:
        require(members, "a record type has no fields")
        for _ in range(members):
            fields.skip_name(name_multiple)
            offset, count = fields.number(4 if version < 3 else (size.bit_length() + 7) // 8), 1
            if version == 1:
                rank, _, *lengths = fields.numbers(1, 11, 4, 4, 4, 4)
                count = math.prod(lengths[:rank]) if rank <= 4 else 0
            require(offset < offset + count * _type_size(fields, depth + 1) <= size, "a field is misplaced")
    elif kind == _ENUM:
        require(
            members and fields.data[fields.position :][:1] in b"\x10\x20\x30\x40\x50", "an enum is unknown"
        )
        require(_type_size(fields, depth + 1) == size, "an enum has two sizes")
        for _ in range(members):
            fields.skip_name(name_multiple)
        fields.take(members * size)
    elif kind == _VARIABLE:
        require(bits & 15 <= 1 and size in (10, 12, 16), "a type of variable length is unknown")
        require(_type_size(fields, depth + 1) == 1 or bits & 15 == 0, "a string has no characters")
    elif kind == _ARRAY:
        rank = fields.padded(1, 4 if version < 3 else 1)[0]
        count = math.prod(fields.numbers(*[4] * rank))
        fields.take(4 * rank if version < 3 else 0)
        require(
            0 < rank <= _MOST_AXES and count * _type_size(fields, depth + 1) == size, "a type has two sizes"
        )
    elif kind == _COMPLEX:
        require(2 * _type_size(fields, depth + 1) == size, "a type has two sizes")
    return size


def _check_float(fields: Fields, bits: int, size: int) -> None:
    """The library converts from any layout of bits, so a damaged one would just give other numbers."""
    offset, precision, *layout = fields.numbers(2, 2, 1, 1, 1, 1, 4)
    exponent = layout[1]
    mantissa, is_extended = precision - 1 - exponent, precision == 80 and size in (10, 12, 16)
    require(
        (offset, bits >> 8, bits >> 4 & 7) == (0, precision - 1, 0 if is_extended else 2)
        and (precision == 8 * size <= 128 or is_extended)
        and 1 < exponent < 16
        and layout == [mantissa, exponent, 0, mantissa, 2 ** (exponent - 1) - 1],
        "a float type is not laid out as IEEE 754's are",
    )


@lru_cache(maxsize=256)
def dataspace(message: bytes, length_size: int) -> tuple[int, int]:
    """The rank, and the number of values."""
    fields = Fields(message)
    version, rank, flags, kind = fields.numbers(1, 1, 1, 1)
    is_known = version == 1 or (version == 2 and kind <= 2 and (kind == 1) == (rank > 0))
    require(is_known and rank <= _MOST_AXES, "a shape is of an unknown kind")
    fields.take(4 if version == 1 else 0)
    shape = fields.numbers(*[length_size] * rank)
    largest = fields.numbers(*[length_size] * rank) if flags & 1 else shape
    require(all(map(int.__le__, shape, largest)), "a shape is above its own maximum")
    require(math.prod(filter(None, shape)) < 2**56, "a shape is absurdly large")
    return rank, 0 if (version, kind) == (2, 2) else math.prod(shape)


@lru_cache(maxsize=256)
def fill_size(kind: int, message: bytes) -> int:
    """The bytes of the value that stands for what was never written, or 0 if there is none."""
    fields = Fields(message)
    if kind == FILL:
        version, flags = fields.numbers(1, 1)
        require(1 <= version <= 3, "a fill value is of an unknown kind")
        if not (flags & 32 if version == 3 else fields.take(2)[1]):
            return 0
    size = fields.number(4)
    return 0 if size == 2**32 - 1 else len(fields.take(size))


class Layout(NamedTuple):
    kind: int
    address: int | None = None  # of contiguous values, or of a version 1 tree of chunks
    size: int | None = None  # of compact or contiguous values
    chunk: tuple[int, ...] = ()  # its shape, and then the bytes of one value


def layout(message: bytes, address_size: int, length_size: int) -> Layout:
    fields = Fields(message, 1)
    version = fields.data[0] if message else 0
    require(1 <= version <= 5, "a dataset's layout is of an unknown kind")
    if version < 3:
        rank, kind, _ = fields.numbers(1, 1, 5)
        require(kind <= CHUNKED, "a dataset's layout is of an unknown kind")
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
    require(kind == VIRTUAL and version > 3, "a dataset's layout is of an unknown kind")
    return Layout(kind)
