"""Lay named items out as a table, for a terminal or a notebook."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...errors import printable
from ...io.markup import Cell, Name, table


class Column(NamedTuple):
    heading: str
    key: str  # the items' attribute
    show: Callable[[Any], str]

    def of(self, item: Any) -> str | None:
        value = getattr(item, self.key)
        return None if value is None else self.show(value)


def html_table(title: str, noun: str, items: Sequence[Any], columns: Sequence[Column], words: int) -> str:
    rows: list[list[Cell]] = [[Name(item.name), *(column.of(item) for column in columns)] for item in items]
    return table([title, *(column.heading for column in columns)], rows, noun, words=words)


def text_table(title: str, items: Sequence[Any], columns: Sequence[Column]) -> list[str]:
    rows = [[*(column.of(item) or "-" for column in columns), printable(item.name)] for item in items]
    return aligned([[*(column.heading for column in columns), title], *rows])


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The last column is for names, which stay whole so that they can be copied; the rest align right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]
