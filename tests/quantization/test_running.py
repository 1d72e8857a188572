"""Quantize with data, then run: against the float model, the fake-quantized one and LiteRT."""

import numpy as np
import pytest
from builder import Builder, litert
from quantization.nets import FLOAT_ENDS, PLAIN, WINDOW, Recorded, conv_net, ints, named, random, steps, table

import jaxrt

EXTREMES = {"min_percentile": 0, "max_percentile": 100}


def assert_near(found, expected, share):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * abs(theirs).max())


def broad_net():
    """Operators of every rule: own, shared, handed-on and fixed scales, and one that int8 lacks."""
    net, shape = Builder(), (1, 4, 4, 3)

    def op(kind, inputs, table=None, shape=shape, **options):
        return net.op(kind, inputs, table, out=net.tensor(shape, name=f"{kind}{len(net.tensors)}"), **options)

    x = net.input(shape, name="x")
    conv = op("CONV_2D", [x, random(3, 3, 3, 3) / 4, random(3) / 4], "Conv2DOptions", **WINDOW)
    inputs = [conv, random(1, 3, 3, 3) / 3, random(3)]
    depth = op("DEPTHWISE_CONV_2D", inputs, "DepthwiseConv2DOptions", depth_multiplier=1, **WINDOW)
    padding = ints([0, 0], [1, 0], [1, 0], [0, 0])
    padded = op("PADV2", [depth, padding, np.float32([-np.inf])], shape=(1, 5, 5, 3))
    window = WINDOW | {"padding": "VALID", "filter_width": 2, "filter_height": 2}
    gated = op(
        "MUL", [op("MAX_POOL_2D", [padded], "Pool2DOptions", **window), op("LOGISTIC", [conv])], "MulOptions"
    )
    parts = [gated, op("TANH", [x]), op("MAXIMUM", [op("NEG", [conv]), np.float32(-0.5)]), random(*shape)]
    joined = op("CONCATENATION", parts, "ConcatenationOptions", (1, 4, 4, 12), axis=3)
    mean = op("MEAN", [joined, ints(1, 2)], "ReducerOptions", (1, 12))
    logits = op("FULLY_CONNECTED", [mean, random(5, 12) / 3, None], "FullyConnectedOptions", (1, 5))
    return net.model(joined, op("SOFTMAX", [logits], "SoftmaxOptions", (1, 5), beta=1.0))


@pytest.fixture(scope="module")
def broad():
    model, data = broad_net(), random(6, 4, 4, 3)
    return model, data, jaxrt.calibrate(model, data), litert(model.graph, data[:1])


@pytest.mark.parametrize(("dtype", "share"), [("uint8", 0.04), ("int16", 1e-3)])
def test_exact_and_fake_models_follow_the_float_one(broad, dtype, share):
    model, data, ranges, expected = broad
    result = jaxrt.quantize(model, ranges, dtype=dtype, **FLOAT_ENDS, **EXTREMES)
    assert {step.split()[-1] for step in steps(result) if "DEQUANTIZE" not in step} == {dtype}
    assert_near(result(data[:1]), expected, share)
    fake = jaxrt.quantize(result, fake=True)
    assert all(step.endswith("float32") for step in steps(fake) if not step.startswith("QUANTIZE"))
    assert_near(fake(data[:1]), expected, share)


def test_int8_follows_the_specification_and_equals_litert(broad):
    model, data, ranges, expected = broad
    with pytest.warns(jaxrt.JaxrtWarning, match="read and write float32: NEG$"):
        result = jaxrt.quantize(model, ranges, effort="none", dtype="int8", **FLOAT_ENDS, **EXTREMES)
    tensors = result.graph.tensors
    for op in result.graph.operators:
        operands = [tensors[i] for i in op.inputs + op.outputs if i >= 0 and tensors[i].is_quantized]
        tables = [(t.quantization.scale, t.quantization.zero_point) for t in operands]
        if op.kind in ("CONCATENATION", "MAXIMUM", "MAX_POOL_2D", "PADV2"):
            assert (len(set(tables)), op.version) == (1, 2)
        if op.kind in ("LOGISTIC", "SOFTMAX"):
            assert tables[1] == ((1 / 256,), (-128,))
        if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            assert (tables[1][1], operands[1].data.min() >= -127, op.version) == ((0, 0, 0), True, 3)
    theirs = litert(result.graph, data[:1])
    assert_near(theirs, expected, 0.04)
    assert_near(result(data[:1]), theirs, 0)


def test_int8_avoids_scales_that_would_abort_litert():
    net = Recorded()
    inputs = [net.source("x", -1000, 1000), np.float32([0])]
    with pytest.warns(jaxrt.JaxrtWarning, match="float32: GREATER"):
        model = net.model(net.op("GREATER", inputs, out=net.tensor((1, 4), bool)))
        result = jaxrt.quantize(model, dtype="int8", **FLOAT_ENDS)
    assert litert(result.graph, np.float32([[-900, -20, 20, 900]]))[0].tolist() == [[0, 0, 1, 1]]


def test_int8_keeps_a_flat_softmax_float():
    net = Recorded()
    y = net.op("SOFTMAX", [net.source("x", -1, 1)], "SoftmaxOptions", out=net.ranged("y", 0, 1), beta=0.0)
    with pytest.warns(jaxrt.JaxrtWarning, match="float32: SOFTMAX"):
        result = jaxrt.quantize(net.model(y), dtype="int8")
    assert litert(result.graph, np.int8([[1, 2, 3, 4]]))[0].tolist() == [[-64] * 4]


