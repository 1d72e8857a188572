"""Replace operators with ones that more NPUs have, and store constants as their kernels want them."""

import numpy as np

from ...graph import TensorType
from ...graph.edit import driver
from ...graph.edit.draft import Draft, Op, Value
from ..building import configured, folded, indices, reshaped, stored
from ..layers import along_channels, layer_of
from ..matching import data, is_constant, permutation, private_source, rule, scalar, with_constant
from ..shapes import can_reshape_to, dims, extents, rank, static_shape
from .building import builtin, step


@driver.rule("PAD", "PADV2")
def narrow_paddings(op: Op, draft: Draft) -> bool:
    paddings = op.input(1)
    if not (paddings and paddings.type is TensorType.INT64 and is_constant(paddings)):
        return False
    if (data(paddings) != data(paddings).astype(np.int32)).any():
        return False
    op.inputs[1] = indices(paddings, "int32", data(paddings))
    return True


@rule("TRANSPOSE_CONV")
def split_activation(op: Op, draft: Draft) -> bool:
    if op.activation not in ("RELU", "RELU6"):
        return False
    plain = {**op.options, "fused_activation_function": "NONE"}
    linear = step(op.kind, op.inputs, op.outputs[0], "/linear", **plain)
    op.become(builtin(op.activation), [linear])
    return True


@rule("HARD_SWISH")
def decompose_hard_swish(op: Op, draft: Draft) -> bool:
    x, y = op.sources[0], op.outputs[0]
    shifted = step("ADD", [x, stored(y.name + "/three", 3)], y, "/shifted")
    clamped = step("RELU6", [shifted], y, "/clamped")
    gate = step("MUL", [clamped, stored(y.name + "/sixth", 1 / 6)], y, "/gate")
    op.become(builtin("MUL"), [x, gate])
    return True


@rule("SOFTMAX")
def decompose_softmax(op: Op, draft: Draft) -> bool:
    x, y, beta = op.sources[0], op.outputs[0], op.options.get("beta", 0)
    axis, reduced = indices(y, "axis", [-1]), [*extents(x)[:-1], (1, 1)] if rank(x) > 0 else None
    peak = step("REDUCE_MAX", [x, axis], y, "/max", reduced, keep_dims=True)
    shifted = step("SUB", [x, peak], y, "/shifted")
    if beta != 1:
        shifted = step("MUL", [shifted, stored(y.name + "/beta", beta)], y, "/scaled")
    powers = step("EXP", [shifted], y, "/exp")
    op.become(builtin("DIV"), [powers, step("SUM", [powers, axis], y, "/sum", reduced, keep_dims=True)])
    return True


@rule("ADD", "MUL", "DIV")
def expand_constant(op: Op, draft: Draft) -> bool:
    """One that has the other operand's shape but for a last axis of 1. ONE expands no other."""
    for position, (constant, x) in enumerate([op.sources, op.sources[::-1]]):
        shape = static_shape(x)
        if not (constant.is_float and is_constant(constant) and shape and shape[-1] > 1):
            continue
        if constant.tensor.shape == (*shape[:-1], 1):
            op.inputs[position] = folded(constant, np.broadcast_to(data(constant), shape))
            return True
    return False


def _batch_norm(add: Op) -> tuple[Op, Value, np.ndarray, np.ndarray] | None:
    """The MUL before this ADD, its activation, and the factor and offset for each channel."""
    for scaled, beta in with_constant(add):
        mul = private_source(scaled, "MUL")
        for x, gamma in with_constant(mul):
            channels = (dims(x) or (-1,))[-1]
            factor, offset = (along_channels(constant, x, channels) for constant in (gamma, beta))
            if mul and x.is_float and factor is not None and offset is not None:
                return (mul, x, factor, offset) if factor.size == offset.size == channels else None
    return None


