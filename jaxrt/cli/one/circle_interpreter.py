"""jaxrt circle-interpreter"""

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from ...errors import DataError, UnsupportedError, printable, quoted
from ...io.files import atomic_path, check_output, together
from ..process import prepare_jax
from .conventions import Flag, failing_with, stand_in

if TYPE_CHECKING:
    import numpy as np

    from ...graph import Tensor

_FLAGS = [
    Flag("model_path", "The model."),
    Flag("input_prefix", "Input i is read from the file whose name is this followed by i."),
    Flag("output_prefix", "Output i is written to the file whose name is this followed by i."),
]


@stand_in("circle-interpreter", _FLAGS, usage_status=1)
def command(model_path: str, input_prefix: str, output_prefix: str) -> None:
    """Run one record of raw files, with ONE's flags.

    Each file holds a tensor's bytes in its own type, and nothing else.
    """
    import numpy as np

    from ...graph.storage import encode
    from ...runtime.model import load

    prepare_jax()
    with failing_with(1, f"ERROR: Failed to load {quoted(model_path)}: "):
        model = load(model_path)
    sources = [f"{input_prefix}{i}" for i in range(len(model.inputs))]
    targets = [f"{output_prefix}{i}" for i in range(len(model.outputs))]
    for target in targets:
        check_output(target, [model_path, *sources])
    outputs = model(*map(_read_input, sources, model.inputs))
    with together():
        for target, values, tensor in zip(targets, outputs, model.outputs, strict=True):
            with atomic_path(target) as scratch:
                scratch.write_bytes(encode(np.asarray(values), tensor.type).data)


def _read_input(path: str, tensor: "Tensor") -> "np.ndarray":
    import numpy as np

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
