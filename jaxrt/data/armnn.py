"""Arm NN's CSV: rows of pass id, binding id and a text file of numbers. A pass is one record."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

from ..errors import DataError, quoted, warn
from .inputs import Inputs, located
from .record_files import Row, open_files
from .sources import Indexed
from .text import DELIMITERS, MOST_HEADINGS, FileFinder, excerpt, is_comment, numbered_lines, split_fields

_NUMBER = re.compile(
    r"[-+]?\d{1,20}(?:\.\d{0,40})?(?:[eE][-+]?\d\d?)?"
)  # A spreadsheet may write 1 as 1.0 or 1E+00.
_COLUMN_WORDS = ("pass", "bind", "path|file")
_LINES_TO_TELL = 20


@dataclass(frozen=True)
class _Entry:
    line: int
    pass_id: int
    binding: int
    name: str


def looks_like_csv(text: str) -> bool:
    """Whether an early line has two numbers, one among three fields, or a header: no list file has."""
    rows = (
        split_fields(line, d) for _, line in islice(numbered_lines(text), _LINES_TO_TELL) for d in DELIMITERS
    )
    for row in rows:
        numbers = sum(_NUMBER.fullmatch(field) is not None for field in row)
        if numbers > 1 or (numbers and len(row) > 2) or "pass id" in map(str.lower, row):
            return True
    return False


def open_csv(path: Path, text: str, inputs: Inputs) -> Indexed:
    finder, name = FileFinder(path, inputs.working_directory), quoted(path)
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
    for pass_id in sorted(passes, key=lambda id: (id < 0, id))[: inputs.options.limit]:
        paths = []
        for position, tensor in enumerate(inputs.tensors):
            if (found := passes[pass_id].get(position)) is None:
                line = next(iter(passes[pass_id].values())).line
                raise DataError(
                    f"{name}, line {line}: pass {pass_id} has no row for input {tensor.describe()}"
                )
            if (file := finder.find(found.name)) is not None:
                paths.append(file)
            elif inputs.skips_bad:
                bad.setdefault(len(rows), str(finder.missing(found.name)))
            else:
                raise DataError(f"{name}, line {found.line}: {finder.missing(found.name)}")
        rows.append((f"{name}, pass {pass_id}", tuple(paths)))
    return open_files(rows, inputs, as_text=True, bad=bad)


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
    columns, heading, has_begun, passed = None, None, False, 0
    for number, line in numbered_lines(text):
        fields, place = _fields(line), f"{name}, line {number}"
        if is_comment(line) or fields == heading:
            columns = columns or _named_columns(fields)
        elif has_begun or any(_NUMBER.fullmatch(field) or finder.find(field) for field in fields):
            has_begun = True
            with located(place):
                entry = _entry(number, fields, columns, len(heading or ()))
            yield entry
        elif named := _named_columns(fields):
            columns, heading = named, fields
        elif (passed := passed + 1) > MOST_HEADINGS:
            raise DataError(f"{place}: no row so far has a pass id, a binding id and the path of a text file")
        else:
            warn(f"{place}: {excerpt(line)} has no ids, and is taken as a heading")


def _fields(line: str) -> list[str]:
    """Split at the first delimiter that the line has: a later one may be part of a file's name."""
    first = re.search(f"[{DELIMITERS}]", line.lstrip())
    if first and not re.match(r"\s*\d+ +\d+ +[^,;|\s]", line):
        return split_fields(line, first[0])
    return split_fields(line, " ") if '"' in line else line.split(None, 2)


def _named_columns(fields: list[str]) -> list[int] | None:
    """Where a header puts the pass id, the binding id and the file, if it names them."""
    found = [[i for i, field in enumerate(fields) if re.search(word, field, re.I)] for word in _COLUMN_WORDS]
    found[2] = found[2] or [i for i, field in enumerate(fields) if field and i not in found[0] + found[1]]
    columns = [matches[0] for matches in found if matches]
    return columns if len(set(columns)) == 3 else None


def _entry(number: int, fields: list[str], columns: list[int] | None, width: int) -> _Entry:
    if columns and max(columns) < len(fields) <= max(width, 3):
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
