"""The operators that do a model's multiply-adds, and their filters as matrices."""

import hashlib
import math

import numpy as np

from ..graph.edit.draft import Op, Value
from ..quantization.rules import FILTERED
from ..quantization.weights import float_filter


def channels(value: Value) -> int:
    """The length of the last axis; -1 if the file does not say."""
    return value.tensor.signature[-1] if value.tensor.signature else -1


def multiply_adds(op: Op) -> int:
    """For one record of the declared shapes."""
    if op.kind == "BATCH_MATMUL":
        depth = op.sources[0].tensor.shape[::-1][bool(op.options.get("adjoint_lhs")) :][:1]
        return abs(op.outputs[0].tensor.size * math.prod(depth))
    if op.kind not in FILTERED:
        return 0
    image = (op.sources[2] if op.kind == "TRANSPOSE_CONV" else op.outputs[0]).tensor
    return abs(math.prod(image.shape[:-1]) * op.sources[1].tensor.size)


def is_layer(op: Op | None) -> bool:
    """It has a constant filter, and a constant bias or none, and mixes the channels of the last axis."""
    if op is None or (filter := float_filter(op)) is None:
        return False
    layout, shape = FILTERED[op.kind], filter.tensor.shape
    if len(shape) != (2 if op.kind == "FULLY_CONNECTED" else 4) or not filter.tensor.size:
        return False
    bias, depth = op.input(layout.bias), channels(layer_input(op))
    if bias and not (bias.is_constant and bias.is_float and bias.tensor.size == shape[layout.axis]):
        return False
    fits = depth > 0 and (shape[-1] % depth == 0 if op.kind == "DEPTHWISE_CONV_2D" else shape[-1] == depth)
    return fits and not layer_input(op).is_constant and channels(op.outputs[0]) == shape[layout.axis]


def is_dense(op: Op) -> bool:
    return op.kind == "FULLY_CONNECTED" and is_layer(op)


def layer_input(op: Op) -> Value:
    return op.sources[FILTERED[op.kind].data]


def layer_key(op: Op) -> bytes:
    """Equal for layers with equal constants, as prefill and decode have."""
    digest = hashlib.sha256(op.kind.encode())
    for constant in (value.tensor for value in op.sources if value.is_constant):
        digest.update(repr(constant.shape).encode())
        digest.update(constant.data.data)
    return digest.digest()


def as_matrices(op: Op, values: np.ndarray) -> np.ndarray:
    """Values in the filter's shape as [groups, outputs, terms]. A depthwise filter's groups are channels."""
    if op.kind == "DEPTHWISE_CONV_2D":
        depth = channels(layer_input(op))
        return values.reshape(-1, depth, values.shape[-1] // depth).transpose(1, 2, 0)
    return values.reshape(1, len(values), -1)


def from_matrices(op: Op, matrices: np.ndarray) -> np.ndarray:
    ordered = matrices.transpose(2, 0, 1) if op.kind == "DEPTHWISE_CONV_2D" else matrices
    return ordered.reshape(op.sources[1].tensor.shape)
