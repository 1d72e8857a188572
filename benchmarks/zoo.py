"""The files of a zoo model's folder: model.circle, and its records in inputs.h5."""

from functools import cache
from pathlib import Path

import h5py
import numpy as np

SPEED_SET = ("resnet8", "kws", "vww", "selfie_segmentation", "mobilenet_hand", "resnet18", "minilm_l6")

Record = tuple[np.ndarray, ...]


@cache
def stored_records(folder: Path) -> list[Record]:
    with h5py.File(folder / "inputs.h5") as file:
        groups = [file[f"value/{record}"] for record in range(len(file["value"]))]
        return [tuple(group[str(i)][()] for i in range(len(group))) for group in groups]


@cache
def arrays(folder: Path, count: int) -> tuple[np.ndarray, ...]:
    """For each input, `count` records along the leading axis: copies of the stored ones, in turn."""
    columns = zip(*stored_records(folder), strict=True)
    return tuple(np.concatenate([column[r % len(column)] for r in range(count)]) for column in columns)


def records(folder: Path, count: int) -> list[Record]:
    """The same memory as `arrays`, for a runtime that takes one record at a time."""
    return [tuple(array[r : r + 1] for array in arrays(folder, count)) for r in range(count)]


def write_inputs(folder: Path, count: int, path: Path) -> Path:
    """ONE's input HDF5, as plain h5py writes it."""
    stored = stored_records(folder)
    with h5py.File(path, "w") as file:
        value = file.create_group("value")
        for record in range(count):
            group = value.create_group(str(record))
            for position, array in enumerate(stored[record % len(stored)]):
                group[str(position)] = array
    return path
