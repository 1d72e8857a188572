"""Read a folder of raw files, NumPy files or images, in natural order."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import DataError, quoted, warn
from ..catalog import Catalog
from ..inputs import IMAGE_OPTIONS, Inputs, located
from ..sources import Indexed
from ..tables import natural_order
from . import READERS
from .images import is_image
from .numpy_files import open_numpy_files
from .record_files import TEXT_SUFFIXES, open_files

# What file managers and tools leave in a folder. Nobody means these as records.
_LITTER = re.compile(r"(?i)\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|__MACOSX|\.git.*|\.ipynb_checkpoints")
_NOTES = re.compile(
    r"(?i).*\.(jsonl?|xml|ya?ml|toml|md|rst|html|pdf|log|py|sh|ipynb)"
    r"|(README|LICEN[CS]E|NOTES|labels|classes)(\.(txt|csv|tsv))?"
)


def open_folder(folder: Path, inputs: Inputs) -> Indexed:
    format, paths = folder_files(folder, inputs.options.format)
    if format == "numpy":
        inputs.refuse_options(IMAGE_OPTIONS, "NumPy files")
        return open_numpy_files(paths, inputs)
    inputs.refuse_options(["bind"], "a folder of raw files or images")
    return open_files([("", (path,)) for path in paths], inputs, _class_folders(os.fspath(folder), paths))


def _class_folders(folder: str, paths: Sequence[str]) -> Catalog | None:
    """Each folder is a class, even an empty one, in the order of torchvision's ImageFolder: 10 before 2."""
    names = [path[len(os.path.join(folder, "")) :].split(os.sep) for path in paths]
    if all(len(parts) == 1 for parts in names):
        return None

    def labels() -> list[str]:
        if loose := [path for path, parts in zip(paths, names, strict=True) if len(parts) == 1]:
            raise DataError(f"{quoted(loose[0])} is in no class folder, so it has no label")
        return [parts[0] for parts in names]

    classes = sorted(map(os.path.basename, _listing(folder)[1]))
    return Catalog(labels=labels, groups=list(map(os.path.dirname, paths)), folders=classes)


def folder_files(folder: Path, format: str | None) -> tuple[str, list[str]]:
    """The folder's format (directory, numpy or images) and its records' files."""
    with located(quoted(folder)):
        files, folders, hidden = _listing(os.fspath(folder))
        notes = {path for path in files if _NOTES.fullmatch(os.path.basename(path))}
        texts = {path for path in files if path.lower().endswith(TEXT_SUFFIXES)} - notes
        kinds = {_format_of(path): path for path in files if path not in notes and path not in texts}
        if format is None and len(kinds) > 1:
            first, second = (quoted(os.path.basename(path)) for path in list(kinds.values())[:2])
            raise DataError(
                f"it mixes kinds of file, such as {first} and {second}. "
                f"Choose with --data-format {' or '.join(kinds)}"
            )
        # Text files are records only where nothing else is.
        notes = set() if format else notes | texts if kinds else notes if texts else set()
        format = format or next(iter(kinds), None)
        if format in (None, "images"):
            # Image sets often have a folder for each class.
            seen = {os.path.realpath(folder)}
            below = [path for inner in folders for path in _walk(inner, seen, hidden)]
            if format or any(map(is_image, below)):
                format, files, folders = "images", files + below, []
        format = format or "directory"
        chosen = [path for path in files if format in ("directory", _format_of(path)) and path not in notes]
        if not chosen:
            advice = "; name one of the folders inside, or list the files in a list file" if folders else ""
            raise DataError(f"it holds no {'' if format == 'directory' else format + ' '}files{advice}")
    left_out = sorted({*files, *folders, *hidden} - set(chosen))
    if left_out:
        example = quoted(os.path.relpath(left_out[0], folder))
        warn(f"{quoted(folder)}: left out {len(left_out)} name(s) that are not records, such as {example}")
    return format, chosen


def _format_of(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    return next((name for name in ("images", "numpy") if suffix in READERS[name].suffixes), "directory")


def _listing(folder: str) -> tuple[list[str], list[str], list[str]]:
    """Files, folders and hidden names, with links followed."""
    files, folders, hidden = [], [], []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: natural_order(entry.name)):
            if _LITTER.fullmatch(entry.name):
                continue
            if entry.name.startswith("."):
                hidden.append(entry.path)
            elif entry.is_dir():
                folders.append(entry.path)
            elif entry.is_file():
                files.append(entry.path)
            else:
                problem = "a link to nothing" if not os.path.exists(entry.path) else "not a regular file"
                raise DataError(f"{quoted(entry.path)} is {problem}; mend or remove it")
    return files, folders, hidden


def _walk(folder: str, seen: set[str], hidden: list[str]) -> Iterator[str]:
    waiting = [folder]  # No recursion: folders can be nested more deeply than Python's calls.
    while waiting:
        real = os.path.realpath(folder := waiting.pop())
        if real not in seen:
            seen.add(real)
            files, folders, more_hidden = _listing(folder)
            hidden += more_hidden
            yield from files
            waiting += reversed(folders)
