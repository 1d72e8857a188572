"""Read labels from text: a table of files and their classes, or class numbers in the records' order."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..errors import DataError
from ..io.text import excerpt
from .catalog import is_label_name
from .file_names import FileLabel, has_record_suffix
from .tables import (
    DELIMITERS,
    INDEX_HEADING,
    MOST_HEADINGS,
    cells_of,
    header_text,
    is_comment,
    natural_order,
    numbered_lines,
    split_fields,
    unquoted,
    without_remark,
)

ADVICE = "Give a .npy file, or text with a file and its class on each line, or one class number a line."
# As numpy.savetxt writes them too; a fraction is refused later.
NUMBER = re.compile(r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
_WORD = re.compile(r"(?i)(?<![\w#/])(?!(?:nan|inf|na|n/a|null|none)\b)[^\W\d]")
_KEY_HEADING = re.compile(r"(?i)index|idx|(?:.*[ _])?id|(?:file|image|img|path|sample|record).*")
_OTHER_HEADING = re.compile(INDEX_HEADING.pattern + "|(?:note|remark|comment)s?|split|fold")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*$')
_MISSING = re.compile(r"(?i)|[-?]|nan|n/?a|null|#.*")
_GAP = re.compile(r"\s*(?:->|=>?|:(?![/\\]))\s*|\s+")
_MOST_GAPS, _LONGEST_ROW = 40, 1 << 12


def labels_by_line(text: str) -> dict[int, str]:
    """Those in a list of records' files. Empty if it has none."""
    return {row.line: row.label for row in file_labels(text, has_record_suffix, in_list=True)}


def file_labels(text: str, is_file: Callable[[str], bool], *, in_list: bool = False) -> list[FileLabel]:
    """Empty unless the rows begin within MOST_HEADINGS lines, with a file and something else."""
    above: list[list[str]] = []
    headings: list[list[str]] = []  # those of them that are no comments, and name a column of files
    rows: list[tuple[int, str, list[str]]] = []
    for number, line in _table_lines(text):
        cells = None if is_comment(line) else _cells_with_file(without_remark(line), is_file)
        if cells:
            rows.append((number, line, cells))
        elif not rows:
            above.append(cells_of(header_text(line)))
            if not is_comment(line) and any(map(_KEY_HEADING.fullmatch, above[-1])):
                headings.append(above[-1])
            if len(above) > MOST_HEADINGS and not is_comment(line):
                return []
        elif not is_comment(line) and cells_of(line) not in above:
            raise DataError(f"{excerpt(line)} on line {number} names no record")
        if len(rows) == MOST_HEADINGS and not _has_others(rows):
            return []
    if not _has_others(rows):
        return []
    headers = [cells for cells in above if any(map(is_label_name, cells))] or headings or [[]]
    header = headers[-1]
    # By vote, since a class or a row's number may be some file's name too.
    votes = Counter(column for *_, cells in rows for column, cell in enumerate(cells) if is_file(cell))
    key = max(votes, key=lambda column: (votes[column], not is_label_name(_at(header, column))))
    if (column := _class_column(header, [cells for *_, cells in rows], key, in_list)) is None:
        return []
    for number, line, cells in rows:
        if _MISSING.fullmatch(_at(cells, column)):
            raise DataError(f"{excerpt(line)} on line {number} has no label")
    return [FileLabel(number, _at(cells, key), cells[column]) for number, _, cells in rows]


def require_ascending(keys: Sequence[str], what: str) -> None:
    if (order := list(map(natural_order, keys))) != sorted(order):
        raise DataError(
            f"their {what} is not in ascending order, and names no files of the records, so labels pair with "
            "them by position alone. Put the rows in the records' order, and leave that column out"
        )


def _cells_with_file(line: str, is_file: Callable[[str], bool]) -> list[str] | None:
    return next((cells for cells in _splits(line) if any(map(is_file, cells))), None)


def _splits(line: str) -> Iterator[list[str]]:
    """The ways to split a line, the surest first. Names of files and of classes may have spaces."""
    yield from (split_fields(line, delimiter) for delimiter in "\t;|," if delimiter in line)
    words = split_fields(line, " ")
    cells = words[1:] if words and NUMBER.fullmatch(words[0]) else words  # after a row's number
    if (
        cells
        and has_record_suffix(cells[0])
        and any(NUMBER.fullmatch(c) or has_record_suffix(c) for c in cells[1:])
    ):
        yield words
    gaps = list(_GAP.finditer(line))[:_MOST_GAPS]
    pairs = [[unquoted(line[: gap.start()]), unquoted(line[gap.end() :])] for gap in gaps]
    yield from sorted(pairs, key=lambda pair: not has_record_suffix(pair[0]))
    yield [unquoted(line)]


def _has_others(rows: Sequence[tuple[int, str, list[str]]]) -> bool:
    return any(len(cells) > 1 and not all(map(has_record_suffix, cells)) for *_, cells in rows)


