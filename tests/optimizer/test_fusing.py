"""The rules that fuse activations and norms, and fold constants and padding into layers, each alone."""

import math

import numpy as np
import pytest
from optimized import NCHW, Net, cases, check_case, finished, kinds, optimized, window

import jaxrt
from jaxrt.optimizer.passes import optimize_graph

ROWS, IMAGE = (-1, 5, 6), (-1, 6, 6, 4)
case, CASES = cases()


def tanh_gelu(n, x, cubic=0.044715):
    inner = n.MUL(n.ADD(x, n.MUL(n.POW(x, 3.0), cubic)), math.sqrt(2 / math.pi))
    return n.MUL(n.MUL(x, 0.5), n.ADD(n.TANH(inner), 1.0))


def keras_prelu(n, x):
    return n.ADD(n.RELU(x), n.MUL(n.weights(6), n.RELU(n.NEG(x))))


case("fuse_hard_swish", ROWS, lambda n, x: n.DIV(n.MUL(x, n.ADD(x, 3.0, act="RELU6")), 6.0), "HARD_SWISH")
case("fuse_hard_swish", ROWS, lambda n, x: n.MUL(n.MUL(n.RELU6(n.ADD(3.0, x)), 1 / 6), x), "HARD_SWISH")
case("fuse_hard_swish", ROWS, lambda n, x: n.MUL(n.MUL(n.RELU6(n.ADD(3.0, x)), 0.1667), x), None)
case("fuse_hard_swish", ROWS, lambda n, x: n.DIV(n.MUL(n.EXP(x), n.ADD(x, 3.0, act="RELU6")), 6.0), None)
case("fuse_hard_swish", ROWS, lambda n, x: n.DIV(n.MUL(x, n.ADD(x, 3.0, act="RELU6")), 6.0, act="RELU"), None)
case("fuse_gelu", ROWS, tanh_gelu, "GELU")
case("fuse_gelu", ROWS, lambda n, x: tanh_gelu(n, x, 0.045), None)
case("fuse_roots", ROWS, lambda n, x: n.DIV(1.0, n.SQRT(n.EXP(x))), "EXP RSQRT")
case("fuse_roots", ROWS, lambda n, x: n.POW(n.EXP(x), 0.5), "EXP SQRT")
case("fuse_roots", ROWS, lambda n, x: n.DIV(2.0, n.SQRT(n.EXP(x))), None)
case("fuse_roots", (6,), lambda n, x: n.DIV(np.ones((1, 1), "f4"), n.SQRT(n.EXP(x))), None)
case("fuse_clamps", ROWS, lambda n, x: n.MAXIMUM(n.MINIMUM(x, 6.0), 0.0), "RELU6")
case("fuse_clamps", ROWS, lambda n, x: n.MINIMUM(n.MAXIMUM(x, -1.0), 1.0), "RELU_N1_TO_1")
case("fuse_clamps", ROWS, lambda n, x: n.MINIMUM(n.RELU(x), 1e9), None)
case("fuse_prelu", ROWS, keras_prelu, "PRELU")
case(
    "fuse_prelu",
    ROWS,
    lambda n, x: n.ADD(n.RELU(x), n.MUL(n.MUL(n.SUB(x, n.ABS(x)), n.weights(6)), 0.5)),
    "PRELU",
)
case("fuse_prelu", ROWS, lambda n, x: n.MAXIMUM(x, n.MUL(x, 0.2)), "LEAKY_RELU")
case("fuse_prelu", ROWS, lambda n, x: n.MAXIMUM(x, n.MUL(x, 2.0)), None)
case("fuse_activation", IMAGE, lambda n, x: n.RELU6(n.conv(x, 4)), "CONV_2D+RELU6")
case("fuse_activation", IMAGE, lambda n, x: n.RELU(n.ADD(x, x)), "ADD+RELU")
case("fuse_activation", IMAGE, lambda n, x: n.MINIMUM(n.conv(x, 4, act="RELU"), 6.0), "CONV_2D+RELU6")
case("fuse_activation", IMAGE, lambda n, x: n.RELU_N1_TO_1(n.conv(x, 4, act="RELU")), None)
case("fuse_activation", IMAGE, lambda n, x: (y := n.conv(x, 4), n.RELU(y)), None)
case("fuse_activation", IMAGE, lambda n, x: n.ADD(y := n.conv(x, 4), n.RELU(y)), None)


def depthwise(n, x):
    return n.DEPTHWISE_CONV_2D(x, n.weights(1, 3, 3, 8), n.weights(8), depth_multiplier=2, **window())


