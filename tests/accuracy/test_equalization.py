import numpy as np
import pytest
from accuracy.tuned_nets import POOL, Net, error, real_outputs
from quantization.nets import PLAIN, ints, named, random

import jaxrt
from jaxrt.accuracy.equalization import equalized
from jaxrt.pipelines.quantize import quantize

SPREAD = np.float32([1, 30, 0.02, 5])
RELU = {"fused_activation_function": "RELU"}


def ranges(model, name, axis):
    return abs(np.moveaxis(named(model, name).data, axis, 0)).reshape(4, -1).max(1)


def lopsided(net, activation="RELU"):
    x = net.input((1, 4, 4, 2), name="x")
    filter = random(4, 3, 3, 2) * SPREAD[:, None, None, None]
    return net.layer(
        "CONV_2D", "a", x, filter, (1, 4, 4, 4), bias=False, fused_activation_function=activation
    )


def test_the_function_stays_and_the_ranges_meet():
    """Through a batch norm between transposes, then depthwise, pooling, a mean and a fork."""
    net = Net()
    y = net.then("TRANSPOSE", "nchw", [lopsided(net, "NONE"), ints(0, 3, 1, 2)], (1, 4, 4, 4))
    y = net.then("MUL", "scaled", [y, random(4, 1, 1)], (1, 4, 4, 4), "MulOptions")
    shift = random(1, 4, 1, 1) * SPREAD[:, None, None] / 8
    y = net.then("ADD", "shifted", [y, shift], (1, 4, 4, 4), "AddOptions", **RELU)
    y = net.then("TRANSPOSE", "nhwc", [y, ints(0, 2, 3, 1)], (1, 4, 4, 4))
    y = net.layer("DEPTHWISE_CONV_2D", "b", y, random(1, 3, 3, 8), (1, 4, 4, 8), depth_multiplier=2, **RELU)
    y = net.then("MAX_POOL_2D", "pool", [y], (1, 2, 2, 8), "Pool2DOptions", **POOL)
    y = net.then("MEAN", "mean", [y, ints(1, 2)], (1, 8), "ReducerOptions")
    heads = [net.layer("FULLY_CONNECTED", name, y, random(3, 8, seed=ord(name)), (1, 3)) for name in "cd"]
    model = net.model(net.then("SUB", "y", heads, (1, 3), "SubOptions"))
    result, x = jaxrt.Model(equalized(model.graph)), random(4, 4, 4, 2)
    np.testing.assert_allclose(real_outputs(result, x), real_outputs(model, x), rtol=1e-4, atol=1e-4)
    assert np.ptp(np.log(ranges(result, "a_w", 0))) < 0.6 * np.ptp(np.log(ranges(model, "a_w", 0)))
    assert not np.allclose(named(result, "d_w").data, named(model, "d_w").data, rtol=0.1)


def test_quantizing_by_layer_gains():
    net = Net()
    model = net.model(net.layer("CONV_2D", "b", lopsided(net), random(3, 1, 1, 4) / SPREAD, (1, 4, 4, 3)))
    result, x = jaxrt.Model(equalized(model.graph)), random(8, 4, 4, 2)
    np.testing.assert_allclose(ranges(result, "a_w", 0), ranges(result, "b_w", 3), rtol=1e-5)
    plain, even = (quantize(model, x, granularity="layer", equalize=flag, **PLAIN) for flag in (False, True))
    assert error(even, model, x) < 0.03 and error(plain, model, x) > 0.3


@pytest.mark.parametrize("obstacle", ["RELU6", "output", "skip", "channel padding", "flattening"])
def test_what_a_factor_cannot_pass(obstacle):
    net = Net()
    first = y = lopsided(net, "RELU6" if obstacle == "RELU6" else "RELU")
    if obstacle == "channel padding":
        y = net.then("PAD", "padded", [y, ints(0, 0, 0, 0, 0, 0, 2, 2).reshape(4, 2)], (1, 4, 4, 8))
        y = net.layer("DEPTHWISE_CONV_2D", "b", y, random(1, 1, 1, 8), (1, 4, 4, 8))
    elif obstacle == "flattening":
        y = net.then("TRANSPOSE", "nchw", [y, ints(0, 3, 1, 2)], (1, 4, 4, 4))
        y = net.layer(
            "FULLY_CONNECTED",
            "b",
            net.then("RESHAPE", "rows", [y, ints(16, 4)], (16, 4)),
            random(4, 4),
            (16, 4),
        )
    else:
        y = net.layer("CONV_2D", "b", y, random(4, 1, 1, 4), (1, 4, 4, 4))
    if obstacle == "skip":
        y = net.then("ADD", "sum", [y, first], (1, 4, 4, 4), "AddOptions")
    model = net.model(y, *[first] * (obstacle == "output"))
    with pytest.warns(jaxrt.JaxrtWarning, match="equalization changes nothing"):
        result = jaxrt.Model(equalized(model.graph))
    np.testing.assert_array_equal(named(result, "a_w").data, named(model, "a_w").data)
