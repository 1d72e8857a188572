"""Build HTML for notebooks. It has no script or colour, so it suits any theme and survives sanitizers."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import printable

MISSING = "\N{EN DASH}"
SHOWN = 12  # rows, where a table has more than WHOLE
WHOLE = 20
_FOLDED = 400
_NAME_LENGTH = 48
_STYLE = (
    "<style>.jaxrt table{border-collapse:collapse;margin:0 0 .8em;font-variant-numeric:tabular-nums}"
    ".jaxrt th,.jaxrt td{padding:.2em .6em;border-bottom:1px solid #8884;white-space:nowrap}"
    ".jaxrt.jaxrt [align=left]{text-align:left}.jaxrt.jaxrt [align=right]{text-align:right}"
    ".jaxrt.jaxrt code{background:none;color:inherit;padding:0;white-space:pre;unicode-bidi:isolate}"
    ".jaxrt.jaxrt p{margin:.4em 0}.jaxrt summary{cursor:pointer}</style>"
)


@dataclass(frozen=True)
class Name:
    """Text from a user's file. A long one is shortened, and shows in full under the pointer."""

    text: str


Cell = str | Name | None


def shortened(text: str, length: int) -> str:
    """Converters put what tells names apart at the ends, mostly the last, so the middle goes."""
    if len(text) <= length:
        return text
    head = length // 3
    return f"{text[:head]}\N{HORIZONTAL ELLIPSIS}{text[len(text) - (length - head - 1) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def interval(low: float, high: float) -> str:
    return f"{low + 0:.4g} to {high + 0:.4g}"  # adding 0 drops the sign of -0


def block(*parts: str) -> str:
    """One output, from what `paragraph` and `table` return."""
    opening = '<div class="jaxrt tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
    return "\n".join([opening + _STYLE, *filter(None, parts), "</div>"])


def paragraph(lead: str, *cells: Cell) -> str:
    """`lead` is bold."""
    return f"<p><b>{_inline(lead)}</b> {''.join(map(_inline, cells))}</p>"


def table(headings: Sequence[str], rows: Sequence[Sequence[Cell]], noun: str, *, words: int = 1) -> str:
    """The first `words` columns align left, and the others, which hold figures, right.

    A column that is None throughout is left out. Of a long table, all but the first rows are folded away.
    """
    kept = [i for i in range(len(headings)) if any(row[i] is not None for row in rows)]

    def line(tag: str, row: Sequence[Cell]) -> str:
        cells = (f'<{tag} align="{"left" if i < words else "right"}">{_inline(row[i])}</{tag}>' for i in kept)
        return f"<tr>{''.join(cells)}</tr>"

    def whole(part: Sequence[Sequence[Cell]]) -> str:
        body = "".join(line("td", row) for row in part)
        return f"<table><thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"

    if len(rows) <= WHOLE:
        return whole(rows) if rows else ""
    rest = rows[SHOWN:]
    summary = counted(len(rest), f"more {noun}") + f", of which the first {_FOLDED}" * (len(rest) > _FOLDED)
    return f"{whole(rows[:SHOWN])}\n<details><summary>{summary}</summary>{whole(rest[:_FOLDED])}</details>"


def _inline(cell: Cell) -> str:
    if not isinstance(cell, Name):
        return MISSING if cell is None else _escaped(printable(cell))
    full = printable(cell.text)
    title = f' title="{html.escape(shortened(full, 1000))}"' if len(full) > _NAME_LENGTH else ""
    return f"<code{title}>{_escaped(shortened(full, _NAME_LENGTH))}</code>"


def _escaped(text: str) -> str:
    """MathJax pairs no delimiters across elements, which holds even where a host drops our classes."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(text))
