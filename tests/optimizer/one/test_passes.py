"""Each of ONE's flags alone: it fires, leaves the operators that it promises, and keeps the function."""

import math

import numpy as np
import pytest
from agreement import assert_same
from builder import Builder, litert
from flatbuffers import flexbuffers

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Quantization, TensorType
from jaxrt.optimizer.one.boundary import with_outputs, with_single_batch
from jaxrt.optimizer.one.flags import CIRCLE2CIRCLE_SWITCHES, O1
from jaxrt.optimizer.one.passes import INT32_PADDINGS, RULES, SPLIT_ACTIVATION, apply_passes
from jaxrt.pipelines.circle2circle import LACKING

IMAGE = (1, 4, 4, 3)
STRIDES = {"stride_h": 1, "stride_w": 1}
TABLES = {"FULLY_CONNECTED": "FullyConnected", "MEAN": "Reducer", "SPLIT_V": "SplitV", "CONV_2D": "Conv2D"}
TABLES |= {"TRANSPOSE_CONV": "TransposeConv", "FAKE_QUANT": "FakeQuant", "MAX_POOL_2D": "Pool2D"}
TABLES |= {"DEPTHWISE_CONV_2D": "DepthwiseConv2D", "STRIDED_SLICE": "StridedSlice"}
TABLES |= {kind: kind.title() for kind in ("ADD", "SUB", "MUL", "DIV", "SOFTMAX", "SQUEEZE", "PACK")}


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


class Net(Builder):
    """Its tensors have shapes, which rules go by."""

    def then(self, kind, *inputs, shape=None, **options):
        shape = shape or next(self.tensors[i].signature for i in inputs if type(i) is int)
        table = TABLES[kind] + "Options" if kind in TABLES else None
        if kind.startswith("CUSTOM"):
            options = {"custom_options": bytes(flexbuffers.Dumps(options))}
        return self.op(kind, inputs, table, out=options.pop("out", None) or self.tensor(shape), **options)

    def conv(self, x):
        return self.then("CONV_2D", x, random(3, 1, 1, 3), random(3), **STRIDES)

    def depthwise(self, x):
        return self.then("DEPTHWISE_CONV_2D", x, random(1, 2, 2, 3), random(3), depth_multiplier=1, **STRIDES)

    def deconv(self, x, **options):
        shape, options = (1, 10, 10, 3), {"padding": "VALID", "stride_h": 2, "stride_w": 2, **options}
        operands = ints(*shape), random(3, 4, 4, 3), x, random(3)
        return self.then("TRANSPOSE_CONV", *operands, shape=shape, version=4, **options)

    def dense(self, x, weights=None, bias=None):
        weights, bias = random(3, 3) if weights is None else weights, random(3) if bias is None else bias
        return self.then("FULLY_CONNECTED", x, weights, bias, keep_num_dims=True, version=5)

    def batch_norm(self, x, **options):
        return self.then("ADD", self.then("MUL", x, np.float32([2, -1, 0.5])), random(3, seed=1), **options)

    def transpose(self, x, *order):
        return self.then("TRANSPOSE", x, ints(*order), shape=[self.tensors[x].shape[a] for a in order])

    def reshape(self, x, *shape):
        return self.then("RESHAPE", x, ints(*shape), shape=shape)

    def rounded(self, x, scale):
        table = Quantization((scale,), (0,))
        return self.then("QUANTIZE", x, out=self.tensor(IMAGE, np.int8, quantization=table))

    def pair(self, x, scale):
        return self.then("DEQUANTIZE", self.rounded(x, scale), version=2)


def rewritten(graph, flags, kinds):
    new, fired = apply_passes(graph, flags.split())
    assert set(fired) == set(flags.split())
    assert kinds is None or " ".join(op.kind for op in new.operators) == kinds
    for side in ("input_tensors", "output_tensors"):
        names = [[tensor.name for tensor in getattr(g.subgraphs[0], side)] for g in (graph, new)]
        assert names[0] == names[1]
    return new


def assert_computes(graph, inputs, expected):
    for found, wanted, declared in zip(
        litert(graph, *inputs), expected, graph.subgraphs[0].output_tensors, strict=True
    ):
        assert_same(found, wanted, 2e-5)
        assert declared.shape == wanted.shape


