"""Match the file names in a table of labels to the records' files."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..errors import DataError, quoted
from ..io.text import excerpt
from .formats import READERS

_SUFFIXES = tuple(suffix for name in ("images", "numpy", "raw") for suffix in READERS[name].suffixes)

Parts = tuple[str, ...]


@dataclass(frozen=True)
class FileLabel:
    line: int  # 0 if it is not from text
    file: str
    label: str


def has_record_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


class FileIndex:
    """Finds a file by the end of its path: as it is spelled, or else in any case and with any suffix."""

    def __init__(self, files: Sequence[tuple[str, ...]]) -> None:
        self._files = files

    def knows(self, name: str) -> bool:
        return bool(self._find(name))

    def rows_by_record(self, rows: Sequence[FileLabel], limit: int | None) -> list[int]:
        """For each record, the position of its row. There may be rows for just the first `limit`."""
        by_file: dict[str, int] = {}
        for position, row in enumerate(rows):
            place = excerpt(row.file) + (f" on line {row.line}" if row.line else "")
            if not (matches := self._find(row.file)):
                example = next((f", such as {quoted(paths[0])}" for paths in self._files if paths), "")
                raise DataError(f"{place} matches none of the records{example}")
            if len(matches) > 1:
                both = " and ".join(map(quoted, list(matches)[:2]))
                raise DataError(f"{place} matches both {both}; write more of its path")
            earlier = rows[by_file.setdefault(next(iter(matches)), position)]
            if earlier.label != row.label:
                raise DataError(f"{place} has two labels, {excerpt(earlier.label)} and {excerpt(row.label)}")
        order = []
        for paths in self._files[: limit if len(rows) == limit else None]:
            found = [by_file[path] for path in paths if path in by_file]
            if paths and not found:
                raise DataError(f"the record {quoted(paths[0])} has no label")
            order.append(found[0] if found else 0)  # A record without files is bad, and is never read.
        return order

    def _find(self, name: str) -> dict[str, None]:
        parts = _parts(name)
        for start in range(len(parts)):  # The table may have been made where the files lay elsewhere.
            if found := self._exact.get(parts[start:]) or self._loose.get(_loosened(parts[start:])):
                is_elsewhere = start and parts[start - 1].casefold() in self._folders  # dog/1 is not cat/1
                return {} if is_elsewhere else found
        return {}

    @cached_property
    def _paths(self) -> dict[str, Parts]:
        return {path: _parts(os.path.abspath(path)) for paths in self._files for path in paths}

    @cached_property
    def _folders(self) -> set[str]:
        return {parts[-2].casefold() for parts in self._paths.values() if len(parts) > 1}

    @cached_property
    def _exact(self) -> dict[Parts, dict[str, None]]:
        return _by_ending(self._paths)

    @cached_property
    def _loose(self) -> dict[Parts, dict[str, None]]:
        return _by_ending({path: _loosened(parts) for path, parts in self._paths.items()})


def _by_ending(paths: dict[str, Parts]) -> dict[Parts, dict[str, None]]:
    endings: dict[Parts, dict[str, None]] = defaultdict(dict)
    for path, parts in paths.items():
        for start in range(len(parts)):
            endings[parts[start:]][path] = None
    return endings


def _parts(name: str) -> Parts:
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", "."))


def _loosened(parts: Parts) -> Parts:
    last = os.path.splitext(parts[-1])[0] if has_record_suffix(parts[-1]) else parts[-1]
    return tuple(part.casefold() for part in (*parts[:-1], last))
