"""Seeded random operators, bit for bit against LiteRT."""

from dataclasses import replace

import numpy as np
import pytest
from agreement import assert_same, with_rng
from builder import litert
from quantized_cases import Cases, add_lstm, add_weights, ints, table

from jaxrt.graph import TensorType

BYTES = [np.int8, np.uint8]
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def window(c, dilated=True):
    options = {"padding": c.pick("SAME", "VALID"), "stride_h": c.size(1, 3), "stride_w": c.size(1, 2)}
    options["fused_activation_function"] = c.pick(*ACTIVATIONS)
    return options | (
        {"dilation_h_factor": c.size(1, 2), "dilation_w_factor": c.size(1, 3)} if dilated else {}
    )


@pytest.mark.parametrize("dtype", [*BYTES, np.int16])
@with_rng(1)
def test_convolutions(dtype, rng):
    c = Cases(dtype, rng)
    per_channel = dtype != np.uint8
    for groups in (1, 2):
        x = c.x((c.size(1, 2), c.size(7, 9), c.size(7, 9), 4))
        *operands, out = add_weights(c, x, (6, c.size(1, 3), c.size(1, 3), 4 // groups), 0, per_channel)
        c.case("CONV_2D", [x, *operands], out, "Conv2DOptions", **window(c))
    multiplier = c.size(1, 3)
    *operands, out = add_weights(c, x, (1, c.size(1, 3), c.size(1, 3), 4 * multiplier), 3, per_channel)
    options = window(c) | {"depth_multiplier": multiplier}
    c.case("DEPTHWISE_CONV_2D", [x, *operands], out, "DepthwiseConv2DOptions", **options)

    options, size = window(c, dilated=False), (c.size(1, 4), c.size(1, 4))
    batch, *cells, _ = c.tensors[x].shape
    axes = zip(cells, size, (options["stride_h"], options["stride_w"]), strict=True)
    grown = [n * step if options["padding"] == "SAME" else (n - 1) * step + k for n, k, step in axes]
    weights, bias, out = add_weights(c, x, (3, *size, 4), 0, per_channel)
    operands = [ints(batch, *grown, 3), weights, x, bias]
    c.case("TRANSPOSE_CONV", operands, out, "TransposeConvOptions", version=4, **options)
    c.agree_with_litert()


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@with_rng(1)
def test_matrix_products(dtype, rng):
    c = Cases(dtype, rng)
    for per_channel, depth, type in ((False, 3000, None), (True, 20, None), (True, 16, TensorType.INT4)):
        x = c.x((2, 5, depth))
        weights, bias, out = add_weights(c, x, (24, depth), 0, per_channel, type)
        options = {"keep_num_dims": c.pick(False, True), "fused_activation_function": c.pick(*ACTIVATIONS)}
        c.case(
            "FULLY_CONNECTED", [x, weights, c.pick(bias, bias, None)], out, "FullyConnectedOptions", **options
        )
    if dtype == np.int8:
        for adjoint, depth in ((False, 7), (True, 600)):
            a, b = c.x((2, 1, depth, 5) if adjoint else (2, 1, 5, depth)), c.x((3, depth, 6))
            c.case("BATCH_MATMUL", [a, b], c.table(40 * depth), "BatchMatMulOptions", adjoint_lhs=adjoint)
        x, weights = c.x((4, 9)), c.x((5, 9), c.table(zero_point=0))
        c.case("FULLY_CONNECTED", [x, weights, None], c.table(200), "FullyConnectedOptions")
    c.agree_with_litert()


@pytest.mark.parametrize("dtype", BYTES)
@with_rng(1)
def test_two_inputs(dtype, rng):
    c = Cases(dtype, rng)
    a, b = c.x((6, 30, 16)), c.x((30, 1))
    for kind, span in (("ADD", 16), ("SUB", 16), ("MUL", 40)):
        options = f"{kind.title()}Options"
        c.case(kind, [a, b], c.table(span), options, fused_activation_function=c.pick(*ACTIVATIONS))
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        c.case(kind, [a, b], None, dtype=bool)
    c.case("PRELU", [a, c.constant(c.integers((1, 1, 16)), quantization=c.table(2))], c.table())
    same = c.x((30, 16), c.table_of(a))
    for kind in ("MAXIMUM", "MINIMUM"):
        c.case(kind, [a, same], c.table_of(a))
    middle, values = int(np.iinfo(dtype).min) + 128, c.integers((2, 30, 16))
    divisor = c.x((30, 16), c.table(zero_point=middle), np.where(values == middle, middle + 1, values))
    # For a dividend of a step or two, LiteRT may shift by more than 31 bits, which C leaves undefined.
    values = c.integers((2, 6, 30, 16))
    dividend = c.x(
        (6, 30, 16), c.table(zero_point=middle), np.where(abs(values - float(middle)) < 4, 5, values)
    )
    c.case("DIV", [dividend, divisor], c.table(4), "DivOptions")
    if dtype == np.int8:
        c.case("SQUARED_DIFFERENCE", [a, b], c.table(100))
    c.agree_with_litert()


@pytest.mark.parametrize("dtype", BYTES)
@with_rng(1)
def test_one_input_on_every_value(dtype, rng):
    c = Cases(dtype, rng)
    low = int(np.iinfo(dtype).min)
    everything = [np.arange(low, low + 256)] * 2
    x = c.x((256,), c.table(c.pick(2, 8, 30)), everything)
    signed = ["ABS", "ELU", "EXP", "LOG"] if dtype == np.int8 else []
    for kind in ["RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", *signed]:
        c.case(kind, [x], c.table(c.pick(2, 8)))
    c.case("LOGISTIC", [x], table(1 / 256, low))
    c.case("TANH", [x], table(1 / 128, low + 128))
    for alpha in (0.2, -1.3):
        c.case("LEAKY_RELU", [x], c.table(), "LeakyReluOptions", alpha=alpha)
    for target in (np.int8, np.uint8):
        c.case("QUANTIZE", [x], table(c.rng.uniform(0.01, 0.1), c.size(0, 127)), dtype=target)
    wider = c.case("QUANTIZE", [x], table(c.rng.uniform(1e-4, 1e-3)), dtype=np.int16)
    c.case("QUANTIZE", [wider], table(0.05, 3), dtype=np.int8)
    real = c.case("DEQUANTIZE", [x], None, dtype=np.float32)
    c.case("QUANTIZE", [real], table(2 * c.table_of(x).scale[0], 7))  # every other value is a tie
    c.case("CAST", [x], None, dtype=np.float32)
    if dtype == np.int8:
        for approximate in (False, True):
            c.case("GELU", [x], c.table(), "GeluOptions", approximate=approximate)
        positive = c.x((256,), c.table(zero_point=low), everything)
        for kind in ("SQRT", "RSQRT"):
            c.case(kind, [positive], c.table(5, zero_point=low))
    c.agree_with_litert()


@with_rng(1)
def test_int8_along_axes(rng):
    c = Cases(np.int8, rng)
    for span in (1, 20, 200):
        x = c.x((40, c.size(2, 60)), c.table(span))
        c.case("SOFTMAX", [x], table(1 / 256, -128), "SoftmaxOptions", beta=c.pick(1.0, 0.7))
    c.case("SOFTMAX", [x], table(1 / 65536, -32768), "SoftmaxOptions", dtype=np.int16, beta=1.0)
    for span in (3, 40):
        c.case("LOG_SOFTMAX", [c.x((40, c.size(2, 60)), c.table(span))], table(1 / 16, 127))
    c.case("L2_NORMALIZATION", [x], table(1 / 128), "L2NormOptions")
    x = c.x((2, c.size(2, 7), 3, 40))
    for kind, axes, span in (
        ("MEAN", ints(1, 2), 4),
        ("MEAN", ints(-1), 4),
        ("SUM", ints(0, 2, 2), 40),
        ("REDUCE_PROD", ints(2, 0), 3000),
        ("REDUCE_MAX", ints(1), None),
        ("REDUCE_MIN", ints(3), None),
    ):
        out = c.table(span) if span else c.table_of(x)
        c.case(kind, [x, axes], out, "ReducerOptions", keep_dims=c.pick(False, True))
    c.case("ARG_MAX", [x, ints(3)], None, "ArgMaxOptions", dtype=np.int32, output_type=TensorType.INT32)
    c.agree_with_litert()


def add_resizes(c, x):
    for align, half in ((False, False), (True, False), (False, True)):
        size, options = (
            ints(c.size(1, 20), c.size(1, 20)),
            {"align_corners": align, "half_pixel_centers": half},
        )
        c.case("RESIZE_BILINEAR", [x, size], c.table_of(x), "ResizeBilinearOptions", **options)


@with_rng(1)
def test_uint8_kernels_that_one_takes_from_the_optimized_set(rng):
    c = Cases(np.uint8, rng)
    for span in (2, 30):
        x = c.x((60, c.size(2, 80)), c.table(span))
        c.case("SOFTMAX", [x], table(1 / c.pick(255, 256)), "SoftmaxOptions", beta=c.pick(1.0, 0.7))
        c.case("LOG_SOFTMAX", [x], table(1 / 16, 255))
    c.case("L2_NORMALIZATION", [x], table(1 / 128, 128), "L2NormOptions")
    add_resizes(c, c.x((2, c.size(1, 9), c.size(1, 9), 5)))
    x = c.x((3, 5, 7, 32))
    c.case(
        "MEAN",
        [x, ints(1, 2)],
        c.table(zero_point=c.table_of(x).zero_point),
        "ReducerOptions",
        keep_dims=True,
    )
    parts = [c.x((4, 64)), c.x((2, 64))]
    c.case("CONCATENATION", parts, c.table(), "ConcatenationOptions", axis=0)
    c.agree_with_litert(optimized=True)


@pytest.mark.parametrize("dtype", BYTES)
@with_rng(1)
def test_images_and_movement(dtype, rng):
    c = Cases(dtype, rng)
    x = c.x((2, 6, 8, 3))
    same = c.table_of(x)
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        sizes = {"filter_height": c.size(1, 4), "filter_width": c.size(2, 4)}
        c.case(kind, [x], same, "Pool2DOptions", **sizes, **window(c, dilated=False))
    if dtype == np.int8:
        add_resizes(c, x)
    c.case("RESIZE_NEAREST_NEIGHBOR", [x, ints(9, 5)], same, "ResizeNearestNeighborOptions")
    margins = ints([0, 0], [1, 1], [2, 0], [0, 1])
    c.case("PAD", [x, margins], same)
    c.case("PADV2", [x, margins, c.constant(c.integers(()), quantization=same)], same)
    c.case("MIRROR_PAD", [x, margins], same, "MirrorPadOptions")
    c.case("SPACE_TO_BATCH_ND", [x, ints(2, 2), ints([1, 1], [2, 0])], same)
    c.case("CONCATENATION", [x, x], same, "ConcatenationOptions", axis=2)
    c.case("TRANSPOSE", [x, ints(3, 0, 2, 1)], same)
    c.case("GATHER", [x, c.constant(ints(5, 0), quantization=table(0.5))], same, "GatherOptions", axis=1)
    c.agree_with_litert()


@pytest.mark.parametrize("parts", ["peephole norm", "coupled projection clip"])
@with_rng(1)
def test_lstm(parts, rng):
    c = Cases(np.int8, rng)
    add_lstm(c, 3, 6, 5, 16, parts)
    c.agree_with_litert()


@pytest.mark.parametrize("parts", ["", "peephole norm"])
def test_lstm_one_step_at_a_time(parts):
    """With no loop around it, the update of the cells is vectorized in 16 bits."""
    c = Cases(np.int8)
    add_lstm(c, 1, 6, 8, 32, parts)
    (x,) = c.first()
    (expected,) = litert(c.graph(*c.outputs), x)
    x, expected = x.reshape(6, 1, 1, 8), expected.reshape(6, 1, 1, 32)
    c.tensors[c.inputs[0]] = replace(c.tensors[c.inputs[0]], shape=(1, 1, 8))
    model, state = c.model(*c.outputs), None
    for step in range(6):
        state, (found,) = model.step(state, x[step])
        assert_same(found, expected[step], label=f"step {step}")


@with_rng(1)
def test_a_small_network_eagerly(rng):
    c = Cases(np.int8, rng)
    x = c.x((1, 4, 4, 3))
    *operands, out = add_weights(c, x, (3, 2, 2, 3), 0, per_channel=True)
    y = c.case("CONV_2D", [x, *operands], out, "Conv2DOptions", stride_h=1, stride_w=1)
    c.case("TANH", [c.case("ADD", [x, y], c.table(30), "AddOptions")], table(1 / 128))
    c.agree_with_litert(eager=True)


def test_a_product_of_one_factor_eagerly():
    c = Cases(np.int8)
    c.case("REDUCE_PROD", [c.x((1, 5)), ints(0)], c.table(), "ReducerOptions")
    c.agree_with_litert(eager=True)


@with_rng(1)
def test_int16_softmax(rng):
    c = Cases(np.int16, rng)
    for span in (3, 20, 200):
        x = c.x((40, c.size(2, 200)), c.table(span))
        c.case("SOFTMAX", [x], table(2**-15), "SoftmaxOptions", beta=c.pick(1.0, 0.7))
    c.agree_with_litert()
