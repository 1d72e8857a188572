"""ONE's input HDF5: input i of record r is the dataset /value/{r}/{i}."""

import mmap
import operator
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5d, h5g, h5l, h5o, h5s, h5t

from ..errors import DataError, printable, quoted
from ..graph import Tensor
from .hdf5_shortcut import Shortcut
from .inputs import Inputs, Record, located
from .raw import from_bytes
from .sources import Indexed, Read

# h5py reports a damaged file as any of these.
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)
_MOST_SOFT_LINKS = 16


def open_hdf5(path: Path, inputs: Inputs) -> Indexed:
    with _open_records(path) as (value, _), located(quoted(path)), _reading():
        count = value.get_num_objs()

    @contextmanager
    def open_reader() -> Iterator[Read]:
        with ExitStack() as stack:
            value, is_raw = stack.enter_context(_open_records(path))
            with located(quoted(path)), _reading():
                reader = _Reader(value, is_raw, inputs, _map(path, stack))
            yield reader

    return Indexed(count, open_reader, lambda index: f"{quoted(path)}, record {index}")


def _map(path: Path, stack: ExitStack) -> mmap.mmap | None:
    try:
        with open(path, "rb") as file:
            return stack.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:  # Some file systems cannot map.
        return None


def _record_addresses(value: h5g.GroupID) -> "array[int]":
    """Where each record is in the file (0 for a link). One walk also finds a gap before any work is done."""
    count = value.get_num_objs()
    addresses = array("Q", bytes(8 * count))

    def note(name: bytes, link: h5l.LinkInfo) -> bool | None:
        index = int(name) if name.isdigit() else count
        if index >= count or name != b"%d" % index:
            return True
        addresses[index] = link.u if link.type == h5l.TYPE_HARD else 0
        return None

    if count and value.links.iterate(note, info=True, order=h5.ITER_NATIVE)[0]:
        raise _numbering_error(value)
    return addresses


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise _damaged(error) from error


def _damaged(error: Exception) -> DataError:
    return DataError(f"it cannot be read as HDF5, and may be damaged or cut short ({printable(str(error))})")


@contextmanager
def _open_records(path: Path) -> Iterator[tuple[h5g.GroupID, bool]]:
    with located(quoted(path)), _reading():
        file = h5py.File(path, "r")
    with file:
        with located(quoted(path)), _reading():
            root = file["/"].id
            value = _child(root, b"value") if root.links.exists(b"value") else None
            if not isinstance(value, h5g.GroupID):
                raise DataError(
                    "it has no group /value. Input i of record r belongs at /value/{r}/{i}; in Python, "
                    "a dataset of stacked records can be passed as it is: `h5py.File(path)[name]`"
                )
            is_raw = "rawData" in h5py.Group(value).attrs
        yield value, is_raw


def _child(group: h5g.GroupID, name: bytes, depth: int = 0) -> Any:
    """Open an object without ever following a link into another file."""
    kind = group.links.get_info(name).type
    if kind == h5l.TYPE_HARD:
        return h5o.open(group, name)
    if kind != h5l.TYPE_SOFT:
        raise DataError("it links to another file, which is not followed. Copy the values into this one")
    if depth == _MOST_SOFT_LINKS:
        raise DataError("its links form a loop")
    target = group.links.get_val(name)
    found = h5g.open(group, b"/") if target.startswith(b"/") else group
    for part in target.split(b"/"):
        if not isinstance(found, h5g.GroupID):
            raise KeyError(target)
        if part not in (b"", b"."):
            found = _child(found, part, depth + 1)
    return found


def _numbering_error(group: h5g.GroupID, noun: str = "records") -> DataError:
    names = {name.decode(errors="replace") for name in group}
    wanted = {str(index) for index in range(len(names))}
    missing = min(map(int, wanted - names), default=0)
    stray = min(names - wanted, key=lambda name: (len(name), name), default="")
    if stray.startswith("run_"):
        return DataError("it holds recorded ranges, not input records")
    return DataError(
        f"the {len(names)} {noun} must be numbered from 0 with no gap and no leading zero, "
        f"but {missing} is missing and there is {quoted(stray)}. Renumber them"
    )


class _Reader:
    """Uses h5py's low-level calls: its high-level ones cost more than running a small model."""

    def __init__(self, value: h5g.GroupID, is_raw: bool, inputs: Inputs, memory: mmap.mmap | None) -> None:
        self._value, self._is_raw, self._inputs = value, is_raw, inputs
        self._names = [b"%d" % position for position in range(len(inputs.tensors))]
        # How each input was last stored, if its bytes needed no conversion: HDF5 type and shape.
        self._plain: list[tuple[h5t.TypeID, tuple[int, ...]] | None] = [None] * len(self._names)
        self._addresses = _record_addresses(value)
        self._shortcut = None if memory is None else Shortcut(memory, self._names)

    def __call__(self, index: int, slot: Record | None) -> Record:
        shortcut, address = self._shortcut, self._addresses[index]
        if shortcut and slot and shortcut.read(address, slot):
            return slot
        try:
            datasets = self._datasets(index)
            arrays = tuple(self._read(d, i, slot[i] if slot else None) for i, d in enumerate(datasets))
            is_in_place = bool(slot) and all(map(operator.is_, arrays, slot or ()))
            if shortcut and is_in_place:
                shortcut.learn(address, (dataset.get_offset() for dataset in datasets))
            elif shortcut:
                shortcut.forget()
        except _DAMAGE as error:
            raise _damaged(error) from error
        return slot if slot and is_in_place else arrays

    def _datasets(self, index: int) -> list[Any]:
        name = b"%d" % index
        record = h5o.open(self._value, name) if self._addresses[index] else _child(self._value, name)
        is_group = isinstance(record, h5g.GroupID)
        count = record.get_num_objs() if is_group else 1
        if count != len(self._names):
            raise DataError(f"it has {count} input(s), but {self._inputs.takes}")
        try:
            return [_child(record, name) for name in self._names] if is_group else [record]
        except _DAMAGE:
            if all(map(record.links.exists, self._names)):
                raise
            raise _numbering_error(record, "inputs") from None

    def _read(self, dataset: Any, position: int, target: np.ndarray | None) -> np.ndarray:
        tensor = self._inputs.tensors[position]
        if not isinstance(dataset, h5d.DatasetID):
            raise DataError(f"input {tensor.describe()} is not a dataset")
        storage = dataset.get_create_plist()
        if storage.get_external_count() or storage.get_layout() == h5d.VIRTUAL:
            raise DataError("its values lie in another file, which is not read. Copy them into this one")
        stored = dataset.get_type(), dataset.shape
        if target is not None and stored == self._plain[position]:
            dataset.read(h5s.ALL, h5s.ALL, target, stored[0])
            return target
        values, is_plain = self._convert(dataset, tensor)
        self._plain[position] = stored if is_plain else None
        return values

    def _convert(self, dataset: h5d.DatasetID, tensor: Tensor) -> tuple[np.ndarray, bool]:
        shape, dtype = dataset.shape, dataset.dtype
        if shape is None or dtype.kind not in "biufc":
            raise DataError(f"input {tensor.describe()} got a dataset that does not hold numbers")
        values = np.empty(shape, dtype)
        dataset.read(h5s.ALL, h5s.ALL, values)
        if self._is_raw and dtype == np.uint8:
            converted = from_bytes(values.reshape(-1), tensor, self._inputs)
        else:
            converted = self._inputs.convert_one(values, tensor)
        is_plain = np.may_share_memory(values, converted) and dataset.get_type() == h5t.py_create(dtype, True)
        return converted, is_plain and converted.nbytes == values.nbytes