def test_ranges_are_measured_with_the_rounded_weights():
    net = Builder()
    weights = np.float32([[255, 0.6]])  # on a grid of whole numbers, 0.6 is 1
    model = net.model(
        net.op("FULLY_CONNECTED", [net.input((1, 2)), weights], out=net.tensor((1, 1), name="y"))
    )
    result = jaxrt.quantize(model, iter(np.float32([[[0, 1]], [[0, 255]]])), **EXTREMES, **PLAIN)
    assert table(result, "y") == ("uint8", 1, 0)


def test_saved_ranges_stand_in_for_data_and_must_fit(broad, tmp_path):
    model, _, ranges, _ = broad
    ranges.save(tmp_path / "minmax.h5")
    sources = [(model, ranges), (model, tmp_path / "minmax.h5"), (jaxrt.embed(model, ranges), None)]
    assert (
        len(
            {
                jaxrt.circle.serialize_graph(jaxrt.quantize(*source, method="percentile").graph)
                for source in sources
            }
        )
        == 1
    )
    retrained = model.with_params({name: 2 * value for name, value in model.params.items()})
    with pytest.raises(jaxrt.DataError, match="model"):
        jaxrt.quantize(retrained, ranges)


def test_a_record_that_sets_a_range_is_named():
    data = random(20, 6, 6, 2)
    data[13] *= 100
    with pytest.warns(jaxrt.JaxrtWarning, match="a few records set a range: '.*' spans .* for record 13"):
        result = jaxrt.quantize(conv_net(), data, **PLAIN)
    assert result.inputs[0].signature == (-1, 6, 6, 2)
    assert named(result, "conv_bias").data.tolist() == [0, 0, 0]


def attention(level):
    """The three ways to mask: a constant, one computed from integers, and a selection."""
    net, level = Builder(), np.float32(level)
    x, keep = net.input((1, 8)), net.input((1, 8), np.int32)
    hidden = net.op("SUB", [np.float32(1), net.op("CAST", [keep], out=net.tensor((1, 8)))], "SubOptions")
    computed = net.op("RESHAPE", [net.op("MUL", [hidden, level], "MulOptions"), ints(1, 8)])
    late = np.arange(8) >= 6
    masked = [
        net.op("ADD", [x, computed], "AddOptions"),
        net.op("ADD", [net.op("ADD", [x, level * late], "AddOptions"), computed], "AddOptions"),
        net.op("SELECT_V2", [late, level, x], out=net.tensor((1, 8))),
    ]
    return net.model(*(net.op("SOFTMAX", [y], "SoftmaxOptions", beta=1.0) for y in masked))


@pytest.mark.filterwarnings("ignore::jaxrt.JaxrtWarning")
@pytest.mark.parametrize("level", [pytest.param(-10000, marks=pytest.mark.slow), np.finfo(np.float32).min])
def test_masks_hide_their_positions_and_leave_the_scores_precise(level):
    model = attention(level)
    x, keep = random(4, 8) / 2, np.int32([[0, 0, 1, 1, 1, 1, 1, 1]] * 4)
    expected = litert(model.graph, x[:1], keep[:1])
    found = jaxrt.quantize(model, (x, keep), **FLOAT_ENDS, **EXTREMES)(x[:1], keep[:1])
    assert_near(found, expected, 0.1)
    assert all(np.array_equal(ours == 0, theirs == 0) for ours, theirs in zip(found, expected, strict=True))


def test_a_branch_has_its_own_scales():
    def branch(factor):
        net = Builder()
        x = net.input((1, 4))
        return net.subgraph(net.op("MUL", [x, np.float32(factor)], "MulOptions", out=net.tensor((1, 4))))

    net = Builder()
    inputs = [net.input((1,), bool), net.op("ABS", [net.input((1, 4))], out=net.tensor((1, 4)))]
    y = net.op(
        "IF", inputs, "IfOptions", out=net.tensor((1, 4)), then_subgraph_index=1, else_subgraph_index=2
    )
    model = net.model(y, others=[branch(3), branch(-0.5)])
    records = [(np.array([True]), random(1, 4)), (np.array([False]), 4 * random(1, 4, seed=1))]
    with pytest.warns(jaxrt.JaxrtWarning, match="float32: IF"):
        result = jaxrt.quantize(model, records, dtype="int8", **FLOAT_ENDS, **EXTREMES)
    assert [step.split()[-1] for step in steps(result, 1)] == ["int8", "int8", "float32"]
    for (condition, x), factor in zip(records, (3, -0.5), strict=True):
        assert_near(result(condition, x), [factor * abs(x)], 0.05)
        assert_near(result(condition, x), litert(result.graph, condition, x), 0)


def test_a_histogram_method_looks_past_a_rare_value():
    net = Builder()
    model = net.model(net.op("ABS", [net.input((1, 1000), name="x")]))
    data = np.tile(np.linspace(0, 1, 1000, dtype=np.float32), (2, 1))
    data[:, -1] = 100
    result = jaxrt.quantize(model, data, method="value_percentile", max_percentile=99, **PLAIN)
    assert table(result, "x")[1] == pytest.approx(0.99 / 255, rel=0.1)
