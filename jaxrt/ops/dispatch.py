"""Choose how an operator runs from the types of its tensors."""

from contextlib import suppress

import numpy as np

from ..errors import ModelError, UnsupportedError
from ..graph import Usage
from .core.binding import Call, plain_call
from .core.checks import check_inputs
from .core.node import Node
from .core.registry import Kernel, kernel_of
from .gradient_errors import with_gradient_errors
from .quantized.registry import EXACT, NoIntegerForm
from .quantized.via_float import is_real, via_float


def bind(node: Node) -> Call:
    """An UnsupportedError's message completes the operator's label in a list: "ADD on string tensors"."""
    return with_gradient_errors(node, _call_for_types(node))


def _call_for_types(node: Node) -> Call:
    label = node.operator.label
    kernel = kernel_of(node.operator)
    if kernel is None:
        raise UnsupportedError("")
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor is not None]
    for tensor in tensors:
        if not tensor.type.is_numeric:
            raise UnsupportedError(f"on {tensor.type} tensors")
        if tensor.compression:
            raise UnsupportedError("on compressed tensors")
    check_inputs(kernel, node)

    real = sorted(filter(is_real, tensors), key=lambda tensor: tensor.usage is Usage.CONSTANT)
    # ONE's quantizer leaves no float on either side of a CAST, so this one is meant for the stored integers.
    casts_stored_values = label == "CAST" and any(tensor.type.is_float for tensor in tensors)
    if casts_stored_values or label == "DENSIFY":
        return plain_call(kernel, node)
    if real and (prepare := EXACT.get((label, real[0].type))) and node.inputs and node.outputs:
        # Nor is there an integer form for scales so far apart that their ratio overflows.
        with suppress(NoIntegerForm, FloatingPointError), np.errstate(over="raise"):
            return prepare(node)
    _check_weights_have_scales(kernel, node)
    return via_float(kernel, node) if real else plain_call(kernel, node)


def _check_weights_have_scales(kernel: Kernel, node: Node) -> None:
    """JAX would promote bare integers to floats without a word."""
    if node.operator.kind == "CUSTOM" or not any(t.type.is_float or is_real(t) for t in node.outputs):
        return
    for position, tensor in enumerate(node.inputs):
        if tensor and position in kernel.weights and tensor.type.is_integer and not tensor.is_quantized:
            raise ModelError(f"its input {tensor.describe()} has no scale, but its output holds real numbers")
