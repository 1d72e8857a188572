"""What ruins a model under ONE's rules or in LiteRT's kernels, and is cured unless faithful."""

import numpy as np
import pytest
from quantization.measured import LOWEST, Net, in_litert, layer_norm, max_pool
from quantization.nets import ints, random
from quantization.one_verifier import verify

import jaxrt
from jaxrt.graph import TensorType
from jaxrt.graph.edit.opening import open_drafts
from jaxrt.quantization.schemes import filter_grid, precisions

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
TARGETS = pytest.mark.parametrize("target", ["circle", "tflite"])


def decibels(net, scheme, target):
    graph = net.quantized(scheme, target)
    if target == "tflite":
        return net.decibels(in_litert(graph, *net.inputs))
    verify(graph, [TensorType.UINT8])
    return net.decibels(jaxrt.Model(graph)(*net.inputs))


@TARGETS
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_bias_survives_beside_tiny_weights(scheme, target):
    net, weights = Net(), random(4, 8) * np.float32([[1], [1e-9], [0], [1]])
    net = net.measured(net("FULLY_CONNECTED", net.fed(random(16, 8) / 1000), weights, random(4) + 5))
    assert decibels(net, scheme, target) > 45


def test_the_grid_for_rounding_leaves_room_for_the_bias():
    net, weights = Net(), random(2, 8) * np.float32([[1], [1e-9]])
    graph = net.measured(net("FULLY_CONNECTED", net.fed(random(1, 8)), weights, np.float32([1, 1]))).graph
    (op,), (precision, _) = open_drafts(graph)[0].operators(), precisions("w8a8", "tflite")
    plain, fitted = (filter_grid(op, precision, weights, scale).scale.ravel() for scale in (None, 0.01))
    assert fitted[0] == plain[0]
    assert 1 / (0.01 * fitted[1]) < 2**30 < 1 / (0.01 * plain[1])


@TARGETS
@pytest.mark.parametrize("low", [-1e9, LOWEST, -np.inf])
def test_padding_before_max_pools_sets_no_scale(low, target):
    net = Net()
    x = net.fed(random(1, 2, 6, 6))
    padded = net("PADV2", x, ints([0, 0], [0, 0], [1, 0], [1, 0]), np.float32([low]))
    moved = net("TRANSPOSE", padded, ints(0, 2, 3, 1))
    net = net.measured(max_pool(net, moved), max_pool(net, moved, 3), net("MUL", x, 2.0))
    assert decibels(net, "w8a8", target) > 38


@TARGETS
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_mask_before_a_maximum_sets_no_scale(scheme, target):
    net = Net()
    hidden = net.fed(np.float32(np.arange(8) > 4), "hidden")
    masked = net("ADD", net.fed(random(16, 8)), net("MUL", hidden, -1e9))
    masked = net("SUB", masked, np.float32(np.arange(8) == 0) * 1e9)
    assert decibels(net.measured(net("REDUCE_MAX", masked, ints(1))), scheme, target) > 35


@TARGETS
def test_tiny_tensors_and_constants_keep_their_steps(target):
    net = Net()
    y = net("ADD", net("MUL", net.fed(random(16, 8)), 1e-6), random(8) / 1e6)
    assert decibels(net.measured(y), "w8a8", target) > 35


@TARGETS
def test_a_layer_norm_survives_an_outlier_in_16_bits(target):
    net, x = Net(), random(16, 384)
    x[0, 0] = 400
    assert decibels(net.measured(layer_norm(net, net.fed(x))), "w8a16", target) > 40


POSITIVE = np.geomspace(0.01, 10, 256, dtype=np.float32)
SMALL_QUOTIENTS = np.append(np.linspace(-1e-3, 1e-3, 255, dtype=np.float32), np.float32(10))
FORMS = {
    "NEG": [],
    "SQUARE": [],
    "HARD_SWISH": [],
    "RELU_N1_TO_1": [],
    "RELU_0_TO_1": [],
    "PRELU": [random(256)],
    "SQUARED_DIFFERENCE": [random(256)],
    "ADD_N": [random(256), random(256, seed=1)],
    "POW": [3.0],
    "DIV": [POSITIVE],
}


