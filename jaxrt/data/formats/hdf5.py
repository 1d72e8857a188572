"""Read ONE's input HDF5, where input i of record r is the dataset /value/{r}/{i}."""

import math
import operator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from h5py import h5t

from ...errors import DataError, quoted
from ...graph import Tensor
from ...io.file_kinds import RECORDS
from ...io.hdf5.guarded import Node, open_root, reading
from ...io.hdf5.structures import Listings
from ...io.reading import naming_mixups, open_regular
from ...io.text import excerpt
from ..catalog import Catalog
from ..inputs import IMAGE_OPTIONS, Inputs, Record, located
from ..shapes import record_shape
from ..sources import Indexed, Read, Source
from .hdf5_fast_path import FastPath
from .hdf5_stacked import hdf5_arrays, open_stacked_hdf5
from .raw import from_bytes, raw_type_and_shape

_OUTPUTS = "jaxrt_outputs_version"  # What `jaxrt run` writes can feed another model.
_RANGES = "it holds recorded ranges, not input records. Are the arguments swapped?"


def open_hdf5(path: Path, inputs: Inputs) -> Source:
    inputs.refuse_options(IMAGE_OPTIONS, "arrays")
    listings: Listings = {}

    def open_value(stack: ExitStack) -> Node | None:
        with located(quoted(path)), naming_mixups(path, RECORDS):
            root = stack.enter_context(open_root(path, listings))
            with reading():
                return _value_group(root)

    def open_reader(stack: ExitStack) -> Read:
        value = cast(Node, open_value(stack))
        with located(quoted(path)), reading():
            return _Reader(value, inputs, stack.enter_context(open_regular(path)).fileno())

    with ExitStack() as stack:
        if (value := open_value(stack)) is None:
            return open_stacked_hdf5(path, inputs)
        inputs.refuse_options(["bind"], "data that gives its inputs in order")
        count, catalog = len(value.members), None
    with suppress(DataError):  # What else the file holds is no reason to refuse its records.
        catalog = Catalog.of_arrays(count, hdf5_arrays(path))
    return Indexed(count, open_reader, lambda index: f"{quoted(path)}, record {index}", catalog=catalog)


def _value_group(root: Node) -> Node | None:
    """The group /value, if there is one."""
    if root.has_attribute(_OUTPUTS.encode()) and (version := root.attributes().get(_OUTPUTS)) != 1:
        raise DataError(
            f"it holds outputs of format version {version!r:.20}, and this jaxrt reads version 1. "
            "Upgrade jaxrt."
        )
    value = root.get(b"value")
    if value is None or not value.is_group:
        if b"jaxrt" in root.members:
            raise DataError(_RANGES)
        return None
    if value.members and b"0" not in value.members:
        raise _numbering_error(value)
    return value


def _record_addresses(value: Node) -> list[int]:
    """Where each record is in the file. This also finds a gap before any work is done."""
    members = value.members
    try:
        return [members[b"%d" % index] for index in range(len(members))]
    except KeyError:
        raise _numbering_error(value) from None


def _numbering_error(group: Node, noun: str = "records") -> DataError:
    names = {name.decode(errors="surrogateescape") for name in group.members}
    wanted = {str(index) for index in range(len(names))}
    missing = min(map(int, wanted - names), default=0)
    stray = min(names - wanted, key=lambda name: (len(name), name), default="")
    if stray.startswith("run_"):
        return DataError(_RANGES)
    return DataError(
        f"the {len(names)} {noun} must be numbered from 0 with no gap and no leading zero, "
        f"but {missing} is missing and there is {excerpt(stray)}. Renumber them"
    )


class _Reader:
    def __init__(self, value: Node, inputs: Inputs, descriptor: int) -> None:
        self._value, self._is_raw, self._inputs = value, value.has_attribute(b"rawData"), inputs
        self._names = [b"%d" % position for position in range(len(inputs.tensors))]
        # If an input last needed no conversion: its type and shape in the file, and in memory.
        self._plain: list[tuple[Any, ...] | None] = [None] * len(self._names)
        self._addresses, file = _record_addresses(value), value.structures
        self._fast_path = None
        if file.base == 0 and file.sizes == (8, 8):
            self._fast_path = FastPath(descriptor, self._names, file.start, file.end)

    def __call__(self, index: int, slot: Record | None) -> Record:
        fast_path, address = self._fast_path, self._addresses[index]
        if fast_path and slot and fast_path.read(address, slot):
            return slot
        with reading():
            datasets = self._datasets(index)
            arrays = tuple(self._read(d, i, slot[i] if slot else None) for i, d in enumerate(datasets))
            is_in_place = bool(slot) and all(map(operator.is_, arrays, slot or ()))
            if fast_path and is_in_place and address > 0:
                fast_path.learn(address, (dataset.id.get_offset() for dataset in datasets))
            elif fast_path:
                fast_path.forget()
        return slot if slot and is_in_place else arrays

    def fill(self, index: int, rows: Record) -> int:
        groups = (self._addresses[number] for number in range(index, index + len(rows[0])))
        return self._fast_path.read_many(groups, rows) if self._fast_path else 0

    def _datasets(self, index: int) -> list[Node]:
        record = self._value.child(b"%d" % index)
        count = len(record.members) if record.is_group else 1
        if count != len(self._names):
            raise DataError(f"it has {count} input(s), but {self._inputs.takes}")
        if not record.is_group:
            return [record]
        if not all(name in record.members for name in self._names):
            raise _numbering_error(record, "inputs")
        return [record.child(name) for name in self._names]

    def _read(self, dataset: Node, position: int, target: np.ndarray | None) -> np.ndarray:
        tensor = self._inputs.tensors[position]
        if not dataset.is_dataset:
            raise DataError(f"input {tensor.describe()} is not a dataset")
        stored = dataset.id.get_type(), dataset.id.shape
        if target is not None and (*stored, target.dtype, target.shape) == self._plain[position]:
            dataset.read_into(target, stored[0])
            return target
        values, is_plain = self._convert(dataset, tensor)
        self._plain[position] = (*stored, values.dtype, values.shape) if is_plain else None
        return values

    def _convert(self, dataset: Node, tensor: Tensor) -> tuple[np.ndarray, bool]:
        shape, dtype = dataset.id.shape, dataset.id.dtype
        if shape is None or dtype.kind not in "biufc":
            raise DataError(f"input {tensor.describe()} got a dataset that does not hold numbers")
        # A shape that does not fit is refused before anything of that size is made.
        if self._is_raw and dtype == np.uint8:
            raw_type_and_shape(math.prod(shape), tensor, self._inputs)
            values = dataset.values()
            converted = from_bytes(values.reshape(-1), tensor, self._inputs)
        else:
            record_shape(shape, tensor)
            values = dataset.values()
            converted = self._inputs.convert_one(values, tensor)
        is_same_type = dataset.id.get_type() == h5t.py_create(dtype, True)
        is_view = np.may_share_memory(values, converted) and converted.nbytes == values.nbytes
        return converted, is_same_type and is_view
