"""Read records that are stacked in an array for each input, in memory or in a file."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import h5py
import numpy as np

from ...errors import DataError
from ..inputs import Inputs, error_at, located
from ..shapes import Shape, split_records
from ..sources import Sliced

Layout = tuple[int | None, Shape]
"""The records along an array's leading axis (None if it is one record), and the shape of each."""


def files_behind(data: Any) -> list[str]:
    """The files of read-only memory maps and HDF5 datasets. A writable one is the caller's to change."""
    if isinstance(data, h5py.HLObject):
        return [data.file.filename] if data.file.mode == "r" else []
    if isinstance(data, np.memmap):
        return [data.filename] if data.filename and data.mode in ("r", "c") else []
    values = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else ()
    return [path for value in values for path in files_behind(value)]


def open_stacked(
    open_values: Callable[[ExitStack], Sequence[Any]], inputs: Inputs, name: str, copied: Sequence[int] = ()
) -> Sliced:
    """The values are, for each input, something with a shape whose slices NumPy can read."""
    with located(name), ExitStack() as stack:
        count, layouts = _layouts([tuple(value.shape) for value in open_values(stack)], inputs)
    shapes = tuple(shape for _, shape in layouts)

    def read(values: Sequence[Any], start: int, stop: int) -> tuple[np.ndarray, ...]:
        with located(name):
            parts = slice_records(values, layouts, start, stop)
            parts = [part.copy() if position in copied else part for position, part in enumerate(parts)]
        try:
            return tuple(map(inputs.convert, parts, inputs.tensors))
        except DataError as error:
            for index in range(stop - start):  # Find the record to blame.
                with located(f"{name}, record {start + index}"):
                    for part, tensor in zip(parts, inputs.tensors, strict=True):
                        inputs.convert(part[index : index + 1], tensor)
            raise error_at(name, error) from error

    return Sliced(count, shapes, lambda stack: partial(read, open_values(stack)))


def slice_records(
    values: Sequence[Any], layouts: Sequence[Layout], start: int, stop: int
) -> list[np.ndarray]:
    return [
        np.asarray(value if count is None else value[start:stop]).reshape((stop - start, *shape))
        for value, (count, shape) in zip(values, layouts, strict=True)
    ]


def item_layouts(shapes: Sequence[Shape], inputs: Inputs) -> tuple[int, list[Layout]]:
    """The records in one item of an iterable: usually one, but a loader's batch has several."""
    pairs = list(zip(shapes, inputs.tensors, strict=True))
    if all(tensor.accepts_shape(shape) for shape, tensor in pairs):
        # An input that cannot be a batch of several settles that the others are not, either.
        is_single = any(shape[:1] == (1,) or tensor.signature[:1] != (-1,) for shape, tensor in pairs)
        # A lone unknown axis is a length, as of a waveform.
        if is_single or all(len(shape) == 1 for shape in shapes):
            return 1, [(None, shape) for shape in shapes]
    return _layouts(shapes, inputs)


def _layouts(shapes: Sequence[Shape], inputs: Inputs) -> tuple[int, list[Layout]]:
    layouts = [split_records(shape, tensor) for shape, tensor in zip(shapes, inputs.tensors, strict=True)]
    counts = [1 if count is None else count for count, _ in layouts]
    if len(set(counts)) > 1:
        found = ", ".join(f"{n} for {t.describe()}" for n, t in zip(counts, inputs.tensors, strict=True))
        raise DataError(f"the inputs have different numbers of records: {found}")
    return counts[0] if counts else 1, layouts
