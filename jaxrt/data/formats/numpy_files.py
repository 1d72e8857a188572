"""Read NumPy's .npy and .npz files a slice at a time. Nothing is ever unpickled.

`numpy.lib.format` parses the headers. `numpy.load` cannot read the values: it allocates whatever a header
claims and reads an .npz member whole, and its memory map ends in SIGBUS if the file gets shorter.
"""

import io
import math
import os
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ... import limits
from ...errors import DataError, printable, quoted
from ...io.file_kinds import RECORDS, ZIP_DAMAGE, ZIP_MAGIC
from ...io.files import PathLike, check_inputs
from ...io.reading import damage_as, naming_mixups, open_regular
from ...io.snapshots import Watch
from .. import buffers
from ..catalog import Arrays, Catalog, is_label_name, label_array, label_rows
from ..inputs import IMAGE_OPTIONS, Inputs, Record, located
from ..sources import Indexed, Read, Source
from .arrays import Layout, item_layouts, open_stacked, slice_records

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile unpacks the others without any bound
_LONGEST_HEADER = 1 << 16
_WINDOW_BYTES, _PIECE_BYTES = 1 << 28, 1 << 20
_MOST_AXES = 62  # NumPy has 64, and a record may get two more
_NUMBERS = "biufc"
_reading = partial(damage_as, "it cannot be read as NumPy data", (*ZIP_DAMAGE, zlib.error))


def open_numpy(path: PathLike, inputs: Inputs) -> Source:
    inputs.refuse_options(IMAGE_OPTIONS, "arrays")
    source = open_stacked(partial(_open_arrays, path, inputs), inputs, quoted(path))
    return replace(source, catalog=Catalog.of_arrays(source.count, npz_arrays(path, inputs)))


def open_numpy_files(paths: Sequence[str], inputs: Inputs) -> Indexed:
    """Each file holds one record or several, as a loader's batch does."""
    check_inputs(paths)
    starts, watch = [0], Watch(paths)
    for path in paths:
        if starts[-1] >= (inputs.stop or math.inf):
            break
        try:
            with located(quoted(path)), ExitStack() as stack:
                count = item_layouts([array.shape for array in _open_arrays(path, inputs, stack)], inputs)[0]
        except DataError:
            if not inputs.skips_bad:
                raise
            count = 1  # Reading it fails in the same way.
        starts.append(starts[-1] + count)

    def place(index: int) -> str:
        number = bisect_right(starts, index) - 1
        is_alone = starts[number + 1] - starts[number] == 1
        return quoted(paths[number]) + ("" if is_alone else f", record {index - starts[number]}")

    def open_reader(stack: ExitStack) -> Read:
        @lru_cache(1)  # A pass goes through the files in order.
        def opened(path: str) -> tuple[list[_StoredArray], list[Layout]]:
            stack.close()
            arrays = _open_arrays(path, inputs, stack)
            return arrays, item_layouts([array.shape for array in arrays], inputs)[1]

        def read(index: int, _slot: Record | None) -> Record:
            number = bisect_right(starts, index) - 1
            row = index - starts[number]
            with watch.reading([paths[number]]):
                parts = slice_records(*opened(paths[number]), row, row + 1)
            return tuple(part[0, ...] for part in map(inputs.convert, parts, inputs.tensors))

        return read

    def labels() -> list[Any] | None:
        if not any(map(is_label_name, npz_arrays(paths[0], inputs))):
            return None
        found = []
        for path, count in zip(paths, counts, strict=False):
            with located(quoted(path)):
                found += list(label_rows(label_array(npz_arrays(path, inputs)), count))
        return found

    counts = np.diff(starts).tolist()
    files = [(path,) for path, count in zip(paths, counts, strict=False) for _ in range(count)]
    catalog = Catalog(starts[-1], files, labels, is_cut=len(counts) < len(paths))
    return Indexed(starts[-1], open_reader, place, watch, catalog)


