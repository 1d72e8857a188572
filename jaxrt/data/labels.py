"""Read the class label of each record from a file or a sequence."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, quoted
from ..graph.batch import Batch
from ..io.file_kinds import NPY_MAGIC
from ..io.reading import naming_mixups
from ..io.text import excerpt, text_of
from .formats.numpy_files import parse_npy
from .inputs import located
from .records import Records
from .tables import (
    DELIMITERS,
    INDEX_HEADING,
    MOST_HEADINGS,
    header_text,
    is_comment,
    natural_order,
    numbered_lines,
    split_fields,
    without_remark,
)

_ADVICE = "Give a .npy file, or a text file with one class number a line or a column named label."
# As numpy.savetxt writes them too; a fraction is refused later.
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
_WORD = re.compile(r"(?i)(?<![\w#/])(?!(?:nan|inf|na|n/a|null|none)\b)[^\W\d]")
_LABEL_HEADING = re.compile(r"(?i)(?:label|class|target|category|y)(?:e?s)?(?:[ _-]?(?:id|idx|index|true))?")
_KEY_HEADING = re.compile(r"(?i)index|idx|(?:.*[ _])?id|(?:file|image|img|path|sample|record).*")


class Labels:
    """The labels of opened records, under the records' own numbers. See `labels_for`."""

    def __init__(self, values: np.ndarray, records: Records) -> None:
        self._values, self._records = values, records

    def of(self, batch: Batch) -> np.ndarray:
        """int64 [batch.count], or [batch.count, tokens], where a negative label marks a token to ignore."""
        check_count(self._values, batch.start + batch.count, may_exceed=True)
        return self._values[batch.start : batch.start + batch.count]

    def check_all_used(self, count: int) -> None:
        """After a pass over `count` records: a label too many may have shifted them all."""
        if self._records.source.count is None and count != self._records.limit:
            check_count(self._values, count)


def labels_for(records: Records, labels: Any = None) -> Labels | None:
    """The records' labels: the user's `labels`, or else those that the data carries, or else None.

    Open the records with the user's options as they are (limit and all), and call this before reading any:

        records = open_records(data, model, data_options)
        truth = labels_for(records, labels)
        for batch in records.batches(size_for):
            expected = truth.of(batch)  # it uses batch.start and batch.count alone
        truth.check_all_used(count)

    A loader's labels come with its records, so ask for a batch's only once it has been read. For several
    passes, read `records.replayable()`: `truth` holds for those too. Records that are opened again, as for
    another model, need a call of their own, since a loader may shuffle.
    """
    if labels is None:
        return None
    values = read_labels(labels)
    if records.source.count is not None:
        check_count(values, records.source.count, limit=records.limit)
    return Labels(values, records)


def read_labels(labels: Any) -> np.ndarray:
    """From a path or a sequence, to int64 [records]."""
    is_path = isinstance(labels, str | os.PathLike)
    name = f"the labels {quoted(labels)}" if is_path else "the labels"
    try:
        array = _read(Path(labels), name) if is_path else np.asarray(labels)
    except (ValueError, EOFError, OverflowError) as error:
        raise DataError(f"cannot read {name} ({error}). {_ADVICE}") from error
    if array.ndim == 0 or array.size != len(array) or not array.size or array.dtype.kind not in "biuf":
        raise DataError(
            f"{name} are {array.dtype}{list(array.shape)}, expected one class number for each record"
        )
    array = array.reshape(-1)
    if len(wrong := np.flatnonzero(~((array >= 0) & (array < 2**31) & (array == np.floor(array))))):
        raise DataError(
            f"{name} give record {wrong[0]} the class {array[wrong[0]]:g}, expected a whole number from 0"
        )
    return array.astype(np.int64)


def check_count(
    labels: np.ndarray, records: int, *, may_exceed: bool = False, limit: int | None = None
) -> None:
    """One for each record of the data set, or for each of those within the limit."""
    if len(labels) in (records, limit and min(limit, records)) or (may_exceed and len(labels) > records):
        return
    found, hint = f"at least {records}" if may_exceed else records, ""
    if len(labels) == records + 1 and labels[0] == 0:
        hint = ". The first, 0, may be the header that pandas writes: save them with header=False"
    raise DataError(f"there are {len(labels)} labels for {found} records; give one for each, in order{hint}")