def check(b, outputs, flags, kinds, reference=None):
    graph = b.graph(*np.atleast_1d(outputs).tolist())
    inputs = [3 * random(*b.tensors[i].shape, seed=i) for i in b.inputs]
    new = rewritten(graph, flags, kinds)
    assert_computes(new, inputs, reference(*inputs) if reference else litert(graph, *inputs))
    return new


def test_every_flag_has_rules_or_a_reason():
    apart = {"dynamic_batch_to_single_batch", "remove_duplicate_const"}
    apart |= {"nchw_to_nhwc_input_shape", "nchw_to_nhwc_output_shape"}
    known = {*CIRCLE2CIRCLE_SWITCHES, "sparsify_tensor", INT32_PADDINGS, SPLIT_ACTIVATION}
    assert sorted([*RULES, *LACKING, *apart]) == sorted(known)


ONE, SIX, ZERO = np.float32([1]), np.float32([6]), np.float32([0])
WIDE, POOLED = (1, 6, 6, 3), {"filter_height": 3, "filter_width": 3, "padding": "VALID", **STRIDES}
MARGINS = ints([0, 0], [1, 1], [1, 1], [0, 0])
# The flag, what it makes of a net on one image, and that net.
CASES = [
    ("decompose_hardswish", "ADD RELU6 MUL MUL", lambda b, x: b.then("HARD_SWISH", x)),
    ("decompose_softmax", "REDUCE_MAX SUB EXP SUM DIV", lambda b, x: b.then("SOFTMAX", x, beta=1.0)),
    ("decompose_softmax", "REDUCE_MAX SUB MUL EXP SUM DIV", lambda b, x: b.then("SOFTMAX", x, beta=0.3)),
    (SPLIT_ACTIVATION, "TRANSPOSE_CONV RELU6", lambda b, x: b.deconv(x, fused_activation_function="RELU6")),
    (INT32_PADDINGS, "PAD", lambda b, x: b.then("PAD", x, MARGINS.astype(np.int64), shape=WIDE)),
    ("substitute_padv2_to_pad", "PAD", lambda b, x: b.then("PADV2", x, MARGINS, ZERO, shape=WIDE)),
    (
        "substitute_padv2_to_pad",
        "RELU PAD MAX_POOL_2D",
        lambda b, x: b.then(
            "MAX_POOL_2D",
            b.then("PADV2", b.then("RELU", x), MARGINS, -SIX, shape=WIDE),
            shape=IMAGE,
            **POOLED,
        ),
    ),
    (
        "replace_cw_mul_add_with_depthwise_conv",
        "DEPTHWISE_CONV_2D",
        lambda b, x: b.batch_norm(x, fused_activation_function="RELU"),
    ),
    ("replace_sub_with_add", "ADD", lambda b, x: b.then("SUB", x, random(3))),
    ("fuse_batchnorm_with_conv", "CONV_2D", lambda b, x: b.batch_norm(b.conv(x))),
    ("fuse_batchnorm_with_dwconv", "DEPTHWISE_CONV_2D", lambda b, x: b.batch_norm(b.depthwise(x))),
    ("fuse_batchnorm_with_tconv", "TRANSPOSE_CONV", lambda b, x: b.batch_norm(b.deconv(x))),
    ("fuse_mul_with_conv", "CONV_2D ADD", lambda b, x: b.batch_norm(b.conv(x))),
    ("fuse_mul_with_fullyconnected", "FULLY_CONNECTED ADD", lambda b, x: b.batch_norm(b.dense(x))),
    ("fuse_add_with_conv", "CONV_2D", lambda b, x: b.then("ADD", b.conv(x), random(3))),
    ("fuse_add_with_tconv", "TRANSPOSE_CONV", lambda b, x: b.then("ADD", b.deconv(x), random(3))),
    ("fuse_add_with_fully_connected", "FULLY_CONNECTED", lambda b, x: b.then("ADD", b.dense(x), random(3))),
    ("fuse_add_to_fullyconnected_bias", "MUL FULLY_CONNECTED", lambda b, x: b.dense(b.batch_norm(x))),
    (
        "fuse_mul_to_fullyconnected_weights",
        "FULLY_CONNECTED",
        lambda b, x: b.dense(b.then("MUL", x, random(3))),
    ),
    ("fuse_activation_function", "CONV_2D", lambda b, x: b.then("RELU6", b.conv(x))),
    ("fuse_mul_with_div", "MUL", lambda b, x: b.then("DIV", b.then("MUL", x, SIX), 4 * ONE)),
    ("fuse_mul_with_div", "DIV", lambda b, x: b.then("DIV", 4 * ONE, b.then("MUL", SIX, x))),
    (
        "fuse_horizontal_fc_layers",
        "FULLY_CONNECTED",
        lambda b, x: b.then(
            "ADD", b.dense(x), b.dense(x, random(3, 3, seed=1)), fused_activation_function="RELU"
        ),
    ),
    (
        "fuse_transpose_with_mean",
        "MEAN",
        lambda b, x: b.then("MEAN", b.transpose(x, 0, 3, 1, 2), ints(2, -1), shape=(1, 3)),
    ),
    (
        "fuse_slice_with_tconv",
        "TRANSPOSE_CONV",
        lambda b, x: b.then("SLICE", b.deconv(x), ints(0, 1, 1, 1), ints(1, 8, 8, 2), shape=(1, 8, 8, 2)),
    ),
    ("fuse_rsqrt", "EXP RSQRT", lambda b, x: b.then("DIV", ONE, b.then("SQRT", b.then("EXP", x)))),
    (
        "transform_sqrt_div_to_rsqrt_mul",
        "EXP RSQRT MUL",
        lambda b, x: b.then("DIV", x, b.then("SQRT", b.then("EXP", x))),
    ),
    ("transform_min_max_to_relu6", "RELU6", lambda b, x: b.then("MAXIMUM", b.then("MINIMUM", x, SIX), ZERO)),
    ("transform_min_relu_to_relu6", "RELU6", lambda b, x: b.then("RELU", b.then("MINIMUM", x, SIX))),
    ("substitute_squeeze_to_reshape", "RESHAPE", lambda b, x: b.then("SQUEEZE", x, shape=IMAGE[1:])),
    (
        "substitute_pack_to_reshape",
        "RESHAPE",
        lambda b, x: b.then("PACK", x, shape=(1, *IMAGE), values_count=1),
    ),
    (
        "substitute_strided_slice_to_reshape",
        "RESHAPE",
        lambda b, x: b.then(
            "STRIDED_SLICE",
            x,
            ints(0, 0, 0, 0),
            ints(*IMAGE),
            ints(1, 1, 1, 1),
            shape=IMAGE[1:],
            shrink_axis_mask=1,
        ),
    ),
    ("substitute_transpose_to_reshape", "RESHAPE", lambda b, x: b.transpose(x, 1, 0, 2, 3)),
    ("remove_redundant_reshape", "RESHAPE", lambda b, x: b.reshape(b.reshape(x, 48), 6, 8)),
    (
        "remove_redundant_transpose",
        "TRANSPOSE",
        lambda b, x: b.transpose(b.transpose(x, 0, 3, 1, 2), 0, 3, 1, 2),
    ),
    ("remove_unnecessary_add", "ABS", lambda b, x: b.then("ABS", b.then("ADD", x, ZERO))),
    ("forward_reshape_to_unaryop", "NEG RESHAPE", lambda b, x: b.then("NEG", b.reshape(x, 48))),
    (
        "convert_nchw_to_nhwc",
        "CONV_2D TANH CONV_2D",
        lambda b, x: b.conv(b.transpose(b.then("TANH", b.transpose(b.conv(x), 0, 3, 1, 2)), 0, 2, 3, 1)),
    ),
]


