"""What ruins a plainly quantized model is cured by default, wherever the ranges come from."""

import warnings
from functools import cache

import numpy as np
import pytest
from accuracy.default.cases import TARGETS, UNSEEN, Net, bounded, decibels, dense, normal, outputs, slow

import jaxrt
from jaxrt.cli.main import main
from jaxrt.graph import TensorType

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
WAYS = pytest.mark.parametrize(
    ("source", "target"),
    [
        ("recorded", "tflite"),
        ("ranges", "tflite"),
        ("recorded", "circle"),
        ("ranges", "circle"),
        *(slow("records", target) for target in TARGETS),
    ],
)
COUNT = 64 + UNSEEN


@cache
def batch_norm():
    """The convolution's channels differ a thousandfold, and the norm evens them out."""
    net, sizes = Net(), np.geomspace(0.03, 30, 8, dtype=np.float32)
    x = net.TRANSPOSE(net.input((1, 3, 4, 4)), (0, 2, 3, 1))
    filter = net.weights(8, 1, 1, 3) * sizes[:, None, None, None]
    y = net.TRANSPOSE(net.CONV_2D(x, filter, 0 * sizes, padding="SAME", stride_w=1, stride_h=1), (0, 3, 1, 2))
    y = net.ADD(net.MUL(y, 1 / sizes[:, None, None]), net.weights(8, 1, 1))
    return net.case([net.RELU(y)], normal(COUNT, 1, 3, 4, 4))


@cache
def layer_norm():
    """The tokens' variances differ by more than 8 bits hold."""
    net = Net()
    x = net.input((1, 4, 16))
    centred = net.SUB(x, net.mean(x))
    y = net.MUL(centred, net.RSQRT(net.ADD(net.mean(net.MUL(centred, centred)), 1e-5)))
    y = net.dense(net.ADD(net.MUL(y, 1 + net.weights(16) / 4), net.weights(16) / 4), 16, channels=8)
    return net.case([y], normal(COUNT, 1, 4, 16) * np.float32([[1], [2], [4], [12]]))


@cache
def large_bias():
    net = Net()
    weights = net.weights(4, 8) * np.float32([[1], [1e-9], [0], [1]])
    y = net.FULLY_CONNECTED(net.input((1, 8)), weights, net.weights(4) + 5, keep_num_dims=False)
    return net.case([y], normal(COUNT, 1, 8) / 1000)


@cache
def yolo_head():
    net = Net()
    x = net.input((1, 6, 8))
    boxes, scores = net.MUL(net.LOGISTIC(net.dense(x, 8)), 640.0), net.LOGISTIC(net.dense(x, 8, channels=3))
    return net.case([net.CONCATENATION(boxes, scores, axis=2)], normal(COUNT, 1, 6, 8))


@cache
def padded_pool():
    net = Net()
    padding = np.int32([[0, 0], [1, 0], [1, 0], [0, 0]])
    y = net.pool(net.PADV2(net.input((1, 4, 4, 2)), padding, np.float32([-1e9])), size=2)
    return net.case([y], bounded(COUNT, 1, 4, 4, 2))


@WAYS
@pytest.mark.parametrize(
    ("hazard", "least"), [(batch_norm, 30), (layer_norm, 23), (large_bias, 45), (padded_pool, 35)]
)
def test_a_hazard_is_cured(hazard, least, source, target):
    assert hazard().decibels(hazard().quantized(source, target=target), target) > least


@pytest.mark.parametrize("hazard", [batch_norm, layer_norm, large_bias])
def test_the_hazards_are_real(hazard):
    with warnings.catch_warnings(action="ignore"):
        model = hazard().quantized("recorded", effort="none", dtype="int8")
    assert hazard().decibels(model, "tflite") < 18


@WAYS
def test_scores_survive_beside_boxes(source, target):
    case = yolo_head()
    (found,), (expected,) = outputs(case.quantized(source, target=target), case.unseen, target), case.expected
    assert decibels(found[..., :4], expected[..., :4]) > 30
    assert abs(found - expected)[..., 4:].mean() < 0.02


@WAYS
def test_sixteen_bits_clip_nothing(source, target):
    """TFLite's filter has 8 bits, which allow about 48 dB."""
    model = dense().quantized(source, dtype="int16", target=target)
    assert dense().decibels(model, target) > (60 if target == "circle" else 44)


@pytest.mark.parametrize("source", ["--data data.npy", "--ranges ranges.h5", ""])
def test_the_name_tflite_gives_int8(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = dense()
    (case.model if source else case.recorded).save("model.circle")
    case.ranges.save("ranges.h5")
    np.save("data.npy", np.concatenate([x for (x,) in case.records]))
    assert main(f"quantize model.circle {source} -o out.tflite".split()) == 0
    model = jaxrt.load("out.tflite")
    assert {t.type for t in model.graph.tensors} == {TensorType.INT8, TensorType.INT32}
    assert case.decibels(model, "tflite") > 30
