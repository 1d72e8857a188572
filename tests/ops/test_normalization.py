import numpy as np
import pytest
from ops.layers import Layers, random_layers

import jaxrt


def standardized(x, axes, epsilon):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@random_layers
def test_l2_normalization(net):
    for scale in (1, 1e-8, 0):  # a norm under 1e-6 counts as 1e-6
        net.add(
            "L2_NORMALIZATION", [net.feed(net.normal(*net.sizes(net.size()), scale=scale))], "L2NormOptions"
        )
    net.check()


@random_layers
def test_local_response_normalization(net):
    """From the definition: the window of LiteRT's reference kernel is one channel short."""
    expected = []
    for radius in (0, net.size(1, 3), 9):
        options = dict(zip(("bias", "alpha", "beta"), net.rng.uniform(0.3, 2, 3).tolist(), strict=True))
        x, table = net.normal(*net.sizes(3, 1, 2), net.size(2, 7)), "LocalResponseNormalizationOptions"
        net.add("LOCAL_RESPONSE_NORMALIZATION", [net.feed(x)], table, radius=radius, **options)
        channels = np.arange(x.shape[-1])
        squares = x**2 @ (abs(channels[:, None] - channels) <= radius)
        expected.append(x / (options["bias"] + options["alpha"] * squares) ** options["beta"])
    net.check(expected)


@random_layers
def test_instance_norm(net):
    image, signal = net.normal(*net.sizes(4, 2, 4)), net.normal(*net.sizes(3, 2, 4))
    gamma, beta = net.normal(2, image.shape[3])
    options = {"epsilon": 0.25, "fused_activation_function": "RELU"}
    net.add("INSTANCE_NORM", [net.feed(image), gamma, beta], "InstanceNormOptions", **options)
    scale, shift = net.normal(signal.shape[1]), net.normal(1)
    net.add("INSTANCE_NORM", [net.feed(signal), scale, shift], "InstanceNormOptions", epsilon=0.5)
    net.check(
        [
            np.maximum(standardized(image, (1, 2), 0.25) * gamma + beta, 0),
            standardized(signal, 2, 0.5) * scale[:, None] + shift,
        ]
    )


def test_instance_norm_of_values_far_from_zero():
    net = Layers()
    x = net.normal(1, 40, 40, 2) + np.float32(1e5)
    net.add(
        "INSTANCE_NORM", [net.feed(x), np.float32([1]), np.float32([0])], "InstanceNormOptions", epsilon=1e-5
    )
    np.testing.assert_allclose(net.run()[0], standardized(x, (1, 2), 1e-5), atol=1e-5)


@random_layers
def test_rms_norm(net):
    expected = []
    for rank, has_beta in ((3, False), (4, False), (2, True)):
        x = net.normal(*net.sizes(rank, 2, 4))
        gamma, beta = net.normal(2, net.pick(1, x.shape[-1]))
        net.add("RMS_NORM", [net.feed(x), gamma, *[beta] * has_beta], "RmsNormOptions", epsilon=0.125)
        expected.append(gamma * x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.125) + beta * has_beta)
    net.check(expected)


def test_fused_batch_norm():
    net = Layers()
    x, (scale, offset, mean), variance = net.normal(2, 3, 4, 3), net.normal(3, 3), net.normal(3) ** 2
    kind, weights = "CUSTOM:FusedBatchNormV3", [scale, offset, mean, variance]
    net.add(kind, [net.feed(x), *weights], is_training=False, epsilon=0.5, data_format="NHWC")
    net.add(kind, [net.feed(x), *weights], is_training=False, epsilon=0.5, data_format="NCHW")
    net.add(kind, [net.feed(x), *weights], types=[np.float32] * 3, epsilon=0.5, exponential_avg_factor=0.25)
    net.add(kind, [net.feed(x), scale, offset, mean[:0], mean[:0]], types=[np.float32] * 2, is_training=True)

    def inferred(x):
        return (x - mean) / np.sqrt(variance + 0.5) * scale + offset

    over = (0, 1, 2)
    net.check(
        [
            inferred(x),
            inferred(x.swapaxes(1, 3)).swapaxes(1, 3),
            standardized(x, over, 0.5) * scale + offset,
            0.75 * mean + 0.25 * x.mean(over),
            0.75 * variance + 0.25 * x.var(over, ddof=1),
            standardized(x, over, 1e-4) * scale + offset,
            x.mean(over),
        ]
    )


def test_weights_for_another_number_of_channels_are_refused():
    net = Layers()
    net.add("RMS_NORM", [net.input(1, 2, 4), net.normal(2)], "RmsNormOptions")
    with pytest.raises(jaxrt.ModelError, match="2 weights for 4 channels"):
        net.run()