@pytest.mark.parametrize(("flag", "kinds", "build"), CASES, ids=[case[0] for case in CASES])
def test_a_flag_on_an_image(flag, kinds, build):
    b = Net()
    x = b.input(IMAGE)
    y = build(b, x)
    new = check(b, y, flag, kinds)
    assert all(t.type is not TensorType.INT64 for t in new.tensors)
    assert not apply_passes(new, [flag])[1]
    assert not apply_passes(b.graph(y), [])[1]


@pytest.mark.parametrize(
    ("flag", "build"),
    [
        ("fuse_batchnorm_with_conv", lambda b, x: b.batch_norm(b.depthwise(x))),
        ("fuse_batchnorm_with_conv", lambda b, x: b.then("ADD", b.conv(x), random(3))),
        ("fuse_add_with_tconv", lambda b, x: b.then("ADD", b.conv(x), random(3))),
        ("fuse_activation_function", lambda b, x: b.then("RELU", b.deconv(x))),
        ("expand_broadcast_const", lambda b, x: b.then("ADD", x, random(3))),
        ("replace_non_const_fc_with_batch_matmul", lambda b, x: b.dense(x)),
        ("substitute_padv2_to_pad", lambda b, x: b.then("PADV2", x, MARGINS, ONE, shape=WIDE)),
        (
            "fuse_transpose_with_mean",
            lambda b, x: b.then("MEAN", b.transpose(x, 0, 3, 1, 2), ints(2), shape=(1, 3, 4)),
        ),
        (
            "fuse_slice_with_tconv",
            lambda b, x: b.then("SLICE", b.deconv(x), ints(0, 2, 2, 0), ints(1, 8, 8, 3), shape=(1, 8, 8, 3)),
        ),
    ],
)
def test_a_flag_leaves_what_is_not_its_own(flag, build):
    b = Net()
    assert not apply_passes(b.graph(build(b, b.input(IMAGE))), [flag])[1]