def upsampled(n, x):
    return n.TRANSPOSE_CONV((1, 12, 12, 3), n.weights(3, 2, 2, 4), x, **window(2))


def half_conv(n, x):
    filters, bias = (n.DEQUANTIZE(n.weights(*shape).astype("f2")) for shape in ((4, 1, 1, 4), (4,)))
    return n.CONV_2D(x, filters, bias, **window())


def shared_filter(n, x):
    filters, bias = n.constant(n.weights(6, 6)), n.constant(n.weights(6))
    first = n.MUL(n.FULLY_CONNECTED(x, filters, bias, keep_num_dims=True), n.weights(6))
    return n.FULLY_CONNECTED(first, filters, bias, keep_num_dims=True)


def batch_norm(n, x, channels):
    return n.ADD(n.MUL(x, n.weights(channels)), n.weights(1, 1, 1, channels), act="RELU")


def scores(n, x, query):
    heads = n.TRANSPOSE(n.RESHAPE(query, (-1, 5, 2, 3)), (0, 2, 1, 3))
    keys = n.TRANSPOSE(n.RESHAPE(n.TANH(x), (-1, 5, 2, 3)), (0, 2, 3, 1))
    return n.MUL(n.BATCH_MATMUL(heads, keys, adjoint_lhs=False), -0.3)


def grouped(n, x, **options):
    return n.CONCATENATION(n.conv(x, 4, 2), n.conv(x, 4, 3, **options), axis=3)


FOLDS = "fold_mul_into_layer fold_add_into_layer"
case(FOLDS, IMAGE, lambda n, x: batch_norm(n, n.conv(x, 4), 4), "CONV_2D+RELU")
case(FOLDS, IMAGE, lambda n, x: batch_norm(n, depthwise(n, x), 8), "DEPTHWISE_CONV_2D+RELU")
case(FOLDS, IMAGE, lambda n, x: batch_norm(n, n.dense(x, 4, 3), 3), "FULLY_CONNECTED+RELU")
case(FOLDS, IMAGE, lambda n, x: batch_norm(n, half_conv(n, x), 4), "CONV_2D+RELU")
case(FOLDS, (1, 6, 6, 4), lambda n, x: batch_norm(n, upsampled(n, x), 3), "TRANSPOSE_CONV+RELU")
case("fold_mul_into_layer", ROWS, shared_filter, "FULLY_CONNECTED FULLY_CONNECTED")
case("fold_mul_into_layer", IMAGE, lambda n, x: n.MUL(n.conv(x, 4, act="RELU"), 2.0), "CONV_2D+RELU")
case(FOLDS, IMAGE, lambda n, x: n.MUL(n.conv(x, 4, act="RELU"), -2.0), None)
case(FOLDS, IMAGE, lambda n, x: n.MUL(n.conv(x, 4, act="RELU6"), 2.0), None)
case(FOLDS, IMAGE, lambda n, x: n.ADD(n.conv(x, 4, act="RELU"), 2.0), None)
case(FOLDS, IMAGE, lambda n, x: n.MUL(n.conv(x, 4, 6), n.weights(6, 1)), None)
case(FOLDS, IMAGE, lambda n, x: n.ADD(n.conv(x, 4, 1), n.weights(6)), None)
case(FOLDS, ROWS, lambda n, x: n.ADD(n.dense(x, 6), n.weights(1, 1, 1, 4)), None)
case(FOLDS, IMAGE, lambda n, x: (y := n.conv(x, 4), n.MUL(y, 2.0)), None)
case(
    f"move_into_concatenated_layers {FOLDS}",
    IMAGE,
    lambda n, x: batch_norm(n, grouped(n, x), 5),
    "CONV_2D+RELU CONV_2D+RELU CONCATENATION",
)
case("move_into_concatenated_layers", IMAGE, lambda n, x: batch_norm(n, grouped(n, x, act="RELU"), 5), None)
ATTENTION = "TANH RESHAPE TRANSPOSE FULLY_CONNECTED RESHAPE TRANSPOSE BATCH_MATMUL"
case("fold_scalar_into_earlier_weights", ROWS, lambda n, x: scores(n, x, n.dense(x, 6, 6)), ATTENTION)
case("fold_scalar_into_earlier_weights", ROWS, lambda n, x: scores(n, x, n.dense(x, 6, 6, act="RELU")), None)
case("fold_scalar_into_earlier_weights", ROWS, lambda n, x: (q := n.dense(x, 6, 6), scores(n, x, q)), None)

