"""Sort a source into the kinds that `convert` has conversions for."""

import os
from pathlib import Path
from typing import Any, Literal

from jaxrt.errors import DataError, quoted
from jaxrt.io import file_kinds
from jaxrt.io.reading import open_regular

Kind = Literal["a model", "ranges", "a TZA archive", "arrays", "records"]
_BY_FORMAT: dict[str | None, Kind] = {"minmax": "ranges", "tza": "a TZA archive", "zip": "arrays"}
_BY_SUFFIX: dict[str, Kind] = {
    ".circle": "a model",
    ".tflite": "a model",
    ".pt2": "a model",
    ".zip": "a model",
    ".tza": "a TZA archive",
    ".npz": "arrays",
}


def kind_of(source: Any) -> Kind:
    """Records come in so many forms that whatever is not recognized is taken for them."""
    if not isinstance(source, str | os.PathLike):
        return "records"
    try:
        found = file_kinds.kind_of(source)
        if file_kinds.MODEL in found.serves_as or file_kinds.is_pt2(source):
            return "a model"
        if found.format == "folder":
            return "records"
        if found.name and found.format in _BY_FORMAT and not found.is_foreign_model:
            return _BY_FORMAT[found.format]
        from jaxrt.ranges.formats.minmax_h5 import holds_ranges

        with open_regular(source):  # a pipe's contents cannot be looked at and still be read
            is_ranges = found.format == "hdf5" and holds_ranges(source)
    except OSError as error:
        raise DataError(f"cannot read {quoted(source)}: {error.strerror or error}") from error
    # A damaged file goes to the reader that its name suggests, which can say what is wrong with it.
    return "ranges" if is_ranges else _BY_SUFFIX.get(Path(source).suffix.lower(), "records")
