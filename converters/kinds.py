"""What a file holds, by its contents."""

import os
import zipfile
from pathlib import Path
from typing import Any, Literal

from jaxrt.errors import DataError, quoted
from jaxrt.io.file_kinds import MANIFEST, ZIP_DAMAGE

from .tza import MAGIC

Kind = Literal["a model", "ranges", "a TZA archive", "arrays", "records"]


def kind_of(source: Any) -> Kind:
    """Records come in so many forms that they are whatever is nothing else."""
    from jaxrt.circle.reader import dialect_of
    from jaxrt.ranges.formats.minmax_bin import is_dump
    from jaxrt.ranges.formats.minmax_h5 import holds_ranges

    if not isinstance(source, str | os.PathLike):
        return "records"
    path = Path(source)
    try:
        if path.is_dir():
            return "a model" if (path / MANIFEST).is_file() else "records"
        with open(path, "rb") as file:
            head = file.read(8)
        if dialect_of(head):
            return "a model"
        if is_dump(path) or holds_ranges(path):
            return "ranges"
        if head.startswith(b"PK") and (kind := _zip_kind(path)):
            return kind
    except OSError as error:
        raise DataError(f"cannot read {quoted(path)}: {error.strerror or error}") from error
    if head.startswith(MAGIC) and head[2:3] < b"\t":  # a version, not text in some encoding
        return "a TZA archive"
    # A damaged file goes to the reader that its name suggests, which can say what is wrong with it.
    return _BY_SUFFIX.get(path.suffix.lower(), "records")


def _zip_kind(path: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.replace("\\", "/") for name in archive.namelist()]
    except ZIP_DAMAGE:
        return None
    return "a model" if any(name.endswith(MANIFEST) for name in names) else "arrays"


_BY_SUFFIX: dict[str, Kind] = {
    ".circle": "a model",
    ".tflite": "a model",
    ".zip": "a model",
    ".tza": "a TZA archive",
    ".npz": "arrays",
}
