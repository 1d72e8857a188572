"""A comparison as tables in a notebook."""

from collections.abc import Sequence
from typing import Any

from ...io.markup import Cell, Name, block, counted, paragraph, table
from .records import LAYER_FIELDS, OUTPUT_FIELDS, Field, Report


def report_html(report: Report) -> str:
    files: list[Cell] = ["of ", Name(report.first), " and ", Name(report.second), " "]
    has_files = (report.first, report.second) != ("first model", "second model")
    parts = [
        paragraph("Comparison", *(files if has_files else ()), f"on {counted(report.records, 'record')}"),
        *(paragraph("Warning:", message) for message in report.warnings),
        _table("output", "output", report.outputs, OUTPUT_FIELDS, 1),
        _table("layer, worst first", "layer", report.layers, LAYER_FIELDS, 4),
    ]
    if report.only_in_first or report.only_in_second:
        first, second = len(report.only_in_first), len(report.only_in_second)
        parts.append(paragraph("Unmatched layers:", f"{first} in the first model, {second} in the second"))
    return block(*parts)


def _table(title: str, noun: str, items: Sequence[Any], fields: Sequence[Field], words: int) -> str:
    rows: list[list[Cell]] = [[Name(item.name), *(field.of(item) for field in fields)] for item in items]
    return table([title, *(field.heading for field in fields)], rows, noun, words=words)