@pytest.mark.parametrize(("scheme", "least"), [("w8a8", 22), ("w8a16", 65)])
@pytest.mark.parametrize("kind", FORMS)
def test_an_operator_that_litert_lacks_takes_an_equivalent_form(kind, scheme, least):
    net = Net()
    y = net(kind, net.fed(2 * random(256, seed=2)), *FORMS[kind])
    assert decibels(net.measured(y), scheme, "tflite") > least - 10 * (kind == "DIV")


@pytest.mark.parametrize(
    ("kind", "x", "tolerance"),
    [
        ("RSQRT", POSITIVE, {"rtol": 0.01}),
        ("LOG", POSITIVE, {"atol": 0.02}),
        ("GELU", np.append(random(255), np.float32(500)), {"atol": 0.03}),
    ],
)
def test_an_int16_curve_is_right_over_a_wide_range(kind, x, tolerance):
    net = Net()
    net = net.measured(net(kind, net.fed(x)))
    np.testing.assert_allclose(in_litert(net.quantized("w8a16", "tflite"), x), net.outputs, **tolerance)


@pytest.mark.parametrize("sign", [1, -1])
def test_int16_division_is_right_for_small_quotients_and_survives_a_zero(sign):
    net, divisors = Net(), sign * np.linspace(20, 1, 256, dtype=np.float32)
    net = net.measured(net("DIV", net.fed(SMALL_QUOTIENTS), net.fed(divisors, "y")))
    graph = net.quantized("w8a16", "tflite")
    np.testing.assert_allclose(in_litert(graph, *net.inputs), net.outputs, atol=0.005)
    assert not in_litert(graph, 0 * divisors, 0 * divisors)[0].any()


def test_a_root_survives_a_value_below_zero():
    net = Net()
    graph = net.measured(net("SQRT", net.fed(POSITIVE))).quantized("w8a16", "tflite")
    assert not in_litert(graph, -POSITIVE)[0].any()


def test_an_int16_mean_of_many_values_does_not_overflow():
    net = Net()
    y = net("MEAN", net.fed(3 + random(1, 400, 400, 2) / 10), ints(1, 2))
    assert decibels(net.measured(y), "w8a16", "tflite") > 40


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_sum_that_cancels_does_not_abort_litert(scheme):
    net = Net()
    x = np.float32([1e6, 0, 0])
    y = net("ADD", net.fed(x), net.fed(np.float32([0, 0.1, 0.2]) - x, "y"))
    np.testing.assert_allclose(in_litert(net.measured(y).quantized(scheme, "tflite"), x, -x)[0], 0, atol=1e4)


@TARGETS
def test_computed_weights_become_a_matrix_product(target):
    net = Net()
    y = net("FULLY_CONNECTED", net.fed(random(4, 8)), net.fed(random(6, 8), "w"), None)
    assert decibels(net.measured(y), "w8a8", target) > 33


def test_slopes_that_are_not_by_channel_pass_ones_verifier():
    net = Net()
    assert (
        decibels(net.measured(net("PRELU", net.fed(random(4, 8)), random(4, 8, seed=1))), "w8a8", "circle")
        > 33
    )


@TARGETS
def test_equal_values_stay_equal(target):
    net, values = Net(), np.arange(8, dtype=np.float32)
    x, y = net.fed(values), net.fed(values % 5, "y")
    net = net.measured(net("EQUAL", x, 3.0, dtype=bool), net("LESS_EQUAL", x, y, dtype=bool))
    np.testing.assert_array_equal(jaxrt.Model(net.quantized("w8a8", target))(*net.inputs), net.outputs)
