"""Show ranges as a table in a notebook."""

import numpy as np

from ..io.markup import WHOLE, Cell, Name, block, counted, interval, paragraph, table
from .outliers import TensorRange, tensor_ranges
from .table import Column, RangeTable


def ranges_html(ranges: RangeTable) -> str:
    found = tensor_ranges(ranges)
    records = len(np.unique(ranges.records))
    summary = f"of {counted(len(ranges.columns), 'tensor')} on {counted(records, 'record')}"
    if ranges.total_records and records < ranges.total_records:
        summary += f" of the data set's {ranges.total_records:,}"
    if len(ranges.records) != records:
        summary += f" in {counted(len(ranges.records), 'run')}"
    summaries = {"histograms": ranges.histograms, "channel extremes": ranges.channel_extremes}
    if extras := [name for name, items in summaries.items() if items is not None]:
        summary += f", with {' and '.join(extras)}"
    if len(ranges.columns) > WHOLE:
        found.sort(key=lambda item: -item.severity)
        summary += "; the most stretched first"

    measured = {item.column: item for item in found}
    left_out = dict(zip(ranges.columns, ranges.left_out.tolist(), strict=True))
    rows = [
        [
            place_of(column),
            None if column.name is None else Name(column.name),
            *_figures(measured.get(column)),
            _left_out(left_out[column]),
        ]
        for column in (*measured, *(column for column in ranges.columns if column not in measured))
    ]
    headings = ["", "tensor", "min", "in record", "max", "in record", "median record", "stretch", "left out"]
    parts = [paragraph("Ranges", summary), table(headings, rows, "tensor", words=2)]
    if missing := len(rows) - len(measured):
        parts.append(paragraph("No range", f"for {counted(missing, 'tensor')}: no run has a finite value"))
    if ranges.skipped:
        first = min(ranges.skipped)
        skipped = counted(len(ranges.skipped), "bad record")
        parts.append(paragraph("Skipped", f"{skipped}. The first is {first}: {ranges.skipped[first]}"))
    return block(*parts)


def place_of(column: Column) -> str:
    """Such as "op 3", or "subgraph 1, op 3.1" for that operator's second output."""
    outer = f"model {column.model}, " * bool(column.model) + f"subgraph {column.subgraph}, " * bool(
        column.subgraph
    )
    return f"{outer}{column.kind} {column.index}" + f".{column.output}" * bool(column.output)


def _figures(item: TensorRange | None) -> list[Cell]:
    if item is None:
        return [None] * 6
    return [
        f"{item.min + 0:.4g}",
        str(item.min_record),
        f"{item.max + 0:.4g}",
        str(item.max_record),
        interval(item.usual_min, item.usual_max),
        "from zero" if item.factor is None else f"{item.factor:.2f}\N{MULTIPLICATION SIGN}",
    ]


def _left_out(counts: list[int]) -> str | None:
    kinds = zip(counts, ("NaN", "infinite", "lowest"), strict=True)
    return ", ".join(f"{count:,} {kind}" for count, kind in kinds if count) or None
