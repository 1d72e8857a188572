"""The rules that ONE's quantizer checks in its own results, applied to any Circle graph."""

import numpy as np

from jaxrt.graph import TensorType, Usage
from jaxrt.graph.kinds import kinds

UINT8, INT16 = TensorType.UINT8, TensorType.INT16
CHECKED = kinds("""ADD MUL CONCATENATION RESHAPE CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED
AVERAGE_POOL_2D MAX_POOL_2D DIV POW PRELU INSTANCE_NORM LOCAL_RESPONSE_NORMALIZATION RELU ELU GELU LOGISTIC
TANH SOFTMAX SQRT RSQRT FLOOR FLOOR_DIV MEAN SUM REDUCE_MAX ARG_MAX GREATER GREATER_EQUAL NOT_EQUAL ONE_HOT
PACK UNPACK PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE SPLIT SPLIT_V RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
TRANSPOSE SPACE_TO_DEPTH DEPTH_TO_SPACE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND CAST""")
# The positions of the input and the bias, and the filter's channel axis.
LAYERS = {
    "CONV_2D": (0, 2, 0),
    "DEPTHWISE_CONV_2D": (0, 2, 3),
    "FULLY_CONNECTED": (0, 2, 0),
    "TRANSPOSE_CONV": (2, 3, 0),
}
GAINS = {"PRELU": (1,), "INSTANCE_NORM": (1, 2)}
INT32_OPERAND = kinds("PAD PADV2 MIRROR_PAD MEAN SUM REDUCE_MAX TRANSPOSE RESHAPE")
FIXED = {
    "LOGISTIC": {UINT8: (1 / 256, 0), INT16: (1 / 32768, 0)},
    "TANH": {UINT8: (2 / 256, 128), INT16: (1 / 32768, 0)},
    "SOFTMAX": {UINT8: (1 / 255, 0), INT16: (1 / 32767, 0)},
}


def verify(graph, other_weights=()):
    """`other_weights` are the types that a filter may have besides that of its activations."""
    for subgraph in graph.subgraphs:
        for op in subgraph.operators:
            inputs = {p: subgraph.tensors[i] for p, i in enumerate(op.inputs) if i >= 0}
            outputs = [subgraph.tensors[i] for i in op.outputs]
            if op.kind in CHECKED:
                _verify(op.kind, inputs, outputs, other_weights)


def _grid(tensor):
    return tensor.quantization.scale, tensor.quantization.zero_point


def _verify_channels(tensor, axis):
    assert tensor.usage is Usage.CONSTANT, tensor
    assert [len(column) for column in _grid(tensor)] == [tensor.shape[axis]] * 2, tensor
    assert tensor.quantization.axis == axis, tensor


def _verify(kind, inputs, outputs, other_weights):
    assert not any(t.type.is_float for t in (*inputs.values(), *outputs)), (kind, outputs)
    if kind in INT32_OPERAND and inputs[1].usage is Usage.CONSTANT:
        assert inputs[1].type is TensorType.INT32, inputs[1]
    special = (1, LAYERS[kind][1]) if kind in LAYERS else GAINS.get(kind, ())
    data = [t for t in (*(t for p, t in inputs.items() if p not in special), *outputs) if t.is_quantized]
    if not data:
        assert kind in ("ADD", "MUL", "CONCATENATION", "RESHAPE", "CAST"), (kind, outputs)
        return
    (type,) = {t.type for t in data}
    assert type in (UINT8, INT16), outputs
    assert all([len(column) for column in _grid(t)] == [1, 1] for t in data), outputs

    if kind in LAYERS:
        _verify_layer(kind, inputs, type, other_weights)
    for position in GAINS.get(kind, ()):
        assert inputs[position].type is type, inputs[position]
        _verify_channels(inputs[position], len(inputs[position].shape) - 1)
    if kind in ("SPLIT", "SPLIT_V", "UNPACK", "STRIDED_SLICE"):
        assert len(set(map(_grid, data))) == 1, outputs
    if kind in FIXED:
        scale, zero_point = FIXED[kind][type]
        assert _grid(outputs[0]) == ((float(np.float32(scale)),), (zero_point,)), outputs
    if kind in ("FLOOR", "FLOOR_DIV"):
        assert outputs[0].quantization.scale[0].is_integer(), outputs


def _verify_layer(kind, inputs, type, other_weights):
    x, bias, axis = LAYERS[kind]
    assert inputs[1].type in (type, *other_weights), inputs[1]
    _verify_channels(inputs[1], axis)
    assert bias in inputs or kind in ("FULLY_CONNECTED", "TRANSPOSE_CONV"), inputs[1]
    if bias in inputs:
        assert inputs[bias].type is (TensorType.INT32 if type is UINT8 else TensorType.INT64), inputs[bias]
        _verify_channels(inputs[bias], len(inputs[bias].shape) - 1)
        product = np.float32(inputs[x].quantization.scale) * np.float32(inputs[1].quantization.scale)
        np.testing.assert_allclose(inputs[bias].quantization.scale, product, rtol=0, atol=1e-10)
