"""Quantized weights in float operators, and the forms that have no integer kernel."""

import jax
import ml_dtypes
import numpy as np
import pytest
from builder import Builder, litert
from quantized_cases import Cases, ints, table

import jaxrt
from jaxrt.graph import Quantization, Tensor, TensorType
from jaxrt.graph.batch import Batch
from jaxrt.graph.storage import SparseLevel, Sparsity
from jaxrt.ops.core.registry import KERNELS
from jaxrt.ops.quantized.registry import EXACT
from jaxrt.ops.quantized.values import dequantize, quantize
from jaxrt.runtime.runner import RunOptions, output_runner


def real(c, index, stored):
    return (stored.astype(float) - c.table_of(index).zero_point[0]) * c.table_of(index).scale[0]


def test_quantize_rounds_ties_away_saturates_and_takes_nan_as_zero():
    tensor = Tensor("t", (7,), TensorType.INT8, quantization=table(0.5, 3))
    values = np.float32([0.25, -0.25, 0.75, 0.24999999, np.inf, -1e30, np.nan])
    wanted = [4, 2, 5, 3, 127, -128, 3]
    assert quantize(values, tensor).tolist() == wanted
    assert jax.jit(lambda x: quantize(x, tensor))(values).tolist() == wanted


@pytest.mark.parametrize("x64", [False, True])
def test_traced_quantize_divides_as_ieee_does(x64):
    tensor = Tensor("t", (), TensorType.INT16, quantization=table(0.0123))
    near_ties = (np.arange(-30000, 30000, dtype=np.float32) + 0.5) * np.float32(0.0123)
    with jax.enable_x64(x64):
        found = jax.jit(lambda x: quantize(x, tensor))(near_ties)
    np.testing.assert_array_equal(found, quantize(near_ties, tensor))


def test_tables_run_along_their_axis():
    tensor = Tensor("t", (2, 2), TensorType.UINT8, quantization=table([1, 0.5], [0, 10], axis=1))
    stored = np.uint8([[1, 8], [2, 14]])
    assert dequantize(stored, tensor).tolist() == [[1, -1], [2, 2]]
    assert quantize(np.float32([[1, -1], [2, 2]]), tensor).tolist() == stored.tolist()


def test_float_layers_take_weights_in_any_storage():
    rng, b = np.random.default_rng(0), Builder()
    x, values = b.input((2, 32)), np.float32(rng.normal(size=(2, 32)))
    codes, scales = rng.integers(0, 8, (3, 32)), np.array([[0.5], [0.25], [2]])
    block_scales = np.float16(rng.uniform(0.1, 1, (3, 2)))
    blockwise = {"scales": b.constant(block_scales), "zero_points": -1, "block_size": 16}
    ggml = np.hstack([np.float16(scales).view(np.uint8), np.uint8(codes)]).ravel()
    rows = SparseLevel(True, segments=ints(0, 1, 1, 2), indices=ints(4, 30))
    sparse, dense = Sparsity((0, 1), (), (SparseLevel(False, 3), rows)), np.zeros((3, 32))
    dense[0, 4], dense[2, 30] = 1.5, -2.5

    def stored(type, quantization):
        return b.constant(codes, type, quantization=quantization)

    def through(kind, tensor):
        return b.op(kind, [tensor], out=b.tensor((3, 32)))

    cases = [
        (stored(TensorType.INT8, table(scales)), codes * scales),
        (stored(TensorType.INT16, table(0.5)), codes * 0.5),
        (stored(TensorType.INT4, table(scales)), codes * scales),
        (stored(TensorType.UINT4, table(0.5, 8)), (codes - 8) * 0.5),
        (stored(TensorType.UINT8, table(scales, [1, 2, 3])), (codes - [[1], [2], [3]]) * scales),
        (
            stored(TensorType.INT4, Quantization(details_type="BlockwiseQuantization", details=blockwise)),
            codes * np.repeat(block_scales, 16, 1),
        ),
        (b.tensor((3, 32), TensorType.GGML_Q8_0, raw=ggml), codes * scales),
        (b.constant(codes.astype(ml_dtypes.bfloat16)), codes),
        (through("DEQUANTIZE", b.constant(np.float16(codes))), codes),
        (through("DEQUANTIZE", stored(TensorType.INT8, table(scales))), codes * scales),
        (
            through(
                "DENSIFY", b.tensor((3, 32), raw=np.float32([1.5, -2.5]).view(np.uint8), sparsity=sparse)
            ),
            dense,
        ),
    ]
    model = b.model(*(b.op("FULLY_CONNECTED", [x, weights]) for weights, _ in cases))
    for found, (_, weights) in zip(model(values), cases, strict=True):
        np.testing.assert_allclose(found, values @ weights.T, rtol=1e-5, atol=1e-5)


