"""Find a model's bytes: in a file, in memory, or in an nnpackage."""

import io
import json
import mmap
import os
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ..errors import JaxrtError, ModelError, quoted
from ..files import PathLike
from ..graph import Graph
from .reader import Contents, dialect_of, parse_graph

Source = PathLike | bytes | bytearray | memoryview
MANIFEST = "metadata/MANIFEST"
_MISTAKEN_FOR = {
    b"\x89HDF": "an HDF5 file. Are the arguments swapped?",
    b"\x93NUMPY": "a NumPy array. Are the arguments swapped?",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`.",
}


def read_graph(source: Source) -> Graph:
    """Read a Circle or TFLite model, or an nnpackage's default model. A file is memory-mapped."""
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source))
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model is a path or bytes, not {type(source).__name__}")
    path = Path(source)
    try:
        return _parse(_mapped(_default_model_in_folder(path) if path.is_dir() else path))
    except OSError as error:
        raise ModelError(
            f"cannot read the model {quoted(error.filename or path)}: {error.strerror}"
        ) from error
    except JaxrtError as error:
        raise type(error)(f"{quoted(path)}: {error}") from error.__cause__


def _mapped(path: Path) -> Contents:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:  # empty, or a pipe
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _parse(contents: Contents) -> Graph:
    if dialect_of(contents) is None:
        if len(contents) == 0:
            raise ModelError("the model is empty")
        if contents[:2] == b"PK":
            return parse_graph(_default_model_in_zip(contents))
        for magic, kind in _MISTAKEN_FOR.items():
            if contents[: len(magic)] == magic:
                raise ModelError(f"this is not a model but {kind}")
    return parse_graph(contents)


def _default_model(manifest: bytes) -> PurePosixPath:
    try:
        models = json.loads(manifest)["models"]
        path = PurePosixPath(models[0] if isinstance(models, list) else models)
    except (ValueError, LookupError, TypeError) as error:
        raise ModelError(f'{MANIFEST} should be JSON with a list of "models" ({error})') from error
    if path.is_absolute() or ".." in path.parts:
        raise ModelError(f"{MANIFEST} names {quoted(path)}, which is outside the package")
    return path


def _default_model_in_folder(folder: Path) -> Path:
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"this folder has no {MANIFEST}, so it is no nnpackage. Give the model file itself.")
    return folder / _default_model((folder / MANIFEST).read_bytes())


def _default_model_in_zip(contents: Contents) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            # Zipping a package's folder, rather than its contents, puts one more level in front.
            manifests = [name for name in archive.namelist() if f"/{name}".endswith(f"/{MANIFEST}")]
            if not manifests:
                raise ModelError(f"this zip archive has no {MANIFEST}, so it is no nnpackage")
            manifest = min(manifests, key=len)
            member = manifest.removesuffix(MANIFEST) + str(_default_model(archive.read(manifest)))
            if member not in archive.namelist():
                raise ModelError(f"{MANIFEST} names {quoted(member)}, which the archive lacks")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ModelError(f"the zip archive cannot be unpacked ({error})") from error
