"""Models in which some operators are integer already."""

import numpy as np
import pytest
from builder import Builder, litert
from quantization.nets import FLOAT_ENDS, PLAIN, ints, named, quantized, random, steps, table

import jaxrt
from jaxrt.cli.main import main
from jaxrt.graph import Quantization

EXTREMES = {"min_percentile": 0, "max_percentile": 100}
DATA = random(8, 4)
FIRST, MIDDLE, LAST = (random(4, 4, seed=seed) / 2 for seed in range(3))
STEPS = np.round(MIDDLE * 64).astype(np.int8)


def grid(scale, zero_point=0):
    return {"quantization": Quantization((scale,), (zero_point,))}


def dense(net, x, weights, name):
    inputs = [x, net.constant(weights, name=f"{name}_w"), None]
    return net.op("FULLY_CONNECTED", inputs, "FullyConnectedOptions", out=net.tensor((1, 4), name=name))


def integer_dense(net, x):
    """float -> q -> kept -> real"""
    q = net.op("QUANTIZE", [x], out=net.tensor((1, 4), np.int8, "q", **grid(1 / 32, 3)))
    weights = net.constant(STEPS, name="kept_w", **grid(1 / 64))
    bias = net.constant(ints(5, -9, 0, 70), name="kept_b", **grid(1 / 2048))
    kept = net.tensor((1, 4), np.int8, "kept", **grid(1 / 16, -5))
    net.op("FULLY_CONNECTED", [q, weights, bias], "FullyConnectedOptions", out=kept, version=4)
    return kept, net.op("DEQUANTIZE", [kept], out=net.tensor((1, 4), name="real"), version=2)


def sandwich():
    net = Builder()
    _, real = integer_dense(net, dense(net, net.input((1, 4), name="x"), FIRST, "a"))
    return net.model(dense(net, real, LAST, "y"))


def tangle():
    """The input and the seams have other readers, and each side of a seam is an output."""
    net = Builder()
    x = net.input((1, 4), name="x")
    kept, real = integer_dense(net, x)
    negated = net.op("NEG", [real], out=net.tensor((1, 4), name="negated"))
    total = net.op("ADD", [negated, x], "AddOptions", out=net.tensor((1, 4), name="total"))
    squashed = net.op("TANH", [total], out=net.tensor((1, 4), name="squashed"))
    end = net.op("QUANTIZE", [squashed], out=net.tensor((1, 4), np.int8, "end", **grid(1 / 100, 7)))
    return net.model(kept, real, total, end)


def assert_kept(result, model):
    for name in ("kept_w", "kept_b"):
        assert np.array_equal(named(result, name).data, named(model, name).data)
    for name in ("kept_w", "kept_b", "kept"):
        assert table(result, name) == table(model, name)
    data = result.graph.tensors[result.graph.operators[named(result, "kept").defined_by].inputs[0]]
    assert table(result, data.name) == table(model, "q")


def test_calibration_gives_real_numbers_on_both_sides_of_a_seam():
    ranges = jaxrt.calibrate(sandwich(), DATA)
    a = DATA @ FIRST.T
    q = np.clip(np.round(a * 32), -131, 124) / 32
    kept = np.round((q @ STEPS.T / 64 + np.array([5, -9, 0, 70]) / 2048) * 16) / 16
    expected = {"x": DATA, "a": a, "q": q, "kept": kept, "real": kept, "y": kept @ LAST.T}
    assert [column.name for column in ranges.columns] == list(expected)
    for found, reduce in ((ranges.minima, np.min), (ranges.maxima, np.max)):
        np.testing.assert_allclose(found.T, reduce(list(expected.values()), axis=2), atol=1e-5)
    recorded = jaxrt.embed(sandwich(), ranges)
    assert named(recorded, "a").quantization.max and not named(recorded, "q").quantization.max


def test_the_float_part_joins_the_integer_part_without_a_conversion():
    model = sandwich()
    result = quantized(model, data=DATA, **EXTREMES)
    assert steps(result) == [f"FULLY_CONNECTED {name} int8" for name in ("a", "kept", "y")]
    assert_kept(result, model)


