"""Operators between convolutions come to have their channels last."""

import numpy as np
import pytest
from builder import litert
from optimized import NCHW, NHWC, Net, counted, finished, kinds, optimized

from jaxrt.optimizer.passes import optimize_graph

SHAPE = (-1, 4, 6, 5)


def conv(n, x, depth=4):
    return n.TRANSPOSE(n.conv(n.TRANSPOSE(x, NHWC), depth), NCHW)


def gated(n, x):
    squeezed = n.conv(n.RESHAPE(n.mean(x, 2, 3), (-1, 1, 1, 4)), 4, size=1)
    return n.MUL(x, n.LOGISTIC(n.RESHAPE(squeezed, (-1, 4, 1, 1))))


BETWEEN = {
    "residual": (lambda n, x: n.ADD(x, conv(n, n.TANH(x))), 4),
    "constant by row": (lambda n, x: n.MUL(x, n.weights(6, 1)), 4),
    "prelu": (lambda n, x: n.PRELU(x, n.weights(4, 1, 1)), 4),
    "pad": (lambda n, x: n.MIRROR_PAD(x, ((0, 0), (1, 0), (2, 0), (0, 3)), mode="REFLECT"), 5),
    "squeeze and excite": (gated, 4),
    "spatial gate": (lambda n, x: n.MUL(x, n.REDUCE_MAX(x, (1,), keep_dims=True)), 4),
    "concatenation": (lambda n, x: n.CONCATENATION(x, n.TANH(x), axis=-3), 8),
    "split": (lambda n, x: n.SUB(*n.SPLIT(np.int32(1), x, out=2, num_splits=2)), 2),
    "uneven split": (lambda n, x: n.SUB(*n.SPLIT_V(x, (3, 1), np.int32(-3), out=2, num_splits=2)), 3),
    "slice": (lambda n, x: n.SLICE(x, (0, 1, 2, 0), (-1, 3, 4, 2)), 3),
    "strided slice": (
        lambda n, x: n.STRIDED_SLICE(x, (0, 3, 1, 0), (0, 3, 0, 4), (1, 1, 2, 1), begin_mask=3, end_mask=5),
        3,
    ),
    "gather": (lambda n, x: n.GATHER(x, (3, 0, 1), axis=1), 3),
    "tile": (lambda n, x: n.TILE(x, (1, 2, 1, 3)), 8),
    "reverse": (lambda n, x: n.REVERSE_V2(x, (1,)), 4),
    "resize": (
        lambda n, x: n.TRANSPOSE(
            n.RESIZE_BILINEAR(n.TRANSPOSE(n.TANH(x), NHWC), (8, 8), align_corners=False), NCHW
        ),
        4,
    ),
}


@pytest.mark.parametrize(("between", "channels"), BETWEEN.values(), ids=BETWEEN)
def test_transposes_are_left_only_at_the_ends(between, channels):
    net = Net()
    result, _ = optimized(finished(net, conv(net, between(net, conv(net, net.input(SHAPE))), channels)))
    first, *inner, last = kinds(result).split()
    assert first == last == "TRANSPOSE" and not {"TRANSPOSE", "RESHAPE"} & set(inner)


def test_a_batch_norm_that_is_an_output_folds_and_its_values_keep_their_name():
    net = Net()
    y = net.ADD(net.MUL(conv(net, net.DIV(net.input(SHAPE), 2.0)), net.weights(4, 1, 1)), 1.0, act="RELU")
    result, _ = optimized(finished(net, y))
    assert kinds(result) == "TRANSPOSE CONV_2D+RELU TRANSPOSE"
    assert [result.tensors[op.outputs[0]].name for op in result.operators[1:]] == [f"t{y}/nhwc", f"t{y}"]


def test_a_reduction_that_drops_the_axes_needs_no_transpose():
    net = Net()
    features = net.RELU(conv(net, net.input(SHAPE)))
    result, _ = optimized(finished(net, net.ARG_MAX(features, np.int32(1), out=np.int32, output_type=2)))
    assert kinds(result) == "TRANSPOSE CONV_2D+RELU ARG_MAX"


def test_no_transposes_are_added_for_one_that_goes():
    net = Net()
    a, b, c = (net.input(shape) for shape in ((3, 2), (2, 3), (2, 3)))
    assert not optimized(finished(net, net.ADD(net.ADD(net.TRANSPOSE(a, (1, 0)), b), c)))[1]


def test_a_tensor_that_is_read_in_two_layouts_settles():
    net = Net()
    turned = net.TRANSPOSE(net.dense(net.input((2, 4, 2, 6)), 6, 6), NCHW)
    result, fired = optimized(
        finished(net, net.mean(net.ADD(net.TRANSPOSE(turned, (3, 1, 2, 0)), turned), 1, 2))
    )
    assert fired["change_layout"] <= 1 and counted(result)["TRANSPOSE"] <= 2


def test_the_ends_change_layout_when_asked():
    net = Net()
    graph = finished(net, net.ADD(conv(net, x := net.input(SHAPE)), x))
    result, _ = optimize_graph(graph, nhwc_inputs=True, nhwc_outputs=True)
    assert kinds(result) == "CONV_2D ADD"
    for side in ("inputs", "outputs"):
        ((_, old),), ((_, new),) = (getattr(each.signatures[0], side) for each in (graph, result))
        assert (result.tensors[new].name, result.tensors[new].signature) == (
            graph.tensors[old].name,
            (-1, 6, 5, 4),
        )
    image = net.weights(2, 4, 6, 5)
    (found,), (expected,) = litert(result, image.transpose(NHWC).copy()), litert(graph, image)
    np.testing.assert_allclose(found, expected.transpose(NHWC), atol=1e-5)
