"""Run a model on one record of raw files, and write its outputs as raw files."""

import os
from dataclasses import replace

import numpy as np

from ..errors import DataError, UnsupportedError, printable
from ..graph import Tensor
from ..graph.storage import encode
from ..io.files import atomic_path, check_output, together
from ..runtime.model import Model


def run_raw_files(model: Model, model_path: str, input_prefix: str, output_prefix: str) -> None:
    """A file's name is the prefix and the tensor's position. No output may replace an input or the model."""
    sources = [f"{input_prefix}{i}" for i in range(len(model.inputs))]
    targets = [f"{output_prefix}{i}" for i in range(len(model.outputs))]
    for target in targets:
        check_output(target, [model_path, *sources])
    outputs = model(*map(_read_input, sources, model.inputs))
    with together():
        for target, values, tensor in zip(targets, outputs, model.outputs, strict=True):
            with atomic_path(target) as scratch:
                scratch.write_bytes(encode(np.asarray(values), tensor.type).data)


def _read_input(path: str, tensor: Tensor) -> np.ndarray:
    needed = tensor.type.byte_size(tensor.size)
    if needed is None:
        raise UnsupportedError(f"input {tensor.describe()} has a type that jaxrt cannot run")
    try:
        with open(path, "rb") as file:  # It may be a device, which never ends.
            raw = np.frombuffer(file.read(needed + 1), np.uint8)
            size = max(raw.size, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise DataError(f'Cannot open file "{printable(path)}". {error.strerror}.') from error
    if raw.size != needed:
        raise DataError(
            f'Input tensor size mismatches with "{printable(path)}". It has {size} bytes, and input '
            f"{tensor.describe()} takes {needed}."
        )
    if tensor.dtype == bool:
        raw = np.minimum(raw, 1)  # C++ takes any byte but 0 as true
    return replace(tensor, raw=raw, sparsity=None).data
