"""The min/max HDF5 file: ONE's /value and /name, and our own table under /jaxrt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import h5py
import numpy as np

from ...errors import DataError, quoted, warn
from ...io.file_kinds import RANGES
from ...io.files import PathLike, atomic_path
from ...io.hdf5.guarded import Node, open_root, reading
from ...io.hdf5.output import hdf5_output
from ...io.reading import naming_mixups
from ...io.text import excerpt
from ..entries import entries_of, entry_pairs, from_entries
from ..merging import append_runs, spans
from ..table import Entry, RangeTable, measured_columns
from .run_groups import PLACEHOLDER, changed_runs, list_runs, parse_entry, read_runs, write_runs
from .table_h5 import FORMAT, read_table, write_table

_GROUP = b"jaxrt"
_FOR_ONE = ("earliest", "v110")  # ONE builds HDF5 1.8, which reads only the oldest structures
_WITH_CHECKSUMS = ("v110", "v110")  # the first to checksum chunk indexes


def write(ranges: RangeTable, path: PathLike, runs: bool) -> None:
    with atomic_path(path) as scratch:
        if runs:
            with open(scratch, "wb") as raw:
                write_runs(raw, entries_of(ranges), entry_pairs(ranges))
            with hdf5_output(scratch, "r+", libver=_FOR_ONE) as (file, _):
                _write_placeholders(file, ranges)
        with hdf5_output(scratch, "r+" if runs else "w", libver=_WITH_CHECKSUMS) as (file, _):
            write_table(file.create_group(_GROUP), ranges, len(ranges.records) if runs else 0)
            if runs:
                _write_names(file.create_group("name"), ranges)


def _write_placeholders(file: h5py.File, ranges: RangeTable) -> None:
    """minmax-embedder refuses a file unless every operator and input is in some run."""
    if not len(ranges.records):
        return
    wanted = set(entries_of(ranges))
    wanted |= {Entry(0, s, "op", i) for s, count in enumerate(ranges.operator_counts) for i in range(count)}
    for entry in sorted(wanted - {column.entry for column in measured_columns(ranges)}):
        file.create_dataset(f"value/run_0/{entry}", data=np.zeros(2, "<f4")).attrs[PLACEHOLDER] = 1


def _write_names(group: h5py.Group, ranges: RangeTable) -> None:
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
    """For an HDF5 file. Raises DataError if it is too damaged to tell."""
    try:
        with open_root(path) as root, reading():
            return _has_ranges(root)
    except DataError as error:
        raise DataError(f"{quoted(path)}: {error}") from error


def _has_ranges(root: Node) -> bool:
    """ONE's input records also lie under /value, but there as datasets at most two levels down."""
    if own := root.get(_GROUP):
        return own.attributes().get("format") == FORMAT
    item = root.get(b"value")
    if item and b"run_0" in item.members:
        return True
    for _ in range(2):
        item = item and item.get(next(iter(item.members), b""))
    return bool(item and item.is_group)


def read(path: PathLike) -> RangeTable:
    with naming_mixups(path, RANGES):
        if not h5py.is_hdf5(path):
            raise DataError(
                "this is neither a min/max HDF5 file nor onert's raw dump. `jaxrt calibrate` writes both."
            )
        with open_root(path) as root, reading():
            return _read_own(root, path) if _GROUP in root.members else _read_foreign(root, quoted(path))


def _read_own(root: Node, path: PathLike) -> RangeTable:
    ranges, written = read_table(root.child(_GROUP))
    value, name = root.get(b"value"), quoted(path)
    if value is None:
        return ranges
    if (found := len(value.members)) < written:
        raise DataError(
            f"/value has {found} runs, but jaxrt wrote {written}. Delete /jaxrt to use the runs that are "
            f"left, or /value to use all that were measured."
        )
    if written:
        _refuse_edits(path, value, ranges)
    if found == written:
        return ranges
    appended = _read_foreign(root, name, first=written)
    if len(appended.records):
        warn(
            f"{name}: another tool appended {len(appended.records)} runs. They are used, "
            "but nothing shows that they come from the same model."
        )
    return append_runs(ranges, appended)


def _refuse_edits(path: PathLike, value: Node, ranges: RangeTable) -> None:
    """ONE's tools read /value, and we read the table: the two must agree."""
    entries = entries_of(ranges)
    with open(path, "rb") as file:
        runs = list(changed_runs(file, value, entries, entry_pairs(ranges)))
    found, pairs, _ = read_runs(value, [b"run_%d" % run for run in runs])
    rows = replace(ranges, minima=ranges.minima[runs], maxima=ranges.maxima[runs], records=np.array(runs))
    for run, ours, theirs in zip(runs, chain.from_iterable(entry_pairs(rows)), pairs, strict=True):
        for entry, _ in sorted(_measured(entries, ours) ^ _measured(found, theirs))[:1]:
            raise DataError(
                f"/value/run_{run}/{entry} has been edited or damaged since jaxrt wrote it. Delete /jaxrt "
                "to use the values under /value, or /value to use those that were measured."
            )


def _measured(entries: Sequence[Entry], pairs: np.ndarray) -> set[tuple[Entry, tuple[float, ...]]]:
    return {(e, tuple(pair)) for e, pair in zip(entries, pairs.tolist(), strict=True) if pair[0] == pair[0]}


def _read_foreign(root: Node, name: str, first: int = 0) -> RangeTable:
    """The runs under /value from number `first` on."""
    value = root.get(b"value")
    if value is None or not value.is_group:
        raise DataError("there is no group /value, so this is no min/max file")
    if not first and (record := value.get(b"0")) and (record.get(b"0") or record).is_dataset:
        raise DataError("it holds input records, not ranges. `jaxrt calibrate` measures ranges from them.")
    runs, strays = list_runs(value)
    runs = {number: run for number, run in runs.items() if number >= first}
    entries, pairs, stray_paths = read_runs(value, list(runs.values()))
    if not entries and not first:
        raise DataError("no range is in it: expected datasets such as /value/run_0/model_0/subg_0/op_0")
    if strays := strays + stray_paths:
        example = excerpt("/value/" + strays[0].decode(errors="replace"))
        warn(f"{name}: passed over what is no range: {example} ({len(strays)} in all)")
    if hidden := [number for number in runs if number >= len(value.members)]:
        warn(
            f"{name}: the runs are not numbered from 0 without gaps. All are used, "
            f"whereas ONE's minmax-embedder drops run {spans(np.array(hidden))} in silence."
        )
    return from_entries(entries, pairs, list(runs), _read_names(root, entries))


def _read_names(root: Node, entries: Sequence[Entry]) -> dict[Entry, str]:
    """No string type is laid down for /name, so any is taken."""
    names, top = {}, root.get(b"name")
    for model, subgraph in {(entry.model, entry.subgraph) for entry in entries}:
        for parts in ((f"model_{model}", f"subg_{subgraph}"), (str(model), str(subgraph))):
            group = top
            for part in parts:
                group = group and group.get(part.encode())
            for attribute, text in group.attributes().items() if group else ():
                if isinstance(text, bytes) and (entry := parse_entry("/".join([*parts, attribute]))):
                    names[entry] = text.decode(errors="surrogateescape")
    return names
