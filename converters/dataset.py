"""Write records in any form as ONE's input HDF5 file, one record at a time."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5p, h5s, h5t

from jaxrt.circle.sources import Source
from jaxrt.data.formats.choice import identify
from jaxrt.data.formats.folders import folder_files
from jaxrt.data.formats.images import is_image
from jaxrt.data.formats.lists import read_list
from jaxrt.data.formats.numpy_files import parse_npy
from jaxrt.data.formats.record_files import TEXT_SUFFIXES, Row
from jaxrt.data.inputs import located
from jaxrt.data.options import DataOptions
from jaxrt.errors import DataError, quoted
from jaxrt.graph import Tensor, TensorType
from jaxrt.graph.storage import encode
from jaxrt.io.file_kinds import NPY_MAGIC
from jaxrt.io.files import PathLike, atomic_path, check_output, command_scope
from jaxrt.io.hdf5.output import hdf5_output
from jaxrt.io.reading import content_of
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.model import Model, as_model

# ONE reads any other type only from a file of raw bytes.
_TYPED_IN_ONE = (TensorType.FLOAT32, TensorType.INT32, TensorType.INT64, TensorType.BOOL)


@command_scope()
def convert_dataset(
    source: Any,
    target: PathLike,
    *,
    model: Model | Source | None = None,
    data_options: DataOptions | None = None,
) -> int:
    """Write `source` (anything that `data` takes) as /value/{record}/{input}; return the number of records.

    With a model, every record is checked and stored in its input's type and shape. Without one, only a
    list or folder of raw or .npy files can be converted, and each file is stored as it is.
    """
    check_output(target, [given for given in (source, model) if isinstance(given, str | os.PathLike)])
    if model is None:
        rows = _rows_without_model(source, data_options or DataOptions())
        return _package_files(rows, target, is_raw=not rows[0][1][0].lower().endswith(".npy"))
    model = as_model(model)
    is_raw = any(t.type not in _TYPED_IN_ONE for t in model.inputs) and not any(
        -1 in t.signature or not t.has_shape for t in model.inputs
    )
    records = (
        ([_stored(array, tensor, is_raw) for array, tensor in zip(record, model.inputs, strict=True)], None)
        for record in open_records(source, model, data_options)
    )
    return _write(target, records, is_raw)


def package_list(listing: PathLike, target: PathLike, *, is_raw: bool) -> int:
    """Store each file of a list as it is, with no model, as ONE's packaging tools do."""
    check_output(target, [listing])
    rows = read_list(Path(listing), identify(Path(listing), "list")[1], as_one=True)
    return _package_files(rows, target, is_raw=is_raw)


def _package_files(rows: Sequence[Row], target: PathLike, *, is_raw: bool) -> int:
    if not rows:
        raise DataError("the list names no files")
    if os.path.exists(target):
        check_output(target, (path for _, paths in rows for path in paths))
    for place, paths in rows:
        if len(paths) != len(rows[0][1]):
            raise DataError(
                f"{place}: it names {len(paths)} file(s), but the first record has {len(rows[0][1])}"
            )
    records = (
        ([_load(place, path, is_raw) for path in paths], ",".join(map(os.path.basename, paths)))
        for place, paths in rows
    )
    return _write(target, records, is_raw)


def _rows_without_model(source: Any, options: DataOptions) -> list[Row]:
    is_path = isinstance(source, str | os.PathLike) and options.format != "random"
    form, text = identify(Path(source), options.format) if is_path else (None, "")
    rows: list[Row] = []
    if form == "list":
        rows = read_list(Path(source), text, limit=options.limit, as_one=options.format == "list")
    elif form == "folder":
        rows = [("", (path,)) for path in folder_files(Path(source), options.format)[1][: options.limit]]
    if form == "list" and not rows:
        raise DataError(f"{quoted(source)} holds no records")
    needs_decoding = any(
        is_image(path) or path.lower().endswith((".npz", *TEXT_SUFFIXES))
        for _, paths in rows
        for path in paths
    )
    if not rows or needs_decoding or replace(options, format=None, limit=None) != DataOptions():
        raise DataError(
            f"converting {quoted(source) if is_path else 'this data'} needs the shapes and types of the "
            "inputs: add --model MODEL. Only a list or folder of raw or .npy files converts as it is"
        )
    return rows


def _load(place: str, path: str, is_raw: bool) -> np.ndarray:
    with located(place), located(quoted(path)):
        content = content_of(path)
        if is_raw and content.startswith(NPY_MAGIC):
            raise DataError("it is a NumPy file, not raw bytes; package NumPy files on their own, as numpy")
        array = np.frombuffer(content, np.uint8) if is_raw else parse_npy(content)
        if array.dtype.kind not in "biufc":
            raise DataError(f"it holds {array.dtype}, which are not numbers")
        return array


def _stored(array: np.ndarray, tensor: Tensor, is_raw: bool) -> np.ndarray:
    if is_raw:
        return encode(array, tensor.type)
    return array.astype(np.float32) if tensor.type is TensorType.BFLOAT16 else array


def _write(target: PathLike, records: Iterable[tuple[Sequence[np.ndarray], str | None]], is_raw: bool) -> int:
    count = 0
    with atomic_path(target) as scratch, hdf5_output(scratch, "w") as (file, check):
        value = file.create_group("value")
        if is_raw:
            value.attrs["rawData"] = "1"
        # Low-level calls, since the high-level ones cost more than reading a small record.
        untimed = h5p.create(h5p.DATASET_CREATE)
        untimed.set_obj_track_times(False)
        for arrays, description in records:
            group = h5g.create(value.id, b"%d" % count)
            for position, array in enumerate(arrays):
                type, space = h5t.py_create(array.dtype, logical=True), h5s.create_simple(array.shape)
                dataset = h5d.create(group, b"%d" % position, type, space, dcpl=untimed)
                dataset.write(h5s.ALL, h5s.ALL, np.asarray(array, order="C"))
            if description is not None:
                h5py.Group(group).attrs["desc"] = os.fsencode(description).decode(errors="replace")
            count += 1
            check()
    return count
