"""Read Arm NN's CSV: rows of pass id, binding id and a text file of numbers. A pass is one record."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

from ...errors import DataError, quoted, warn
from ...io.text import excerpt
from ..catalog import Catalog
from ..inputs import Inputs, located
from ..sources import Indexed
from ..tables import (
    DELIMITERS,
    INDEX_HEADING,
    MOST_HEADINGS,
    header_text,
    is_comment,
    numbered_lines,
    split_fields,
    without_remark,
)
from .file_finder import FileFinder
from .record_files import Row, open_files

# A spreadsheet may write 1 as 1.0 or 1E+00.
_NUMBER = re.compile(r"[-+]?\d{1,20}(?:\.\d{0,40})?(?:[eE][-+]?\d\d?)?")
_COLUMN_WORDS = ("pass", "bind", "path|file")
# A header's cell is made of these words alone. Prose that mentions passes and bindings has others.
_ID_CELL = re.compile(
    r"(?i)(?:pass|bind(?:ing)?|input|layer|tensor|inference|idx?|index|n[or]|num(?:ber)?|[\W_])+"
)
_LINES_TO_TELL = 20


@dataclass(frozen=True)
class _Entry:
    line: int
    pass_id: int
    binding: int
    name: str


def looks_like_csv(text: str) -> bool:
    """Whether early lines have two ids or a header. A list has at most an index, under numbered columns."""
    lines = (line for _, line in numbered_lines(text) if not is_comment(line))
    for position, line in enumerate(islice(lines, _LINES_TO_TELL)):
        for row in (list(filter(None, split_fields(line, d))) for d in DELIMITERS):
            numbers = sum(_NUMBER.fullmatch(field) is not None for field in row)
            if (numbers > 1 and (position or numbers < len(row))) or "pass id" in map(str.lower, row):
                return True
    return False


def open_csv(path: Path, text: str, inputs: Inputs) -> Indexed:
    finder, name = FileFinder(path, inputs.working_directory, inputs.options.format == "csv"), quoted(path)
    passes: dict[int, dict[int, _Entry]] = defaultdict(dict)
    for entry in _entries(name, text, finder):
        with located(f"{name}, line {entry.line}"):
            position = _position(entry.binding, inputs)
            earlier = passes[entry.pass_id].setdefault(position, entry)
            if earlier is not entry:
                raise DataError(
                    f"pass {entry.pass_id} already feeds input {inputs.tensors[position].describe()}, "
                    f"on line {earlier.line}. Give each record a pass id of its own"
                )
    rows: list[Row] = []
    bad: dict[int, str] = {}
    # Arm NN keeps pass ids unsigned, so negative ones run last.
    for pass_id in sorted(passes, key=lambda id: (id < 0, id))[: inputs.stop]:
        paths = []
        for position, tensor in enumerate(inputs.tensors):
            if (found := passes[pass_id].get(position)) is None:
                line = next(iter(passes[pass_id].values())).line
                raise DataError(
                    f"{name}, line {line}: pass {pass_id} has no row for input {tensor.describe()}"
                )
            with located(f"{name}, line {found.line}"):
                file = finder.find(found.name)
            if file is not None:
                paths.append(file)
            elif inputs.skips_bad:
                bad.setdefault(len(rows), str(finder.missing(found.name)))
            else:
                raise DataError(f"{name}, line {found.line}: {finder.missing(found.name)}")
        rows.append((f"{name}, pass {pass_id}", tuple(paths)))
    return open_files(rows, inputs, Catalog(is_cut=len(rows) < len(passes)), as_text=True, bad=bad)


def _position(binding: int, inputs: Inputs) -> int:
    if str(binding) in inputs.bound:
        return inputs.bound[str(binding)]
    if len(inputs.tensors) == 1:
        return 0
    if binding in range(len(inputs.tensors)) and binding not in inputs.bound.values():
        return binding
    raise DataError(
        f"binding id {binding} is not the position of a free input, and {inputs.takes}. "
        f"Say which input each id feeds, as in --bind {binding}=NAME"
    )


def _entries(name: str, text: str, finder: FileFinder) -> Iterator[_Entry]:
    columns: list[int] = []
    width, has_begun, passed = 3, False, 0
    for number, line in numbered_lines(text):
        fields, place = _fields(without_remark(line)), f"{name}, line {number}"
        with located(place):
            is_row = not is_comment(line) and any(_NUMBER.fullmatch(f) or finder.find(f) for f in fields)
            if not is_row and (named := _named_columns(line)):
                if named != (columns or ([0, 1, 2] if has_begun else named)):
                    raise DataError(
                        f"the header {excerpt(line)} contradicts the lines above it; keep one order"
                    )
                columns, width = named, max(width, len(_fields(header_text(line))))
            elif is_comment(line):
                continue
            elif is_row or has_begun:
                has_begun = True
                yield _entry(number, fields, columns, width)
            elif (passed := passed + 1) > MOST_HEADINGS:
                raise DataError("no row so far has a pass id, a binding id and the path of a text file")
            else:
                warn(f"{place}: {excerpt(line)} has no ids, and is taken as a heading")


def _fields(line: str) -> list[str]:
    """Split at the first delimiter that the line has: a later one may be part of a file's name."""
    first = re.search(f"[{DELIMITERS}]", line.lstrip())
    if first and not re.match(r"\s*\d+ +\d+ +[^,;|\s]", line):
        return split_fields(line, first[0])
    return split_fields(line, " ") if '"' in line else line.split(None, 2)


def _named_columns(line: str) -> list[int] | None:
    """Where a header puts the pass id, the binding id and the file. None for a comment or a title."""
    cells = _fields(text := header_text(line))
    passes, bindings, files = (
        [i for i, c in enumerate(cells) if re.search(w, c, re.I)] for w in _COLUMN_WORDS
    )
    ids = [[i for i in found if _ID_CELL.fullmatch(cells[i])] for found in (passes, bindings)]
    others = [i for i, c in enumerate(cells) if i not in ids[0] + ids[1] and not INDEX_HEADING.fullmatch(c)]
    files = [i for i in others if i in files] or others
    is_delimited = any(delimiter in text for delimiter in DELIMITERS)
    names_ids = len(ids[0]) == len(ids[1]) == 1 and ids[0] != ids[1]
    if names_ids and files and (is_delimited or len(cells[files[0]].split()) == 1):
        return [*ids[0], *ids[1], files[0]]
    is_prose = is_comment(line) and not any(ids) and any(" " in cell for cell in cells)
    is_reordered = passes[:1] not in ([], [0]) or bindings[:1] not in ([], [1])
    if is_delimited and len(cells) > 2 and is_reordered and not is_prose:
        raise DataError(
            f"{excerpt(line)} may be a header that changes the order of the columns. "
            "Name them pass id, binding id and file, or remove the line"
        )
    return None


def _entry(number: int, fields: list[str], columns: list[int], width: int) -> _Entry:
    if columns and max(columns) < len(fields) <= width:
        fields = [fields[column] for column in columns]
    elif not columns:
        fields = [field for field in fields if field]
    if len(fields) != 3:
        raise DataError(
            f"it has {len(fields)} field(s), expected 3: pass id, binding id and the path of a text file. "
            "Put a path with a separator in double quotes; save a table of values as .npy"
        )
    ids = []
    for label, field in zip(("pass id", "binding id"), fields, strict=False):
        if not _NUMBER.fullmatch(field) or Fraction(field).denominator != 1:
            raise DataError(f"the {label} is {excerpt(field)}, expected a whole number")
        ids.append(int(Fraction(field)))
    return _Entry(number, ids[0], ids[1], fields[2])
