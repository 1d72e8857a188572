"""Find the default model of an nnpackage (a folder or a zip archive), and never outside the package."""

import json
import os
from collections import defaultdict
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from .. import limits
from ..errors import ModelError, quoted
from ..io.file_kinds import MANIFEST
from .archives import open_archive, read_member

_MANIFEST_BYTES = 1 << 24


def model_in_folder(folder: Path) -> Path:
    with open(_file_inside(folder, PurePosixPath(MANIFEST)), "rb") as file:
        manifest = file.read(_MANIFEST_BYTES + 1)
    return _file_inside(folder, _default_model(manifest))


def model_in_zip(file: BinaryIO) -> bytes | None:
    """None if the archive has no manifest."""
    archive, size = open_archive(file), file.seek(0, os.SEEK_END)
    members = defaultdict(list)
    for member in archive.infolist():
        members[_relative(member.filename, "the zip archive holds")].append(member)
    # Zipping a package's folder, rather than its contents, puts one more level in front.
    roots = [path.parents[1] for path in members if path.parts[-2:] == PurePosixPath(MANIFEST).parts]
    if not roots:
        return None
    root, *others = sorted(roots, key=lambda path: len(path.parts))
    if others and len(others[0].parts) == len(root.parts):
        raise ModelError(
            f"the zip archive holds several packages, such as {quoted(root)} and {quoted(others[0])}. "
            "Unpack it, and give one of them."
        )

    def read(path: PurePosixPath) -> bytes:
        if not members[path]:
            raise ModelError(f"{MANIFEST} names {quoted(path)}, which the archive lacks")
        if len(members[path]) > 1:
            raise ModelError(f"the zip archive holds {quoted(path)} more than once")
        (member,) = members[path]
        limits.require_unpacked(member.file_size, size, f"the unpacked size of {quoted(member.filename)}")
        return read_member(archive, member)

    return read(root / _default_model(read(root / MANIFEST)))


def _default_model(manifest: bytes) -> PurePosixPath:
    if len(manifest) > _MANIFEST_BYTES:
        raise ModelError(f"{MANIFEST} has over {_MANIFEST_BYTES:,} bytes, expected a short JSON text")
    expected = f'{MANIFEST} should be JSON with a list of "models"'
    try:
        fields = json.loads(manifest)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{expected} ({error})") from error
    models = fields.get("models") if isinstance(fields, dict) else None
    name = models[0] if isinstance(models, list) and models else models
    if not isinstance(name, str) or not name:
        raise ModelError(f"{expected}, but names none")
    return _relative(name, f"{MANIFEST} names")


def _relative(name: str, holder: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))  # some tools on Windows write backslashes
    if path.is_absolute() or ".." in path.parts or PureWindowsPath(name).drive:
        raise ModelError(f"{holder} {quoted(name)}, which is outside the package")
    return path


def _file_inside(folder: Path, relative: PurePosixPath) -> Path:
    try:
        path = Path(os.path.realpath(folder / relative))
    except ValueError as error:  # a NUL, or half a surrogate pair
        raise ModelError(f"{MANIFEST} names {quoted(relative)}, which is no file name") from error
    if not path.is_relative_to(os.path.realpath(folder)):
        raise ModelError(
            f"{quoted(relative)} is a link to a place outside the package. Copy the file into the package, "
            "or give the model file itself."
        )
    if not os.path.isfile(path):  # reading a pipe would wait for ever
        problem = "is not a regular file" if os.path.exists(path) else "the package lacks"
        raise ModelError(f"{MANIFEST} names {quoted(relative)}, which {problem}")
    return path
