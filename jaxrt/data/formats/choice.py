"""Tell which form the data has, and open it."""

import os
from pathlib import Path
from typing import Any

import h5py

from ...circle.reader import dialect_of
from ...errors import DataError, quoted
from ...io import file_kinds as mixups
from ...io.reading import naming_mixups
from ...io.text import begins_as_text, read_text
from ..inputs import IMAGE_OPTIONS, Inputs, located
from ..sources import Source
from .armnn import looks_like_csv, open_csv
from .arrays import open_object
from .folders import open_folder
from .hdf5 import open_hdf5
from .images import is_image
from .lists import open_list
from .numpy_files import NPY_MAGIC, ZIP_MAGIC, open_numpy
from .random_data import open_random
from .record_files import open_files

_FOLDER_FORMATS = ("directory", "numpy", "images")
_BY_SUFFIX = {".h5": "hdf5", ".hdf5": "hdf5", ".npy": "numpy", ".npz": "numpy", ".bin": "raw", ".raw": "raw"}
_HEAD_BYTES = 4096


def open_source(data: Any, inputs: Inputs) -> tuple[Source, str]:
    """The records, and what messages call them."""
    format = inputs.options.format
    if format == "random":
        if data is not None:
            raise DataError("--data-format random reads no data; leave out one of the two")
        inputs.refuse_options((*IMAGE_OPTIONS, "bind", "scale"), "random data")
        return open_random(inputs), "the random data"
    inputs.refuse_options(["seed"], "data that is not random, which is read in order")
    if isinstance(data, str | os.PathLike):
        return _open_path(Path(data), inputs), quoted(data)
    if data is None:
        raise DataError('there is no data. For a smoke test, pass DataOptions(format="random")')
    if format is not None:
        raise DataError(f"the format {format} is for a path, but the data is a {type(data).__name__}")
    inputs.refuse_options(IMAGE_OPTIONS, "arrays")
    return open_object(data, inputs), "the data"


def identify(path: Path, format: str | None) -> tuple[str, str]:
    """The form (a format, `folder` or `raw`), and the text of a list or CSV, which a pipe gives only once."""
    with located(quoted(path)), naming_mixups(path, mixups.RECORDS):
        path.stat()
        if path.is_dir():
            if format not in (None, *_FOLDER_FORMATS):
                raise DataError(f"it is a folder, but the format {format} is for a file")
            return "folder", ""
        if format == "directory":
            raise DataError("it is not a folder, as the format directory needs")
        if format == "hdf5" and path.is_file() and _is_text(path):
            raise DataError("it is text, not HDF5. For a list of files, choose the format list")
        format = format or (_binary_format(path) if path.is_file() else None)
        if format not in (None, "list", "csv"):
            if not path.is_file():
                raise DataError(f"it is a pipe or a device, but the format {format} needs a regular file")
            return format or "", ""
        text = read_text(path)
        if text is None:
            raise DataError(f"it is not text, as {'a list or CSV' if format else 'data from a pipe'} must be")
        if mixup := _text_mixup(path, text):
            raise DataError(mixup)
    return format or ("csv" if looks_like_csv(text) else "list"), text


def _text_mixup(path: Path, text: str) -> str | None:
    """A list that begins like a Git LFS pointer or a web page is one."""
    return mixups.explain(path, mixups.RECORDS) if text.lstrip().startswith(("version ", "<")) else None


def _is_text(path: Path) -> bool:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and begins_as_text(head) and not h5py.is_hdf5(path)


def _binary_format(path: Path) -> str | None:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith((NPY_MAGIC, *ZIP_MAGIC)):
        return "numpy"
    if h5py.is_hdf5(path):
        return "hdf5"
    if dialect_of(head) and path.suffix.lower() not in _BY_SUFFIX:
        raise DataError("it is a model, not input records")
    format = "images" if is_image(path.name) else _BY_SUFFIX.get(path.suffix.lower())
    if format is None and not begins_as_text(head):
        raise DataError(
            "it is none of HDF5, .npy, .npz, an image, a list file or a CSV. "
            "If it is one record's raw bytes, name it in a list file; if it is text, save it as UTF-8"
        )
    return format


def _open_path(path: Path, inputs: Inputs) -> Source:
    form, text = identify(path, inputs.options.format)
    if form in ("hdf5", "numpy"):
        inputs.refuse_options(IMAGE_OPTIONS, "arrays")
    if form == "list":
        inputs.refuse_options(["bind"], "data that gives its inputs in order")
    match form:
        case "folder":
            return open_folder(path, inputs.options.format, inputs)
        case "hdf5":
            return open_hdf5(path, inputs)
        case "numpy":
            return open_numpy(path, inputs)
        case "csv":
            return open_csv(path, text, inputs)
        case "list":
            return open_list(path, text, inputs)
    if form == "images" and not is_image(path.name):
        raise DataError(f"{quoted(path)}: it is neither a folder nor an image, as the format images needs")
    return open_files([("", (os.fspath(path),))], inputs)
