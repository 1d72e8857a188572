"""The min/max HDF5 file: ONE's /value and /name, and our own table under /jaxrt.

Readers pass over datasets of /jaxrt that they do not know, so an optional one needs no new version.
"""

import json

import h5py
import numpy as np

from ..errors import DataError, quoted, warn
from ..files import PathLike, atomic_path
from ..hdf5_output import hdf5_output
from .details_h5 import read_details, write_details
from .entries import entries_of, entry_pairs, from_entries
from .merging import append_runs, spans
from .ranges import Column, Entry, Ranges, measured_columns
from .run_groups import PLACEHOLDER, list_runs, parse_entry, read_runs, write_runs

GROUP = "jaxrt"
FORMAT = b"jaxrt ranges"
VERSION = 1
_LIBRARY_VERSIONS = ("v110", "v110")  # what minmax-embedder links, and the first to checksum chunk indexes
_TABLES = {"minima": np.float32, "maxima": np.float32, "records": np.int64, "left_out": np.int64}
_COLUMN = np.dtype(
    [("model", "<i4"), ("subgraph", "<i4"), ("kind", "S5"), ("index", "<i4"), ("output", "<i4")]
)
_ALL_OUTPUTS = -1
_CHUNK_BYTES = 1 << 20
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError)  # h5py raises all these


def write(ranges: Ranges, path: PathLike, runs: bool) -> None:
    with atomic_path(path) as scratch:
        if runs:
            with open(scratch, "wb") as raw:
                write_runs(raw, entries_of(ranges), entry_pairs(ranges))
        with hdf5_output(scratch, "r+" if runs else "w", libver=_LIBRARY_VERSIONS) as (file, _):
            _write_table(file.create_group(GROUP), ranges, len(ranges.records) if runs else 0)
            if runs:
                _write_placeholders(file, ranges)
                _write_names(file.create_group("name"), ranges)


def _write_table(group: h5py.Group, ranges: Ranges, runs: int) -> None:
    # Strings of fixed length: the others lie in a heap with no checksum, where damage can hang the library.
    fingerprint = np.bytes_(ranges.fingerprint or "")
    group.attrs.update(format=np.bytes_(FORMAT), version=VERSION, runs=runs, fingerprint=fingerprint)
    if ranges.total_records is not None:
        group.attrs["total_records"] = ranges.total_records
    rows = [
        (c.model, c.subgraph, c.kind, c.index, _ALL_OUTPUTS if c.output is None else c.output)
        for c in ranges.columns
    ]
    tables = {name: np.asarray(getattr(ranges, name), dtype) for name, dtype in _TABLES.items()}
    tables["columns"] = np.array(rows, _COLUMN)
    # JSON, because an HDF5 string holds neither a NUL nor bytes that are not UTF-8.
    tables["names"] = np.array([json.dumps([column.name for column in ranges.columns])], "S")
    tables["operator_counts"] = np.array(ranges.operator_counts, np.int64)
    if ranges.skipped:
        tables["skipped"] = np.frombuffer(json.dumps(dict(ranges.skipped)).encode(), np.uint8)
    write_details(group, ranges)
    for name, table in tables.items():
        _write_checked(group, name, table)


