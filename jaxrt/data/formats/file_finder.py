"""Find the files that a list or CSV names."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ...errors import DataError, quoted, warn
from ...io.text import excerpt


class FileFinder:
    """Looks in the working directory, and then beside the list.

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
            beside = f" or in {quoted(self._folder)}" if self._folder else ""
            message += f" in the working directory{beside}"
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
