"""Which operators LiteRT runs in int8, and the operator versions that say so."""

from dataclasses import replace

from ..graph.edit.draft import Op
from ..graph.kinds import kinds
from .rules import FILTERED, TFLITE
from .scales import INT8

_COMPARISONS = kinds("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
_KERNELS = (
    TFLITE.joining
    | TFLITE.forwarding
    | {*TFLITE.fixed, *FILTERED, *_COMPARISONS}
    | kinds(
        """ADD SUB MUL SQUARED_DIFFERENCE BATCH_MATMUL MEAN SUM ARG_MAX ARG_MIN SHAPE RANK ABS EXP RSQRT RELU
        RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU ELU GELU HARD_SWISH"""
    )
)
# The first version with int8, where that is not 2.
_FIRST_VERSION = {
    "CONV_2D": 3,
    "DEPTHWISE_CONV_2D": 3,
    "FULLY_CONNECTED": 4,
    "BROADCAST_TO": 3,
    "REVERSE_V2": 3,
}
_FIRST_VERSION |= dict.fromkeys(
    kinds(
        """RESHAPE SQUEEZE EXPAND_DIMS TILE GATHER_ND SELECT_V2 SHAPE RANK RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU
        PRELU ELU HARD_SWISH QUANTIZE"""
    ),
    1,
)
_LEAST_SOFTMAX_STEP = 2**-26  # SOFTMAX aborts below it
_ADD_HEADROOM = 2**19  # ADD and SUB abort when an input's scale is this many times the output's


def has_int8_kernel(op: Op) -> bool:
    if op.kind not in _KERNELS or op.activation in ("TANH", "SIGN_BIT"):
        return False
    if op.kind == "CONCATENATION":
        return op.activation == "NONE"
    # A filter must be symmetric, which an activation is not.
    return op.kind not in FILTERED or op.sources[FILTERED[op.kind].filter].is_constant


def accepts_scales(op: Op) -> bool:
    scales = [value.table.scale[0] for value in op.sources if value.is_quantized]
    if scales and op.kind in _COMPARISONS:
        return max(scales) < 1
    if scales and op.kind in ("ADD", "SUB"):
        return max(scales) < _ADD_HEADROOM * op.outputs[0].table.scale[0]
    if op.kind == "SOFTMAX":
        return bool(scales[0] * op.options.get("beta", 0) > _LEAST_SOFTMAX_STEP)
    return True


def raise_version(op: Op) -> None:
    """An older runtime then refuses the operator by its version instead of misreading it."""
    if any(value.is_quantized and value.type is INT8 for value in op.operands):
        op.operator = replace(op.operator, version=max(op.operator.version, _version(op)))


def _version(op: Op) -> int:
    match op.kind:
        case "FULLY_CONNECTED" if len(op.sources[1].table.scale) > 1:
            return 12
        case "FULLY_CONNECTED" if len(op.inputs) == 2:
            return 6
        case "FULLY_CONNECTED" if op.options.get("keep_num_dims"):
            return 5
        case "TRANSPOSE_CONV" if op.activation != "NONE":
            return 4
        case "TRANSPOSE_CONV" if op.input(3):
            return 3
        case "MUL" if (
            op.sources[0].table.scale[0] * op.sources[1].table.scale[0] >= op.outputs[0].table.scale[0]
        ):
            return 3
    return _FIRST_VERSION.get(op.kind, 2)
