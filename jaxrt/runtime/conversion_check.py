"""Check that a converted model gives PyTorch's outputs for the example inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..circle.pytorch import Conversion
from ..errors import JaxrtError, ModelError, quoted
from ..graph import Tensor

# Of an output's largest value. Integer kernels round otherwise than PyTorch's simulation of them.
_FLOAT_TOLERANCE, _INTEGER_TOLERANCE = 1e-3, 0.1
_ADVICE = "To take it as it is, give `jaxrt.load` the result of TICO's own `convert` or `convert_from_pt2`."


def check_outputs(
    model: Callable[..., Sequence[Any]], tensors: Sequence[Tensor], conversion: Conversion, is_integer: bool
) -> None:
    """`model` has float ends, of which `tensors` are the outputs."""
    try:
        found, expected = model(*conversion.inputs), conversion.outputs
    except JaxrtError as error:
        raise type(error)(f"the converted model does not run: {error}") from error
    tolerance = _INTEGER_TOLERANCE if is_integer else _FLOAT_TOLERANCE
    shapes = [[list(values.shape) for values in side] for side in (found, expected)]
    if shapes[0] != shapes[1]:
        raise ModelError(
            f"the converted model gives outputs of shapes {shapes[0]}, and PyTorch {shapes[1]}. {_ADVICE}"
        )
    for tensor, *sides in zip(tensors, found, expected, strict=True):
        ours, theirs = (np.asarray(values, np.float64) for values in sides)
        size = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        allowed = tolerance * size if tensor.type.is_float else 0
        if (wrong := ~np.isclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)).any():
            raise ModelError(
                f"the converted model is wrong on the example inputs: {wrong.sum():,} of the {wrong.size:,} "
                f"values of output {quoted(tensor.name)} differ, such as {ours[wrong][0]:.6g} for PyTorch's "
                f"{theirs[wrong][0]:.6g}. {_ADVICE}"
            )