NEXT = "fold_add_into_next_layers fold_mul_into_next_layers"
TWO = "TANH FULLY_CONNECTED FULLY_CONNECTED+RELU"


def affine(n, x):
    return n.ADD(n.MUL(n.TANH(x), n.weights(4)), n.weights(4))


case(NEXT, IMAGE, lambda n, x: (n.dense(y := affine(n, x), 4), n.dense(y, 4, act="RELU")), TWO)
case(NEXT, IMAGE, lambda n, x: n.conv(affine(n, x), 4, padding="VALID"), "TANH CONV_2D")
case(NEXT, IMAGE, lambda n, x: n.conv(affine(n, x), 4), None)
case(NEXT, IMAGE, lambda n, x: n.ADD(n.dense(y := affine(n, x), 4), y), None)
case(NEXT, IMAGE, lambda n, x: n.dense(n.MUL(x, n.weights(4)), 4), None)


def matmul(n, a, b, **adjoints):
    return n.BATCH_MATMUL(a, b, **({"adjoint_lhs": False} | adjoints))


TO_DENSE = "batch_matmul_to_fully_connected"
case(TO_DENSE, ROWS, lambda n, x: matmul(n, x, n.weights(1, 6, 6)), "FULLY_CONNECTED")
case(TO_DENSE, ROWS, lambda n, x: matmul(n, x, n.weights(6, 6), adjoint_rhs=True), "FULLY_CONNECTED")
case(
    TO_DENSE, ROWS, lambda n, x: matmul(n, x, n.weights(5, 5), adjoint_lhs=True), "TRANSPOSE FULLY_CONNECTED"
)
case(TO_DENSE, ROWS, lambda n, x: matmul(n, n.weights(5, 5), x), "TRANSPOSE FULLY_CONNECTED TRANSPOSE")
case(
    TO_DENSE,
    ROWS,
    lambda n, x: matmul(n, n.weights(6, 6), x, adjoint_lhs=True, adjoint_rhs=True),
    "FULLY_CONNECTED TRANSPOSE",
)
case(TO_DENSE, (2, 5, 6), lambda n, x: matmul(n, x, n.weights(2, 6, 3)), None)
AROUND = "fold_reshape_before_fully_connected fold_reshape_after_fully_connected"
case(
    AROUND,
    ROWS,
    lambda n, x: n.RESHAPE(n.dense(n.RESHAPE(x, (-1, 6)), 6, act="RELU"), (-1, 5, 4)),
    "FULLY_CONNECTED+RELU",
)
case(AROUND, ROWS, lambda n, x: n.RESHAPE(n.dense(n.RESHAPE(x, (-1, 30)), 30), (-1, 2, 2)), None)
case(
    "fold_reshape_after_fully_connected",
    ROWS,
    lambda n, x: n.RESHAPE(n.dense(x, 6), (-1, 4)),
    "FULLY_CONNECTED",
)
case(
    "fold_transpose_into_fully_connected",
    (-1, 2, 3, 4),
    lambda n, x: n.dense(n.RESHAPE(n.TRANSPOSE(x, NCHW), (-1, 24)), 24),
    "RESHAPE FULLY_CONNECTED",
)


def packed(n, x, shape, order, starts):
    whole = n.TRANSPOSE(n.RESHAPE(n.dense(x, 6, 12), shape), order)
    size = (1, *(shape[axis] for axis in order[1:]))
    return tuple(n.SLICE(whole, (start, 0, 0, 0), size) for start in starts)


def copied_layer(n, x, factor, offset):
    filters, bias = n.weights(4, 6), n.weights(4)
    h = n.FULLY_CONNECTED(x, filters, bias, keep_num_dims=True)
    scaled = (filters * factor).astype("f4"), (bias * factor + offset).astype("f4")
    return n.MUL(h, n.FULLY_CONNECTED(x, *scaled, keep_num_dims=True, act="RELU6"))


