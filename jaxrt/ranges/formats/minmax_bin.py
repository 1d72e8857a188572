"""onert's raw dump, minmax.bin: a header, then for each run its operators' and its inputs' ranges."""

import os
import struct
from pathlib import Path

import numpy as np

from ...errors import DataError
from ...io.files import PathLike, atomic_path
from ...io.reading import open_regular
from ..entries import dense_pairs, entries_of, entry_pairs, from_entries
from ..table import Entry, RangeTable

MAGIC = 0x4F4D4D44
VERSION = 1
_BYTE_ORDERS = {struct.pack(f"{order}I", MAGIC): order for order in "<>"}  # onert writes in its host's
_ROW = np.dtype([("place", "<u4", 3), ("pair", "<f4", 2)])  # model, subgraph, index; min, max
_LAST_INDEX = 999_999_999  # as in the names of the HDF5 file


def is_dump(path: PathLike) -> bool:
    if os.path.isdir(path):
        return False
    with open_regular(path) as file:
        return file.read(4) in _BYTE_ORDERS


def write(ranges: RangeTable, path: PathLike) -> None:
    entries = entries_of(ranges)
    order = sorted(range(len(entries)), key=lambda i: entries[i].kind == "input")
    is_input = np.array([entries[i].kind == "input" for i in order], bool)
    rows = np.array([((e.model, e.subgraph, e.position), 0) for e in (entries[i] for i in order)], _ROW)
    with atomic_path(path) as scratch, open(scratch, "wb") as file:
        file.write(struct.pack("<3I", MAGIC, VERSION, len(ranges.records)))
        for chunk in entry_pairs(ranges):
            block = np.tile(rows, (len(chunk), 1))
            block["pair"] = chunk[:, order]
            present = ~np.isnan(block["pair"][..., 0])
            counts = np.stack([present & ~is_input, present & is_input], axis=1).sum(axis=2).astype("<u4")
            for run, kept, count in zip(block, present, counts, strict=True):
                file.write(count.tobytes() + run[kept].tobytes())


def read(path: PathLike) -> RangeTable:
    runs = _split_runs(Path(path).read_bytes())
    column_of: dict[Entry, int] = {}
    columns_for: dict[tuple[int, bytes], np.ndarray] = {}  # most runs list the same entries
    placed = []
    for number, (operators, rows) in enumerate(runs):
        key = operators, rows["place"].tobytes()
        if key not in columns_for:
            if rows["place"].max(initial=0) > _LAST_INDEX:
                raise DataError(f"run {number} has the index {rows['place'].max()}, so the dump is damaged")
            entries = [
                Entry(model, subgraph, "op" if i < operators else "input", index)
                for i, (model, subgraph, index) in enumerate(rows["place"].tolist())
            ]
            if len(set(entries)) < len(entries):
                raise DataError(f"run {number} lists an entry twice, so the dump is damaged")
            columns_for[key] = np.array([column_of.setdefault(e, len(column_of)) for e in entries], np.intp)
        placed.append((columns_for[key], rows["pair"]))
    if not column_of:
        raise DataError("the dump holds no range")
    return from_entries(list(column_of), dense_pairs(placed, len(column_of)), range(len(runs)), {})


def _split_runs(data: bytes) -> list[tuple[int, np.ndarray]]:
    """For each run, how many of its rows are operators, and the rows."""
    if len(data) < 12:
        raise DataError(f"the dump is truncated: it has {len(data)} bytes, and its header alone takes 12")
    order = _BYTE_ORDERS[data[:4]]
    version, count = struct.unpack_from(f"{order}2I", data, 4)
    if version != VERSION:
        raise DataError(f"the dump has version {version}, and jaxrt reads version {VERSION}")
    runs, offset, row = [], 12, _ROW if order == "<" else _ROW.newbyteorder()
    for number in range(count):
        try:
            operators, inputs = struct.unpack_from(f"{order}2I", data, offset)
            rows = np.frombuffer(data, row, operators + inputs, offset + 8)
        except (struct.error, ValueError):
            raise DataError(
                f"the dump is truncated: it promises {count} runs and ends in run {number}"
            ) from None
        runs.append((operators, rows))
        offset += 8 + rows.nbytes
    if offset < len(data):
        raise DataError(
            f"{len(data) - offset} bytes follow the last of its {count} runs, so the dump is damaged"
        )
    return runs
