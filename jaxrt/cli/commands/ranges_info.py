"""Describe a file of ranges for `jaxrt info`."""

from typing import Any

import numpy as np

from ...analysis.report.tables import aligned
from ...errors import printable
from ...ranges.outliers import outlier_records, tensor_ranges
from ...ranges.ranges import Ranges
from ...ranges.table import Column

_RECORDS_SHOWN = 5


def ranges_facts(ranges: Ranges) -> dict[str, Any]:
    found = tensor_ranges(ranges)
    measured = {item.column for item in found}
    left_out = ranges.left_out.sum(axis=0).tolist()
    return {
        "format_version": 1,
        "records": len(np.unique(ranges.records)),
        "runs": len(ranges.records),
        "fingerprint": ranges.fingerprint,
        "histograms": ranges.histograms is not None,
        "channel_extremes": ranges.channel_extremes is not None,
        "left_out": dict(zip(("nan", "infinite", "lowest"), left_out, strict=True)),
        "skipped": [
            {"record": record, "reason": reason} for record, reason in sorted(ranges.skipped.items())
        ],
        "tensors": [
            _identity(item.column)
            | {name: value for name, value in vars(item).items() if name != "column"}
            | {"stretch": item.factor}
            for item in found
        ],
        "without_range": [_identity(column) for column in ranges.columns if column not in measured],
        "stretching_records": [
            {"record": item.record, "tensors": count, "stretch": item.factor, "worst": _identity(item.column)}
            for item, count in outlier_records(found)
        ],
    }


def ranges_lines(facts: dict[str, Any]) -> list[str]:
    extras = [name.replace("_", " ") for name in ("histograms", "channel_extremes") if facts[name]]
    runs = f" in {facts['runs']} runs" if facts["runs"] != facts["records"] else ""
    lines = [f"{len(facts['tensors'])} tensors, {facts['records']} records{runs}"]
    if extras:
        lines[0] += f", with {' and '.join(extras)}"
    if any(facts["left_out"].values()):
        lines.append(
            "left out: {nan} NaN, {infinite} infinite, {lowest} at the lowest float".format(
                **facts["left_out"]
            )
        )
    for item in facts["skipped"][:_RECORDS_SHOWN]:
        lines.append(f"skipped record {item['record']}: {printable(item['reason'])}")
    if len(facts["skipped"]) > _RECORDS_SHOWN:
        lines.append(f"skipped {len(facts['skipped']) - _RECORDS_SHOWN} more, which --json lists")
    if facts["without_range"]:
        lines.append("no range for: " + ", ".join(map(_label, facts["without_range"])))

    keys = ("min", "min_record", "max", "max_record", "usual_min", "usual_max")
    rows = [["min", "record", "max", "record", "usual min", "usual max", "stretch", "tensor"]]
    for tensor in facts["tensors"]:
        numbers = [
            f"{tensor[key]:.5g}" if isinstance(tensor[key], float) else str(tensor[key]) for key in keys
        ]
        rows.append([*numbers, _times(tensor["stretch"]), _label(tensor)])
    lines += ["", *aligned(rows)]

    rows = [
        [str(item["record"]), str(item["tensors"]), _times(item["stretch"]), _label(item["worst"])]
        for item in facts["stretching_records"][:_RECORDS_SHOWN]
    ]
    return lines + (
        ["", *aligned([["record", "tensors stretched", "by up to", "in"], *rows])] if rows else []
    )


def _identity(column: Column) -> dict[str, Any]:
    return {"name": column.name, "entry": str(column.entry), "output": column.output}


def _label(identity: dict[str, Any]) -> str:
    place = identity["entry"].removeprefix("model_0/").removeprefix("subg_0/")
    return f"{place} {printable(identity['name'] or '')}".rstrip()


def _times(factor: float | None) -> str:
    return "from zero" if factor is None else f"{factor:.2f}x"
