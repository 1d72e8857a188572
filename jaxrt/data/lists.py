"""ONE's list file: a line is a record, and names a file for each input or one file for all."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError, quoted, warn
from .inputs import Inputs, located
from .record_files import Row, open_files
from .sources import Indexed
from .text import (
    DELIMITERS,
    MOST_HEADINGS,
    FileFinder,
    excerpt,
    is_comment,
    numbered_lines,
    split_fields,
    unquoted,
)

_WORD = re.compile(r"""\"[^"]*"|'[^']*'(?!\S)|\S+""")
_PATH_SIGN = re.compile(r"[/\\]\w|\w\.[A-Za-z]")
_HEADING_WORD = re.compile(r"(?i)\b(file|path|name|filename|filepath)s?\b")
_MOST_WORDS = 40


def open_list(path: Path, text: str, inputs: Inputs) -> Indexed:
    count = len(inputs.tensors)
    bad: dict[int, str] = {}
    rows = read_list(path, text, inputs.options.limit, inputs, bad if inputs.skips_bad else None)
    for index, (place, paths) in enumerate(rows):
        if len(paths) not in (1, count) and index not in bad:
            bad[index] = f"it names {len(paths)} files, but {inputs.takes}"
            if not inputs.skips_bad:
                raise DataError(f"{place}: {bad[index]}")
    return open_files(rows, inputs, bad=bad)


def read_list(
    path: Path,
    text: str,
    limit: int | None = None,
    inputs: Inputs | None = None,
    bad: dict[int, str] | None = None,
) -> list[Row]:
    """The files of each record; all exist. Without `inputs`, a line may name any number.

    With `bad`, a line that names a missing file is a row without files, and the reason is noted there.
    """
    count = len(inputs.tensors) if inputs else None
    order: list[int] = []
    finder = FileFinder(path, inputs.working_directory if inputs else "")
    name, lines = quoted(path), list(numbered_lines(text))
    has_paths = any(_PATH_SIGN.search(line) for _, line in lines)
    rows: list[Row] = []
    headings = 0
    for number, line in lines:
        place = f"{name}, line {number}"
        with located(place):
            paths = _find_files(line, finder, count)
            if paths:
                rows.append((place, tuple(paths[i] for i in order) if len(order) == len(paths) else paths))
            elif not rows and inputs and (named := _column_order(line, inputs)):
                order = named
            elif is_comment(line):
                continue
            elif (
                rows or (headings := headings + 1) > MOST_HEADINGS or not _is_heading(line, has_paths, finder)
            ):
                error = finder.missing(_first_missing(line, finder, count))
                if bad is None:
                    raise error
                bad[len(rows)] = str(error)
                rows.append((place, ()))
            else:
                warn(f"{place}: {excerpt(line)} is taken as a heading; files feed the inputs in order")
        if len(rows) == limit:
            break
    return rows


def _column_order(line: str, inputs: Inputs) -> list[int]:
    """The column of each input, if the line is a header that names them all."""
    for names in _readings(line):
        positions = [inputs.positions.get(name, -1) for name in names]
        if sorted(positions) == list(range(len(inputs.tensors))):
            return sorted(range(len(names)), key=positions.__getitem__)
    return []


def _is_heading(line: str, has_paths: bool, finder: FileFinder) -> bool:
    """A line that looks like the others but names a missing file is an error, never a heading."""
    if _PATH_SIGN.search(line) or any(finder.find(name) for names in _readings(line) for name in names):
        return False
    return has_paths or _HEADING_WORD.search(line) is not None


def _readings(line: str) -> Iterator[list[str]]:
    """The ways to split a line into names, ONE's first."""
    yield [unquoted(word) for word in _WORD.findall(line.rstrip(DELIMITERS))]
    yield [unquoted(line)]
    for delimiter in DELIMITERS:
        if delimiter in line:
            yield [field for field in split_fields(line, delimiter) if field]


def _find_files(line: str, finder: FileFinder, count: int | None) -> tuple[str, ...] | None:
    wrong_count = None
    for names in _readings(line):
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
    """Blame a name from the reading that comes nearest to working."""

    def merit(names: list[str]) -> tuple[int, bool]:
        return sum(finder.find(name) is not None for name in names), len(names) == count

    return next((name for name in max(_readings(line), key=merit) if not finder.find(name)), line)
