"""The one way in which an HDF5 file is read: each object is checked first, and nothing leads out of the file.

It uses h5py's low-level calls, since the high-level ones cost more than running a small model.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t

from ... import limits
from ...errors import DataError, UnsupportedError, printable
from ..files import PathLike
from ..reading import open_regular
from .chunks import read_chunked
from .structures import OUTWARD_LINK, SOFT_LINK, Checked, Listings, Structures

# h5py reports a damaged file as any of these.
_DAMAGE = (OSError, LookupError, ValueError, TypeError, RuntimeError, OverflowError, zlib.error)
FAILURES = (*_DAMAGE, MemoryError, UnsupportedError)
_MOST_SOFT_LINKS = 16


def explained(error: Exception) -> DataError:
    """For any of FAILURES."""
    if isinstance(error, UnsupportedError):  # a limit
        return DataError(str(error))
    if isinstance(error, MemoryError):
        return DataError("its values do not fit in this machine's memory")
    return DataError(
        f"it cannot be read as HDF5, and may be damaged, cut short or still being written "
        f"({printable(str(error))[:300]})"
    )


@contextmanager
def reading() -> Iterator[None]:
    """Around any use of a Node."""
    try:
        yield
    except FAILURES as error:
        raise explained(error) from error


@contextmanager
def open_root(path: PathLike, listings: Listings | None = None) -> Iterator["Node"]:
    """Whoever opens a file several times can keep `listings`, so that its large groups are checked once."""
    with ExitStack() as stack:
        raw = stack.enter_context(open_regular(path))
        with reading():
            structures = Structures(raw, {} if listings is None else listings)
            checked = structures.check(structures.root)
            root = Node(h5g.open(stack.enter_context(h5py.File(path, "r")).id, b"/"), checked, structures)
        yield root


class Node:
    """A group or a dataset that is safe to read."""

    def __init__(self, id: Any, checked: Checked, structures: Structures, root: "Node | None" = None) -> None:
        self.id, self.structures = id, structures
        self.is_group, self.is_dataset = isinstance(id, h5g.GroupID), isinstance(id, h5d.DatasetID)
        self._is_chunked, self._members, self._root = checked.is_chunked, checked.members, root
        self._passed: dict[
            bytes, Node
        ] = {}  # by soft links, which would otherwise check them again and again

    @cached_property
    def members(self) -> dict[bytes, int]:
        """By name, the address of each; below 0 for a link. What is no group has none."""
        if self._members is not None or not self.is_group:
            return self._members or {}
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
            if part not in found._passed:
                found._passed[part] = found.child(part, depth + 1)
            found = found._passed[part]
        return found.child(parts[-1], depth + 1) if parts else found

    def values(self) -> np.ndarray:
        """Of a dataset, as they are stored."""
        shape, dtype = (self.id.shape, self.id.dtype) if self.is_dataset else (None, None)
        if shape is None or dtype is None or dtype.hasobject or dtype.subdtype:
            raise DataError("it has something else where a dataset of plain values belongs")
        limits.require("tensor_bytes", math.prod(shape) * dtype.itemsize, "the size of a dataset")
        if self._is_chunked:
            return read_chunked(self.id, shape, dtype, self.structures.end)
        values = np.empty(shape, dtype)
        self.id.read(h5s.ALL, h5s.ALL, values)
        return values

    def read_into(self, target: np.ndarray, type: h5t.TypeID) -> None:
        """A dataset's values as `type`. The caller has found that their bytes just fill `target`."""
        if self._is_chunked:
            with np.errstate(over="ignore", invalid="ignore"):
                values = self.values().astype(type.dtype, copy=False)
            target[...] = values.reshape(-1).view(target.dtype).reshape(target.shape)
        else:
            self.id.read(h5s.ALL, h5s.ALL, target, type)

    def has_attribute(self, name: bytes) -> bool:
        return bool(h5a.exists(self.id, name))

    def attributes(self) -> dict[str, Any]:
        """Those that are one number or one string. A string is `bytes`."""
        names: list[bytes] = []
        h5a.iterate(self.id, names.append)
        found = {}
        for name in names:
            attribute = h5a.open(self.id, name)
            type, shape = attribute.get_type(), attribute.shape
            if (
                type.get_class() in (h5t.INTEGER, h5t.FLOAT, h5t.STRING)
                and shape is not None
                and math.prod(shape) == 1
            ):
                if type.get_class() == h5t.STRING and type.is_variable_str():
                    self.structures.check_global_heaps()
                value = np.empty(shape, attribute.dtype)
                attribute.read(value)
                found[name.decode(errors="replace")] = value.item()
        return found
