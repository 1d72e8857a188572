"""Against Python's unbounded integers: rounding, ONE's forms, and sums that outgrow float32 and int32."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from quantized_cases import Cases, ints, table

from jaxrt.ops.core.windows import Window
from jaxrt.ops.quantized.fixed_point import multiplier, rescale, rescale_coarsely
from jaxrt.ops.quantized.sums import convolve, convolve_by_taps
from jaxrt.ops.quantized.weighted import _sums_by_sign

HALF = Fraction(1, 2)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def nearest(x):
    return int(math.copysign(math.floor(abs(x) + HALF), x))


def split(real):
    fraction, exponent = math.frexp(real)
    significand = nearest(Fraction(fraction) * 2**31)
    return (2**30, exponent + 1) if significand == 2**31 else (significand, exponent)


def twice_rounded(x, real):
    significand, exponent = split(real)
    product = math.floor(Fraction(x * significand * 2 ** max(exponent, 0), 2**31) + HALF)
    return nearest(Fraction(product, 2 ** max(-exponent, 0)))


def coarsely_rounded(x, real):
    significand, exponent = split(real)
    short = min(nearest(Fraction(significand, 2**16)), 2**15 - 1)
    return math.floor(x * short * Fraction(2) ** (exponent - 15) + HALF)


def each(function, *arrays):
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(a).astype(object) for a in arrays))


def scale_of(c, index):
    return np.float32(c.table_of(index).scale)


@seeded
@given(st.integers(-(2**31), 2**31 - 1), st.floats(2**-32, 1000))
def test_rescaling_32_bits(x, real):
    assert rescale(np.array([x], np.int32), multiplier(real)).item() == twice_rounded(x, real)


@seeded
@given(st.integers(-(2**47), 2**47), st.floats(2**-32, 0.99))
def test_rescaling_wider_sums(x, real):
    assert rescale(np.array([x]), multiplier(real)).item() == twice_rounded(x, real)
    assert rescale_coarsely(np.array([x]), multiplier(real)).item() == coarsely_rounded(x, real)


@pytest.mark.parametrize(("dtype", "depth"), [(np.uint8, 700), (np.uint8, 60000), (np.int16, 300)])
def test_long_sums_lose_no_unit(dtype, depth):
    """The bias cancels all but the last few units of each sum, and the multiplier is 1."""
    c = Cases(dtype)
    top = np.iinfo(dtype).max
    values = c.rng.integers(top - 20, top, (1, 1, 1, depth))
    weights = c.rng.integers(top - 20, top, (4, 1, 1, depth))
    sums = (weights * values).sum((1, 2, 3))
    assert sums.min() > (2**24 if depth == 700 else 2**31)
    wanted = np.array([3, 50, 77, 101])
    x, unit = c.x(values.shape, table(1), [values] * 2), table(1)
    operands = [x, c.constant(weights.astype(dtype), quantization=unit), c.constant(wanted - sums)]
    c.case("CONV_2D", operands, unit, "Conv2DOptions", stride_h=1, stride_w=1)
    operands[1] = c.constant(weights.astype(dtype).reshape(4, depth), quantization=unit)
    c.case("FULLY_CONNECTED", operands, unit, "FullyConnectedOptions")
    assert [output.ravel().tolist() for output in c.run()] == [wanted.tolist()] * 2


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_the_bound_on_a_sum_counts_each_weight_by_its_sign(dtype):
    stored = Cases(dtype).integers((3, 50, 6))
    zero_points = np.int32([[[0, 7, -200, 300, 2**16, -(2**16)]]])
    centred = stored.astype(np.int64) - zero_points
    expected = [centred.clip(min=0).sum((0, 1)), -centred.clip(max=0).sum((0, 1))]
    np.testing.assert_array_equal(_sums_by_sign(stored, zero_points), expected)


def test_int8_sums_past_int32_do_not_wrap():
    c, depth = Cases(np.int8), 70000
    x = c.x((1, depth), table(1, -128), np.full((2, 1, depth), 127))
    y = c.x((depth, 1), table(1, 127), np.full((2, depth, 1), -128))
    c.case("BATCH_MATMUL", [x, y], table(2**26), "BatchMatMulOptions")
    assert c.run()[0].item() == round(-255 * 255 * depth / 2**26)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_ones_layers_with_a_table_for_each_channel(dtype):
    c = Cases(dtype)
    x, wanted = c.x((1, 5, 5, 3)), []
    centred = c.first()[0][0].astype(object) - c.table_of(x).zero_point[0]
    windows = np.lib.stride_tricks.sliding_window_view(centred, (2, 2), (0, 1)).transpose(0, 1, 3, 4, 2)
    rounding, low = (twice_rounded, 0) if dtype == np.uint8 else (coarsely_rounded, -32767)
    for kind, shape, axis in (
        ("CONV_2D", (3, 2, 2, 3), 0),
        ("DEPTHWISE_CONV_2D", (1, 2, 2, 3), 3),
        ("TRANSPOSE_CONV", (3, 2, 2, 3), 0),
    ):
        stored, biases = c.integers(shape), c.rng.integers(-9000, 9000, 3)
        zero_points = c.integers(3).astype(int) * (dtype == np.uint8)
        scales = np.float32(c.rng.uniform(0.5, 2, 3) / 256**c.dtype.itemsize)
        weights = c.constant(stored, quantization=table(scales, zero_points, axis))
        filters = np.moveaxis(stored.astype(object), axis, -1) - zero_points
        if kind == "TRANSPOSE_CONV":
            sums = np.zeros((6, 6, 3), object)
            for row, column in np.ndindex(2, 2):
                sums[row : row + 5, column : column + 5] += centred.dot(filters[row, column])
            operands, options = [ints(1, 6, 6, 3), weights, x, biases], "TransposeConvOptions"
        elif kind == "CONV_2D":
            sums, operands, options = np.tensordot(windows, filters, 3), [x, weights, biases], "Conv2DOptions"
        else:
            sums, operands, options = (
                (windows * filters).sum((2, 3)),
                [x, weights, biases],
                "DepthwiseConv2DOptions",
            )
        out = c.case(kind, operands, c.table(8), options, padding="VALID", stride_h=1, stride_w=1)
        reals = (scale_of(c, x) * scales).astype(float) / float(scale_of(c, out)[0])
        steps = each(rounding, sums + biases.astype(object), reals)
        wanted.append(np.clip(steps + c.table_of(out).zero_point[0], low, np.iinfo(dtype).max)[None].tolist())
    assert [output.tolist() for output in c.run()] == wanted


def test_ones_int16_operators():
    c = Cases(np.int16)
    a, b = c.x((1, 4, 4, 8)), c.x((8,))
    first, second = (values.astype(int) for values in c.first())
    s, t, unit = float(scale_of(c, a)[0]), float(scale_of(c, b)[0]), 2.0**-13
    common = 2 * max(s, t)
    total = each(twice_rounded, first << 12, s / common) + each(twice_rounded, second << 12, t / common)
    slopes, slope_scales = c.rng.choice([-1, 1], 8), np.float32(c.rng.uniform(0, 1, 8))
    negative = each(twice_rounded, first * slopes, (np.float32(s) * slope_scales).astype(float) / unit)
    positive = each(twice_rounded, first, s / unit)
    means = each(twice_rounded, first.sum((1, 2), keepdims=True), s / unit)
    alpha = c.constant(slopes.astype(np.int16).reshape(1, 1, 8), quantization=table(slope_scales, axis=2))

    c.case("ADD", [a, b], table(unit), "AddOptions")
    c.case("MUL", [a, b], table(unit), "MulOptions")
    c.case("RELU", [a], table(unit))
    c.case("PRELU", [a, alpha], table(unit))
    c.case("MEAN", [a, ints(1, 2)], table(unit), "ReducerOptions", keep_dims=True)
    window = {"filter_height": 4, "filter_width": 4, "stride_h": 4, "stride_w": 4}
    c.case("AVERAGE_POOL_2D", [a], c.table_of(a), "Pool2DOptions", **window)
    wanted = [
        each(twice_rounded, total, common / 4096 / unit).clip(-32767, 32767),
        each(twice_rounded, first * second, s * t / unit).clip(-32767, 32767),
        positive.clip(0, 32767),
        np.where(first >= 0, positive, negative).clip(-32768, 32767),
        each(lambda x: nearest(Fraction(x, 16)), means),
        each(lambda x: nearest(Fraction(x, 16)), first.sum((1, 2), keepdims=True)),
    ]
    assert [output.tolist() for output in c.run()] == [values.tolist() for values in wanted]


def test_ones_uint8_fully_connected_and_means():
    c = Cases(np.uint8)
    x, weights, out = c.x((30, 7), table(0.03, 120)), c.integers((9, 7)), table(0.05, 100)
    stored = c.first()[0].astype(int)
    c.case("FULLY_CONNECTED", [x, c.constant(weights, quantization=table(0.004, 131))], out)
    c.case("MEAN", [x, ints(1)], c.table_of(x), "ReducerOptions")
    c.case("MEAN", [x, ints(1)], out, "ReducerOptions")
    real = float(np.float32(0.03) * np.float32(0.004)) / float(np.float32(0.05))
    ratio = np.float32(0.03) / np.float32(0.05)
    mean = np.float32(stored.sum(1)) / np.float32(7) * ratio - 120 * ratio
    wanted = [
        (each(twice_rounded, (stored - 120) @ (weights.astype(int) - 131).T, real) + 100).clip(0, 255),
        stored.sum(1) // 7,
        each(lambda value: nearest(Fraction(value)), mean) + 100,
    ]
    assert [output.tolist() for output in c.run()] == [values.tolist() for values in wanted]


@pytest.mark.parametrize(
    ("groups", "window"),
    [
        (2, Window((3, 2), ((1, 2), (0, 1)), (2, 3), (2, 1))),
        (1, Window((3, 2), ((2, -1), (1, 1)), spacing=(2, 3))),
    ],
)
def test_other_devices_convolve_by_matrix_products(groups, window):
    rng = np.random.default_rng(0)
    x, filters = (np.float32(rng.integers(-128, 128, s)) for s in ((2, 7, 8, 4), (3, 2, 4 // groups, 6)))
    on_any_device = jax.jit(lambda x, filters: convolve(x, filters, window))
    by_taps = jax.jit(lambda x, filters: convolve_by_taps(x, filters, window))
    assert jnp.array_equal(by_taps(x, filters), on_any_device(x, filters))
    for platform, has_convolution in (("cpu", True), ("cuda", False)):
        text = on_any_device.trace(x, filters).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == has_convolution
