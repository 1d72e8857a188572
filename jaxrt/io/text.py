"""Text files as people save them, and the file names inside."""

import csv
import filecmp
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import webencodings

from .. import limits
from ..errors import DataError, quoted, warn
from .files import PathLike
from .reading import within_limits

DELIMITERS = ",;\t|"
# Editors and web pages leave these behind: odd spaces, marks of no width, DOS's end of file.
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u202a\u202c\x1a"
_PADDING = " \t\xa0\u3000" + _INVISIBLE
_COMMENT = re.compile(
    r"\s*(?:\"(?=# ))?#(?!#{3,}(?:[,;\t]|$)|N/A|[A-Z/0]+[!?])"
)  # Not a spreadsheet's #N/A, #REF! or ####.
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
INDEX_HEADING = re.compile(r"(?i)|#|index|idx|id|no\.?|row|Unnamed: 0")
_BLOCK_BYTES = 1 << 20
MOST_HEADINGS = 20  # A file with more is some other text, and should not get a warning for every line.


def read_text(path: PathLike) -> str | None:
    """A file or a pipe; None if it is not text. A device or a huge binary file is not read to its end."""
    with open(path, "rb") as file:
        return text_of(file)


def text_of(file: BinaryIO) -> str | None:
    blocks: list[bytes] = []
    lines = 0
    while block := file.read(_BLOCK_BYTES):
        if not blocks and not begins_as_text(block):
            return None
        blocks.append(block)
        lines += block.count(b"\n")
        with within_limits():
            limits.require("count", lines, "its number of lines")
            limits.require("archive_bytes", _BLOCK_BYTES * (len(blocks) - 1), "its size")
    return decode_text(b"".join(blocks))


def begins_as_text(head: bytes) -> bool:
    return decode_text(head, "replace") is not None  # It may end inside a character.


def decode_text(content: bytes, errors: str = "surrogateescape") -> str | None:
    """UTF-8, or what a byte-order mark says; None if binary. Other bytes survive, for file names."""
    try:
        text, _ = webencodings.decode(content, "utf-8", errors)
    except UnicodeError:
        return None
    return None if _CONTROL.search(text) else text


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
        fields = [
            unquoted(field) for field in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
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


def excerpt(text: str) -> str:
    return quoted(text if len(text) <= 120 else text[:117] + "...")


class FileFinder:
    """Finds the files that a list names: from the working directory, or else beside the list.

    Different files in the two places are an error, unless `as_one` chooses the first, as ONE does.
    """

    def __init__(self, listing: Path, working_directory: str = "", as_one: bool = False) -> None:
        folder = os.path.dirname(listing) or "."
        self._working_directory = working_directory
        self._folder = None if os.path.samefile(folder, working_directory or ".") else folder
        self._as_one, self._has_warned = as_one, False

    def find(self, name: str) -> str | None:
        for spelling in _spellings(name):
            here = os.path.join(self._working_directory, spelling)
            beside = os.path.join(self._folder, spelling) if self._folder else here
            if os.path.isfile(here):
                if beside != here and os.path.isfile(beside) and not filecmp.cmp(here, beside, False):
                    self._found_two(spelling)
                return here
            if beside != here and os.path.isfile(beside):
                return beside
        return None

    def missing(self, name: str) -> DataError:
        for folder in (self._working_directory, self._folder or self._working_directory):
            if name and os.path.exists(path := os.path.join(folder, name)):
                kind = "a folder" if os.path.isdir(path) else "a pipe or a device"
                return DataError(f"{excerpt(name)} is {kind}, expected a regular file")
        message = f"there is no file {excerpt(name)}"
        if re.match(r"[A-Za-z]:[\\/]", name):
            return DataError(f"{message}. It is a Windows path: write it relative to the list instead")
        if any("\udc80" <= letter <= "\udcff" for letter in name):
            return DataError(f"{message}. The list is not UTF-8: save it as UTF-8")
        if not os.path.isabs(name):
            message += " in the working directory" + (
                f" or in {quoted(self._folder)}" if self._folder else ""
            )
        return DataError(message)

    def _found_two(self, name: str) -> None:
        found = f"{quoted(name)} is one file in the working directory and another beside the list"
        if not self._as_one:
            raise DataError(
                f"{found}. Run from the list's folder, or name the --data-format for the working directory's"
            )
        if not self._has_warned:
            self._has_warned = True
            warn(f"{found}. The working directory's is read")


def _spellings(name: str) -> Iterator[str]:
    """The name as written, then as another system may have meant it. The file system settles which."""
    yield name
    local = os.path.expanduser(name.replace("\\", "/"))
    others = [local]
    if not name.isascii():
        others += [unicodedata.normalize("NFC", local), unicodedata.normalize("NFD", local)]
    yield from (other for other in dict.fromkeys(others) if other != name)
