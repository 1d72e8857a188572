"""Our own table in the min/max HDF5 file, the group /jaxrt.

Readers pass over datasets that they do not know, so an optional one needs no new version.
"""

import json
from typing import Any

import h5py
import numpy as np

from ... import limits
from ...errors import DataError
from ...io.hdf5.guarded import Node
from ...io.hdf5.messages import require
from ..entries import check_pairs
from ..table import Column, RangeTable, with_summaries
from .summaries_h5 import read_summaries, read_typed, write_checked, write_summaries

FORMAT = b"jaxrt ranges"
VERSION = 1
_TABLES = {"minima": np.float32, "maxima": np.float32, "records": np.int64, "left_out": np.int64}
_COLUMN = np.dtype(
    [("model", "<i4"), ("subgraph", "<i4"), ("kind", "S5"), ("index", "<i4"), ("output", "<i4")]
)
_SHARD_FACTS = ("total_records", "shard_count", "data_checksum", "allows_missing")
_ALL_OUTPUTS = -1
_HARMLESS_OPERATORS = 10_000


def write_table(group: h5py.Group, ranges: RangeTable, runs: int) -> None:
    # Strings of fixed length: the others lie in a heap with no checksum, where damage can hang the library.
    fingerprint = np.bytes_(ranges.fingerprint or "")
    group.attrs.update(format=np.bytes_(FORMAT), version=VERSION, runs=runs, fingerprint=fingerprint)
    group.attrs.update({name: int(value) for name in _SHARD_FACTS if (value := getattr(ranges, name))})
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
    write_summaries(group, ranges)
    for name, table in tables.items():
        write_checked(group, name, table)


def read_table(group: Node) -> tuple[RangeTable, int]:
    """Also how many runs were written under /value. Raises ValueError for a table that cannot be right."""
    facts = group.attributes()
    if facts.get("format") != FORMAT:
        raise DataError("jaxrt wrote this file, but it holds no ranges. Make them with `jaxrt calibrate`.")
    if (version := _count(facts, "version")) != VERSION:
        raise DataError(
            f"the ranges have format version {version}, and this jaxrt reads version {VERSION}. "
            "Upgrade jaxrt."
        )
    require(isinstance(facts.get("fingerprint"), bytes), "its fingerprint is no text")
    tables: dict[str, Any] = {
        name: read_typed(group, name, dtype, 1 if name == "records" else 2) for name, dtype in _TABLES.items()
    }
    columns, counts = _read_columns(group), read_typed(group, "operator_counts", np.int64).tolist()
    lowest = min(tables["records"].min(initial=0), tables["left_out"].min(initial=0), *counts)
    require(lowest >= 0, "a count or a record's number is negative")
    # Saving makes a placeholder for each operator that has no column.
    limits.require_proportion(sum(counts), len(columns), "its number of operators", _HARMLESS_OPERATORS)
    total, shards, checksum, allows_missing = (_count({name: 0} | facts, name) for name in _SHARD_FACTS)
    ranges = RangeTable(
        columns,
        **tables,
        fingerprint=facts["fingerprint"].decode("ascii") or None,
        operator_counts=tuple(counts),
        total_records=total or None,
        shard_count=shards or None,
        data_checksum=checksum or None,
        allows_missing=bool(allows_missing),
        skipped=_read_skipped(group),
    )
    check_pairs(ranges)
    return with_summaries(ranges, read_summaries(group, len(columns))), _count(facts, "runs")


def _count(facts: dict[str, Any], name: str) -> int:
    value = facts.get(name)
    require(isinstance(value, int) and 0 <= value < 2**63, f"its attribute {name} is no whole number")
    return int(facts[name])


def _read_columns(group: Node) -> tuple[Column, ...]:
    rows, names = read_typed(group, "columns", _COLUMN), json.loads(read_typed(group, "names", "S").item())
    are_texts = isinstance(names, list) and all(isinstance(name, str | None) for name in names)
    require(are_texts and len(names) == len(rows), "its names do not fit its columns")
    require(
        np.isin(rows["kind"], [b"input", b"op"]).all()
        and all((rows[field] >= 0).all() for field in ("model", "subgraph", "index"))
        and (rows["output"] >= _ALL_OUTPUTS).all()
        and len(set(rows.tolist())) == len(rows),
        "a column is repeated, or stands for no tensor",
    )
    return tuple(
        Column(subgraph, kind.decode(), index, None if output == _ALL_OUTPUTS else output, name, model)
        for (model, subgraph, kind, index, output), name in zip(rows.tolist(), names, strict=True)
    )


def _read_skipped(group: Node) -> dict[int, str]:
    if b"skipped" not in group.members:
        return {}
    reasons = json.loads(read_typed(group, "skipped", np.uint8).tobytes())
    require(isinstance(reasons, dict), "its skipped records are no table")
    skipped = {int(record): str(reason) for record, reason in reasons.items()}
    require(all(0 <= record < 2**63 for record in skipped), "a skipped record has an impossible number")
    return skipped
