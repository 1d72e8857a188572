"""Read records from Python: arrays, tuples, dicts, generators and data loaders."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import h5py
import numpy as np

from ...errors import DataError, quoted
from ...graph import Tensor
from ..inputs import Inputs, error_at, located
from ..shapes import Shape, split_records
from ..sources import Chunk, Sliced, Source, Streamed

Layout = tuple[int | None, Shape]
"""The records along an array's leading axis (None if it is one record), and the shape of each."""


def open_object(data: Any, inputs: Inputs) -> Source:
    if isinstance(data, tuple | Mapping) or _is_array(data):
        with located("the data"):
            values = [_lazy_array(value, tensor) for value, tensor in _by_input(data, inputs)]
        # By the time that a batch runs, a reader may have reused its buffer, or a map lost its file.
        copied = [position for position, value in enumerate(values) if type(value) is not np.ndarray]
        return open_stacked(lambda _stack: values, inputs, "the data", copied)
    if isinstance(data, list):
        return Streamed(lambda: _chunks(data, inputs), _count_in_list(data, inputs), repeatable=True)
    if isinstance(data, set | frozenset | bytes | bytearray):
        raise DataError(f"the data is a {type(data).__name__} object; give a path, arrays, or a list of them")
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        return Streamed(lambda: _chunks(data, inputs))
    if callable(data):
        return Streamed(lambda: _chunks(_called(data), inputs))
    raise DataError(
        f"the data is of type {type(data).__name__}; give a path, an array of records, "
        "a tuple or dict of such arrays, or an iterable of records"
    )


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


def _to_chunks(arrays: Sequence[np.ndarray], inputs: Inputs) -> list[Chunk | DataError]:
    """One chunk, unless some records of a loader's batch are bad."""
    count, layouts = item_layouts([array.shape for array in arrays], inputs)
    stacked = [array.reshape((count, *shape)) for array, (_, shape) in zip(arrays, layouts, strict=True)]

    def converted(start: int, stop: int) -> Chunk | DataError:
        try:
            return stop - start, tuple(map(inputs.convert, (x[start:stop] for x in stacked), inputs.tensors))
        except DataError as error:
            return error

    whole = converted(0, count)
    is_split = isinstance(whole, DataError) and inputs.skips_bad
    return [converted(row, row + 1) for row in range(count)] if is_split else [whole]


def _layouts(shapes: Sequence[Shape], inputs: Inputs) -> tuple[int, list[Layout]]:
    layouts = [split_records(shape, tensor) for shape, tensor in zip(shapes, inputs.tensors, strict=True)]
    counts = [1 if count is None else count for count, _ in layouts]
    if len(set(counts)) > 1:
        found = ", ".join(f"{n} for {t.describe()}" for n, t in zip(counts, inputs.tensors, strict=True))
        raise DataError(f"the inputs have different numbers of records: {found}")
    return counts[0] if counts else 1, layouts


def _chunks(items: Iterable[Any], inputs: Inputs) -> Generator[Chunk | DataError, None, None]:
    for index, item in enumerate(items):
        try:
            arrays = _item_arrays(item, inputs)
            chunks = [] if arrays is None else _to_chunks(arrays, inputs)
        except DataError as error:
            chunks = [error]
        for chunk in chunks:
            yield error_at(f"the data, item {index}", chunk) if isinstance(chunk, DataError) else chunk


def _called(function: Callable[[], Any]) -> Iterable[Any]:
    items = function()
    if isinstance(items, Mapping | tuple) or not isinstance(items, Iterable):
        raise DataError(
            f"the data is a function that returned a {type(items).__name__}; it must yield records"
        )
    return items


def _count_in_list(items: list[Any], inputs: Inputs) -> int | None:
    """The number of records, if it is cheap to tell: every item is a NumPy array for the one input."""
    if len(inputs.tensors) != 1 or not all(isinstance(item, np.ndarray) for item in items):
        return None
    try:
        counts = {shape: item_layouts([shape], inputs)[0] for shape in {item.shape for item in items}}
    except DataError:
        return None  # Reading will say which item it is.
    return sum(counts[item.shape] for item in items)


def _item_arrays(item: Any, inputs: Inputs) -> list[np.ndarray] | None:
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        key, item = item  # TFLite's representative_dataset may name a signature.
        if key not in inputs.signatures:
            known = ", ".join(map(quoted, inputs.signatures)) or "none"
            raise DataError(f"it is for signature {quoted(key)}, but the model has {known}")
        if not inputs.signatures[key]:
            inputs.warn_once(f"records for signature {quoted(key)} are left out: the model runs another")
            return None
    if isinstance(item, list) and (len(inputs.tensors) != 1 or any(getattr(v, "shape", ()) for v in item)):
        item = tuple(item)
    return [_as_array(value, tensor) for value, tensor in _by_input(item, inputs)]


def _by_input(data: Any, inputs: Inputs) -> Iterable[tuple[Any, Tensor]]:
    count = len(inputs.tensors)
    if isinstance(data, Mapping):
        values = [data[key] for key in inputs.keys_in_order(list(data))]
    else:
        values = list(data) if isinstance(data, tuple) else [data]
    if len(values) != count:
        advice = "A tuple or dict holds a model's inputs; a list holds records"
        if len(values) == count + 1:
            advice += ". If the last value is a label, leave it out: `(x for x, label in loader)`"
        raise DataError(f"got {len(values)} value(s), but {inputs.takes}. {advice}")
    return zip(values, inputs.tensors, strict=True)


def _is_array(value: Any) -> bool:
    is_ragged = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return hasattr(value, "__array__") and not is_ragged


def _lazy_array(value: Any, tensor: Tensor) -> Any:
    """Leave alone what may lie on disk or on a device (h5py, Zarr, JAX), to fetch a batch at a time."""
    is_sliceable = isinstance(getattr(value, "dtype", None), np.dtype) and np.ndim(value) > 0
    return value if is_sliceable and hasattr(value, "__getitem__") else _as_array(value, tensor)


def _as_array(value: Any, tensor: Tensor) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"input {tensor.describe()} got something that is no array ({error})") from error
    if array.dtype.kind in "OSU":
        raise DataError(f"input {tensor.describe()} got a {type(value).__name__} that does not hold numbers")
    if tensor.type.is_float and array.dtype.kind == "i" and isinstance(value, int | list | tuple):
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, int):  # Python's 1 is as good as 1.0; an array of integers may be pixels.
            return array.astype(np.float64)
    return array
