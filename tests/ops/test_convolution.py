import struct

import jax
import numpy as np
import pytest
from agreement import assert_same
from ops.layers import ACTIVATIONS, PADDINGS, TOLERANCE, Layers, random_layers

import jaxrt
from jaxrt.ops.core.node import Node
from jaxrt.ops.dispatch import bind


def window_options(net, axes, dilate=True):
    """Options, filter sizes, and input sizes that hold at least one dilated window."""
    filters, dilations = net.sizes(len(axes), 1, 3), net.sizes(len(axes), 1, 2 if dilate else 1)
    options = {f"stride_{axis}": net.size(1, 3) for axis in axes}
    if dilate:
        options |= {f"dilation_{axis}_factor": factor for axis, factor in zip(axes, dilations, strict=True)}
    options |= {"padding": net.pick(*PADDINGS), "fused_activation_function": net.pick(*ACTIVATIONS)}
    return options, filters, [(f - 1) * d + net.size(1, 5) for f, d in zip(filters, dilations, strict=True)]


def convolved_sizes(options, axes, filters, sizes):
    for axis, span, size in zip(axes, filters, sizes, strict=True):
        if options["padding"] == "VALID":
            size -= (span - 1) * options.get(f"dilation_{axis}_factor", 1)
        yield -(-size // options[f"stride_{axis}"])


def check_fast_and_reference(net):
    """A CPU runs fast kernels, so the functions in `ops/`, which a GPU runs, are also called directly."""
    net.check()
    graph = net.graph()
    nodes = [Node(graph, 0, position) for position in range(len(graph.operators))]

    def run(inputs):
        return [
            bind(node).function(x, *(tensor.data for tensor in node.inputs[1:]), require=None)[0]
            for node, x in zip(nodes, inputs, strict=True)
        ]

    for found, expected in zip(jax.jit(run)(net.values), net.litert(), strict=True):
        assert_same(found, expected, TOLERANCE)


@random_layers
def test_conv_2d(net):
    for groups in (1, 1, 2, 3):
        options, filters, sizes = window_options(net, "hw")
        depth, count = net.size(), groups * net.size(1, 2)
        x = net.input(net.size(1, 2), *sizes, groups * depth)
        net.add(
            "CONV_2D", [x, net.normal(count, *filters, depth), net.normal(count)], "Conv2DOptions", **options
        )
    check_fast_and_reference(net)


@random_layers
def test_depthwise_conv_2d(net):
    for multiplier in (1, 1, 2, 3):
        options, filters, sizes = window_options(net, "hw")
        depth = net.size()
        x = net.input(net.size(1, 2), *sizes, depth)
        inputs = [x, net.normal(1, *filters, depth * multiplier), net.normal(depth * multiplier)]
        net.add("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", depth_multiplier=multiplier, **options)
    check_fast_and_reference(net)


@random_layers
def test_conv_3d(net):
    for has_bias in (False, True):
        options, filters, sizes = window_options(net, "dhw")
        depth, count = net.sizes(2)
        inputs = [net.input(net.size(1, 2), *sizes, depth), net.normal(*filters, depth, count)]
        net.add("CONV_3D", [*inputs, net.normal(count) if has_bias else None], "Conv3DOptions", **options)
    net.check()


@random_layers
def test_transposed_convolutions(net):
    for axes in ("hw", "hw", "hw", "hw", "dhw", "dhw"):
        flat = axes == "hw"
        options, filters, sizes = window_options(net, axes, dilate=not flat)
        batch, depth, count = net.size(1, 2), *net.sizes(2)
        inputs = [
            np.int32([batch, *sizes, count]),
            net.normal(count, *filters, depth) if flat else net.normal(*filters, count, depth),
            net.input(batch, *convolved_sizes(options, axes, filters, sizes), depth),
            *[net.normal(count)] * net.flip(),
        ]
        kind = ("TRANSPOSE_CONV", "TransposeConvOptions") if flat else ("CONV_3D_TRANSPOSE", "Conv3DOptions")
        net.add(kind[0], inputs, kind[1], **options)
    net.check()


def spread(x, filters, strides):
    """The whole transposed convolution, with nothing cropped."""
    (_, height, width, _), (count, fh, fw, _), (sh, sw) = x.shape, filters.shape, strides
    full = np.zeros((len(x), (height - 1) * sh + fh, (width - 1) * sw + fw, count))
    for i, j in np.ndindex(height, width):
        full[:, i * sh : i * sh + fh, j * sw : j * sw + fw] += np.einsum("bi,ohwi->bhwo", x[:, i, j], filters)
    return full


def test_transpose_conv_crops_or_extends_to_an_output_shape_that_litert_refuses():
    net = Layers()
    x, filters = net.normal(1, 3, 4, 2), net.normal(3, 3, 2, 2)
    inputs = [np.int32([1, 4, 12, 3]), filters, net.feed(x)]
    net.add("TRANSPOSE_CONV", inputs, "TransposeConvOptions", padding="VALID", stride_h=2, stride_w=2)
    expected = np.pad(spread(x, filters, (2, 2))[:, :4], [(0, 0), (0, 0), (0, 4), (0, 0)])
    np.testing.assert_allclose(net.run()[0], expected, atol=1e-5)


@random_layers
def test_mediapipe_transposed_convolution(net):
    expected = []
    for padding in (1, 2):  # SAME and VALID, as the C struct numbers them
        sizes, window, strides = np.array([net.sizes(2, 2, 5), net.sizes(2, 2, 5), net.sizes(2, 1, 3)])
        x, filters, bias = net.normal(2, *sizes, 3), net.normal(4, *window, 3), net.normal(4)
        raw = struct.pack("<3i", padding, *strides[::-1])
        net.add("CUSTOM:Convolution2DTransposeBias", [net.feed(x), filters, bias], custom_options=raw)
        full = spread(x, filters, strides)
        crop = np.maximum(0, window - (sizes - 1) % strides - 1) * (padding == 1)
        (top, left), (rows, columns) = crop // 2, full.shape[1:3] - crop
        expected.append(full[:, top : top + rows, left : left + columns] + bias)
    net.check(expected)


def test_missing_bias_and_the_activations_that_litert_does_not_fuse():
    net, reference = Layers(), Layers()
    x, filters = net.normal(1, 4, 4, 2), net.normal(3, 2, 2, 2)
    strides = {"stride_h": 1, "stride_w": 1}
    reference.add(
        "CONV_2D", [reference.feed(x), filters, np.zeros(3, np.float32)], "Conv2DOptions", **strides
    )
    (plain,) = reference.litert()
    for activation, omitted in (("TANH", []), ("SIGN_BIT", [None])):
        inputs = [net.feed(x), filters, *omitted]
        net.add("CONV_2D", inputs, "Conv2DOptions", fused_activation_function=activation, **strides)
    net.check([np.tanh(plain), np.float32(plain < 0)])


@pytest.mark.parametrize(
    ("filters", "bias", "options", "message"),
    [
        ((4, 2), 2, {"stride_h": 0}, r"strides \[1, 0, 1\], expected positive"),
        ((4, 2), 2, {"dilation_w_factor": 0}, r"dilations are \[1, 1, 0\]"),
        ((3, 2), 2, {}, "4 channels, but its filters take groups of 3"),
        ((4,), 2, {}, "expected rank 5"),
        ((4, 2), 3, {}, r"bias has shape \[3\], expected \[2\]"),
    ],
)
def test_a_malformed_convolution_is_named(filters, bias, options, message):
    net = Layers()
    inputs = [net.input(1, 3, 3, 3, 4), net.normal(1, 1, 1, *filters), net.normal(bias)]
    net.add("CONV_3D", inputs, "Conv3DOptions", **{"stride_d": 1, "stride_h": 1, "stride_w": 1} | options)
    with pytest.raises(jaxrt.ModelError, match=rf"operator 0 \(CONV_3D.*{message}"):
        net.run()


def test_transpose_conv_refuses_an_output_shape_of_another_batch():
    net = Layers()
    inputs = [np.int32([1, 2, 2, 1]), net.normal(1, 1, 1, 1), net.input(3, 2, 2, 1)]
    net.add("TRANSPOSE_CONV", inputs, "TransposeConvOptions", stride_h=1, stride_w=1)
    with pytest.raises(jaxrt.ModelError, match="a batch of 3"):
        net.run()
