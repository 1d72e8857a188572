"""The class of each record."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..data.inputs import located
from ..data.numpy_files import NPY_MAGIC, parse_npy
from ..data.reading import naming_mixups
from ..data.text import text_of
from ..errors import DataError, quoted

_ADVICE = "Give a .npy file, or a text file with one class number a line."


def read_labels(labels: Any) -> np.ndarray:
    """From a path or a sequence, to int64 [records]."""
    is_path = isinstance(labels, str | os.PathLike)
    name = f"the labels {quoted(labels)}" if is_path else "the labels"
    try:
        array = _read(Path(labels), name) if is_path else np.asarray(labels)
    except (ValueError, EOFError, OverflowError) as error:
        raise DataError(f"cannot read {name} ({error}). {_ADVICE}") from error
    if array.ndim == 0 or array.size != len(array) or not array.size or array.dtype.kind not in "biuf":
        raise DataError(
            f"{name} are {array.dtype}{list(array.shape)}, expected one class number for each record"
        )
    array = array.reshape(-1)
    if len(wrong := np.flatnonzero(~((array >= 0) & (array < 2**31) & (array == np.floor(array))))):
        raise DataError(
            f"{name} give record {wrong[0]} the class {array[wrong[0]]:g}, expected a whole number from 0"
        )
    return array.astype(np.int64)


def check_count(labels: np.ndarray, records: int, *, may_exceed: bool) -> None:
    if len(labels) < records or (len(labels) > records and not may_exceed):
        found = f"at least {records}" if may_exceed else records
        raise DataError(f"there are {len(labels)} labels for {found} records; give one for each, in order")


def _read(path: Path, name: str) -> np.ndarray:
    with located(f"cannot read {name}"), open(path, "rb") as file:
        if file.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC):
            return parse_npy(file.read())
        with naming_mixups(path, "labels"):
            return _numbers(text_of(file))


def _numbers(text: str | None) -> np.ndarray:
    if text is None:
        raise DataError(f"the file is neither .npy nor text. {_ADVICE}")
    numbers = []
    for number, line in enumerate(text.rstrip().splitlines(), 1):
        try:
            numbers.append(float(line))  # as numpy.savetxt writes them; a fraction is refused later
        except ValueError:
            raise DataError(f"they have {quoted(line[:40])} on line {number}. {_ADVICE}") from None
    return np.array(numbers)
