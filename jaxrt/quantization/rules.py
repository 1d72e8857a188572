"""What ONE and TFLite's int8 specification each ask of an operator's scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..graph import TensorType
from ..graph.edit.draft import Op
from ..graph.kinds import SELECTING, kinds
from .scales import INT8, INT16, UINT8
from .settings import Settings


@dataclass(frozen=True)
class Filtered:
    """The positions of an operator's data input, filter and bias, and the filter's channel axis."""

    data: int
    filter: int
    bias: int
    axis: int


FILTERED = {
    "CONV_2D": Filtered(0, 1, 2, 0),
    "DEPTHWISE_CONV_2D": Filtered(0, 1, 2, 3),
    "FULLY_CONNECTED": Filtered(0, 1, 2, 0),
    "TRANSPOSE_CONV": Filtered(2, 1, 3, 0),
}


@dataclass(frozen=True)
class Rules:
    """
    joining     the output's scale goes to all inputs
    forwarding  the input's scale goes to all outputs
    fixed       the output's (scale, zero point), by its type
    strict      where an input of a joining operator cannot take the scale, a QUANTIZE converts it
    """

    joining: frozenset[str]
    forwarding: frozenset[str]
    fixed: Mapping[str, Mapping[TensorType, tuple[float, int]]]
    strict: bool


ONE = Rules(
    joining=kinds("CONCATENATION PACK PADV2 ONE_HOT"),
    forwarding=kinds("RESHAPE TRANSPOSE GATHER STRIDED_SLICE SPLIT SPLIT_V UNPACK"),
    fixed={
        "LOGISTIC": {UINT8: (1 / 256, 0), INT16: (1 / 32768, 0)},
        "TANH": {UINT8: (1 / 128, 128), INT16: (1 / 32768, 0)},
        "SOFTMAX": {UINT8: (1 / 255, 0), INT16: (1 / 32767, 0)},
    },
    strict=False,
)
TFLITE = Rules(
    joining=kinds("CONCATENATION PACK PADV2 MAXIMUM MINIMUM SELECT SELECT_V2"),
    forwarding=ONE.forwarding
    | kinds(
        """AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR PAD MIRROR_PAD SLICE SQUEEZE
        EXPAND_DIMS TILE BROADCAST_TO REVERSE_V2 GATHER_ND SPACE_TO_DEPTH DEPTH_TO_SPACE SPACE_TO_BATCH_ND
        BATCH_TO_SPACE_ND REDUCE_MAX REDUCE_MIN TOPK_V2"""
    ),
    fixed={
        kind: {INT8: (scale, zero_point), UINT8: (scale, zero_point + 128)}
        for kind, scale, zero_point in (
            ("LOGISTIC", 1 / 256, -128),
            ("SOFTMAX", 1 / 256, -128),
            ("TANH", 1 / 128, 0),
            ("L2_NORMALIZATION", 1 / 128, 0),
            ("LOG_SOFTMAX", 1 / 16, 127),
        )
    },
    strict=True,
)
COMPARISONS = kinds("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
WHOLE_NUMBERS = kinds("FLOOR CEIL FLOOR_DIV FLOOR_MOD")  # their output's scale is a whole number too

PICKING = (SELECTING - TFLITE.joining) | kinds("EMBEDDING_LOOKUP FILL")
"""The outputs hold zeros, and values of the one real input."""

# For the best model of given types. Whatever only moves or selects values keeps their grid.
CIRCLE = Rules(TFLITE.joining | ONE.joining, PICKING | {"TOPK_V2"}, ONE.fixed, strict=False)
LITERT = Rules(
    TFLITE.joining,
    PICKING | TFLITE.forwarding,
    {kind: {**tables, INT16: (1 / 32768, 0)} for kind, tables in TFLITE.fixed.items()},
    strict=True,
)


def picks(op: Op) -> bool:
    return op.kind in PICKING and op.activation not in ("TANH", "SIGN_BIT")


def rules_for(settings: Settings) -> Rules:
    if not settings.is_faithful:
        return LITERT if settings.default.target == "tflite" else CIRCLE
    if settings.default.type is INT8:
        return TFLITE
    return replace(ONE, forwarding=ONE.forwarding | {"MAX_POOL_2D"}) if settings.tf_style_maxpool else ONE


# One scale for each operand cannot describe these: they keep state, run other subgraphs, or read their
# floats as something other than a signal.
FLOAT_ONLY = kinds(
    """CUSTOM ASSIGN_VARIABLE READ_VARIABLE LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM RNN
    UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN SVDF GRU ATTENTION BCQ_FULLY_CONNECTED BCQ_GATHER
    RUN_MODEL CONV_3D CONV_3D_TRANSPOSE RANGE BITCAST BUCKETIZE FAKE_QUANT NON_MAX_SUPPRESSION_V4
    NON_MAX_SUPPRESSION_V5 RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL"""
)


def has_computed_filter(op: Op) -> bool:
    return op.kind in FILTERED and not op.sources[FILTERED[op.kind].filter].is_constant


def has_integer_form(op: Op) -> bool:
    if op.kind in FLOAT_ONLY or op.kind.startswith("STABLEHLO") or op.operator.callees:
        return False
    if any(v.tensor.is_variable or not (v.is_float or v.tensor.dtype.kind in "iub") for v in op.operands):
        return False
    if op.kind == "CAST":
        return op.outputs[0].is_float
    bias = op.input(FILTERED[op.kind].bias) if op.kind in FILTERED else None
    return bias is None or bias.is_constant
