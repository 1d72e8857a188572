"""Read and write named arrays as NumPy's .npz files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxrt.circle.archives import read_members
from jaxrt.data.formats.numpy_files import parse_npy
from jaxrt.errors import DataError, ModelError, quoted
from jaxrt.io.file_kinds import RECORDS, explain
from jaxrt.io.files import PathLike, atomic_path


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    """Not `np.load`, which allocates whatever size a damaged file declares."""
    try:
        members = read_members(Path(path).read_bytes(), f"the unpacked size of {quoted(path)}")
        return {member.filename.removesuffix(".npy"): parse_npy(data) for member, data in members}
    except (OSError, DataError, ModelError) as error:
        reason = explain(path, RECORDS) or error
        raise DataError(f"{quoted(path)} cannot be read as an .npz file of plain arrays: {reason}") from error


def write_npz(arrays: Mapping[str, np.ndarray], path: PathLike) -> None:
    """Not `np.savez`, which takes a tensor named `file` or `allow_pickle` for its own argument."""
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, values in arrays.items():
            if "\0" in name or name.encode(errors="replace").decode() != name:
                raise DataError(f"an .npz file cannot hold the name {quoted(name)}, which is not plain UTF-8")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, values, allow_pickle=False)
