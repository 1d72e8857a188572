"""Named weights between TZA archives, .npz files and models."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxrt import limits
from jaxrt.circle.archives import chunks_of, open_archive
from jaxrt.data.formats.numpy_files import parse_npy
from jaxrt.errors import DataError, ModelError, quoted, warn
from jaxrt.io import file_kinds as mixups
from jaxrt.io.files import PathLike, atomic_path
from jaxrt.runtime.model import Model, executable_of

from .tza import Stored

_FILTER_LAYOUT = "ohwi"  # Circle's


def read_npz(path: PathLike) -> dict[str, np.ndarray]:
    try:
        contents = Path(path).read_bytes()
        archive = open_archive(contents)
        size = sum(member.file_size for member in archive.infolist())
        limits.require_unpacked(size, len(contents), f"the unpacked size of {quoted(path)}")
        return {
            member.filename.removesuffix(".npy"): parse_npy(b"".join(chunks_of(archive, member)))
            for member in archive.infolist()
        }
    except (OSError, DataError, ModelError) as error:
        reason = mixups.explain(path, mixups.RECORDS) or error
        raise DataError(f"{quoted(path)} cannot be read as an .npz file of plain arrays: {reason}") from error


def write_npz(arrays: Mapping[str, np.ndarray], path: PathLike) -> None:
    """Not `np.savez`, which takes a tensor named `file` or `allow_pickle` for its own argument."""
    with atomic_path(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        for name, values in arrays.items():
            if "\0" in name or name.encode(errors="replace").decode() != name:
                raise DataError(f"an .npz file cannot hold the name {quoted(name)}, which is not plain UTF-8")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, values, allow_pickle=False)


def in_circle_order(stored: Stored) -> np.ndarray:
    """A filter as [out, height, width, in], whatever order its layout names. Anything else as it is."""
    if sorted(stored.layout) != sorted(_FILTER_LAYOUT):
        return stored.values
    return stored.values.transpose([stored.layout.index(axis) for axis in _FILTER_LAYOUT])


def weights_of(model: Model) -> dict[str, np.ndarray]:
    """`model.params` as an archive holds them: rank 4 as oihw, and float16 where the model has that."""
    graph, weights = model.graph, {}
    for name, (s, index) in executable_of(model).param_places.items():
        values = graph.subgraphs[s].tensors[index].data
        values = values if values.dtype == np.float16 else values.astype(np.float32, copy=False)
        weights[name] = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
    if not weights:
        raise DataError("the model has no float weights to write")
    return weights


def with_weights(model: Model, archive: Mapping[str, Stored]) -> Model:
    """`model` with the archive's tensors in place of the weights of the same names."""
    places, graph = executable_of(model).param_places, model.graph
    weights = {name: in_circle_order(stored) for name, stored in archive.items()}
    if unknown := [name for name in weights if name not in places]:
        example = f"such as {quoted(next(iter(places)))}" if places else "of which it has none"
        raise DataError(
            f"{quoted(unknown[0])} is no weight of the model ({len(unknown)} of the {len(weights)} tensors "
            f"are not). The names must be those of its weights, {example}."
        )
    for name, values in weights.items():
        s, index = places[name]
        tensor, stored = graph.subgraphs[s].tensors[index], archive[name]
        if values.shape != tensor.shape:
            raise DataError(
                f"{quoted(name)} has shape {list(stored.values.shape)} with layout {quoted(stored.layout)}, "
                f"but the model's is {list(tensor.shape)}" + (" as ohwi" if len(tensor.shape) == 4 else "")
            )
        if values.dtype.kind != "f":
            raise DataError(
                f"{quoted(name)} is {values.dtype} with no scale, but the model's is {tensor.type}"
            )
        with np.errstate(all="ignore"):
            if (np.isinf(values.astype(tensor.dtype)) != np.isinf(values)).any():
                raise DataError(f"{quoted(name)} has values too large for the model's {tensor.type}")
    if kept := [name for name in places if name not in weights]:
        warn(f"the archive lacks {len(kept)} weights, such as {quoted(kept[0])}; the model keeps its own")
    return model.with_params(weights)
