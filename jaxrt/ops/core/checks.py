"""Check an operator's inputs and sizes before any of its kernels, float or integer, runs."""

import inspect
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from ... import limits
from ...errors import ModelError
from ...graph.kinds import kinds
from .node import Node
from .registry import Kernel
from .windows import Window

MISFITS = (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, NotImplementedError)
"""What Python, NumPy and JAX raise when a kernel gets operands that do not fit it."""

_ALL_ALIKE = kinds(
    """ADD ADD_N ATAN2 BATCH_MATMUL CONCATENATION CUSTOM:AddV2 DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER
    GREATER_EQUAL LESS LESS_EQUAL MATRIX_SET_DIAG MAXIMUM MINIMUM MUL NOT_EQUAL PACK POW PRELU
    SQUARED_DIFFERENCE SUB"""
)
_OF_ONE_KIND = {
    **dict.fromkeys(_ALL_ALIKE, slice(None)),
    **dict.fromkeys(["SELECT", "SELECT_V2"], slice(1, 3)),
    **dict.fromkeys(["ONE_HOT", "SPARSE_TO_DENSE"], slice(2, 4)),
}
"""The inputs among which JAX would promote an integer to a float, or a Boolean to either."""


def check_inputs(kernel: Kernel, node: Node) -> None:
    """Their count, which of them are omitted, and their types."""
    inputs, (required, most, optional) = node.inputs, _arity(kernel.function)
    if node.operator.kind == "CUSTOM":  # its options may fill the function's other parameters
        required, optional = 0, frozenset(range(len(inputs)))
    if len(inputs) < required or (most is not None and len(inputs) > most):
        expected = f"at least {required}" if most is None else f"{required} to {most}"
        raise ModelError(f"it has {len(inputs)} inputs, expected {most if most == required else expected}")
    for position, tensor in enumerate(inputs[:required]):
        if tensor is None and position not in optional:
            raise ModelError(f"its input {position} is omitted, but is not optional")
    alike = [tensor for tensor in inputs[_OF_ONE_KIND.get(node.operator.label, slice(0))] if tensor]
    # Quantized integers may meet floats, or integers whose table a converter left out.
    plain = [tensor for tensor in alike if not tensor.is_quantized]
    if len({(tensor.type.is_float, tensor.type.is_integer) for tensor in plain}) > 1:
        raise ModelError(f"its inputs {', '.join(t.describe() for t in plain)} must be of one type")


@cache
def _arity(function: Any) -> tuple[int, int | None, frozenset[int]]:
    """The least and the most inputs, and the positions whose annotation allows None."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in named)
    optional = frozenset(position for position, p in enumerate(named) if "None" in str(p.annotation))
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return max(required, 1), None, optional
    return required, len(named), optional


def check_size(shape: Sequence[Any], dtype: Any, what: str) -> None:
    """Refuse a shape that constants, options or values have led to, before it is allocated."""
    limits.require("rank", len(shape), f"the rank of {what}")
    if all(isinstance(size, int) for size in shape):  # `jax.export` may leave a size open
        # Even beside a zero, XLA multiplies the other sizes.
        size = math.prod(filter(None, shape)) * jnp.dtype(dtype).itemsize
        limits.require("tensor_bytes", size, f"the size of {what}, of shape {list(shape)},")


def check_window(node: Node, operands: Sequence[Any]) -> None:
    """A window, dilation or stride can make the padded image huge although the result is small."""
    if "stride_h" not in node.operator.options:
        return
    window, is_transposed = Window.of(node), "TRANSPOSE" in node.operator.kind
    image, filters = operands[2 if is_transposed else 0], (*node.inputs, None)[1]
    if image.ndim != len(window.strides) + 2 or (filters and len(filters.shape) != image.ndim):
        return  # the kernel says so
    sizes = window.size if filters is None else filters.shape[:3] if image.ndim == 5 else filters.shape[1:3]
    shape = list(image.shape)
    for axis, (size, stride, dilation) in enumerate(
        zip(sizes, window.strides, window.dilations, strict=False), 1
    ):
        shape[axis] *= max(stride, 1) if is_transposed else 1
        if is_transposed or window.padding == "SAME":
            shape[axis] += max((size - 1) * dilation, 0)
    check_size(shape, np.float32, "its padded input")
