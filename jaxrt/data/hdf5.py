"""ONE's input HDF5: input i of record r is the dataset /value/{r}/{i}."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5s, h5t

from ..errors import DataError, printable, quoted
from ..graph import Tensor
from .inputs import Inputs, Record, located
from .raw import from_bytes
from .sources import Indexed, Read

# h5py reports a damaged file as any of these.
_DAMAGE = (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, MemoryError)
_MOST_SOFT_LINKS = 16


def open_hdf5(path: Path, inputs: Inputs) -> Indexed:
    with _open_records(path) as (value, is_raw), located(quoted(path)), _reading():
        count = value.get_num_objs()
        for index in {0, count - 1} if count else ():
            if not value.links.exists(b"%d" % index):
                raise _numbering_error(value)

    @contextmanager
    def open_reader() -> Iterator[Read]:
        with _open_records(path) as (value, _):
            yield _Reader(value, is_raw, inputs)

    return Indexed(count, open_reader, lambda index: f"{quoted(path)}, record {index}")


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

    def __init__(self, value: h5g.GroupID, is_raw: bool, inputs: Inputs) -> None:
        self._value, self._is_raw, self._inputs = value, is_raw, inputs
        self._names = [b"%d" % position for position in range(len(inputs.tensors))]
        # How each input was last stored, if its bytes needed no conversion: HDF5 type and shape.
        self._plain: list[tuple[h5t.TypeID, tuple[int, ...]] | None] = [None] * len(self._names)

    def __call__(self, index: int, slot: Record | None) -> Record:
        try:
            arrays, in_place = [], slot is not None
            for position, dataset in enumerate(self._datasets(index)):
                target = None if slot is None else slot[position]
                arrays.append(self._read(dataset, position, target))
                in_place = in_place and arrays[-1] is target
        except _DAMAGE as error:
            raise _damaged(error) from error
        return slot if in_place and slot is not None else tuple(arrays)

    def _datasets(self, index: int) -> list[Any]:
        record = self._numbered(self._value, b"%d" % index, "records")
        is_group = isinstance(record, h5g.GroupID)
        count = record.get_num_objs() if is_group else 1
        if count != len(self._names):
            raise DataError(f"it has {count} input(s), but {self._inputs.takes}")
        return [self._numbered(record, name, "inputs") for name in self._names] if is_group else [record]

    def _numbered(self, group: h5g.GroupID, name: bytes, noun: str) -> Any:
        try:
            return _child(group, name)
        except _DAMAGE:
            if group.links.exists(name):
                raise
            raise _numbering_error(group, noun) from None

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
        array, is_plain = self._convert(dataset, tensor)
        self._plain[position] = stored if is_plain else None
        return array

    def _convert(self, dataset: h5d.DatasetID, tensor: Tensor) -> tuple[np.ndarray, bool]:
        shape, dtype = dataset.shape, dataset.dtype
        if shape is None or dtype.kind not in "biufc":
            raise DataError(f"input {tensor.describe()} got a dataset that does not hold numbers")
        array = np.empty(shape, dtype)
        dataset.read(h5s.ALL, h5s.ALL, array)
        if self._is_raw and dtype == np.uint8:
            converted = from_bytes(array.reshape(-1), tensor, self._inputs)
        else:
            converted = self._inputs.convert_one(array, tensor)
        is_plain = np.may_share_memory(array, converted) and dataset.get_type() == h5t.py_create(dtype, True)
        return converted, is_plain and converted.nbytes == array.nbytes
