"""The graph passes, on models that have their ranges already. Nothing here is compiled."""

import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from builder import Builder
from quantization.nets import (
    FLOAT_ENDS,
    WINDOW,
    Recorded,
    chain,
    ints,
    named,
    random,
    real,
    single,
    steps,
    table,
)
from quantization.nets import quantized as by_default

import jaxrt
from jaxrt.graph import Metadata, Quantization, Signature, TensorType
from jaxrt.quantization.passes import round_weights
from jaxrt.quantization.settings import Precision, Settings

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
quantized = partial(by_default, effort="none")


def int16(*names, **more):
    return {"layers": [{"names": list(names), "dtype": "int16", "granularity": "channel", **more}]}


@pytest.mark.parametrize(
    ("dtype", "granularity", "levels", "bias_type"),
    [
        ("uint8", "layer", 255, "int32"),
        ("uint8", "channel", 255, "int32"),
        ("int16", "channel", 32767, "int64"),
        ("int8", "channel", 127, "int32"),
    ],
)
def test_weights_and_bias(dtype, granularity, levels, bias_type):
    model, weights = quantized(chain(), dtype=dtype, granularity=granularity), random(4, 4)
    axis = 1 if granularity == "channel" else None
    low, high = weights.min(axis, initial=0), weights.max(axis, initial=0)
    scale = np.float32(named(model, "a_w").quantization.scale)
    np.testing.assert_allclose(
        scale, (high - low if dtype == "uint8" else np.maximum(high, -low)) / levels, 1e-6
    )
    assert (abs(real(model, "a_w") - weights) <= scale[:, None] * 0.51).all()
    bias = named(model, "a_b")
    assert str(bias.type) == bias_type
    assert bias.quantization.scale == tuple(scale * np.float32(table(model, "x")[1]))
    np.testing.assert_allclose(real(model, "a_b"), random(4), atol=max(bias.quantization.scale), rtol=1e-6)


def test_an_int16_layer_gets_conversions_from_its_recorded_ranges():
    model = quantized(chain(), config=int16("b"))
    assert steps(model) == [
        "FULLY_CONNECTED a uint8",
        "QUANTIZE a_Quantize int16",
        "FULLY_CONNECTED b int16",
        "QUANTIZE b_Quantize uint8",
        "FULLY_CONNECTED c uint8",
    ]
    assert table(model, "a_Quantize") == ("int16", single(8 / 32767), 0)
    assert table(model, "b_Quantize") == ("uint8", single(50 / 255), 102)
    assert [str(named(model, name).type) for name in ("b_w", "b_b", "c_w")] == ["int16", "int64", "uint8"]


def test_neighbouring_layers_of_one_type_need_no_conversion():
    model = quantized(chain(), config=int16("a", "b", "c"), input_type="int16", output_type="int16")
    assert steps(model) == [f"FULLY_CONNECTED {name} int16" for name in "abc"]


def test_a_square_in_int16_is_converted_once_and_back():
    net = Recorded()
    x = net.source("x", -2, 2)
    model = quantized(net.model(net.op("MUL", [x, x], out=net.ranged("y", 0, 4))), config=int16("y"))
    assert steps(model) == ["QUANTIZE x_Quantize int16", "MUL y int16", "QUANTIZE y_Quantize uint8"]


def test_a_conversion_keeps_a_fixed_scale_through_a_reshape():
    net = Recorded()
    y = net.op("LOGISTIC", [net.source("x", -1, 1)], out=net.ranged("p", 0.2, 0.7))
    y = net.op("RESHAPE", [y, ints(4)], out=net.ranged("y", 0.2, 0.7, (4,)))
    model = quantized(net.model(y), output_type="int16")
    assert table(model, "y") == ("uint8", 1 / 256, 0)
    assert table(model, "y_Quantize") == ("int16", 1 / 32768, 0)


def test_float_layers_stay_exact():
    model = by_default(chain(), config={"layers": [{"names": ["b", "c"], "dtype": "float32"}]}, **FLOAT_ENDS)
    assert steps(model)[2:] == [
        "DEQUANTIZE a_Dequantize float32",
        "FULLY_CONNECTED b float32",
        "FULLY_CONNECTED c float32",
    ]
    assert np.array_equal(named(model, "b_w").data, random(4, 4))