def check_rest(labels: np.ndarray, rest: Records) -> None:
    """Count the records past a limit, where only reading them can tell. They may never end."""
    if len(labels) != rest.start:
        with closing(rest.window(rest.start, len(labels) + 1).batches(lambda _: 1)) as batches:
            count = rest.start + sum(batch.count for batch in batches)
        check_count(labels, count, may_exceed=count > len(labels))


def _read(path: Path, name: str) -> np.ndarray:
    with located(f"cannot read {name}"), open(path, "rb") as file:
        if file.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC):
            return parse_npy(file.read())
        with naming_mixups(path, "labels"):
            return _numbers(text_of(file))


def _numbers(text: str | None) -> np.ndarray:
    """A table's column, or a single row.

    A label that is taken for a heading or left blank is missed when they are counted against the records.
    """
    if text is None:
        raise DataError(f"the file is neither .npy nor text. {_ADVICE} Save text as UTF-8.")
    lines = list(numbered_lines(text))
    body = [(number, line) for number, line in lines if not is_comment(line)]
    for _ in range(MOST_HEADINGS):
        if len(body) > 1 and _is_heading(body[0][1]):
            body.pop(0)
    if not body:
        raise DataError(f"the file holds none. {_ADVICE}")
    above = [_cells(header_text(line)) for number, line in lines if number < body[0][0]]
    header = next((cells for cells in above[::-1] if any(map(_LABEL_HEADING.fullmatch, cells))), None)
    rows = [_cells(line) for _, line in body]
    column, width = _label_column(header or (above[-1] if above else []), rows)
    if len(rows) == 1 and width == 1:
        body, rows = body * len(rows[0]), [[cell] for cell in rows[0]]
    has_plain = any(row[column].isdigit() for row in rows if column < len(row))
    for (number, line), row in zip(body, rows, strict=True):
        is_label = column < len(row) <= width and row[0].casefold() != "total"  # a spreadsheet's sum
        cell = row[column] if is_label else ""
        if not _NUMBER.fullmatch(cell) or (has_plain and re.fullmatch(r"[1-9]\d*\.000", cell)):  # a thousand?
            raise DataError(f"they have {excerpt(line)} on line {number}. {_ADVICE}")
    return np.array([float(row[column]) for row in rows])


def _cells(line: str) -> list[str]:
    line = without_remark(line).strip("[]")
    return split_fields(line, next((d for d in DELIMITERS if d in line), " "))


def _is_heading(line: str) -> bool:
    """Words, or the `,0` that pandas writes above an index and a column without a name."""
    cells = _cells(line)
    numbers = cells if any(delimiter in line for delimiter in DELIMITERS) else cells[:1]
    return cells == ["", "0"] or (bool(_WORD.search(line)) and not any(map(_NUMBER.fullmatch, numbers)))


def _label_column(header: list[str], rows: list[list[str]]) -> tuple[int, int]:
    """Its position, and the number of columns."""
    named = [column for column, cell in enumerate(header) if _LABEL_HEADING.fullmatch(cell)]
    is_table = len(header) > 1 and max(map(len, rows)) > 1
    if is_table and len(named) == 1:
        for column, cell in enumerate(header):
            keys = [natural_order(row[column]) for row in rows if column < len(row)]
            if column != named[0] and _KEY_HEADING.fullmatch(cell) and keys != sorted(keys):
                raise DataError(
                    f"their column {excerpt(cell)} is not in ascending order, and labels pair with records "
                    "by position alone. Put the rows in the records' order, and leave that column out"
                )
        return named[0], len(header)
    first = [row[0] if row else "" for row in rows]
    counts = len(rows) > 1 and any(first == [str(n + start) for n in range(len(rows))] for start in (0, 1))
    has_second = any(cell.strip("0") for row in rows for cell in row[1:])  # 3,0 may be 3.0
    if counts and not has_second and len(header) in (1, 2) and INDEX_HEADING.fullmatch(header[0]):
        raise DataError(f"their only column with values numbers the rows. {_ADVICE}")
    is_pandas = len(header) == 2 and not header[0]
    return (1, 2) if is_pandas or (counts and has_second) else (0, 1)