def _write_checked(group: h5py.Group, name: str, table: np.ndarray) -> None:
    """With checksums, which HDF5 keeps for chunks alone."""
    if table.size == 0:
        group[name] = table
        return
    pieces = -(-table.nbytes // _CHUNK_BYTES)
    chunks = (-(-len(table) // pieces), *table.shape[1:])
    group.create_dataset(name, data=table, chunks=chunks, fletcher32=True)


def _write_placeholders(file: h5py.File, ranges: Ranges) -> None:
    """minmax-embedder refuses a file unless every operator and input is in some run."""
    if not len(ranges.records):
        return
    wanted = set(entries_of(ranges))
    wanted |= {Entry(0, s, "op", i) for s, count in enumerate(ranges.operator_counts) for i in range(count)}
    for entry in sorted(wanted - {column.entry for column in measured_columns(ranges)}):
        file.create_dataset(f"value/run_0/{entry}", data=np.zeros(2, "<f4")).attrs[PLACEHOLDER] = 1


def _write_names(group: h5py.Group, ranges: Ranges) -> None:
    names: dict[str, dict[str, str]] = {}
    for column in ranges.columns:
        if column.name is not None:
            text = column.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            names.setdefault(column.entry.group, {}).setdefault(
                column.entry.name, text.replace("\0", r"\x00")
            )
    # Low-level calls, since `attrs` would cost more than the runs of a small data set.
    dtype, scalar = h5py.string_dtype(), h5py.h5s.create(h5py.h5s.SCALAR)
    stored, given = h5py.h5t.py_create(dtype, logical=True), h5py.h5t.py_create(dtype)
    for path, attributes in names.items():
        owner = group.create_group(path)
        for attribute, text in attributes.items():
            h5py.h5a.create(owner.id, attribute.encode(), stored, scalar).write(np.array(text, dtype), given)


def holds_ranges(path: PathLike) -> bool:
    """ONE's input records also lie under /value, but there as datasets at most two levels down."""
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path, "r") as file:
        if GROUP in file:
            return bool(file[GROUP].attrs.get("format") == FORMAT)
        item = file.get("value")
        for _ in range(2):
            item = item.get(next(iter(item), "absent")) if isinstance(item, h5py.Group) else None
        return isinstance(item, h5py.Group) or "value/run_0" in file


def read(path: PathLike) -> Ranges:
    if not h5py.is_hdf5(path):
        raise DataError(
            "this is neither a min/max HDF5 file nor onert's raw dump. `jaxrt calibrate` writes both."
        )
    try:
        with h5py.File(path, "r") as file:
            return _read_own(file) if GROUP in file else _read_foreign(file)
    except _DAMAGE as error:
        raise DataError(f"the HDF5 file is damaged, truncated or still being written ({error})") from error


def _read_own(file: h5py.File) -> Ranges:
    ranges = _read_table(file[GROUP])
    written, found = int(file[GROUP].attrs["runs"]), len(file.get("value", ()))
    if found == written or "value" not in file:
        return ranges
    if found < written:
        raise DataError(
            f"/value has {found} runs, but jaxrt wrote {written}. Delete /{GROUP} to use the runs that are "
            f"left, or /value to use all that were measured."
        )
    appended = _read_foreign(file, first=written)
    if len(appended.records):
        warn(
            f"{quoted(file.filename)}: another tool appended {len(appended.records)} runs. They are used, "
            "but nothing shows that they come from the same model."
        )
    return append_runs(ranges, appended)


def _read_table(group: h5py.Group) -> Ranges:
    if group.attrs.get("format") != FORMAT:
        raise DataError("jaxrt wrote this file, but it holds no ranges. Make them with `jaxrt calibrate`.")
    if group.attrs["version"] != VERSION:
        raise DataError(
            f"the ranges have format version {group.attrs['version']}, and this jaxrt reads version "
            f"{VERSION}. Upgrade jaxrt."
        )
    rows = zip(group["columns"][()].tolist(), json.loads(group["names"][0]), strict=True)
    columns = tuple(
        Column(subgraph, kind.decode(), index, None if output == _ALL_OUTPUTS else output, name, model)
        for (model, subgraph, kind, index, output), name in rows
    )
    return Ranges(
        columns,
        **{name: group[name][()].astype(dtype, copy=False) for name, dtype in _TABLES.items()},
        fingerprint=group.attrs["fingerprint"].decode() or None,
        operator_counts=tuple(group["operator_counts"][()].tolist()),
        total_records=int(group.attrs.get("total_records", 0)) or None,
        skipped=_read_skipped(group),
        **read_details(group, len(columns)),
    )


def _read_skipped(group: h5py.Group) -> dict[int, str]:
    reasons = json.loads(group["skipped"][()].tobytes()) if "skipped" in group else {}
    return {int(record): str(reason) for record, reason in reasons.items()}


def _read_foreign(file: h5py.File, first: int = 0) -> Ranges:
    """The runs under /value from number `first` on."""
    value = file.get("value")
    if not isinstance(value, h5py.Group):
        raise DataError("there is no group /value, so this is no min/max file")
    runs, strays = list_runs(value)
    runs = {number: name for number, name in runs.items() if number >= first}
    entries, pairs, stray_paths = read_runs(value, list(runs.values()))
    if not entries and not first:
        raise DataError(
            "no range is in it: expected datasets such as /value/run_0/model_0/subg_0/op_0. If it holds "
            "input records, `jaxrt calibrate` makes ranges from them."
        )
    if strays := strays + stray_paths:
        example = quoted("/value/" + strays[0].decode(errors="replace"))
        warn(f"{quoted(file.filename)}: passed over what is no range: {example} ({len(strays)} in all)")
    children = len(value)  # the library counts them anew each time
    if hidden := [number for number in runs if number >= children]:
        warn(
            f"{quoted(file.filename)}: the runs are not numbered from 0 without gaps. All are used, "
            f"whereas ONE's minmax-embedder drops run {spans(np.array(hidden))} in silence."
        )
    return from_entries(entries, pairs, list(runs), _read_names(file))


def _read_names(file: h5py.File) -> dict[Entry, str]:
    """No string type is laid down for /name, so any is taken."""
    names = {}

    def collect(path: str, item: h5py.Group) -> None:
        for attribute, stored in item.attrs.items():
            entry, texts = parse_entry(f"{path}/{attribute}"), np.ravel(stored).tolist()
            if entry and len(texts) == 1 and isinstance(text := texts[0], str | bytes):
                names[entry] = text if isinstance(text, str) else text.decode(errors="surrogateescape")

    if isinstance(group := file.get("name"), h5py.Group):
        group.visititems(collect)
    return names
