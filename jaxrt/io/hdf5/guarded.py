"""Read HDF5 safely: each object is checked before it is opened, and no link leads out of the file.

It uses h5py's low-level calls, since the high-level ones cost more than running a small model.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from ... import limits
from ...errors import DataError
from ..files import PathLike
from ..reading import damage_as, open_regular
from .chunks import read_chunked
from .messages import require
from .structures import OUTWARD_LINK, SOFT_LINK, Checked, Listings, Structures

_MOST_SOFT_LINKS = 16

reading = partial(
    damage_as,
    "it cannot be read as HDF5, and may be damaged, cut short or still being written",
    (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError, zlib.error),
)
"""Goes around any use of a Node: h5py reports a damaged file as any of these."""


@contextmanager
def open_root(path: PathLike, listings: Listings | None = None) -> Iterator["Node"]:
    """Whoever opens a file several times can keep `listings`, so that its large groups are checked once."""
    with open_regular(path) as raw, ExitStack() as stack:
        with reading():
            structures = Structures(raw, {} if listings is None else listings)
            checked = structures.check(structures.root)
            root = Node(h5g.open(stack.enter_context(h5py.File(path, "r")).id, b"/"), checked, structures)
        yield root


@lru_cache(maxsize=256)
def _check_type(encoded: bytes) -> None:
    """The library converts from any layout of bits, so a damaged one would just give other numbers."""
    type = h5t.decode(encoded)
    kind, bits = type.get_class(), 8 * type.get_size()
    if kind == h5t.COMPOUND:
        for index in range(type.get_nmembers()):
            _check_type(type.get_member_type(index).encode())
    elif kind in (h5t.ENUM, h5t.ARRAY):
        _check_type(type.get_super().encode())
    elif kind == h5t.INTEGER:
        require((type.get_offset(), type.get_precision()) == (0, bits), "an integer type has unused bits")
    elif kind == h5t.FLOAT:
        precision, exponent = type.get_precision(), type.get_fields()[2]
        mantissa, is_extended = precision - 1 - exponent, precision == 80 and bits in (80, 96, 128)
        require(
            (precision == bits <= 128 or is_extended)
            and 1 < exponent < 16
            and type.get_fields() == (precision - 1, mantissa, exponent, 0, mantissa)
            and (type.get_offset(), type.get_ebias()) == (0, 2 ** (exponent - 1) - 1)
            and type.get_norm() == (h5t.NORM_NONE if is_extended else h5t.NORM_IMPLIED)
            and type.get_order() != h5t.ORDER_VAX,
            "a float type is not laid out as IEEE 754's are",
        )


class Node:
    """A group or a dataset that is safe to read."""

    def __init__(self, id: Any, checked: Checked, structures: Structures, root: "Node | None" = None) -> None:
        self.id, self.structures = id, structures
        self.is_group, self.is_dataset = isinstance(id, h5g.GroupID), isinstance(id, h5d.DatasetID)
        self._checked, self._root = checked, root
        self._on_the_way: dict[bytes, Node] = {}  # of soft links, which would check them again and again
        if self.is_dataset:
            _check_type(id.get_type().encode())

    @cached_property
    def members(self) -> dict[bytes, int]:
        """A group's members: the address of each by its name, or a negative number for a link."""
        if self._checked.members is not None or not self.is_group:
            return self._checked.members or {}
        found = {}

        def note(name: bytes, link: h5l.LinkInfo) -> None:
            is_soft = link.type == h5l.TYPE_SOFT
            found[name] = link.u if link.type == h5l.TYPE_HARD else SOFT_LINK if is_soft else OUTWARD_LINK

        self.id.links.iterate(note, info=True, order=h5py.h5.ITER_NATIVE)
        if len(found) != self.id.get_num_objs():
            raise ValueError("a group has two members of one name")
        return dict(sorted(found.items()))

    def get(self, name: bytes) -> "Node | None":
        return self.child(name) if name in self.members else None

    def child(self, name: bytes, depth: int = 0) -> "Node":
        address = self.members.get(name)
        if address is None or b"/" in name or name == b".":  # The library would take those for paths.
            raise ValueError(f"it lacks {name.decode(errors='replace')!r}")
        if address == OUTWARD_LINK:
            raise DataError("it links to another file, which is not followed. Copy the values into this one")
        if address != SOFT_LINK:
            checked = self.structures.check(address)
            return Node(h5o.open(self.id, name), checked, self.structures, self._root or self)
        if depth == _MOST_SOFT_LINKS:
            raise DataError("its links form a loop")
        target = self.id.links.get_val(name)
        found = self._root or self if target.startswith(b"/") else self
        parts = [part for part in target.split(b"/") if part not in (b"", b".")]
        for part in parts[:-1]:
            if part not in found._on_the_way:
                found._on_the_way[part] = found.child(part, depth + 1)
            found = found._on_the_way[part]
        return found.child(parts[-1], depth + 1) if parts else found

    def values(self) -> np.ndarray:
        """A dataset's values, as they are stored."""
        shape, dtype = (self.id.shape, self.id.dtype) if self.is_dataset else (None, None)
        if shape is None or dtype is None or dtype.hasobject or dtype.subdtype:
            raise DataError("it has something else where a dataset of plain values belongs")
        limits.require("tensor_bytes", math.prod(shape) * dtype.itemsize, "the size of a dataset")
        if self._checked.is_chunked:
            return read_chunked(self.id, shape, dtype, self.structures.end)
        if dtype.names:  # HDF5 1.14 widens a record type whose fields do not fit, and then reads past it.
            size = math.prod(shape) * self.id.get_type().get_size()
            require(size == self.id.get_storage_size(), "a record type does not fit its dataset")
        values = np.empty(shape, dtype)
        self.id.read(h5s.ALL, h5s.ALL, values)
        return values

    def read_into(self, target: np.ndarray, type: h5t.TypeID) -> None:
        """A dataset's values as `type`. The caller has found that their bytes just fill `target`."""
        if self._checked.is_chunked:
            with np.errstate(over="ignore", invalid="ignore"):
                values = self.values().astype(type.dtype, copy=False)
            target[...] = values.reshape(-1).view(target.dtype).reshape(target.shape)
        else:
            self.id.read(h5s.ALL, h5s.ALL, target, type)

    def has_attribute(self, name: bytes) -> bool:
        return bool(h5a.exists(self.id, name))

    def attributes(self) -> dict[str, Any]:
        """The attributes that are one number or one string. A string is `bytes`."""
        names: list[bytes] = []
        h5a.iterate(self.id, names.append)
        found, has_checked_strings = {}, False
        for name in names:
            attribute = h5a.open(self.id, name)
            type, shape = attribute.get_type(), attribute.shape
            is_single = shape is not None and math.prod(shape) == 1
            if is_single and type.get_class() in (h5t.INTEGER, h5t.FLOAT, h5t.STRING):
                _check_type(type.encode())
                if attribute.dtype.hasobject and not has_checked_strings:
                    self.structures.check_strings(self._checked.address)
                    has_checked_strings = True
                attribute.read(value := np.empty(shape, attribute.dtype))
                found[name.decode(errors="replace")] = value.item()
        return found
