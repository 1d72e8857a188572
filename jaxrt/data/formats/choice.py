"""Tell which format the data has, and open it with that format's reader."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ...errors import DataError, quoted
from ...io.file_kinds import RECORDS, explain, kind_of
from ...io.reading import naming_mixups
from ...io.text import read_text
from ..inputs import IMAGE_OPTIONS, Inputs, located
from ..sources import Source
from . import READERS
from .armnn import looks_like_csv
from .items import open_object
from .random_data import open_random


def reader_for(data: Any, inputs: Inputs) -> tuple[Callable[[Inputs], Source], str]:
    """A function that opens the records, and what messages call them."""
    format = inputs.options.format
    if format == "random":
        if data is not None:
            raise DataError("--data-format random reads no data; leave out one of the two")
        inputs.refuse_options((*IMAGE_OPTIONS, "bind", "scale", "part", "sample"), "random data")
        return open_random, "the random data"
    if inputs.options.sample is None:
        inputs.refuse_options(["seed"], "data that is read in order, without --sample")
    if isinstance(data, str | os.PathLike):
        format, text = identify(path := Path(data), format)
        reader = resolve_name(f"{__package__}.{READERS[format].reader}")
        return partial(reader, path, text) if READERS[format].is_text else partial(reader, path), quoted(data)
    if data is None:
        raise DataError('there is no data. For a smoke test, pass DataOptions(format="random")')
    if format is not None:
        raise DataError(f"the format {format} is for a path, but the data is a {type(data).__name__}")
    inputs.refuse_options(IMAGE_OPTIONS, "arrays")
    return partial(open_object, data), "the data"


def identify(path: Path, named: str | None) -> tuple[str, str]:
    """The path's key in READERS, given any --data-format; and its text, if it is a text format."""
    with located(quoted(path)), naming_mixups(path, RECORDS):
        contents = kind_of(path).format
        if contents == "folder":
            if named and not READERS[named].in_folders:
                raise DataError(f"it is a folder, but the format {named} is for a file")
            return "folder", ""
        if named == "directory":
            raise DataError("it is not a folder, as the format directory needs")
        format = named or (_by_contents_or_suffix(contents, path) if path.is_file() else None)
        if format and not READERS[format].is_text:
            if not path.is_file():
                raise DataError(f"it is a pipe or a device, but the format {format} needs a regular file")
            if named == "hdf5" != contents and read_text(path):
                raise DataError("it is text, not HDF5. For a list of files, choose the format list")
            return format, ""
        if (text := read_text(path)) is None:
            if format or not path.is_file():
                raise DataError(
                    f"it is not text, as {'a list or CSV' if format else 'data from a pipe'} must be"
                )
            raise DataError(
                "it is none of HDF5, .npy, .npz, an image, a list file or a CSV. "
                "If it is one record's raw bytes, name it in a list file; if it is text, save it as UTF-8"
            )
        # A list that begins like a Git LFS pointer or a web page is one.
        if text.lstrip().startswith(("version ", "<")) and (mixup := explain(path, RECORDS)):
            raise DataError(mixup)
    return format or ("csv" if looks_like_csv(text) else "list"), text


def _by_contents_or_suffix(contents: str | None, path: Path) -> str | None:
    matches = [name for name, format in READERS.items() if contents in format.contents]
    matches += [name for name, format in READERS.items() if path.suffix.lower() in format.suffixes]
    return matches[0] if matches else None