@pytest.mark.parametrize("kind", ["ADD", "MUL", "DIV"])
def test_expand_broadcast_const(kind):
    b = Net()
    new = check(b, b.then(kind, random(1, 4, 4, 1), b.input(IMAGE)), "expand_broadcast_const", kind)
    assert {tensor.shape for tensor in new.tensors} == {IMAGE}


@pytest.mark.parametrize(
    ("shape", "keeps", "bias", "activation", "kinds"),
    [
        ((2, 3), False, None, "NONE", "BATCH_MATMUL"),
        ((2, 2, 3), True, random(5), "RELU", "BATCH_MATMUL ADD"),
        ((2, 2, 3), False, np.zeros(5, np.float32), "RELU6", "RESHAPE BATCH_MATMUL RELU6"),
        ((3,), True, None, "NONE", "RESHAPE BATCH_MATMUL RESHAPE"),
    ],
)
@pytest.mark.parametrize("transposes", [False, True])
def test_computed_weights(shape, keeps, bias, activation, kinds, transposes):
    b = Net()
    x, weights = b.input(shape), b.transpose(b.input((3, 5)), 1, 0) if transposes else b.input((5, 3))
    result = (*shape[:-1], 5) if keeps else (math.prod(shape) // 3, 5)
    options = {"keep_num_dims": keeps, "fused_activation_function": activation, "version": 6}
    y = b.then("FULLY_CONNECTED", x, weights, bias, shape=result, **options)
    check(b, y, "replace_non_const_fc_with_batch_matmul", kinds)


@pytest.mark.parametrize("kind", ["SPLIT_V", "CUSTOM:SplitV"])
def test_split_v(kind):
    b = Net()
    parts = [b.tensor((1, 2, 4, 3)) for _ in range(2)]
    table, options = ("SplitVOptions", {"num_splits": 2}) if kind == "SPLIT_V" else (None, {})
    b.op(kind, [b.input(IMAGE), ints(2, -1), np.int32(1)], table, out=parts, **options)
    flag, result = (
        ("substitute_splitv_to_split", "SPLIT") if table else ("resolve_customop_splitv", "SPLIT_V")
    )
    check(b, parts, flag, result, lambda x: np.split(x, 2, 1))


def test_custom_add_and_broadcast():
    b = Net()
    wide = b.then("CUSTOM:BroadcastTo", b.input((3,)), ints(*IMAGE), shape=IMAGE)
    y = b.then("CUSTOM:AddV2", b.input(IMAGE), wide)
    check(b, y, "resolve_customop_add", "ADD", lambda small, x: [x + small])
    check(
        b, wide, "resolve_former_customop", "BROADCAST_TO", lambda small, _: [np.broadcast_to(small, IMAGE)]
    )


def test_fold_add_v2():
    b = Net()
    y = b.then("MUL", b.input((3,)), b.then("CUSTOM:AddV2", random(3), SIX, shape=(3,)))
    check(b, y, "fold_add_v2", "MUL", lambda x: [x * (random(3) + 6)])


@pytest.mark.parametrize(("left", "right"), [(False, False), (True, False), (False, True)])
def test_custom_products(left, right):
    def product(x, w=None):
        w = random(3, 3) if w is None else w
        return [(x.T if left else x) @ (w.T if right else w)]

    for is_constant in (False, True):
        b = Net()
        operands = b.input((3, 3)), random(3, 3) if is_constant else b.input((3, 3))
        y = b.then("CUSTOM:MatMul", *operands, transpose_a=left, transpose_b=right)
        kinds = "TRANSPOSE " * (left + (not right and not is_constant)) + "FULLY_CONNECTED"
        check(b, y, "resolve_customop_matmul", kinds, product)
        y = b.then("CUSTOM:BatchMatMulV2", *operands, adj_x=left, adj_y=right)
        check(b, y, "resolve_customop_batchmatmul", "BATCH_MATMUL", product)


@pytest.mark.parametrize(
    ("padding", "dtype", "with_batch"), [("SAME", np.int64, False), ("VALID", np.int32, True)]
)
def test_max_pool_with_argmax(padding, dtype, with_batch):
    shape, margin = (2, 5, 4, 3), int(padding == "SAME")
    result = (2, 2 + margin, 2, 3)

    def reference(x):
        places = np.zeros(result, dtype)
        numbers = np.arange(x.size).reshape(shape)
        for n, row, column, c in np.ndindex(result):
            window = (
                n,
                slice(max(2 * row - margin, 0), 2 * row - margin + 3),
                slice(2 * column, 2 * column + 2),
                c,
            )
            places[n, row, column, c] = numbers[window].flat[x[window].argmax()]
        return [x.flat[places], places if with_batch else places % x[0].size]

    b = Net()
    options = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 2, 1], "padding": padding}
    raw = bytes(flexbuffers.Dumps(options | {"include_batch_in_index": with_batch}))
    outputs = [b.tensor(result), b.tensor(result, dtype)]
    b.op("CUSTOM:MaxPoolWithArgmax", [b.input(shape)], out=outputs, custom_options=raw)
    new = check(b, outputs, "resolve_customop_max_pool_with_argmax", None, reference)
    assert "CUSTOM" not in {op.kind for op in new.operators}