@pytest.mark.parametrize(
    "dtype", ["int8", *(pytest.param(t, marks=pytest.mark.slow) for t in ("uint8", "int16"))]
)
@pytest.mark.parametrize("build", [sandwich, tangle])
@pytest.mark.filterwarnings("ignore:these operators cannot be integer", "ignore:a few records set a range")
def test_the_result_follows_the_original(build, dtype):
    model = build()
    types = [str(tensor.type) for tensor in model.outputs]
    result = quantized(model, data=DATA, dtype=dtype, **FLOAT_ENDS, **EXTREMES)
    assert_kept(result, model)
    assert [str(tensor.type) for tensor in result.outputs] == types
    for record in DATA[:, None]:
        found = result(record)
        for ours, theirs in zip(found, litert(model.graph, record), strict=True):
            if theirs.dtype == np.int8:
                np.testing.assert_allclose(np.int32(ours), theirs, atol=4)
            else:
                np.testing.assert_allclose(ours, theirs, atol=0.12)
        if build is tangle:  # a float input reaches the integer part untouched
            assert np.array_equal(found[1], litert(model.graph, record)[1])
        if dtype == "int8":
            assert all(map(np.array_equal, found, litert(result.graph, record)))


@pytest.mark.filterwarnings("ignore:these operators cannot be integer")
def test_integer_ends_beside_a_seam():
    result = quantized(tangle(), data=DATA, **EXTREMES)
    assert {str(tensor.type) for tensor in (*result.inputs, *result.outputs)} == {"int8"}
    assert table(result, result.outputs[-1].name) == table(tangle(), "end")
    record = np.int8([[-100, 3, 50, 127]])
    found = result(record)
    assert np.array_equal(found[0], found[1])
    assert all(map(np.array_equal, found, litert(result.graph, record)))


@pytest.mark.slow
def test_integer_and_float_layers_in_turn():
    net = Builder()
    y = net.input((1, 4))
    for name in "abcde":
        y = dense(net, y, random(4, 4, seed=ord(name)) / 2, name)
    model, config = net.model(y), {"layers": [{"names": ["a", "c", "e"], "dtype": "float32"}]}
    partly = quantized(model, data=DATA, dtype="int8", config=config, **FLOAT_ENDS, **EXTREMES, **PLAIN)
    result = quantized(partly, data=DATA, **FLOAT_ENDS, **EXTREMES)
    assert [step.split()[0] for step in steps(result)] == ["QUANTIZE", *["FULLY_CONNECTED"] * 5, "DEQUANTIZE"]
    np.testing.assert_allclose(*(litert(m.graph, DATA[:1])[0] for m in (result, model)), atol=0.1)


def test_weights_only_leaves_the_integer_filter():
    model = sandwich()
    result = quantized(model, weights_only="int4")
    assert_kept(result, model)
    assert {str(named(result, name).type) for name in ("a_w", "y_w")} == {"int4"}


def test_what_needs_a_float_model_says_so(tmp_path, capsys):
    with pytest.raises(jaxrt.UnsupportedError, match="tuning needs a float model, but 'q'"):
        jaxrt.quantize(sandwich(), DATA, tune=True, **FLOAT_ENDS)
    with pytest.raises(jaxrt.UnsupportedError, match="needs a float model, but 'q'"):
        jaxrt.mix_precision(sandwich(), DATA, cosine=0.9)
    sandwich().save(path := str(tmp_path / "m.circle"))
    assert main(["record-minmax", "--input_model", path, "--output_model", f"{path}.out"]) == 255
    assert "`jaxrt calibrate`" in capsys.readouterr().err
    net = Builder()
    model = net.model(integer_dense(net, net.input((1, 4)))[1])
    with pytest.raises(jaxrt.UnsupportedError, match="no operator is left in float32"):
        jaxrt.quantize(model, DATA)
