"""The values of an HDF5 dataset that lies in chunks.

The library gives zeros for a chunk that it cannot find, unpacks one to any size, reads past the end of one
that is too short, and loads a plugin for a filter that it does not know. None of that may happen here.
"""

import math
import zlib
from collections.abc import Iterator
from itertools import product

import numpy as np
from h5py import h5d, h5s, h5t, h5z

from .. import limits
from ..errors import DataError
from .hdf5_messages import require
from .hdf5_structures import never_written

Filters = list[tuple[int, tuple[int, ...]]]
"""In the order in which they were applied: the code of each, and its settings."""

_OURS = {h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32}
_BUILT_IN = _OURS | {h5z.FILTER_LZF, h5z.FILTER_SZIP, h5z.FILTER_NBIT, h5z.FILTER_SCALEOFFSET}
_CHECKSUM_BYTES = 4


def read_chunked(dataset: h5d.DatasetID, file_bytes: int) -> np.ndarray:
    shape, dtype, storage = dataset.shape, dataset.dtype, dataset.get_create_plist()
    chunk, width = storage.get_chunk(), dataset.get_type().get_size()
    filters = [storage.get_filter(index)[::2] for index in range(storage.get_nfilters())]
    _check_filters(filters, math.prod(chunk), width)
    size, starts = math.prod(chunk) * width, [range(0, *pair) for pair in zip(shape, chunk, strict=True)]
    count = math.prod(map(len, starts))
    if count > file_bytes or dataset.get_num_chunks() < count:
        raise never_written()
    require(dataset.get_num_chunks() == count, "a dataset has chunks outside its shape")
    if not count:
        return np.empty(shape, dtype)
    limits.require_unpacked(count * size, min(dataset.get_storage_size(), file_bytes), "its unpacked size")

    def chunks() -> Iterator[tuple[tuple[int, ...], Filters, bytes]]:
        for start in product(*starts):
            skipped, stored = dataset.read_direct_chunk(start)
            yield start, [item for bit, item in enumerate(filters) if not skipped >> bit & 1], stored

    codes = {code for code, _ in filters}
    if h5z.FILTER_DEFLATE in codes and codes <= _OURS and dataset.get_type() == h5t.py_create(dtype, True):
        values = np.empty(shape, dtype)
        for start, applied, stored in chunks():
            part = np.frombuffer(_unpacked(stored, applied, size, width), dtype).reshape(chunk)
            target = values[tuple(slice(first, first + n) for first, n in zip(start, chunk, strict=True))]
            target[...] = part[tuple(map(slice, target.shape))]
        return values
    for _, applied, stored in chunks():
        _check_stored(stored, applied, size, width)
    values = np.empty(shape, dtype)
    dataset.read(h5s.ALL, h5s.ALL, values)
    return values


def _check_filters(filters: Filters, count: int, width: int) -> None:
    """Their settings repeat the size of a chunk, and the filters go by those."""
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


def _unpacked(stored: bytes, applied: Filters, size: int, width: int) -> bytes:
    """Deflate has a checksum of its own, which makes Fletcher's needless."""
    for code, _ in reversed(applied):
        if code == h5z.FILTER_DEFLATE:
            stored = _inflated(stored, size + _CHECKSUM_BYTES)
        elif code == h5z.FILTER_FLETCHER32:
            stored = stored[:-_CHECKSUM_BYTES]
        else:
            planes = np.frombuffer(stored, np.uint8, len(stored) // width * width).reshape(width, -1)
            stored = np.stack(list(planes), axis=1).tobytes() + stored[planes.size :]
    require(len(stored) == size, "a chunk is not of its dataset's size")
    return stored


def _inflated(stored: bytes, most_bytes: int) -> bytes:
    stream = zlib.decompressobj()
    content = stream.decompress(stored, most_bytes + 1)
    require(stream.eof, "a chunk is not of its dataset's size")
    return content


def _check_stored(stored: bytes, applied: Filters, size: int, width: int) -> None:
    """As far as its size can be told without the library's own filters."""
    codes = [code for code, _ in applied if code != h5z.FILTER_NBIT]  # With no unused bits, it does nothing.
    if set(codes) - {h5z.FILTER_SHUFFLE} <= {h5z.FILTER_FLETCHER32}:
        extra = _CHECKSUM_BYTES * (h5z.FILTER_FLETCHER32 in codes)
        require(len(stored) == size + extra, "a chunk is not of its dataset's size")
    elif set(codes) <= _OURS:
        _unpacked(stored, applied, size, width)
    else:
        require(len(stored) > _CHECKSUM_BYTES, "a chunk is not of its dataset's size")
