"""Read the values of a chunked HDF5 dataset.

The library gives zeros for a chunk that it cannot find, unpacks one to any size, reads past the end of one
that is too short, and loads a plugin for a filter that it does not know. None of that may happen here.
"""

import io
import math
import os
import zlib
from contextlib import ExitStack
from itertools import product
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z

from ... import limits
from ...errors import DataError
from .messages import require
from .structures import never_written

Filters = list[tuple[int, tuple[int, ...]]]
"""In the order in which they were applied: the code of each, and its settings."""

_UNDONE_HERE = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_BUILT_IN = _UNDONE_HERE | {h5z.FILTER_LZF, h5z.FILTER_SZIP, h5z.FILTER_NBIT, h5z.FILTER_SCALEOFFSET}
_CHECKSUM_BYTES, _SCALE_OFFSET_HEAD, _SPARE_BYTES = 4, 21, 64
_WRONG_SIZE = "a chunk is not of its dataset's size"


def read_chunked(
    dataset: h5d.DatasetID,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    file_bytes: int,
    rows: range | None = None,
) -> np.ndarray:
    """All values, or those of `rows`, which begin where a chunk does."""
    type, storage = dataset.get_type(), dataset.get_create_plist()
    chunk, width = storage.get_chunk(), type.get_size()
    filters = [storage.get_filter(index)[::2] for index in range(storage.get_nfilters())]
    _check_filters(filters, math.prod(chunk), width)
    size, starts = math.prod(chunk) * width, [range(0, *pair) for pair in zip(shape, chunk, strict=True)]
    count = math.prod(map(len, starts))
    if count > file_bytes or (written := dataset.get_num_chunks()) < count:
        raise never_written()
    require(written == count, "a dataset has chunks outside its shape")
    if not count:
        return np.empty(shape, dtype)
    rows, stored_bytes = rows or range(shape[0]), min(dataset.get_storage_size(), file_bytes)
    starts[0], shape = rows[:: chunk[0]], (len(rows), *shape[1:])
    limits.require_proportion(count * size, stored_bytes, "its unpacked size")
    limits.require("archive_bytes", math.prod(map(len, starts)) * size, "its unpacked size")

    codes, values = {code for code, _ in filters}, np.empty(shape, dtype)
    is_direct = codes <= _UNDONE_HERE and (h5z.FILTER_DEFLATE in codes or h5z.FILTER_FLETCHER32 not in codes)
    is_direct = is_direct and type == h5t.py_create(dtype, True)
    with _Unpacker(size, width) as unpacker:
        for start in product(*starts):
            skipped, stored = dataset.read_direct_chunk(start)
            applied = [code for bit, (code, _) in enumerate(filters) if not skipped >> bit & 1]
            content = unpacker.unpacked(stored, applied)
            if is_direct:
                corner = (start[0] - rows.start, *start[1:])
                target = values[tuple(slice(at, at + n) for at, n in zip(corner, chunk, strict=True))]
                target[...] = np.frombuffer(content, dtype).reshape(chunk)[tuple(map(slice, target.shape))]
    if not is_direct:
        (space := dataset.get_space()).select_hyperslab((rows.start,) + (0,) * (len(shape) - 1), shape)
        dataset.read(h5s.create_simple(shape), space, values)
    return values


def _check_filters(filters: Filters, count: int, width: int) -> None:
    """A filter's settings repeat the size of a chunk, and it trusts them."""
    require(len(dict(filters)) == len(filters), "a filter is applied twice")
    for code, settings in filters:
        if code not in _BUILT_IN:
            raise DataError(
                f"it is packed with HDF5 filter {code}, a plugin, and no plugin is ever loaded. "
                "Save it with gzip or without compression"
            )
        expected = {
            h5z.FILTER_SHUFFLE: {0: width},
            h5z.FILTER_LZF: {2: count * width},
            h5z.FILTER_SZIP: {2: 8 * width},
            h5z.FILTER_NBIT: {0: len(settings), 1: 1, 2: count},
            h5z.FILTER_SCALEOFFSET: {2: count, 4: width},
        }.get(code, {})
        require(expected.items() <= dict(enumerate(settings)).items(), "a filter does not fit its dataset")
        if code == h5z.FILTER_SZIP:  # It divides by the values in a block and in a line.
            require(settings[1] in range(2, 33, 2) and 0 < settings[3] <= 4096, "szip's settings are garbled")


class _Unpacker(ExitStack):
    """Unpacks the chunks of one dataset, which have `size` bytes of values that are `width` bytes each."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self._size, self._width = size, width
        self._trials: dict[int, h5d.DatasetID] = {}

    def unpacked(self, stored: bytes, applied: list[int]) -> bytes:
        """The values, or nothing once it comes to a filter that only the library can undo.

        Fletcher's checksum is just dropped: either deflate's stands in for it, or the library reads too.
        """
        size, width = self._size, self._width
        codes = [code for code in applied if code != h5z.FILTER_NBIT]  # It is idle with no unused bits.
        while codes:
            code = codes.pop()
            if code == h5z.FILTER_DEFLATE:
                stream = zlib.decompressobj()
                stored = stream.decompress(stored, size + _SPARE_BYTES)
                require(stream.eof, _WRONG_SIZE)
            elif code == h5z.FILTER_FLETCHER32:
                require(len(stored) > _CHECKSUM_BYTES, _WRONG_SIZE)
                stored = stored[:-_CHECKSUM_BYTES]
            elif code == h5z.FILTER_SHUFFLE:
                planes = np.frombuffer(stored, np.uint8, len(stored) // width * width).reshape(width, -1)
                stored = np.stack(list(planes), axis=1).tobytes() + stored[planes.size :]
            else:
                if set(codes) <= {h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}:
                    inner = size + _CHECKSUM_BYTES * (h5z.FILTER_FLETCHER32 in codes)
                    require(self._unpacks_to(inner, code, stored), _WRONG_SIZE)
                return b""
        require(len(stored) == size, _WRONG_SIZE)
        return stored

    def _unpacks_to(self, size: int, code: int, stored: bytes) -> bool:
        first = int.from_bytes(stored[:4], "little")
        if code == h5z.FILTER_SZIP:
            return len(stored) > 4 and first == size
        if code == h5z.FILTER_SCALEOFFSET:  # It begins with the number of bits for each value.
            bits = 8 * (len(stored) - _SCALE_OFFSET_HEAD)
            return first <= 8 * self._width and bits >= first * (size // self._width)
        # LZF states no size, and walking it in Python is slow. A mark put at its end must come out at `size`.
        mark = os.urandom(16)
        found = np.empty(size + len(mark), np.uint8)
        if size not in self._trials:
            scratch = self.enter_context(h5py.File(io.BytesIO(), "w"))
            trial = scratch.create_dataset("trial", found.shape, "u1", chunks=found.shape, compression="lzf")
            self._trials[size] = trial.id
        self._trials[size].write_direct_chunk((0,), stored + bytes([len(mark) - 1]) + mark)
        self._trials[size].read(h5s.ALL, h5s.ALL, found, h5t.NATIVE_UINT8)
        return found[size:].tobytes() == mark