def test_one_table_with_a_scale_for_each_row_is_both_embedding_and_head():
    """The scales are powers of two, so that the real values are exact."""
    c, tokens = Cases(np.int16), ints(39, 0, 7)
    stored, zero_points = c.integers((40, 256), np.uint8), c.rng.integers(100, 156, 40)
    scales = 2.0 ** -c.rng.integers(6, 10, 40)
    shared = c.constant(stored, quantization=table(scales, zero_points))
    rows = c.case("GATHER", [shared, c.input((3,), np.int32)], table(2.0**-12), "GatherOptions")
    c.case("FULLY_CONNECTED", [rows, shared, None], table(2.0**-5), "FullyConnectedOptions")
    found = c.model(*c.outputs)(tokens)
    values = (stored - zero_points[:, None]) * scales[:, None]
    logits = values[tokens] @ values.T * 2**5
    np.testing.assert_array_equal(found[0], values[tokens] * 2**12)
    np.testing.assert_array_equal(found[1], np.sign(logits) * np.floor(abs(logits) + 0.5))


def test_old_hybrid_weights_are_signed_bytes():
    rng, b = np.random.default_rng(0), Builder()
    weights = b.constant(rng.integers(-127, 128, (5, 16)).astype(np.uint8), quantization=table(0.01))
    y = b.op("FULLY_CONNECTED", [b.input((3, 16)), weights, None], "FullyConnectedOptions")
    values = np.float32(rng.normal(size=(3, 16)) * [[1], [0], [30]])
    np.testing.assert_allclose(b.model(y)(values)[0], litert(b.graph(y), values)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_real_meaning_is_kept_where_no_integer_kernel_applies(dtype):
    """A new table on a moved tensor, an activation that is no clamp, an operator with no integer form."""
    c = Cases(dtype)
    a, b = c.x((4, 6)), c.x((4, 6))
    x, y = real(c, a, c.first()[0]), real(c, b, c.first()[1])
    wanted = {
        c.case("SLICE", [a, ints(1, 0), ints(2, 6)], c.table(20)): x[1:3],
        c.case("PAD", [a, ints([1, 0], [0, 2])], c.table(20)): np.pad(x, [(1, 0), (0, 2)]),
        c.case("MAXIMUM", [a, b], c.table(20)): np.maximum(x, y),
        c.case("ADD", [a, b], c.table(3), "AddOptions", fused_activation_function="TANH"): np.tanh(x + y),
        c.case("SIN", [a], c.table(3)): np.sin(x),
    }
    bounds = np.iinfo(dtype)
    for found, (out, values) in zip(c.run(), wanted.items(), strict=True):
        expected = values.clip(*real(c, out, np.array([bounds.min, bounds.max])))
        assert abs(real(c, out, found) - expected).max() <= 0.52 * c.table_of(out).scale[0]


def test_cast_and_division_by_zero_in_ones_models():
    c = Cases(np.uint8)
    x = c.x((3,), table(0.5, 10), [[3, 10, 15]] * 2)
    whole = c.case("CAST", [x], None, dtype=np.int32)
    c.case("CAST", [whole], table(0.25, 100))
    c.case("DIV", [x, c.constant(np.uint8([7]), quantization=table(1, 7))], table(1, 50), "DivOptions")
    assert [output.tolist() for output in c.run()] == [[-3, 0, 2], [88, 100, 108], [0, 50, 255]]


def test_quantized_state_is_requantized_between_calls():
    c = Cases(np.int16)
    x, unit = c.x((1, 1), table(0.5), [[[3]]] * 2), table(1)
    state = c.tensor((1, 1), np.int16, is_variable=True, quantization=table(0.25))
    weights, bias = (
        c.constant(np.int16([[2]]), quantization=unit),
        c.constant(np.int64([1]), quantization=unit),
    )
    for _ in range(2):
        c.case("RNN", [x, weights, weights, bias, state], unit, "RNNOptions")
    assert [output.item() for output in c.run()] == [2 * 1.5 + 1, 2 * 1.5 + 2 * 4 + 1]


def test_a_table_on_wide_integers_is_a_leftover():
    b = Builder()
    x = b.input((2,), np.int32, quantization=table(0.5, 1))
    y = b.op("ADD", [x, x], out=b.tensor((2,), np.int32, quantization=table(3)))
    assert b.model(y)(ints(2**24 + 1, -4))[0].tolist() == [2**25 + 2, -8]


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (None, "'w' int8.* has no scale"),
        (table([1, 2, 3]), "3 scales along axis 0"),
        (table(np.nan), "negative or not finite"),
        (Quantization((1.0, 1.0), (0, 0, 0)), "2 scales, but 3 zero points"),
    ],
)
def test_damaged_tables_are_named(quantization, message):
    b = Builder()
    weights = b.constant(np.ones((2, 2), np.int8), name="w", quantization=quantization)
    with pytest.raises(jaxrt.JaxrtError, match=message):
        b.model(b.op("FULLY_CONNECTED", [b.input((1, 2)), weights]))(np.ones((1, 2), np.float32))


