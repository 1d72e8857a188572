"""Which operators LiteRT runs in int8 and int16, and the operator versions that say so."""

import math
from dataclasses import replace

from ..graph.edit.draft import Op
from ..graph.kinds import kinds
from .rules import COMPARISONS, FILTERED, TFLITE, has_computed_filter
from .scales import INT4, INT8, INT16, TOP
from .settings import Precision

_KERNELS = (
    TFLITE.joining
    | TFLITE.forwarding
    | {*TFLITE.fixed, *FILTERED, *COMPARISONS}
    | kinds(
        """ADD SUB MUL SQUARED_DIFFERENCE BATCH_MATMUL MEAN SUM ARG_MAX ARG_MIN SHAPE RANK ABS EXP RSQRT RELU
        RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU PRELU ELU GELU HARD_SWISH"""
    )
)
_IN_BOTH_WIDTHS = kinds("SQRT LOG EMBEDDING_LOOKUP FILL")  # plain int8 leaves these float
# Of the int16 comparisons, some ignore the scales and the others round to 1/256.
_NO_INT16 = COMPARISONS | kinds(
    """ARG_MAX ARG_MIN DEPTH_TO_SPACE SPACE_TO_DEPTH ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU
    RELU_0_TO_1 RELU_N1_TO_1 RSQRT SQUARED_DIFFERENCE"""
)
_MOST_INT16_TERMS = 2**16  # MEAN, SUM and AVERAGE_POOL_2D add them up in 32 bits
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
        PRELU ELU HARD_SWISH QUANTIZE DIV EMBEDDING_LOOKUP"""
    ),
    1,
)
_FIRST_VERSION["FILL"] = 3
# The first version with int16, where that is later, and with int4 filters.
_INT16_VERSION = {
    kind: version
    for version, words in {
        2: "LEAKY_RELU QUANTIZE",
        3: """ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION DEQUANTIZE GATHER_ND LOGISTIC MAX_POOL_2D MEAN
            MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 SOFTMAX TANH TOPK_V2 ABS""",
        4: """BATCH_TO_SPACE_ND CONV_2D GATHER MAXIMUM MINIMUM MUL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
            SLICE SPACE_TO_BATCH_ND SPLIT UNPACK""",
        5: "DEPTHWISE_CONV_2D SUB TRANSPOSE",
        7: "FULLY_CONNECTED",
    }.items()
    for kind in words.split()
}
_INT4_VERSION = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10}
_MOST_INT16_CURVE_STEP = 2  # above it, SOFTMAX, LOGISTIC and TANH overflow in scaling their input
_LEAST_SOFTMAX_STEP = 2**-26  # SOFTMAX aborts below it
_ADD_HEADROOM = 2**19  # ADD and SUB abort when an input's scale is this many times the output's


def has_int8_kernel(op: Op) -> bool:
    if op.kind not in _KERNELS or op.activation in ("TANH", "SIGN_BIT"):
        return False
    if op.kind == "CONCATENATION":
        return op.activation == "NONE"
    # A filter must be symmetric, which an activation is not.
    return not has_computed_filter(op)


def has_kernel(op: Op, precision: Precision) -> bool:
    """One that is right for every input, given the operators that guards.py puts before it."""
    if op.kind == "CAST":
        source, bounds = op.sources[0], op.outputs[0].range or (0, 0)
        return not source.type.is_float and max(map(abs, bounds)) <= TOP[INT16]
    if op.kind == "DIV":
        low, high = op.sources[1].range or (0, 0)
        keeps_sign = not (op.sources[1].is_constant or low < 0 < high)
        return precision.type is INT16 and keeps_sign and op.activation not in ("TANH", "SIGN_BIT")
    if not (has_int8_kernel(op) or op.kind in _IN_BOTH_WIDTHS):
        return False
    if op.kind in FILTERED and precision.weights is INT4:
        return op.kind in _INT4_VERSION
    return precision.type is INT8 or (op.kind not in _NO_INT16 and _terms(op) <= _MOST_INT16_TERMS)


def _terms(op: Op) -> int:
    if op.kind == "AVERAGE_POOL_2D":
        return math.prod(op.options.get(f"filter_{side}", 1) for side in ("width", "height"))
    return op.sources[0].tensor.size // max(op.outputs[0].tensor.size, 1) if op.kind in ("MEAN", "SUM") else 1


def accepts_scales(op: Op) -> bool:
    scales = [value.table.scale[0] for value in op.sources if value.is_quantized]
    if scales and op.kind in COMPARISONS:
        return max(scales) < 1
    if scales and op.kind in ("ADD", "SUB"):
        return max(scales) < _ADD_HEADROOM * op.outputs[0].table.scale[0]
    if op.kind in TFLITE.fixed and op.outputs[0].type is INT16:
        return bool(scales[0] * op.options.get("beta", 1) < _MOST_INT16_CURVE_STEP)
    if scales and op.kind == "SOFTMAX":
        return bool(scales[0] * op.options.get("beta", 0) > _LEAST_SOFTMAX_STEP)
    return True


def raise_version(op: Op) -> None:
    """An older runtime then refuses the operator by its version instead of misreading it."""
    types = {value.type for value in op.operands if value.is_quantized}
    versions = [op.operator.version, _version(op) if types & {INT8, INT16} else 1]
    versions += [
        later.get(op.kind, 1)
        for type, later in ((INT16, _INT16_VERSION), (INT4, _INT4_VERSION))
        if type in types
    ]
    op.operator = replace(op.operator, version=max(versions))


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
