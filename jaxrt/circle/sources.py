"""Find a model's bytes: in a file, in memory, or in an nnpackage."""

import os
from pathlib import Path
from typing import BinaryIO

from .. import limits
from ..errors import JaxrtError, ModelError, quoted
from ..graph import Graph
from ..io import file_kinds as mixups
from ..io.file_kinds import MANIFEST, MODEL
from ..io.files import PathLike
from ..io.snapshots import snapshot
from .archives import InMemory
from .packages import model_in_folder, model_in_zip
from .reader import dialect_of, parse_graph
from .verified import Contents

Source = PathLike | bytes | bytearray | memoryview
_ZIP_MAGIC = b"PK"
_CHUNK_BYTES = 1 << 20


def read_graph(source: Source, *, expected: str = MODEL) -> Graph:
    """Read a Circle or TFLite model, or an nnpackage's default model. The graph keeps a copy of the file.

    `expected` is what the message about a file of another kind says was wanted.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return _model_or_package(bytes(source), expected)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    try:
        if not path.is_dir():
            return _model_or_package(_contents(path, expected), expected)
        if not (path / MANIFEST).is_file():
            raise ModelError(mixups.explain(path, MODEL))
        return _packaged_model(_contents(model_in_folder(path), None))
    except OSError as error:
        raise ModelError(
            f"cannot read the model {quoted(error.filename or path)}: {error.strerror}"
        ) from error
    except JaxrtError as error:
        raise type(error)(f"{quoted(path)}: {error}") from error.__cause__


def _contents(path: Path, expected: str | None) -> Contents:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:  # empty, a pipe or a device
            return _streamed(file)
        # A data set in a model's place may be larger than the memory.
        if expected and not dialect_of(file.read(8)) and (mistake := mixups.explain_file(file, expected)):
            raise ModelError(mistake)
        return snapshot(file)


def _streamed(file: BinaryIO) -> Contents:
    """A stream may never end, so one that is no model is read only far enough to tell."""
    data = bytearray(file.read(_CHUNK_BYTES))
    if dialect_of(bytes(data[:8])) or data.startswith(_ZIP_MAGIC):
        while chunk := file.read(_CHUNK_BYTES):
            data += chunk
            limits.require("archive_bytes", len(data), "what has come through the pipe")
    return memoryview(data).toreadonly()


def _model_or_package(contents: Contents, expected: str) -> Graph:
    if dialect_of(contents) is None and contents[:2] == _ZIP_MAGIC:
        model = model_in_zip(contents)
        if model is not None:
            return _packaged_model(model)
    return _model(contents, expected)


def _packaged_model(contents: Contents) -> Graph:
    try:
        return _model(contents, "Circle or TFLite")
    except JaxrtError as error:
        raise type(error)(f"the package's first model: {error}") from error.__cause__


def _model(contents: Contents, expected: str) -> Graph:
    if dialect_of(contents) is None and (mistake := mixups.explain_file(InMemory(contents), expected)):
        raise ModelError(mistake)
    return parse_graph(contents)