def test_the_alternate_that_fits_is_taken():
    model = quantized(chain(), config=int16("gone", alternate={"1": ["a", "lost"], "2": ["c"]}))
    assert [str(named(model, name).type) for name in "abc"] == ["uint8", "uint8", "int16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": int16("gone")}, "No such layer named 'gone'"),
        ({"config": int16("a", "a")}, "Duplicate layer name 'a'"),
        ({"config": int16("a", alternate={"1": ["b"]})}, "2 of the configuration's alternates"),
        ({"config": {"layers": [{"name": "a"}]}}, 'needs a "dtype"'),
        ({"config": {"layers": [{"names": "a", "dtype": "int16"}]}}, "list of strings"),
        ({"config": int16("a"), "dtype": "int8", "effort": "none"}, "int8 mixes only with float32"),
        ({"dtype": "int16", "granularity": "layer"}, "Layer-wise quantization only supports uint8"),
        ({"dtype": "int32"}, "Unsupported output type"),
        ({"input_type": "uint8,uint8"}, "Invalid number of input dtype"),
        ({"output_type": "bool"}, "'c' is float32, and cannot become bool"),
        ({"weights_only": "int8", "dtype": "int16"}, "weights only"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.quantize(chain(), **options)


def test_models_that_cannot_be_quantized():
    with pytest.raises(jaxrt.UnsupportedError, match="already quantized"):
        jaxrt.quantize(quantized(chain()))
    net = Builder()
    with pytest.raises(jaxrt.DataError, match="no recorded ranges"):
        jaxrt.quantize(net.model(net.op("RELU", [net.input((1,))])))
    net = Recorded()
    with pytest.raises(jaxrt.ModelError, match=r"'y_w'.* 16 NaN"):
        jaxrt.quantize(net.model(net.dense(net.source("x", 0, 1), "y", 0, 1, np.nan * random(4, 4))))
    net = Recorded()
    with pytest.raises(jaxrt.DataError, match="'x' has the recorded range"):
        jaxrt.quantize(net.model(net.dense(net.source("x", 0, np.inf), "y", 0, 1)))


def test_types_for_each_input_and_output():
    net = Recorded()
    y = net.op("GATHER", [net.source("x", -1, 3), net.input((1,), np.int64)], out=net.ranged("y", 0, 1))
    best = net.op("ARG_MAX", [y, np.int32(1)], out=net.tensor((1,), np.int64))
    model = quantized(net.model(y, best), input_type=["int16", "int64"], output_type="float32")
    assert [str(t.type) for t in model.inputs + model.outputs] == ["int16", "int64", "float32", "int64"]
    assert table(model, "x") == ("int16", single(3 / 32767), 0)
    assert table(model, "x_Quantize") == table(model, "y") == ("uint8", single(4 / 255), 64)


def test_max_pool_style_and_saved_ranges():
    net = Recorded()
    model = net.model(net.op("MAX_POOL_2D", [net.source("x", -1, 3)], out=net.ranged("y", 1, 2)))
    assert table(quantized(model), "y") == ("uint8", single(2 / 255), 0)
    assert named(quantized(model), "y").quantization.max == ()
    styled = named(quantized(model, tf_style_maxpool=True, save_min_max=True), "y")
    assert styled.quantization == Quantization((single(4 / 255),), (64,), (1,), (2,))


def test_a_shared_filter_stays_one_tensor_and_a_shared_bias_parts():
    net = Recorded()
    constants = [net.constant(random(4, 4), name="w"), net.constant(random(4), name="bias")]
    y = net.op("FULLY_CONNECTED", [net.source("x", 0, 1), *constants], out=net.ranged("a", 0, 9))
    first, second = quantized(
        net.model(net.op("FULLY_CONNECTED", [y, *constants], out=net.ranged("b", 0, 9)))
    ).graph.operators
    assert first.inputs[1] == second.inputs[1]
    assert first.inputs[2] != second.inputs[2]


def test_weights_rounded_for_another_type_get_a_new_grid():
    rounded = round_weights(chain().graph, Settings(Precision(TensorType.UINT8)))
    ranged = rounded.with_tensors({(0, t.index): t for t in chain().graph.tensors if t.quantization})
    model = quantized(jaxrt.Model(ranged), dtype="int16")
    assert abs(named(model, "a_w").data).max(axis=1).tolist() == [32767] * 4


@pytest.mark.parametrize("pad", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_padding_with_minus_infinity_takes_the_least_value(pad, dtype):
    net = Recorded()
    inputs = [net.source("x", -1, 3), ints([0, 0], [1, 1]), net.constant(np.float32(pad), name="pad")]
    model = quantized(net.model(net.op("PADV2", inputs, out=net.ranged("y", np.nan, 3))), dtype=dtype)
    assert table(model, "y") == table(model, "pad") == table(model, "x")
    assert named(model, "pad").scalar == {"uint8": 0, "int8": -128, "int16": -32767}[dtype]


def test_an_infinite_bound_still_bounds_nothing():
    net = Recorded()
    inputs = [net.source("x", -5, 3), net.constant(np.float32([-np.inf, 1, 1, 1]), name="floor")]
    floor = real(quantized(net.model(net.op("MAXIMUM", inputs, out=net.ranged("y", -5, 3)))), "floor")
    assert floor[0] < -5
    np.testing.assert_allclose(floor[1:], 1, atol=0.06)


def test_gains_are_exact_by_channel():
    net, gamma = Recorded(), np.float32([0.3, -2, 0, 7])
    inputs = [net.source("x", -1, 1), net.constant(gamma, name="gamma")]
    model = net.model(net.op("RMS_NORM", inputs, "RmsNormOptions", out=net.ranged("y", -9, 9)))
    for dtype in ("uint8", "int16"):
        assert np.array_equal(real(quantized(model, dtype=dtype), "gamma"), gamma)


def test_half_precision_weights_are_folded():
    net, weights = Recorded(), random(4, 4).astype(np.float16)
    widened = net.op("DEQUANTIZE", [weights], out=net.tensor((4, 4), name="w"))
    model = net.model(net.op("FULLY_CONNECTED", [net.source("x", 0, 1), widened], out=net.ranged("y", 0, 1)))
    model = quantized(model, dtype="int16")
    assert steps(model) == ["FULLY_CONNECTED y int16"]
    np.testing.assert_allclose(real(model, "w"), weights, atol=1e-4)


def test_int4_weights_only():
    net, weights = Builder(), np.float32([[7, -3.4, 0.6], [-1.4, 0.2, 0.65], [0, 0, 0]]).reshape(3, 1, 1, 3)
    x, filter = net.input((1, 1, 1, 3)), net.constant(weights, name="w")
    y = net.op("CONV_2D", [x, filter, random(3)], "Conv2DOptions", out=net.tensor(name="y"), **WINDOW)
    model = quantized(net.model(y), weights_only="int4")
    assert steps(model) == ["CONV_2D y float32"]
    assert named(model, "w").raw.tobytes() == bytes([0xD7, 0x91, 0x31, 0, 0])
    assert table(model, "w") == ("int4", 1, single(0.2), single(1e-5), 0, 0, 0)


def test_signatures_follow_the_new_outputs_in_every_subgraph():
    second = chain().graph.subgraphs[0]
    ends = (("in", second.inputs[0]),), (("out", second.outputs[0]),)
    model = chain(others=[second], signatures=(Signature("one", 0, *ends), Signature("two", 1, *ends)))
    graph = by_default(model, **FLOAT_ENDS).graph
    assert len(graph.signatures) == 2
    for signature, subgraph in zip(graph.signatures, graph.subgraphs, strict=True):
        assert signature.inputs + signature.outputs == (("in", *subgraph.inputs), ("out", *subgraph.outputs))
        assert subgraph.output_tensors[0].name == "c_Dequantize"


def test_metadata_is_renumbered_dropped_or_kept():
    def words(*numbers):
        return np.frombuffer(struct.pack(f"<{len(numbers)}I", *numbers), np.uint8)

    metadata = (
        Metadata("ONE_op_table", words(3, 0, 1, 10, 1, 2, 11, 12, 2, 1, 13)),
        Metadata("ONE_execution_plan_table", words(0)),
        Metadata("notes", words(7)),
    )
    found = by_default(chain(metadata=metadata), input_type="float32").graph.metadata
    assert {entry.name: entry.raw.view("<u4").tolist() for entry in found} == {
        "ONE_op_table": [4, 0, 1, 10, 1, 1, 10, 2, 2, 11, 12, 3, 1, 13],
        "notes": [7],
    }


def test_a_bias_that_overflows_is_saturated():
    net = Recorded()
    y = net.dense(net.source("x", 0, 1e-3), "y", -50, 50, random(4, 4) * 1e-4, np.float32([50, -50, 0, 0]))
    with pytest.warns(jaxrt.JaxrtWarning, match="overflows.*'y_b'"):
        assert named(quantized(net.model(y)), "y_b").data.tolist() == [2**31 - 1, -(2**31), 0, 0]


def test_a_crushed_input_of_a_concatenation_is_named():
    net = Recorded()
    inputs = [net.source("boxes", 0, 640), net.source("scores", 0, 1)]
    model = net.model(net.op("CONCATENATION", inputs, out=net.ranged("y", 0, 640)))
    with pytest.warns(
        jaxrt.JaxrtWarning, match=r"input: 'scores' \(0..1\) gets 0.4 steps in 'y' \(0..640\)\."
    ):
        quantized(model)
    assert table(quantized(model, dtype="int16"), "scores")[1] == single(640 / 32767)


def test_factors_that_round_away_are_named():
    net = Recorded()
    inputs = [net.source("x", -1, 1), np.float32([0.2, 0.3, 0.2, 300])]
    model = net.model(net.op("MUL", inputs, out=net.ranged("y", -1, 1)))
    with pytest.warns(jaxrt.JaxrtWarning, match="'y' has factors near 0.25 in 0.2..300"):
        quantized(model)
    quantized(model, dtype="int16")  # any warning here fails the test


def test_a_dead_tensor_is_named():
    net = Recorded()
    with pytest.warns(jaxrt.JaxrtWarning, match="'y' is always 0"):
        quantized(net.model(net.op("RELU", [net.source("x", -2, -1)], out=net.ranged("y", 0, 0))))


def test_a_tensor_without_a_range_keeps_its_operators_float():
    graph = chain().graph
    b = named(chain(), "b")
    with pytest.warns(jaxrt.JaxrtWarning, match="no recorded range.*'b'"):
        model = quantized(jaxrt.Model(graph.with_tensors({(0, b.index): replace(b, quantization=None)})))
    assert [step.split()[-1] for step in steps(model)] == ["uint8", "float32", "float32", "float32", "uint8"]


def test_what_ends_a_loop_stays_float():
    """Its counter was recorded up to 9.9, and would saturate there, short of 10."""
    condition, body, net = Recorded(), Recorded(), Recorded()
    counter, _ = (condition.source(name, 0, 9.9) for name in "ix")
    goes_on = condition.op("LESS", [counter, np.float32(10)], out=condition.tensor((), bool, "goes_on"))
    results = [
        body.op("ADD", [body.source(name, 0, 9), np.float32(1)], out=body.ranged(f"next_{name}", 1, 9.9))
        for name in "ix"
    ]
    inputs, outputs = [net.source(name, 0, 1) for name in "ix"], [net.ranged(name, 10, 11) for name in "jy"]
    net.op("WHILE", inputs, "WhileOptions", out=outputs, cond_subgraph_index=1, body_subgraph_index=2)
    model = net.model(*outputs, others=[condition.subgraph(goes_on), body.subgraph(*results)])
    with pytest.warns(jaxrt.JaxrtWarning, match="float32: WHILE, LESS, ADD$"):
        model = by_default(model)
    assert steps(model, 1) == ["LESS goes_on bool"]
    assert steps(model, 2) == [
        "ADD next_i float32",
        "QUANTIZE x_Quantize uint8",
        "ADD next_x/uint8 uint8",
        "DEQUANTIZE next_x float32",
    ]
