"""Read a model from a file, a pipe, bytes, an nnpackage or what TICO returns."""

import io
import os
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

from .. import limits
from ..errors import JaxrtError, ModelError, quoted
from ..graph import Graph
from ..io.file_kinds import MANIFEST, MODEL, explain, kind_of
from ..io.files import PathLike
from ..io.snapshots import snapshot
from .packages import model_in_folder, model_in_zip
from .reader import parse_graph


@runtime_checkable
class CircleModel(Protocol):
    """What `tico.convert` returns."""

    circle_binary: bytes


Source = PathLike | bytes | bytearray | memoryview | CircleModel
_CHUNK_BYTES = 1 << 20


def read_graph(source: Source, *, expected: str = MODEL) -> Graph:
    """Read a Circle or TFLite model, or an nnpackage's default model. The graph keeps a copy of the file.

    `expected` is what the message about a file of another kind says was wanted.
    """
    if isinstance(source, CircleModel):
        source = source.circle_binary
    if isinstance(source, bytes | bytearray | memoryview):
        return _model_or_package(io.BytesIO(bytes(source)), expected)
    if not isinstance(source, str | os.PathLike):
        advice = ". `jaxrt.from_torch` converts a PyTorch module." if hasattr(source, "state_dict") else ""
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}{advice}")
    path = Path(source)
    try:
        if not path.is_dir():
            with open(path, "rb") as file:
                return _model_or_package(_seekable(file), expected)
        if not (path / MANIFEST).is_file():
            raise ModelError(explain(path, MODEL))
        with open(model_in_folder(path), "rb") as file:
            return _packaged_model(file)
    except OSError as error:
        raise ModelError(
            f"cannot read the model {quoted(error.filename or path)}: {error.strerror}"
        ) from error
    except JaxrtError as error:
        raise type(error)(f"{quoted(path)}: {error}") from error.__cause__


def _seekable(file: BinaryIO) -> BinaryIO:
    """A pipe or a device is copied. It may never end, so one that is no model is read only enough to tell."""
    if os.fstat(file.fileno()).st_size:
        return file
    copy = io.BytesIO()
    copy.write(head := file.read(_CHUNK_BYTES))
    if kind_of(head).format in ("flatbuffer", "zip"):
        while chunk := file.read(_CHUNK_BYTES):
            copy.write(chunk)
            limits.require("archive_bytes", copy.tell(), "what has come through the pipe")
    return copy


def _model_or_package(file: BinaryIO, expected: str) -> Graph:
    if kind_of(file).format == "zip" and (model := model_in_zip(file)) is not None:
        return _packaged_model(io.BytesIO(model))
    return _model(file, expected)


def _packaged_model(file: BinaryIO) -> Graph:
    try:
        return _model(file, "Circle or TFLite")
    except JaxrtError as error:
        raise type(error)(f"the package's first model: {error}") from error.__cause__


def _model(file: BinaryIO, expected: str) -> Graph:
    # Ask before reading it all: a data set in a model's place may be larger than the memory.
    if kind_of(file).format != "flatbuffer" and (mistake := explain(file, expected)):
        raise ModelError(mistake)
    return parse_graph(file.getvalue() if isinstance(file, io.BytesIO) else snapshot(file))
