"""Describe the operators that have constant weights, and change those weights channel by channel."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..graph import Operator
from ..graph.edit.draft import Op, Value
from .building import folded, stored
from .matching import data, is_constant, is_plain
from .shapes import rank

# Positions of the input and of the bias, and the filter's axis of output channels. The filter is operand 1.
_OPERANDS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
    "INSTANCE_NORM": (0, 2, 0),
    "RMS_NORM": (0, 2, 0),
}


@dataclass(frozen=True)
class Layer:
    """An operator whose output is linear in its constant filter and bias, with its channels last."""

    op: Op
    input_position: int
    bias_position: int
    channel_axis: int

    @property
    def filter(self) -> Value:
        return self.op.sources[1]

    @property
    def channels(self) -> int:
        return self.filter.tensor.shape[self.channel_axis]

    @property
    def bias(self) -> Value | None:
        bias = self.op.input(self.bias_position)
        return bias if bias and bias.tensor.size else None

    def scale(self, factor: np.ndarray) -> None:
        """Multiply each output channel."""
        shape = [-1 if axis == self.channel_axis else 1 for axis in range(rank(self.filter))]
        self.op.inputs[1] = folded(self.filter, data(self.filter) * factor.reshape(shape))
        if self.bias:
            self.op.inputs[self.bias_position] = folded(self.bias, data(self.bias).ravel() * factor)

    def shift(self, offset: np.ndarray) -> None:
        """Add to each output channel."""
        offset = np.broadcast_to(offset, self.channels)
        if self.bias:
            bias = folded(self.bias, data(self.bias).ravel() + offset)
        else:
            bias = stored(self.filter.name.removesuffix("/folded") + "/bias", offset)
        self.op.become(_with_bias(self.op.operator), [*self.op.inputs[: self.bias_position], bias])


def _with_bias(operator: Operator) -> Operator:
    return (
        replace(operator, version=max(operator.version, 3)) if operator.kind == "TRANSPOSE_CONV" else operator
    )


def layer_of(op: Op | None) -> Layer | None:
    if not (op and op.kind in _OPERANDS and is_plain(op) and op.outputs[0].is_float):
        return None
    layer = Layer(op, *_OPERANDS[op.kind])
    if not is_constant(layer.filter) or (layer.bias and not is_constant(layer.bias)):
        return None
    if "NORM" in op.kind:  # an instance norm of rank 3 has its channels second
        is_last = op.kind == "RMS_NORM" or rank(op.sources[0]) == 4
        return layer if is_last and layer.filter.tensor.shape == op.sources[0].tensor.signature[-1:] else None
    return layer if op.options.get("weights_format", "DEFAULT") == "DEFAULT" else None


def along_channels(constant: Value, x: Value, channels: int) -> np.ndarray | None:
    """The constant as a vector, if it is finite and has one value, or one for each of `x`'s channels."""
    shape = constant.tensor.shape
    if (
        math.prod(shape[:-1]) != 1
        or constant.tensor.size not in (1, channels)
        or len(shape) > max(rank(x), 1)
    ):
        return None
    values = data(constant).ravel()
    return values if np.isfinite(values).all() else None