SPLIT = "split_fully_connected"
case(
    SPLIT,
    (5, 6),
    lambda n, x: packed(n, x, (5, 3, 2, 2), (1, 2, 0, 3), (0, 2)),
    " ".join(["FULLY_CONNECTED RESHAPE TRANSPOSE"] * 2),
)
case(SPLIT, (5, 6), lambda n, x: packed(n, x, (5, 2, 3, 2), (2, 1, 0, 3), (0, 1, 2)), None)
case(
    SPLIT,
    ROWS,
    lambda n, x: tuple(n.SPLIT_V(n.dense(x, 6, act="RELU"), (1, 3), np.int32(2), out=2, num_splits=2)),
    "FULLY_CONNECTED+RELU FULLY_CONNECTED+RELU",
)
case(
    SPLIT, ROWS, lambda n, x: tuple(n.SPLIT_V(n.dense(x, 6), (1, 4), np.int32(1), out=2, num_splits=2)), None
)
case(
    "merge_proportional_layers",
    ROWS,
    lambda n, x: copied_layer(n, x, 0.3, 0),
    "FULLY_CONNECTED MUL+RELU6 MUL",
)
case(
    "merge_proportional_layers", ROWS, lambda n, x: copied_layer(n, x, 1, 3), "FULLY_CONNECTED ADD+RELU6 MUL"
)
case("merge_proportional_layers", ROWS, lambda n, x: copied_layer(n, x, 1, np.arange(4)), None)


def padded(n, x, margins, border=0.0):
    return n.PADV2(x, ((0, 0), margins, margins, (0, 0)), border)


LOWEST = float(np.finfo("f4").min)
PAD, ZEROS = "fold_pad_into_window", "pad_with_zeros_before_max_pool"
case(PAD, (1, -1, -1, 4), lambda n, x: n.conv(padded(n, x, (1, 1)), 4, padding="VALID"), "CONV_2D")
case(PAD, IMAGE, lambda n, x: n.conv(padded(n, x, (0, 2)), 4, stride=2, padding="VALID"), "CONV_2D")
case(
    PAD,
    IMAGE,
    lambda n, x: n.conv(padded(n, x, (2, 2)), 4, padding="VALID", dilation_h_factor=2, dilation_w_factor=2),
    "CONV_2D",
)
case(PAD, IMAGE, lambda n, x: n.conv(padded(n, x, (1, 1)), 4, stride=2, padding="VALID"), None)
case(PAD, (1, -1, -1, 4), lambda n, x: n.conv(padded(n, x, (1, 1)), 4, stride=2, padding="VALID"), None)
case(PAD, IMAGE, lambda n, x: n.conv(padded(n, x, (1, 1), 1.0), 4, padding="VALID"), None)
case(PAD, IMAGE, lambda n, x: n.pool(padded(n, x, (1, 1), LOWEST)), "MAX_POOL_2D")
case(PAD, IMAGE, lambda n, x: n.pool(padded(n, n.RELU(x), (1, 1))), "RELU MAX_POOL_2D")
case(PAD, IMAGE, lambda n, x: n.pool(padded(n, x, (1, 1))), None)
case(PAD, IMAGE, lambda n, x: n.pool(padded(n, x, (1, 1)), "AVERAGE_POOL_2D"), None)
case(ZEROS, IMAGE, lambda n, x: n.pool(padded(n, n.RELU(x), (1, 1), -1e9), stride=2), "RELU PAD MAX_POOL_2D")
case(ZEROS, IMAGE, lambda n, x: n.pool(padded(n, n.RELU(x), (3, 3), -1e9), stride=2), None)
case(ZEROS, IMAGE, lambda n, x: n.pool(padded(n, x, (1, 1), LOWEST), stride=2), None)


@pytest.mark.parametrize("each", CASES)
def test_rule(each):
    check_case(*each)


def test_gelu_spelled_with_the_custom_erf():
    net = Net()
    x = net.input((50,))
    erf = net.op("CUSTOM:Erf", [net.DIV(x, math.sqrt(2))])
    result, _ = optimize_graph(net.graph(net.MUL(net.MUL(x, net.ADD(erf, 1.0)), 0.5)))
    values = np.linspace(-5, 5, 50, dtype="f4")
    assert kinds(result) == "GELU"
    expected = [v * (1 + math.erf(v / math.sqrt(2))) / 2 for v in values]
    np.testing.assert_allclose(jaxrt.Model(result)(values)[0], expected, atol=2e-6)


def tico(n, x, axes, gamma, beta):
    centred = n.SUB(x, n.mean(x, *axes))
    factor = n.RSQRT(n.ADD(n.mean(n.MUL(centred, centred), *axes), 0.25))
    return n.ADD(n.MUL(n.MUL(centred, factor), gamma), beta)


def tensorflow(n, x, axes, gamma, beta):
    mean = n.mean(x, *axes)
    scale = n.MUL(n.RSQRT(n.ADD(n.mean(n.SQUARED_DIFFERENCE(x, mean), *axes), 0.25)), gamma)
    return n.ADD(n.MUL(x, scale), n.SUB(beta, n.MUL(mean, scale)))