def test_gelu_between_layers():
    b, root = Net(), np.float32(math.sqrt(0.5))
    x = b.input((2, 3))
    erf = b.then("CUSTOM:Erf", b.dense(x, random(3, 3) * root, random(3) * root))
    y = b.dense(b.then("MUL", b.dense(x), b.then("ADD", erf, ONE)))

    def reference(x):
        h = x @ random(3, 3).T + random(3)
        return [(h * (1 + np.vectorize(math.erf)(h * root)).astype(np.float32)) @ random(3, 3).T + random(3)]

    check(b, y, "replace_with_fc_gelu_fc", "FULLY_CONNECTED GELU FULLY_CONNECTED", reference)


@pytest.mark.parametrize(("time_major", "clip", "steps"), [(False, 0.0, 4), (True, 0.5, 3), (False, 10.0, 1)])
def test_unroll_lstm(time_major, clip, steps):
    b, leading = Net(), (steps, 2) if time_major else (2, steps)
    weights = [random(5, depth, seed=gate) for depth in (3, 5) for gate in range(4)]
    states = [b.tensor((2, 5), is_variable=True) for _ in range(2)]
    operands = [*weights, *[None] * 3, *(random(5, seed=gate) for gate in range(4)), None, None, *states]
    y = b.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [b.input((*leading, 3)), *operands],
        "UnidirectionalSequenceLSTMOptions",
        out=b.tensor((*leading, 5)),
        fused_activation_function="TANH",
        cell_clip=clip,
        time_major=time_major,
    )
    new = check(b, y, "unroll_unidirseqlstm", None)
    assert sum(op.kind == "LOGISTIC" for op in new.operators) == 3 * steps - 1
    assert not any(tensor.is_variable for tensor in new.tensors)


def test_shuffled_weights():
    b, weights = Net(), random(32, 3)
    graph = b.graph(b.then("FULLY_CONNECTED", b.input((1, 3)), weights, None, shape=(1, 32)))
    new = rewritten(graph, "shuffle_weight_to_16x1float32", "FULLY_CONNECTED")
    stored = new.tensors[new.operators[0].inputs[1]].data.ravel()
    assert stored[:17].tolist() == [*weights[:16, 0], weights[0, 1]] and stored[48] == weights[16, 0]
    assert_same(jaxrt.load(serialize_graph(new))(random(1, 3))[0], random(1, 3) @ weights.T)