def test_a_negative_root_is_refused_as_in_litert():
    c = Cases(np.int8)
    c.case("RSQRT", [c.x((2,), table(1), [[4, -1]] * 2)], table(1))
    with pytest.raises(jaxrt.JaxrtError, match="negative"):
        c.run()


def test_every_integer_kernel_has_a_float_one():
    assert {label for label, _ in EXACT} <= set(KERNELS)


def test_bits_do_not_depend_on_the_program():
    """XLA would fuse a scale into the next sum, and order a sum by what surrounds it."""
    c, shape = Cases(np.int16), (64, 384)
    x, y = c.x(shape), c.x(shape)
    centred = c.case("SUB", [x, c.x((64, 1))], c.table(12))
    gamma = c.constant(c.integers(shape[1:]), quantization=c.table(2))
    normed = c.case("RMS_NORM", [centred, gamma], c.table(6), "RmsNormOptions", epsilon=1e-6)
    c.case("GELU", [normed], c.table(6))
    c.case("DIV", [y, c.constant(np.int16([12345]), quantization=c.table())], c.table())
    c.case("SOFTMAX", [y], table(1e-6), "SoftmaxOptions", beta=1.0)
    c.case("SUM", [y, ints(0)], c.table(100), "ReducerOptions")
    c.case("BATCH_MATMUL", [x, y], c.table(800), "BatchMatMulOptions", adjoint_rhs=True)
    model = c.model(*c.outputs)
    called, mapped = model(*c.first()), jax.jit(jax.vmap(model))(*c.records)
    a, _, b = map(dequantize, c.first(), model.inputs)
    np.testing.assert_array_equal(called[0], quantize(a - b, model.outputs[0]))
    runner = output_runner(model, RunOptions(batch_size=2, plain=True))
    ((_, plain),) = runner.stream([Batch(0, 2, tuple(c.records))])
    for expected, *others in zip(called, mapped, plain, strict=True):
        for records in others:
            np.testing.assert_array_equal(records[0], expected)