def onnx(n, x, axes, gamma, beta):
    squares = n.POW(n.SUB(x, n.mean(x, *axes)), 2.0)
    return n.ADD(
        n.MUL(n.DIV(n.SUB(x, n.mean(x, *axes)), n.SQRT(n.ADD(n.mean(squares, *axes), 0.25))), gamma), beta
    )


def flax(n, x, axes, gamma, beta):
    mean = n.mean(x, *axes)
    variance = n.MAXIMUM(0.0, n.SUB(n.mean(n.SQUARE(x), *axes), n.SQUARE(mean)))
    return n.ADD(n.MUL(n.SUB(x, mean), n.MUL(n.POW(n.ADD(variance, 0.25), -0.5), gamma)), beta)


def norm_graph(spelling, shape, axes, then=lambda n, y: y):
    net = Net()
    gamma, beta = net.weights(shape[-1]), net.weights(shape[-1])
    return finished(net, then(net, spelling(net, net.input(shape), axes, gamma, beta))), gamma, beta


SPELLED_OUT = "MEAN SUB MUL MEAN ADD RSQRT MUL MUL ADD"


@pytest.mark.parametrize("spelling", [tico, tensorflow, onnx, flax])
@pytest.mark.parametrize(
    ("shape", "axes", "target", "expected"),
    [
        (ROWS, (2,), "circle", "MEAN SUB RMS_NORM ADD"),
        (ROWS, (2,), "tflite", SPELLED_OUT),
        (ROWS, (1,), "circle", SPELLED_OUT),
        ((-1, 6), (1,), "circle", "MEAN SUB RESHAPE RMS_NORM ADD RESHAPE"),  # ONE's kernels need rank 3
        (IMAGE, (1, 2), "circle", "INSTANCE_NORM"),
        (IMAGE, (1, 2), "tflite", SPELLED_OUT),
    ],
)
def test_every_spelling_of_a_norm_gives_one_form(spelling, shape, axes, target, expected):
    result, _ = optimized(norm_graph(spelling, shape, axes)[0], target=target)
    assert kinds(result) == expected


@pytest.mark.parametrize(("shape", "axes"), [((2, 5, 6), (2,)), ((2, 3, 3, 4), (1, 2))])
def test_circles_norms_are_the_formula(shape, axes):
    graph, gamma, beta = norm_graph(tensorflow, shape, axes)
    x = Net().weights(*shape)
    expected = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.25) * gamma + beta
    np.testing.assert_allclose(jaxrt.Model(optimize_graph(graph)[0])(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("then", "expected", "gamma_stays"),
    [
        (
            lambda n, y: n.ADD(n.dense(y, 6), n.dense(y, 6)),
            "MEAN SUB RMS_NORM FULLY_CONNECTED FULLY_CONNECTED ADD",
            False,
        ),
        (lambda n, y: n.ADD(n.dense(y, 6, 6), y), "MEAN SUB RMS_NORM ADD FULLY_CONNECTED ADD", True),
    ],
)
def test_gamma_and_beta_go_into_layers_that_are_their_only_readers(then, expected, gamma_stays):
    graph, gamma, _ = norm_graph(tico, ROWS, (2,), then)
    result, _ = optimized(graph)
    assert kinds(result) == expected
    np.testing.assert_array_equal(
        result.tensors[result.operators[2].inputs[1]].data, gamma if gamma_stays else 1
    )


@pytest.mark.parametrize("miss", ["not centred", "fused", "epsilon by channel"])
def test_what_is_nearly_a_layer_norm_stays(miss):
    net = Net()
    x = net.input(ROWS)
    centred = net.SUB(x, net.mean(x))
    epsilon = np.abs(net.weights(6)) if miss == "epsilon by channel" else 0.25
    factor = net.RSQRT(net.ADD(net.mean(net.MUL(centred, centred)), epsilon))
    y = net.MUL(x if miss == "not centred" else centred, factor, act="RELU" if miss == "fused" else None)
    assert not optimized(finished(net, y))[1]


def test_a_respelled_norm_keeps_its_measured_statistics():
    graph = norm_graph(tensorflow, ROWS, (2,))[0]
    result, _ = optimized(graph, target="tflite")
    old, new = ({op.kind: g.tensors[op.outputs[0]] for op in g.operators} for g in (graph, result))
    for kind in ("MEAN", "RSQRT"):
        assert (new[kind].name, new[kind].quantization) == (old[kind].name, old[kind].quantization)