@rule("ADD")
def batch_norm_to_depthwise(op: Op, draft: Draft) -> bool:
    found, name = _batch_norm(op), op.outputs[0].name
    if not found or rank(found[1]) != 4:
        return False
    _, x, factor, offset = found
    sizes = dict.fromkeys(["stride_h", "stride_w", "depth_multiplier"], 1)
    op.become(
        builtin("DEPTHWISE_CONV_2D", padding="SAME", fused_activation_function=op.activation, **sizes),
        [x, stored(name + "/weights", factor.reshape(1, 1, 1, -1)), stored(name + "/bias", offset)],
    )
    return True


@rule("ADD")
def make_gamma_positive(op: Op, draft: Draft) -> bool:
    """Of a batch norm with a fused RELU."""
    found = _batch_norm(op) if op.activation == "RELU" else None
    if not found or (found[2] >= 0).all():
        return False
    mul = found[0]
    x, gamma = next(with_constant(mul))
    mul.inputs = [x, folded(gamma, np.where(data(gamma) < 0, 1e-10, data(gamma)))]
    return True


@rule("FULLY_CONNECTED")
def fully_connected_to_batch_matmul(op: Op, draft: Draft) -> bool:
    """One whose weights are computed. Weights that an operator only decodes or transposes are not."""
    (x, weights, *bias), y = op.sources, op.outputs[0]
    is_transposed = permutation(weights.producer) == (1, 0)
    matrix = weights.producer.sources[0] if weights.producer and is_transposed else weights
    is_decoded = (
        matrix.producer and matrix.producer.kind == "DEQUANTIZE" and matrix.producer.sources[0].is_constant
    )
    if is_constant(matrix) or is_decoded or op.options.get("weights_format", "DEFAULT") != "DEFAULT":
        return False
    if not (y.is_float and rank(weights) == 2 and rank(x) > 0 and rank(y) > 0):
        return False
    rows = [*(extents(y)[:-1] or [(1, 1)]), extents(weights)[1]]
    if rank(x) != rank(y) or rank(x) == 1 or extents(x)[-1] != rows[-1]:
        if not can_reshape_to(tuple(size for _, size in rows)):
            return False
        x = reshaped(x, rows)

    product = [*rows[:-1], extents(y)[-1]]
    result = step("BATCH_MATMUL", [x, matrix], y, "/product", product, adjoint_rhs=not is_transposed)
    if rank(y) == 1:
        result = reshaped(result, extents(y))
    if bias and bias[0].tensor.size and not (is_constant(bias[0]) and not data(bias[0]).any()):
        op.become(builtin("ADD", fused_activation_function=op.activation), [result, bias[0]])
    elif op.activation != "NONE":
        op.become(builtin(op.activation), [result])
    elif result.producer:
        op.become(result.producer.operator, result.producer.inputs)
    return True


@rule("FULLY_CONNECTED")
def shuffle_weights(op: Op, draft: Draft) -> bool:
    """As [rows / 16, columns, 16], under the old shape."""
    layer = layer_of(op)
    if not layer or rank(layer.filter) != 2 or layer.channels % 16:
        return False
    weights = data(layer.filter)
    shuffled = weights.reshape(-1, 16, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
    inputs = [op.sources[0], folded(layer.filter, shuffled), *op.inputs[2:]]
    op.become(configured(op.operator, weights_format="SHUFFLED16x1FLOAT32"), inputs)
    return True


@rule("SPLIT_V")
def split_v_to_split(op: Op, draft: Draft) -> bool:
    x, sizes, axis = op.sources
    if not (is_constant(sizes) and is_constant(axis)):
        return False
    parts, whole = data(sizes).ravel(), dims(x)
    if whole and -len(whole) <= data(axis).item() < len(whole) and (length := whole[data(axis).item()]) > 0:
        parts = np.where(parts < 0, length - parts.sum() - 1, parts)
    if len(set(parts)) != 1:
        return False
    op.become(builtin("SPLIT", num_splits=len(parts)), [indices(axis, "int32", data(axis).item()), x])
    return True


@rule("PADV2")
def zero_padv2_to_pad(op: Op, draft: Draft) -> bool:
    if scalar(op.input(2)) != 0:
        return False
    op.become(builtin("PAD"), op.inputs[:2])
    return True
