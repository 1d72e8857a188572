"""Read records from Python: arrays, tuples, dicts, generators and data loaders, with any labels."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from ...errors import DataError, quoted
from ...graph import Tensor
from ..catalog import Arrays, Catalog, from_one_hot, is_label_name, label_array, label_rows
from ..inputs import Inputs, error_at, located
from ..selection import warn_if_sorted
from ..sources import Chunk, Source, Streamed
from .arrays import item_layouts, open_stacked


def open_object(data: Any, inputs: Inputs) -> Source:
    if isinstance(data, tuple | Mapping) or _is_array(data):
        with located("the data"):
            given, others = _by_input(data, inputs)
            values = list(map(_lazy_array, given, inputs.tensors))
        # By the time that a batch runs, a reader may have reused its buffer, or a map lost its file.
        copied = [position for position, value in enumerate(values) if type(value) is not np.ndarray]
        source = open_stacked(lambda _stack: values, inputs, "the data", copied)
        return replace(source, catalog=Catalog.of_arrays(source.count, others))
    if isinstance(data, set | frozenset | bytes | bytearray):
        raise DataError(f"the data is a {type(data).__name__} object; give a path, arrays, or a list of them")
    if isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        items = Items(lambda: data, inputs)
    elif callable(data):
        items = Items(partial(_called, data), inputs)
    else:
        raise DataError(
            f"the data is of type {type(data).__name__}; give a path, an array of records, "
            "a tuple or dict of such arrays, or an iterable of records"
        )
    count = _count_in_list(data, inputs) if isinstance(data, list) else None
    return Streamed(items.chunks, count, isinstance(data, list), Catalog(count, items=items))


class Items:
    """An iterable's records. Its labels are noted as they pass, since another pass may have another order."""

    def __init__(self, start: Callable[[], Iterable[Any]], inputs: Inputs) -> None:
        self._start, self._inputs = start, inputs
        self.labels: list[Any] = []  # for each record so far: its label, None, or why it is no label
        self.keeps_place = False  # whether `count_up_to` will be called
        self._begun: Iterator[Chunk | DataError] | None = None
        self._last: Iterator[Chunk | DataError] = iter(())

    def chunks(self) -> Generator[Chunk | DataError, None, None]:
        chunks, self._begun = self._begun or self._read(), None
        if self.keeps_place:
            self._last = chunks
        return (chunk for chunk in chunks)  # Closing this leaves the other open.

    def has_labels(self) -> bool:
        """It may read the first item, which the next pass then begins with."""
        if not self.labels:
            chunks = self._read()
            self._begun = chain(list(islice(chunks, 1)), chunks)
        return any(label is not None for label in self.labels)

    def count_up_to(self, most: int) -> int:
        """Go on where the last pass stopped. The records may never end."""
        while len(self.labels) < most and next(self._last, None) is not None:
            pass
        return len(self.labels)

    def _read(self) -> Generator[Chunk | DataError, None, None]:
        position, limit = 0, self._inputs.stop
        for index, item in enumerate(self._start()):
            place = f"the data, item {index}"
            try:
                chunks, others = _item_chunks(item, self._inputs)
            except DataError as error:
                chunks, others = [error], {}
            count = sum(1 if isinstance(chunk, DataError) else chunk[0] for chunk in chunks)
            self.labels[position : position + count] = _item_labels(others, count, place, self._inputs)
            if limit and position < limit <= position + count:
                warn_if_sorted(self.labels[:limit])
            position += count
            for chunk in chunks:
                yield error_at(place, chunk) if isinstance(chunk, DataError) else chunk


def _item_labels(others: Arrays, count: int, place: str, inputs: Inputs) -> list[Any]:
    """What is wrong with a label matters only once somebody asks for it."""
    if not any(map(is_label_name, others)):
        return [None] * count
    try:
        rows = from_one_hot(label_rows(label_array(others), count), inputs.outputs)
        if rows.dtype.kind not in ("biufU" if rows.ndim == 1 else "iu"):  # Others could be large to keep.
            raise DataError(f"its labels are {rows.dtype}{list(rows.shape)}, expected class numbers")
    except DataError as error:
        return [error_at(place, error)] * count
    return rows.tolist() if rows.ndim == 1 else list(rows)


def _item_chunks(item: Any, inputs: Inputs) -> tuple[list[Chunk | DataError], Arrays]:
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        key, item = item  # TFLite's representative_dataset may name a signature.
        if key not in inputs.signatures:
            known = ", ".join(map(quoted, inputs.signatures)) or "none"
            raise DataError(f"it is for signature {quoted(key)}, but the model has {known}")
        if not inputs.signatures[key]:
            inputs.warn_once(f"records for signature {quoted(key)} are left out: the model runs another")
            return [], {}
    if isinstance(item, list) and (len(inputs.tensors) != 1 or any(getattr(v, "shape", ()) for v in item)):
        item = tuple(item)
    values, others = _by_input(item, inputs)
    return _to_chunks(list(map(_as_array, values, inputs.tensors)), inputs), others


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


def _by_input(data: Any, inputs: Inputs) -> tuple[list[Any], Arrays]:
    """A value for each input, and the other values by key. One too many in a tuple is the label."""
    count = len(inputs.tensors)
    if isinstance(data, Mapping):
        keys = inputs.keys_in_order(list(data))
        return [data[key] for key in keys], {str(k): partial(data.get, k) for k in data if k not in keys}
    values = list(data) if isinstance(data, tuple) else [data]
    if len(values) == 2 and _holds_inputs(values[0], count) and not _holds_inputs(values[1], count):
        first = values[0] if isinstance(values[0], Mapping) else tuple(values[0])
        return _by_input(first, inputs)[0], {"labels": lambda: values[1]}
    if count and len(values) == count + 1 and not _is_another_record(values[-1], values[0]):
        return values[:-1], {"labels": lambda: values[-1]}
    if len(values) != count:
        raise DataError(
            f"got {len(values)} value(s), but {inputs.takes}. A tuple or dict holds a model's inputs, and "
            "then any class labels; a list holds records. Leave out other targets: `(x for x, y in loader)`"
        )
    return values, {}


def _holds_inputs(value: Any, count: int) -> bool:
    """As the x of (x, y) does for a model with several."""
    is_group = isinstance(value, tuple | list) and len(value) == count > 1
    return isinstance(value, Mapping) or (is_group and all(hasattr(each, "shape") for each in value))


def _is_another_record(value: Any, first: Any) -> bool:
    """To take it for a label would lose it in silence. Only tokens have labels of their own shape."""
    shape = getattr(value, "shape", ())
    is_alike = bool(shape) and shape == getattr(first, "shape", None)
    return is_alike and (len(shape) > 2 or "int" not in str(value.dtype))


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