def test_gamma_becomes_positive():
    b = Net()
    y = b.batch_norm(b.input(IMAGE), fused_activation_function="RELU")
    gamma, beta = np.float32([2, 1e-10, 0.5]), random(3, seed=1)
    check(b, y, "make_batchnorm_gamma_positive", "MUL ADD", lambda x: [np.maximum(x * gamma + beta, 0)])


def test_roundings_are_removed():
    def to_halves(x):
        return [np.round(abs(x) * 2) / 2]

    b = Net()
    x = b.then("ABS", b.input(IMAGE))
    check(
        b,
        b.then("FAKE_QUANT", x, min=0.0, max=1.0, num_bits=2),
        "remove_fakequant",
        "ABS",
        lambda x: [abs(x)],
    )
    twice = b.pair(b.pair(x, 3.0), 0.5)
    check(b, twice, "remove_quantdequant", "ABS", lambda x: [abs(x)])
    check(b, twice, "remove_qdq_for_mpo", "ABS QUANTIZE DEQUANTIZE", to_halves)
    y = b.then("DEQUANTIZE", b.rounded(b.rounded(x, 3.0), 0.5), version=2)
    check(b, y, "remove_redundant_quantize", "ABS QUANTIZE DEQUANTIZE", to_halves)


def test_equal_constants_become_one():
    b = Net()
    y = b.then("ADD", b.then("MUL", b.then("ADD", b.input((3,)), random(3)), random(3)), random(3, seed=1))
    new = check(b, y, "remove_duplicate_const", "ADD MUL ADD")
    assert sum(tensor.raw is not None for tensor in new.tensors) == 2


def test_the_boundary_becomes_nhwc():
    b = Net()
    graph = b.graph(
        b.then("TANH", b.transpose(b.conv(b.transpose(b.input((1, 3, 4, 4)), 0, 2, 3, 1)), 0, 3, 1, 2))
    )
    flags = "convert_nchw_to_nhwc nchw_to_nhwc_input_shape nchw_to_nhwc_output_shape"
    (expected,) = litert(graph, random(*IMAGE).transpose(0, 3, 1, 2).copy())
    assert_computes(
        rewritten(graph, flags, "CONV_2D TANH"), [random(*IMAGE)], [expected.transpose(0, 2, 3, 1)]
    )
    assert not apply_passes(graph, flags.split()[1:])[1]


def test_a_single_batch_reaches_every_tensor():
    b = Net()
    graph = b.graph(b.reshape(b.conv(b.input((-1, 4, 4, 3))), -1, 3))
    new = with_single_batch(graph)
    assert all(-1 not in tensor.signature for tensor in new.tensors)
    assert_computes(new, [random(*IMAGE)], litert(graph, random(*IMAGE)))
    assert with_single_batch(new) is new
    b.input((-1, 3), name="rows")
    with pytest.raises(jaxrt.JaxrtError, match=r"rank 4.*'rows'"):
        with_single_batch(b.graph(0))


def test_other_outputs():
    b = Net()
    first = b.then("ABS", b.input(IMAGE), out=b.tensor(IMAGE, name="first"))
    graph = b.graph(b.then("NEG", first))
    new = with_outputs(graph, ["first"])
    assert len(new.operators) == 1
    assert_computes(new, [random(*IMAGE)], [abs(random(*IMAGE))])
    for names, message in [(["first", "first"], "names 2 tensors, expected 1"), (["nil"], "'nil'")]:
        with pytest.raises(jaxrt.JaxrtError, match=message):
            with_outputs(graph, names)


def test_no_flag_brings_in_rms_norm():
    b = Net()
    x = b.input((2, 3))
    power = b.then("MEAN", b.then("MUL", x, x), ints(1), shape=(2, 1), keep_dims=True)
    y = b.then("MUL", x, b.then("RSQRT", b.then("ADD", power, ONE)))
    new, _ = apply_passes(b.graph(y), {*O1, *RULES})
    assert [op.kind for op in new.operators] == ["MUL", "MEAN", "ADD", "RSQRT", "MUL"]
