"""Describe a whole data set without reading its records: their number, their files and their labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..errors import DataError, quoted
from ..graph import Tensor

_SPLIT = "train|val|valid|validation|test|true|gt"
_LABEL_NAME = re.compile(
    rf"(?i)(?:(?:{_SPLIT})[ _-]?)?(?:label|class|target|category|y)(?:e?s)?"
    rf"(?:[ _-]?(?:ids?|idx|index|names?|{_SPLIT}))?"
)
_CLASS_NAMES = re.compile(r"(?i)classes|.*names")

Arrays = Mapping[str, Callable[[], Any]]
"""For each key of a file or a dict, a function that reads its array."""


class PassingLabels(Protocol):
    """The labels of an iterable, which come with its records. `formats/items.py` notes them."""

    labels: list[Any]
    keeps_place: bool

    def has_labels(self) -> bool: ...

    def count_up_to(self, most: int) -> int: ...


@dataclass(frozen=True)
class Catalog:
    """Its sequences have an entry for each record of the data set, chosen or not."""

    count: int | None = None
    files: Sequence[tuple[str, ...]] = ()
    labels: Callable[[], Any] | None = None  # reads the data's own: class numbers or names
    groups: Sequence[Any] = ()  # what a choice of records is spread over, if not `labels`
    folders: Sequence[str] = ()  # the names of the class folders, in the classes' order
    arrays: Arrays = field(default_factory=dict)  # those that feed no input
    items: PassingLabels | None = None
    is_cut: bool = False  # whether the reader stopped at the limit, so that there may be more records
    chosen: np.ndarray | None = None  # the numbers of the records in use, unless those are the first ones

    @classmethod
    def of_arrays(cls, count: int, arrays: Arrays) -> "Catalog":
        has_labels = any(map(is_label_name, arrays))
        return cls(count, labels=(lambda: label_array(arrays)) if has_labels else None, arrays=arrays)


def is_label_name(key: Any) -> bool:
    """Whether an array or a column of this name holds labels."""
    return _LABEL_NAME.fullmatch(str(key)) is not None


def label_array(arrays: Arrays) -> Any:
    keys = [key for key in arrays if is_label_name(key)] or list(arrays)
    keys = [key for key in keys if not _CLASS_NAMES.fullmatch(key)] or keys
    if not keys:
        raise DataError("there is no array of labels in it")
    if len(keys) > 1:
        raise DataError(
            f"the labels could be any of the arrays {', '.join(map(quoted, keys))}. "
            "Name one of the data's own with --labels KEY, or save it as .npy"
        )
    return arrays[keys[0]]()


def from_one_hot(labels: np.ndarray, outputs: Sequence[Tensor]) -> np.ndarray:
    """Rows with a single 1, as long as an output's vector of scores, become class numbers. Others stay."""
    vectors = [t.size for t in outputs if (t.type.is_float or t.is_quantized) and t.size in t.shape]
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.shape[1] not in vectors:
        return labels
    is_one_hot = ((labels == 1).sum(1) == 1).all() and np.count_nonzero(labels) == len(labels)
    return labels.argmax(1) if is_one_hot else labels


def label_rows(labels: Any, count: int) -> np.ndarray:
    """The labels that come with so many records, as [count] or [count, tokens]."""
    try:
        array = np.asarray(labels).copy()  # A loader may reuse its buffer.
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"its labels are no array ({error})") from error
    if count == 1 and array.shape[:1] != (1,):
        array = array[None]
    lengths = [length for length in array.shape[1:] if length != 1]
    if array.shape[:1] != (count,) or len(lengths) > 1:
        raise DataError(f"it has labels of shape {list(np.shape(labels))} for {count} record(s)")
    return array.reshape(count, *lengths)
