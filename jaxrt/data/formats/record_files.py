"""Read records that are files of their own, as lists, folders and CSVs name them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...errors import DataError, quoted
from ...graph import Tensor
from ...io.file_kinds import NPY_MAGIC, RECORDS, explain
from ...io.files import check_inputs
from ...io.reading import content_of
from ...io.snapshots import Watch
from ...io.text import decode_text
from ..buffers import THREADS
from ..catalog import Catalog
from ..inputs import IMAGE_OPTIONS, Inputs, Record, error_at
from ..selection import choose
from ..sources import Indexed, Read
from .images import is_image, read_image
from .numpy_files import parse_npy, read_npz
from .raw import from_bytes, from_joined_bytes
from .text_tensors import from_text

Row = tuple[str, tuple[str, ...]]
"""Where a record is named (ready to print; may be empty), and its files: one an input, or one for all."""

Result = TypeVar("Result")

_MOST_VALUE_BYTES, _SPARE_BYTES = 128, 1 << 20  # generous even for text with headings
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
# No real float tensor is made of just these bytes, and "0.5 " is as long as a float32.
_NUMERIC_TEXT = re.compile(rb"(?=.{8})[-+.,;\deE\s]+", re.DOTALL)
_NUMERIC_LINE = re.compile(r"(?m)^(?=.*\d)[-+.,;\deE \t]{3,}\r?$")


def open_file(path: Path, inputs: Inputs) -> Indexed:
    """A data set of one record."""
    return open_files([("", (os.fspath(path),))], inputs)


def open_image(path: Path, inputs: Inputs) -> Indexed:
    if not is_image(path.name):
        raise DataError(f"{quoted(path)}: it is neither a folder nor an image, as the format images needs")
    return open_file(path, inputs)


def open_files(
    rows: Sequence[Row],
    inputs: Inputs,
    catalog: Catalog | None = None,
    *,
    as_text: bool = False,
    bad: Mapping[int, str] = {},
) -> Indexed:
    """A file is .npy, .npz, an image or text if it says so; otherwise raw bytes, or text with `as_text`.

    `bad` says why some rows, by number, cannot be read.
    """
    check_inputs(path for _, paths in rows for path in paths)
    catalog = replace(catalog or Catalog(), count=len(rows), files=[paths for _, paths in rows])
    catalog = choose(catalog, inputs.options)
    numbers = range(len(rows))[: inputs.stop] if catalog.chosen is None else catalog.chosen.tolist()
    rows = [rows[number] for number in numbers]
    has_images = any(is_image(path) for _, paths in rows for path in paths)
    if not has_images:
        inputs.refuse_options(IMAGE_OPTIONS, "files that are not images")

    def read(index: int, _slot: Record | None) -> Record:
        if numbers[index] in bad:
            raise DataError(bad[numbers[index]])
        paths = rows[index][1]
        with watch.reading(paths):
            if len(paths) == 1 and (len(inputs.tensors) != 1 or paths[0].lower().endswith(".npz")):
                return _naming_file(paths[0], _read_joined, inputs)
            return tuple(
                _naming_file(path, _read_input, tensor, inputs, as_text)
                for path, tensor in zip(paths, inputs.tensors, strict=True)
            )

    watch = Watch(path for _, paths in rows for path in paths)
    open_reader = partial(_on_threads, read, len(rows)) if has_images else lambda _stack: read
    return Indexed(len(rows), open_reader, lambda index: rows[index][0], watch, catalog)


def _on_threads(read: Read, count: int, stack: ExitStack) -> Read:
    """Decoding an image takes longer than most models do, and Pillow lets threads share that work."""
    pool = ThreadPoolExecutor(THREADS, "jaxrt-decoder")
    stack.callback(pool.shutdown, cancel_futures=True)
    started: dict[int, Future[Record]] = {}

    def take(index: int, _slot: Record | None) -> Record:
        for coming in range(index, min(index + 2 * THREADS, count)):
            if coming not in started:
                started[coming] = pool.submit(read, coming, None)
        return started.pop(index).result()

    return take


def _naming_file(path: str, read: Callable[..., Result], *arguments: object) -> Result:
    try:
        return read(path, *arguments)
    except (DataError, OSError) as error:
        mixup = explain(path, RECORDS)  # Only a guess: raw values can begin like anything.
        raise error_at(quoted(path), DataError(f"{mixup} ({error})") if mixup else error) from error


def _content(path: str, tensors: Sequence[Tensor]) -> bytes:
    is_fixed = not any(-1 in tensor.signature for tensor in tensors)
    most_bytes = _SPARE_BYTES + _MOST_VALUE_BYTES * sum(tensor.size for tensor in tensors)
    return content_of(path, most_bytes if is_fixed else None)


def _read_joined(path: str, inputs: Inputs) -> Record:
    if path.lower().endswith(".npz"):
        return tuple(map(inputs.convert_one, read_npz(path, inputs), inputs.tensors))
    content = _content(path, inputs.tensors)
    if content.startswith(NPY_MAGIC) or is_image(path):
        raise DataError(f"it holds one input, but {inputs.takes}. Use a list file that names a file for each")
    return from_joined_bytes(np.frombuffer(content, np.uint8), inputs)


def _read_input(path: str, tensor: Tensor, inputs: Inputs, as_text: bool) -> np.ndarray:
    if is_image(path):
        return read_image(path, tensor, inputs)
    content = _content(path, [tensor])
    if content.startswith(NPY_MAGIC):
        return inputs.convert_one(parse_npy(content), tensor)
    if as_text or path.lower().endswith(TEXT_SUFFIXES) or _is_numeric_text(content, tensor):
        text = decode_text([content])
        may_be_raw = not as_text and len(content) == tensor.byte_size
        if text is not None and (not may_be_raw or text.isascii() or _NUMERIC_LINE.search(text)):
            return from_text(text, path, tensor, inputs)
        if as_text:
            raise DataError(
                "it is binary, but a CSV names text files of numbers. Name raw files in a list file"
            )
    return from_bytes(np.frombuffer(content, np.uint8), tensor, inputs)


def _is_numeric_text(content: bytes, tensor: Tensor) -> bool:
    return tensor.dtype.itemsize >= 4 and _NUMERIC_TEXT.fullmatch(content) is not None
