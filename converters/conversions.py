"""Choose a conversion by what the source holds and by the target's suffix, and run it.

JAX and h5py are imported only by the conversions that need them.
"""

import inspect
import os
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrt.circle import write_graph
from jaxrt.data.options import DataOptions
from jaxrt.errors import DataError, UnsupportedError, quoted
from jaxrt.io.file_kinds import explain
from jaxrt.io.files import PathLike, check_output
from jaxrt.pipelines.graphs import graph_of

from .kinds import Kind, kind_of
from .oidn import unet
from .tza import read_archive, read_tza, write_archive, write_tza

if TYPE_CHECKING:
    from jaxrt.runtime.model import AnyModel


def convert(
    source: Any,
    target: PathLike,
    *,
    model: "AnyModel | None" = None,
    data_options: DataOptions | None = None,
    table_only: bool = False,
    tza_version: int | None = None,
    image_size: tuple[int, int] | None = None,
) -> None:
    """Convert `source`, known by its contents, to the format that the suffix of `target` names.

    - A Circle or TFLite model, an nnpackage or a .pt2 file: to .circle or .tflite, or its weights to .tza.
    - Records in any form that `calibrate` takes: to ONE's input .h5, with `model` for shapes and types.
    - Ranges: to .h5 (`table_only` leaves out the per-run groups) or onert's .bin.
    - A TZA archive: to .npz or .tza; to .circle or .tflite as new weights for `model`, or without one as an
      Open Image Denoise network, whose height and width are free unless `image_size` fixes them.
    - An .npz file: to .tza.

    An option that the conversion has no use for is an error.
    """
    check_output(target, [path for path in (source, model) if isinstance(path, str | os.PathLike)])
    kind = "records" if data_options and data_options.format else kind_of(source)
    conversion = _conversion_for(kind, source, Path(target).suffix.lower())
    options = {
        "model": model,
        "data_options": None if data_options == DataOptions() else data_options,
        "table_only": table_only or None,
        "tza_version": tza_version,
        "image_size": image_size,
    }
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - inspect.signature(conversion).parameters:
        option = "the data options" if name == "data_options" else f"--{name.replace('_', '-')}"
        raise UnsupportedError(f"converting {kind} to {quoted(target)} has no use for {option}")
    conversion(source, target, **given)


def _model_to_model(source: PathLike, target: PathLike) -> None:
    write_graph(graph_of(source), target)


def _model_to_tza(source: PathLike, target: PathLike, tza_version: int = 2) -> None:
    from .weights import weights_of

    write_tza(weights_of(source), target, version=tza_version)


def _tza_to_model(
    source: PathLike, target: PathLike, model: Any = None, image_size: tuple[int, int] | None = None
) -> None:
    from .weights import with_weights

    if image_size is not None:
        if model is not None:
            raise UnsupportedError(
                "--image-size is for a new network; the one that --model gives has its size"
            )
        if len(image_size) != 2 or not all(isinstance(n, Integral) and 0 < n < 2**30 for n in image_size):
            raise DataError(f"the image size is {image_size!r}, expected a height and a width from 1")
    archive = read_archive(source)
    try:
        graph = unet(archive, image_size) if model is None else with_weights(model, archive).graph
    except DataError as error:
        raise DataError(f"{quoted(source)}: {error}") from error
    write_graph(graph, target)


def _tza_to_tza(source: PathLike, target: PathLike, tza_version: int = 2) -> None:
    write_archive(read_archive(source), target, tza_version)


def _tza_to_npz(source: PathLike, target: PathLike) -> None:
    from .npz import write_npz

    write_npz(read_tza(source), target)


def _npz_to_tza(source: PathLike, target: PathLike, tza_version: int = 2) -> None:
    from .npz import read_npz

    write_tza(read_npz(source), target, version=tza_version)


def _ranges(source: PathLike, target: PathLike, model: Any = None, table_only: bool = False) -> None:
    from jaxrt.ranges.model_check import with_placeholders
    from jaxrt.ranges.ranges import Ranges

    ranges = Ranges.load(source)
    if model is not None:
        from jaxrt.runtime.model import as_model

        ranges = with_placeholders(as_model(model).graph, ranges)
    ranges.save(target, runs=not table_only)


def _records(
    source: Any, target: PathLike, model: Any = None, data_options: DataOptions | None = None
) -> None:
    from .dataset import convert_dataset

    convert_dataset(source, target, model=model, data_options=data_options)


_CONVERSIONS: dict[Kind, dict[str, Callable[..., None]]] = {
    "a model": {".circle": _model_to_model, ".tflite": _model_to_model, ".tza": _model_to_tza},
    "a TZA archive": {
        ".circle": _tza_to_model,
        ".tflite": _tza_to_model,
        ".npz": _tza_to_npz,
        ".tza": _tza_to_tza,
    },
    "ranges": {".h5": _ranges, ".hdf5": _ranges, ".bin": _ranges},
    "arrays": {".h5": _records, ".hdf5": _records, ".tza": _npz_to_tza},
    "records": {".h5": _records, ".hdf5": _records},
}


def _conversion_for(kind: Kind, source: Any, suffix: str) -> Callable[..., None]:
    if suffix in _CONVERSIONS[kind]:
        return _CONVERSIONS[kind][suffix]
    is_path = isinstance(source, str | os.PathLike)
    name = quoted(source) if is_path else "the source"
    wants_model = is_path and suffix in (".circle", ".tflite")
    if wants_model and (mistake := explain(source, "a model or a TZA archive")):
        raise UnsupportedError(f"{name}: {mistake}")
    found = "no model, ranges or TZA archive, so it is taken for records" if kind == "records" else kind
    raise UnsupportedError(
        f"{name} holds {found}. The output's name must end in {' or '.join(_CONVERSIONS[kind])}, "
        f"not in {quoted(suffix)}."
    )