def parse_npy(content: bytes) -> np.ndarray:
    return np.asarray(_StoredArray(io.BytesIO(content), len(content)))


def read_npz(path: PathLike, inputs: Inputs) -> list[np.ndarray]:
    """An array for each input."""
    with ExitStack() as stack:
        return [np.asarray(array) for array in _open_arrays(path, inputs, stack)]


def npz_arrays(path: PathLike, inputs: Inputs | None = None) -> Arrays:
    """Those that feed none of the inputs. An .npy file has none."""

    def read(key: str) -> np.ndarray:
        with ExitStack() as stack:
            file = stack.enter_context(open_regular(path))
            (array,) = _open_members(file, stack, lambda _keys: [key], kinds="biufU")
            with _reading():
                limits.require("archive_bytes", math.prod(array.shape) * array.dtype.itemsize, "their size")
            return np.asarray(array)

    with open_regular(path) as file, _reading():
        names = zipfile.ZipFile(file).namelist() if file.peek(4).startswith(ZIP_MAGIC) else []
    keys = list(dict.fromkeys(name[:-4] for name in names if name.endswith(".npy")))
    fed = inputs.keys_in_order(keys) if inputs and keys else []
    return {key: partial(read, key) for key in keys if key not in fed}


def _open_arrays(path: PathLike, inputs: Inputs, stack: ExitStack) -> list["_StoredArray"]:
    with naming_mixups(path, RECORDS):
        file = stack.enter_context(open_regular(path))
        if file.peek(4).startswith(ZIP_MAGIC):
            return _open_members(file, stack, partial(_input_keys, inputs), verifies=inputs.skips_bad)
        if len(inputs.tensors) != 1:
            raise DataError(f"it holds one array, but {inputs.takes}. Use .npz, with an array for each")
        return [_StoredArray(file, os.fstat(file.fileno()).st_size, seeks=True)]


def _input_keys(inputs: Inputs, keys: list[str]) -> list[str]:
    if inputs.tensors and not keys:
        raise DataError("it is a zip archive with no .npy array in it; unpack it first")
    return inputs.keys_in_order(keys)


def _open_members(
    file: IO[bytes],
    stack: ExitStack,
    pick: Callable[[list[str]], list[str]],
    *,
    verifies: bool = False,
    kinds: str = _NUMBERS,
) -> list["_StoredArray"]:
    size = os.fstat(file.fileno()).st_size
    with _reading():
        archive = stack.enter_context(zipfile.ZipFile(file))
    members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
    chosen = [members[key] for key in pick(list(members))]
    for member in chosen:
        if member.compress_type not in _METHODS:
            raise DataError(
                f"{quoted(member.filename)} in it is packed with method {member.compress_type}, expected "
                "deflate. Save it with numpy.savez or numpy.savez_compressed"
            )
    with _reading():
        # Members are read a batch at a time, so their size alone is no reason to refuse them.
        limits.require_proportion(sum(member.file_size for member in chosen), size, "its unpacked size")
        # A checksum fails only at the end of its array, which would blame and skip just the last records.
        for member in chosen if verifies else ():
            with archive.open(member) as stream:
                while stream.read(1 << 20):
                    pass
        return [_StoredArray(stack.enter_context(archive.open(m)), m.file_size, kinds=kinds) for m in chosen]


