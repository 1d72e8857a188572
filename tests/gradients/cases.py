"""A small use of every operator that has a gradient. All of its float operands are inputs of the model."""

import struct

import numpy as np
from ops.layers import Layers

WITHOUT_A_CASE = {
    "it gives integers or Booleans": """
        ARG_MAX ARG_MIN BUCKETIZE EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NON_MAX_SUPPRESSION_V4 NOT_EQUAL
        RANK SHAPE WHERE
    """,
    "it takes no floats": """
        BITWISE_XOR BROADCAST_ARGS CUSTOM:All LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL REDUCE_ANY
        RIGHT_SHIFT
    """,
    "it has no gradient, and says so": "BITCAST QUANTIZE RANGE UNIQUE",
    "its gradient passes the rounding on purpose, which tests/ops checks": "FAKE_QUANT",
}

F32, I32 = np.float32, np.int32
STRIDES = {"stride_h": 2, "stride_w": 1}
STRIDES_3D = {"stride_d": 1, **STRIDES}


class Cases(Layers):
    def input(self, *shape):
        """Values in (-2, 2) that keep their distance from each other, and from every multiple of a half."""
        count = int(np.prod(shape))
        halves = np.resize(self.rng.permutation(np.arange(-4, 4)), count)
        within = 0.1 + 0.8 * (np.arange(count) // 8 + self.rng.random()) / (count // 8 + 1)
        return self.feed(F32(self.rng.permutation(halves + within) / 2).reshape(shape))

    def positive(self, *shape):
        return self.feed(F32(self.rng.uniform(0.5, 2, shape)))

    def small(self, *shape):
        return self.feed(self.normal(*shape, scale=0.5))


def elementwise(net):
    x, positive, add = net.input, net.positive, net.add
    for kind in """
        ABS CAST CEIL COS CUSTOM:Erf DENSIFY DEQUANTIZE ELU EXP FLOOR GELU HARD_SWISH LOG_SOFTMAX LOGISTIC NEG
        RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE
    """.split():  # noqa: SIM905
        add(kind, [x(8)])
    for kind in ("LOG", "RSQRT", "SQRT"):
        add(kind, [positive(8)])
    for kind in ("ADD", "ATAN2", "CUSTOM:AddV2", "MUL", "PRELU", "SQUARED_DIFFERENCE", "SUB"):
        add(kind, [x(2, 4), x(4)])
    for kind in ("MAXIMUM", "MINIMUM"):
        add(kind, [x(8), net.feed(F32([0.5]))])
    for kind in ("FLOOR_DIV", "FLOOR_MOD"):
        add(kind, [x(8), net.feed(F32([0.5]))])
    add("DIV", [x(2, 4), positive(4)])
    add("POW", [positive(2, 4), x(4)])
    add("ADD_N", [x(4), x(4), x(4)])
    add("GELU", [x(8)], "GeluOptions", approximate=True)
    add("LEAKY_RELU", [x(8)], "LeakyReluOptions", alpha=0.2)
    add("SOFTMAX", [x(2, 4)], "SoftmaxOptions", beta=0.7)
    for kind in ("SELECT", "SELECT_V2"):
        add(kind, [np.array([True, False]), x(2, 2), x(2, 2)])
    for kind in ("COMPLEX_ABS", "IMAG", "REAL"):
        add(
            kind, [net.builder.op("RFFT2D", [x(2, 4), I32([2, 4])], out=net.builder.tensor((), np.complex64))]
        )


def movement(net):
    x, add = net.input, net.add
    for kind, *constants in [
        ("BROADCAST_TO", I32([2, 2, 3])),
        ("CUSTOM:BroadcastTo", I32([2, 2, 3])),
        ("CUMSUM", I32(1)),
        ("CUSTOM:MatrixBandPart", I32(0), I32(1)),
        ("EXPAND_DIMS", I32(1)),
        ("GATHER", I32([1, 1, 0])),
        ("GATHER_ND", I32([[1, 2], [1, 2], [0, 0]])),
        ("MATRIX_DIAG",),
        ("MIRROR_PAD", I32([[1, 0], [2, 1]])),
        ("PAD", I32([[1, 0], [2, 1]])),
        ("RESHAPE", I32([3, 2])),
        ("REVERSE_V2", I32([1])),
        ("SEGMENT_SUM", I32([1, 1])),
        ("SLICE", I32([0, 1]), I32([2, 2])),
        ("SQUEEZE",),
        ("STRIDED_SLICE", I32([1, 0]), I32([-3, 3]), I32([-1, 2])),
        ("TILE", I32([2, 2])),
        ("TRANSPOSE", I32([1, 0])),
        *((kind, I32([1])) for kind in ("MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")),
        *((f"UNSORTED_SEGMENT_{name}", I32([0, 0]), I32(1)) for name in ("MAX", "MIN", "PROD", "SUM")),
    ]:
        add(kind, [x(2, 3), *constants])
    add("BATCH_TO_SPACE_ND", [x(2, 2, 1), I32([2]), I32([[1, 0]])])
    add("SPACE_TO_BATCH_ND", [x(1, 3, 1), I32([2]), I32([[1, 0]])])
    add("DEPTH_TO_SPACE", [x(1, 1, 2, 4)], "DepthToSpaceOptions", block_size=2)
    add("SPACE_TO_DEPTH", [x(1, 2, 4, 1)], "SpaceToDepthOptions", block_size=2)
    add("CONCATENATION", [x(2, 1), x(2, 2)], "ConcatenationOptions", axis=1)
    add("DYNAMIC_UPDATE_SLICE", [x(2, 3), x(1, 2), I32([1, 1])])
    add("EMBEDDING_LOOKUP", [I32([1, 1]), x(2, 3)])
    add("FILL", [I32([3]), x()])
    add("MATRIX_SET_DIAG", [x(2, 3), x(2)])
    add("ONE_HOT", [I32([0, 2]), I32(3), x(), x()])
    add("PACK", [x(2), x(2)])
    add("PADV2", [x(2, 2), I32([[1, 0], [2, 1]]), x()])
    add("REVERSE_SEQUENCE", [x(2, 3), I32([2, 3])], "ReverseSequenceOptions", seq_dim=1)
    add("SCATTER_ND", [I32([[1], [1], [0]]), x(3), I32([4])])
    add("SPARSE_TO_DENSE", [I32([2, 0]), I32([4]), x(2), x()])
    add("SPLIT", [I32(0), x(4)], "SplitOptions", num_splits=2, types=(F32, F32))
    for kind in ("SPLIT_V", "CUSTOM:SplitV"):
        add(kind, [x(4), I32([1, 3]), I32(0)], types=(F32, F32))
    add("TOPK_V2", [x(2, 4), I32(2)], types=(F32, I32))
    add("UNPACK", [x(2, 3)], types=(F32, F32))


def layers(net):
    x, add = net.input, net.add
    for size in (1, 3):  # each of these has forms of its own on a CPU
        strides = STRIDES if size > 1 else {"stride_h": 1, "stride_w": 1}
        add("CONV_2D", [x(1, 4, 3, 2), x(3, size, size, 2), x(3)], "Conv2DOptions", **strides)
    add("DEPTHWISE_CONV_2D", [x(1, 4, 3, 2), x(1, 2, 2, 4), x(4)], "DepthwiseConv2DOptions", **STRIDES)
    for filters in ((2, 3, 2, 2), (2, 2, 1, 2)):
        inputs = [I32([1, 4, 3, 2]), x(*filters), x(1, 2, 3, 2), x(2)]
        add("TRANSPOSE_CONV", inputs, "TransposeConvOptions", **STRIDES)
    inputs = [x(1, 2, 2, 2), x(1, 2, 2, 2), x(1)]
    add("CUSTOM:Convolution2DTransposeBias", inputs, custom_options=struct.pack("<3i", 1, 2, 2))
    add(
        "FULLY_CONNECTED", [x(2, 3), x(4, 3), x(4)], "FullyConnectedOptions", fused_activation_function="TANH"
    )
    for kind in ("BATCH_MATMUL", "CUSTOM:BatchMatMulV2", "CUSTOM:MatMul"):
        add(kind, [x(2, 3), x(3, 2)])
    add("CUSTOM:Einsum", [x(2, 3), x(3)], equation="ij,j->i")
    for kind, height in (("AVERAGE", 3), ("L2", 2), ("MAX", 2), ("MAX", 5)):
        add(
            f"{kind}_POOL_2D",
            [x(1, 4, 3, 1)],
            "Pool2DOptions",
            filter_height=height,
            filter_width=2,
            **STRIDES,
        )
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        add(kind, [x(1, 2, 3, 1), I32([3, 5])])
    add("L2_NORMALIZATION", [x(2, 4)])
    add("INSTANCE_NORM", [x(1, 2, 2, 2), x(2), x(2)], "InstanceNormOptions", epsilon=1e-3)
    add("RMS_NORM", [x(2, 4), x(4)], "RmsNormOptions", epsilon=1e-3)
    add("ROPE", [x(2, 4), x(2, 4), x(2, 4)])


def rarer_layers(net):
    x, add = net.input, net.add
    add("CONV_3D", [x(1, 2, 3, 2, 1), x(2, 2, 1, 1, 2), x(2)], "Conv3DOptions", **STRIDES_3D)
    inputs = [I32([1, 2, 4, 2, 1]), x(2, 2, 1, 1, 2), x(1, 2, 2, 2, 2), x(1)]
    add("CONV_3D_TRANSPOSE", inputs, "Conv3DOptions", **STRIDES_3D)
    options = {"radius": 1, "bias": 1.0, "alpha": 0.5, "beta": 0.75}
    add("LOCAL_RESPONSE_NORMALIZATION", [x(1, 1, 2, 4)], "LocalResponseNormalizationOptions", **options)
    for is_training in (False, True):
        inputs = [x(1, 2, 2, 2), x(2), x(2), x(2), net.positive(2)]
        add("CUSTOM:FusedBatchNormV3", inputs, is_training=is_training)
    options = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
    add("CUSTOM:MaxPoolWithArgmax", [x(1, 2, 3, 1)], types=(F32, I32), **options)
    weights, caches = [net.small(4, 4) for _ in range(4)], [x(1, 3, 2, 2), x(1, 3, 2, 2)]
    add("ATTENTION", [x(1, 1, 4), *weights, x(1, 1, 2), x(1, 1, 2), x(1, 1, 1, 3), *caches, I32([1])])

    boxes = net.feed(F32([[0, 0, 1, 1], [0.2, 0.3, 1.3, 1.1], [2, 2, 3, 3]]))
    inputs = [boxes, net.feed(F32([0.9, 0.8, 0.3])), I32(3), *F32([0.9, 0.1, 0.5])]
    add("NON_MAX_SUPPRESSION_V5", inputs, types=(I32, F32, I32))
    anchors = net.feed(F32([[0.2, 0.2, 0.2, 0.3], [0.7, 0.7, 0.3, 0.2]]))
    add(
        "CUSTOM:TFLite_Detection_PostProcess",
        [x(1, 2, 4), net.feed(F32([[[0.9, 0.2], [0.3, 0.6]]])), anchors],
        types=(F32,) * 4,
        **{"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2},
        **{"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5},
        **{f"{name}_scale": 5.0 for name in "yxhw"},
    )


def recurrent(net):
    x, small, tanh = net.input, net.small, {"fused_activation_function": "TANH"}

    def rnn():
        return [small(3, 2), small(3, 3), small(3), small(1, 3)]

    def lstm():
        """With peepholes and a projection, of three cells to two outputs."""
        return [small(*shape) for shape in [(3, 2)] * 8 + [(3,)] * 7 + [(2, 3), (2,)]]

    def lstm_state():
        return [small(1, 2), small(1, 3)]

    net.add("RNN", [x(1, 2), *rnn()], "RNNOptions", **tanh)
    net.add("UNIDIRECTIONAL_SEQUENCE_RNN", [x(1, 3, 2), *rnn()], "SequenceRNNOptions", **tanh)
    merged = {"merge_outputs": True, "time_major": False, **tanh}
    net.add(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [x(1, 3, 2), *rnn(), *rnn()],
        "BidirectionalSequenceRNNOptions",
        **merged,
    )
    net.add("GRU", [x(1, 3, 2), small(9, 2), small(9), small(9, 3), small(9), small(1, 3)])
    net.add("SVDF", [x(1, 2), small(4, 2), small(4, 3), small(2), small(1, 12)], "SVDFOptions", rank=2)
    net.add("LSTM", [x(1, 2), *lstm(), *lstm_state()], "LSTMOptions", **tanh)
    inputs = [x(1, 3, 2), *lstm(), *lstm_state(), *(small(3) for _ in range(4))]
    net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "UnidirectionalSequenceLSTMOptions", **tanh)
    inputs = [x(1, 3, 2), *lstm(), *lstm(), *lstm_state(), *lstm_state(), *[None] * 9]
    net.add("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, "BidirectionalSequenceLSTMOptions", **merged)


FAMILIES = (elementwise, movement, layers, rarer_layers, recurrent)


def built(family):
    net = Cases()
    family(net)
    return net
