"""Split text that people type or export into lines, comments and cells.

`csv` splits a line. Its `Sniffer` cannot be trusted with the rest: it takes a file name's letter for the
delimiter, and knows no comments or titles.
"""

import csv
import re
from collections.abc import Iterator

DELIMITERS = ",;\t|"
# Editors and web pages leave these behind: odd spaces, marks of no width, DOS's end of file.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u202a\u202c\x1a"
_PADDING = " \t\xa0\u3000" + _INVISIBLE
# Not a spreadsheet's #N/A, #REF! or ####. Text pasted from Markdown has fences.
_COMMENT = re.compile(r"```|\s*(?:\"(?=# ))?#(?!#{3,}(?:[,;\t]|$)|N/A|[A-Z/0]+[!?])")
INDEX_HEADING = re.compile(r"(?i)|#|index|idx|id|no\.?|row|Unnamed: 0")
MOST_HEADINGS = 20  # A file with more is some other text, and should not get a warning for every line.


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that hold something, with their numbers from 1. Tabs at the start may be empty cells."""
    for number, line in enumerate(re.split("\r\n|\r|\n", text), 1):
        if line.strip(_PADDING + DELIMITERS + '"'):
            yield number, line.rstrip(_PADDING).lstrip(_PADDING.replace("\t", ""))


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def header_text(line: str) -> str:
    """What may name the columns: the line without a comment's `#` and an opening such as `columns:`."""
    return re.sub(r"(?i)^\s*#+ *(?:(?:columns?|fields?|format|header|order|inputs?) *: +)?", "", line)


def without_remark(line: str) -> str:
    """Without a comment at its end."""
    return re.split(r"\s#\s", line, maxsplit=1)[0].rstrip() if "#" in line else line


def split_fields(line: str, delimiter: str) -> list[str]:
    """The fields without their quotes and padding, and without the empty ones at the end."""
    try:
        fields = list(map(unquoted, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
    except csv.Error:
        return [line]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def unquoted(field: str) -> str:
    field = field.strip(_PADDING)
    is_quoted = len(field) > 1 and field[0] + field[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019")
    return field[1:-1].strip(_PADDING) if is_quoted else field


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key that sorts 2 before 10."""
    parts = re.split(r"([0-9]{1,255})", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def cells_of(line: str) -> list[str]:
    """Split at the line's own delimiter, or else at spaces."""
    line = without_remark(line).strip("[]")
    return split_fields(line, next((d for d in DELIMITERS if d in line), " "))
