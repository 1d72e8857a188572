"""Read HDF5 files that hold one dataset of stacked records for each input, as an .npz holds arrays."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ... import limits
from ...errors import DataError, quoted
from ...io.hdf5.chunks import read_chunked
from ...io.hdf5.guarded import Node, open_root, reading
from ..catalog import Arrays, Catalog
from ..inputs import Inputs
from ..sources import Source
from .arrays import open_stacked

_BLOCK_BYTES = 1 << 24


def open_stacked_hdf5(path: Path, inputs: Inputs) -> Source:
    def open_datasets(stack: ExitStack) -> list[_Rows]:
        root = stack.enter_context(open_root(path))
        with reading():
            if not (datasets := _datasets(root)):
                raise DataError(
                    "it has no group /value, and no dataset of stacked records at its top. Input i of "
                    "record r belongs at /value/{r}/{i}; in Python, any dataset can be passed as it is: "
                    "`h5py.File(path)[name]`"
                )
            return [_Rows(datasets[key]) for key in inputs.keys_in_order(datasets)]

    source = open_stacked(open_datasets, inputs, quoted(path))
    arrays = hdf5_arrays(path)
    fed = inputs.keys_in_order(arrays)
    others = {key: read for key, read in arrays.items() if key not in fed}
    return replace(source, catalog=Catalog.of_arrays(source.count, others))


def hdf5_arrays(path: Path) -> Arrays:
    """The datasets at the top of the file."""

    def read(key: str) -> np.ndarray:
        with open_root(path) as root, reading():
            return np.asarray(_Rows(_datasets(root)[key]))

    with open_root(path) as root, reading():
        return {key: partial(read, key) for key in _datasets(root)}


def _datasets(root: Node) -> dict[str, Node]:
    members = {name.decode(errors="replace"): root.child(name) for name in root.members}
    return {name: node for name, node in members.items() if node.is_dataset}


class _Rows:
    """A dataset of which `[start:stop]` reads just those rows, or the chunks that hold them."""

    def __init__(self, node: Node) -> None:
        self._node, self.shape, self._dtype = node, node.id.shape, node.id.dtype
        if self.shape is None or self._dtype.kind not in "biufc":
            raise DataError("it has a dataset that does not hold numbers")
        self._dataset = h5py.Dataset(node.id)
        self._row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        self._first, self._block = 0, np.empty(0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with reading():
            return self._node.values()

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading():
            limits.require("tensor_bytes", self._row_bytes, "the size of a record")
            if not (chunks := self._dataset.chunks):
                return self._dataset[rows]
            # A chunk may span many batches, and is unpacked once for them all.
            if not self._first <= rows.start <= rows.stop <= self._first + len(self._block):
                self._first = rows.start - rows.start % chunks[0]
                stop = max(rows.stop, self._first + _BLOCK_BYTES // max(1, self._row_bytes))
                block = range(self._first, min(stop + -stop % chunks[0], self.shape[0]))
                self._block = read_chunked(
                    self._node.id, self.shape, self._dtype, self._node.structures.end, block
                )
            return self._block[rows.start - self._first : rows.stop - self._first].copy()
