"""Read ONE's list file: a line is a record, and names a file for each input or one file for all."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ...errors import DataError, quoted, warn
from ...io.text import excerpt
from ..catalog import Catalog
from ..inputs import Inputs, located
from ..label_tables import labels_by_line
from ..selection import is_grouped
from ..sources import Indexed
from ..tables import (
    DELIMITERS,
    INDEX_HEADING,
    MOST_HEADINGS,
    header_text,
    is_comment,
    numbered_lines,
    split_fields,
    unquoted,
    without_remark,
)
from .file_finder import FileFinder
from .record_files import Row, open_files

_WORD = re.compile(r"""\"[^"]*"|'[^']*'(?!\S)|\S+""")
_PATH_SIGN = re.compile(r"[/\\]\w|\w\.[A-Za-z]")
_HEADING_WORD = re.compile(r"(?i)\b(file|path|name|filename|filepath)s?\b")
_INDEX = re.compile(r'"?\d+"?\s*[,;\t|]')  # a table's first column, as pandas writes it
_LABEL = re.compile(r"""(.*\.[A-Za-z]\w*["']?)[\s,;|]+[^\s,;|./\\][^./\\]*(?:\.0+)?[,;|]*""")  # after a file
_MOST_WORDS = 40


@dataclass(frozen=True)
class _Header:
    order: list[int]  # for each input, its place among the columns of files
    columns: tuple[int, ...] = ()  # where those are, in a table that has others too
    delimiter: str = ","

    def pick(self, line: str) -> str:
        """The line without the columns that feed no input."""
        if not self.columns:
            return line
        cells = split_fields(line, self.delimiter)
        if len(cells) > self.columns[-1]:
            return " ".join(f'"{cells[column]}"' for column in self.columns)
        if self.order != sorted(self.order):
            raise DataError("it has fewer columns than the header above, so their order is in doubt")
        return line

    def ordered(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(paths[i] for i in self.order) if len(paths) == len(self.order) else paths


def open_list(path: Path, text: str, inputs: Inputs) -> Indexed:
    inputs.refuse_options(["bind"], "data that gives its inputs in order")
    count = len(inputs.tensors)
    bad: dict[int, str] = {}
    as_one = inputs.options.format == "list"
    column, stop = cache(lambda: labels_by_line(text)), inputs.stop
    with suppress(DataError):  # Labels that nobody has asked for may be anything.
        if stop and is_grouped(list(column().values())):
            stop = None
    rows = read_list(path, text, stop, inputs, bad if inputs.skips_bad else None, as_one)

    def labels() -> list[str] | None:
        by_place = {f"{quoted(path)}, line {number}": label for number, label in column().items()}
        if by_place and (bare := [place for place, _ in rows if place not in by_place]):
            raise DataError(f"{bare[0]} has no label")
        return [by_place[place] for place, _ in rows] if by_place else None

    for index, (place, paths) in enumerate(rows):
        if len(paths) not in (1, count) and index not in bad:
            bad[index] = f"it names {len(paths)} files, but {inputs.takes}"
            if not inputs.skips_bad:
                raise DataError(f"{place}: {bad[index]}")
    return open_files(rows, inputs, Catalog(labels=labels, is_cut=len(rows) == stop), bad=bad)


def read_list(
    path: Path,
    text: str,
    limit: int | None = None,
    inputs: Inputs | None = None,
    bad: dict[int, str] | None = None,
    as_one: bool = False,
) -> list[Row]:
    """The files of each record; all exist. Without `inputs`, a line may name any number.

    With `bad`, a line that names a missing file is a row without files, and the reason is noted there.
    """
    count = len(inputs.tensors) if inputs else None
    finder = FileFinder(path, inputs.working_directory if inputs else "", as_one)
    name, lines = quoted(path), list(numbered_lines(text))
    has_paths = any(_PATH_SIGN.search(line) for _, line in lines if not is_comment(line))
    rows: list[Row] = []
    header, headings = None, 0
    for number, line in lines:
        place = f"{name}, line {number}"
        with located(place):
            named = line if is_comment(line) or header is None else header.pick(line)
            paths = _find_files(named, finder, count)
            if not paths and not is_comment(line) and (bare := _without_extras(named, finder)) != named:
                paths = _find_files(named := bare, finder, count)
            if not paths and not is_comment(line) and (labelled := _LABEL.fullmatch(named)):
                paths = _find_files(named := labelled[1], finder, count)
            if paths:
                rows.append((place, header.ordered(paths) if header else paths))
            elif inputs and (found := _header(line, inputs)):
                before = header.order if header else sorted(found.order) if rows else found.order
                if found.order != before:
                    raise DataError(f"the header {excerpt(line)} contradicts the lines above; keep one order")
                header = found
            elif is_comment(line):
                continue
            elif (
                rows or (headings := headings + 1) > MOST_HEADINGS or not _is_heading(line, has_paths, finder)
            ):
                error = finder.missing(_first_missing(named, finder, count))
                if bad is None:
                    raise error
                bad[len(rows)] = str(error)
                rows.append((place, ()))
            else:
                warn(f"{place}: {excerpt(line)} is taken as a heading")
        if len(rows) == limit:
            break
    return rows


def _without_extras(line: str, finder: FileFinder) -> str:
    """Without a comment at its end, and without the number of the row."""
    index = _INDEX.match(line := without_remark(line))
    return line[index.end() :] if index and not finder.find(unquoted(index[0][:-1])) else line


def _header(line: str, inputs: Inputs) -> _Header | None:
    """A line is a header if it names all the inputs, each in a cell of its own. Prose does not."""
    text, in_order = header_text(line), list(range(len(inputs.tensors)))
    loosely = {_stem(name): position for name, position in inputs.positions.items()}
    if len(in_order) == 1:
        loosely |= dict.fromkeys(("file", "path"), 0)
    tables = [(split_fields(text, delimiter), delimiter) for delimiter in DELIMITERS if delimiter in text]
    is_doubtful = False
    for names, delimiter in (*tables, *((names, "") for names in _splits(text))):
        positions = [inputs.positions.get(name, loosely.get(_stem(name), -1)) for name in names]
        columns = tuple(column for column, position in enumerate(positions) if position >= 0)
        named, is_wide = [positions[column] for column in columns], len(names) > len(in_order)
        has_prose = is_comment(line) and any(" " in name for name in names)
        if sorted(named) == in_order and (not is_wide or (delimiter and not has_prose)):
            return _Header(sorted(in_order, key=named.__getitem__), columns if is_wide else (), delimiter)
        if delimiter or not (is_comment(line) or is_wide):
            first = int(is_wide and INDEX_HEADING.fullmatch(names[0]) is not None)
            is_doubtful |= len(in_order) > 1 and named not in (in_order, [c - first for c in columns])
    if is_doubtful:
        raise DataError(
            f"{excerpt(line)} may be a header that changes the order of the columns, and {inputs.takes}. "
            "Name every column after its input, or remove the line"
        )
    return None


def _stem(name: str) -> str:
    """The same for `mask`, `Masks` and `mask_path`."""
    return re.sub(r"(?<=.)s?(?:[ _-]?(?:file|path|name)s?){0,2}$", "", name.casefold())


def _is_heading(line: str, has_paths: bool, finder: FileFinder) -> bool:
    """A line that looks like the others but names a missing file is an error, never a heading."""
    if _PATH_SIGN.search(line) or any(finder.find(name) for names in _splits(line) for name in names):
        return False
    return has_paths or _HEADING_WORD.search(line) is not None


def _splits(line: str) -> Iterator[list[str]]:
    """The ways to split a line into names, ONE's first."""
    yield [unquoted(word) for word in _WORD.findall(line.rstrip(DELIMITERS))]
    yield [unquoted(line)]
    for delimiter in DELIMITERS:
        if delimiter in line:
            yield [field for field in split_fields(line, delimiter) if field]


def _find_files(line: str, finder: FileFinder, count: int | None) -> tuple[str, ...] | None:
    wrong_count = None
    for names in _splits(line):
        paths = tuple(filter(None, map(finder.find, names)))
        if paths and len(paths) == len(names):
            if count is None or len(paths) in (1, count):
                return paths
            wrong_count = wrong_count or paths
    words = line.strip().split(" ")
    ways = _groupings(words, finder) if len(words) <= _MOST_WORDS else []
    fitting = [way for way in ways if len(way) == count] or ways
    if len(fitting) > 1:
        raise DataError("it can be split into file names in several ways: put each name in double quotes")
    return fitting[0] if fitting else wrong_count


def _groupings(words: list[str], finder: FileFinder) -> list[tuple[str, ...]]:
    """Ways to join the words into files that exist, for names with spaces and no quotes.

    Two for each number of files are enough to show a doubt; all of them could be billions.
    """
    ways_to: list[list[tuple[str, ...]]] = [[()]]  # by the number of words used up
    for end in range(1, len(words) + 1):
        by_length: dict[int, list[tuple[str, ...]]] = defaultdict(list)
        for start, ways in enumerate(ways_to):
            if ways and words[end - 1] and (path := finder.find(unquoted(" ".join(words[start:end])))):
                for way in ways:
                    by_length[len(way)].append((*way, path))
        ways_to.append([way for alike in by_length.values() for way in alike[:2]])
    return ways_to[-1]


def _first_missing(line: str, finder: FileFinder, count: int | None) -> str:
    """Blame a name from the split that comes nearest to working."""

    def merit(names: list[str]) -> tuple[int, bool]:
        return sum(finder.find(name) is not None for name in names), len(names) == count

    return next((name for name in max(_splits(line), key=merit) if not finder.find(name)), line)