@lru_cache(maxsize=64)  # Parsing a header takes longer than reading a small record, and they repeat.
def _parse_header(header: bytes, read: Callable[..., Any]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if b"\\" in header[4:]:  # No array of numbers has one, and Python would warn of what follows it.
        raise ValueError("its header is garbled")
    try:
        shape, is_fortran, dtype = read(io.BytesIO(header))
    except Exception as error:  # It is Python text, and Python's parser fails in any number of ways.
        raise ValueError(f"its header is garbled: {str(error)[:200]}") from None
    if len(shape) > _MOST_AXES or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError(f"its shape is {str(shape)[:200]}")
    return shape, is_fortran, dtype


class _StoredArray:
    """One .npy stream, of which `[start:stop]` reads just those rows."""

    def __init__(self, file: IO[bytes], size: int, *, seeks: bool = False, kinds: str = _NUMBERS) -> None:
        with _reading():
            if (version := npy.read_magic(file)) not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"its format has the unknown version {version[0]}.{version[1]}")
            is_first = version[0] == 1
            length = file.read(2 if is_first else 4)
            header = length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            self.shape, is_fortran, self.dtype = _parse_header(header, read)
        if self.dtype.hasobject:
            raise DataError(
                "it holds pickled Python objects, which are never loaded. Save plain arrays; "
                "records of different shapes can go in a folder, one file each"
            )
        if self.dtype.kind not in kinds:
            raise DataError(
                f"it holds values of type {printable(str(self.dtype))[:200]}, which are not numbers"
            )
        self._file, self._offset, self._seeks = file, file.tell(), seeks
        found, expected = size - self._offset, math.prod(self.shape) * self.dtype.itemsize
        if found != expected:
            cause = "it is cut short" if found < expected else "save one array a file, with one numpy.save"
            raise DataError(
                f"it has {found} bytes of values, but {list(self.shape)} needs {expected}: {cause}"
            )
        self._is_fortran = is_fortran and len(self.shape) > 1 and expected > 0
        self._window_bytes = _WINDOW_BYTES if seeks else expected  # Seeking in a zip member unpacks it anew.
        self._window = range(0), np.empty(0)
        if not expected:  # Otherwise the size of the file bounds the shape.
            with _reading():
                limits.require(
                    "count", math.prod(filter(None, self.shape)), "the product of its lengths but 0"
                )
        if self._is_fortran and not seeks:
            with _reading():
                limits.require("archive_bytes", expected, "the size of its array in Fortran order")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[0 : self.shape[0]] if self._is_fortran else self._read(0, self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not self._is_fortran:
            first = rows.start * math.prod(self.shape[1:])
            return self._read(first, (rows.stop - rows.start, *self.shape[1:]))
        if rows.start not in self._window[0] or rows.stop - 1 not in self._window[0]:
            self._window = self._fortran_window(rows)
        held, values = self._window
        return np.array(values[rows.start - held.start : rows.stop - held.start], order="C")

    def _fortran_window(self, rows: slice) -> tuple[range, np.ndarray]:
        """In Fortran order a record is spread over the whole file, so many are read in one go."""
        count, width = self.shape[0], math.prod(self.shape[1:])
        room = max(rows.stop - rows.start, self._window_bytes // (width * self.dtype.itemsize))
        if room >= count:
            return range(count), self._read(0, self.shape[::-1]).T
        held = range(rows.start, min(rows.start + room, count))
        values = np.empty((width, len(held)), self.dtype)
        for column in range(width):
            values[column] = self._read(column * count + held.start, (len(held),))
        return held, values.reshape((*self.shape[:0:-1], len(held))).T

    def _read(self, first: int, shape: tuple[int, ...]) -> np.ndarray:
        file: Any = self._file
        array, position = buffers.empty(shape, self.dtype), self._offset + first * self.dtype.itemsize
        target: Any = array.reshape(-1).view(np.uint8)

        def read_piece(start: int) -> int:
            return os.preadv(file.fileno(), [target[start : start + _PIECE_BYTES]], position + start)

        with _reading():
            if self._seeks and target.size > _PIECE_BYTES:
                done = sum(buffers.on_threads(read_piece, range(0, target.size, _PIECE_BYTES), target.size))
            else:
                if file.tell() != position:  # A needless seek would switch off a zip member's checksum.
                    file.seek(position)
                done = target.size and file.readinto(target)
            if done != target.size:
                raise EOFError("it ends early")
        return array
