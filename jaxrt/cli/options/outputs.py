"""Refuse an output whose name ends like another format's, which would mislead whoever opens the file."""

from collections.abc import Callable
from pathlib import PurePath

import click

from ...errors import quoted

_SUFFIXES = {
    "a model": (".circle", ".tflite"),
    "HDF5": (".h5", ".hdf5"),
    "neither": (".npy", ".npz", ".csv", ".json", ".onnx", ".tza"),
}


def _named_for(kind: str) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    foreign = {suffix for other, suffixes in _SUFFIXES.items() if other != kind for suffix in suffixes}

    def callback(_context: click.Context, _parameter: click.Parameter, path: str | None) -> str | None:
        if path and PurePath(path).suffix.lower() in foreign:
            raise click.BadParameter(
                f"this writes {kind}, but {quoted(path)} is named as another format. "
                f"End the name in {' or '.join(_SUFFIXES[kind])}."
            )
        return path

    return callback


model_name = _named_for("a model")
hdf5_name = _named_for("HDF5")