def _table_lines(text: str) -> list[tuple[int, str]]:
    """A line for each row, though a quoted cell may have several. A spreadsheet's last row may be a sum."""
    lines: list[tuple[int, str]] = []
    is_open = False
    for number, line in numbered_lines(text):
        has_odd_quotes = line.count('"') % 2 == 1
        if is_open:
            lines[-1], is_open = (lines[-1][0], f"{lines[-1][1]} {line}"[:_LONGEST_ROW]), not has_odd_quotes
        else:
            lines.append((number, line))
            is_open = has_odd_quotes and not is_comment(line) and _OPEN_QUOTE.search(line) is not None
    return lines[:-1] if lines and re.match(r'(?i)"?total\b\W*(?:\d|$)', lines[-1][1]) else lines


def _at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _class_column(header: list[str], rows: list[list[str]], key: int, in_list: bool) -> int | None:
    columns = {n: [_at(cells, n) for cells in rows] for n in range(max(map(len, rows))) if n != key}
    columns = {n: cells for n, cells in columns.items() if any(cells) and not has_record_suffix(cells[0])}
    if named := [n for n in columns if is_label_name(_at(header, n))]:
        found = [n for n in named if any(map(NUMBER.fullmatch, columns[n]))] or named  # not the names
    elif in_list:  # It may have columns for any purpose, and numbers for its rows.
        found = [] if len(header) > 1 else [n for n in columns if n > key]
    else:
        found = [n for n in columns if n >= len(header) or not _OTHER_HEADING.fullmatch(header[n])]
        found = [n for n in found if n > key or not _counts(columns[n])] or found
    if len(found) > 1:
        raise DataError("several columns could hold the labels. Name one `label` in a header, and no other")
    return found[0] if found else None


def _counts(cells: list[str]) -> bool:
    return len(cells) > 1 and any(cells == [str(n + start) for n in range(len(cells))] for start in (0, 1))


def numbers_in_order(text: str) -> np.ndarray:
    """A table's column, or a single row, where no files are named.

    A label that is taken for a heading or left blank is missed when they are counted against the records.
    """
    lines = _table_lines(text)
    body = [(number, line) for number, line in lines if not is_comment(line)]
    for _ in range(MOST_HEADINGS):
        if len(body) > 1 and _is_heading(body[0][1]):
            body.pop(0)
    if not body:
        raise DataError(f"the file holds none. {ADVICE}")
    above = [cells_of(header_text(line)) for number, line in lines if number < body[0][0]]
    header = next((cells for cells in above[::-1] if any(map(is_label_name, cells))), None)
    rows = [cells_of(line) for _, line in body]
    column, width = _label_column(header or (above[-1] if above else []), rows)
    if len(rows) == 1 and width == 1:
        body, rows = body * len(rows[0]), [[cell] for cell in rows[0]]
    has_plain = any(row[column].isdigit() for row in rows if column < len(row))
    for (number, line), row in zip(body, rows, strict=True):
        cell = _at(row, column) if len(row) <= width else ""
        if not NUMBER.fullmatch(cell) or (has_plain and re.fullmatch(r"[1-9]\d*\.000", cell)):  # a thousand?
            raise DataError(f"they have {excerpt(line)} on line {number}. {ADVICE}")
    return np.array([float(row[column]) for row in rows])


def _is_heading(line: str) -> bool:
    """Words, a row of units, or the `,0` that pandas writes above an index and a column without a name."""
    cells = cells_of(line)
    numbers = cells if any(delimiter in line for delimiter in DELIMITERS) else cells[:1]
    return cells in (["", "0"], ["", "-"]) or (
        bool(_WORD.search(line)) and not any(map(NUMBER.fullmatch, numbers))
    )


def _label_column(header: list[str], rows: list[list[str]]) -> tuple[int, int]:
    """Its position, and the number of columns."""
    named = [column for column, cell in enumerate(header) if is_label_name(cell)]
    is_table = len(header) > 1 and max(map(len, rows)) > 1
    if is_table and len(named) == 1:
        for column, cell in enumerate(header):
            if column != named[0] and _KEY_HEADING.fullmatch(cell):
                require_ascending(
                    [row[column] for row in rows if column < len(row)], f"column {excerpt(cell)}"
                )
        return named[0], len(header)
    counts = _counts([_at(row, 0) for row in rows])
    has_second = any(cell.strip("0") for row in rows for cell in row[1:])  # 3,0 may be 3.0
    if counts and not has_second and len(header) in (1, 2) and INDEX_HEADING.fullmatch(header[0]):
        raise DataError(f"their only column with values numbers the rows. {ADVICE}")
    is_pandas = len(header) == 2 and not header[0]
    return (1, 2) if is_pandas or (counts and has_second) else (0, 1)
