"""What `quantize` promises of its result, under each of its options."""

import re

import numpy as np
import pytest
from accuracy.default.cases import TARGETS, dense, mobile, quantized_mobile, slow, two_layers

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import TensorType

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
LEAST_DECIBELS = {"w8a8": 32, "w8a16": 38, "w4a8": 23}
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def bits(tensor):
    return int(re.search(r"\d+", str(tensor.type))[0])


def layers(model):
    """Each layer's input, filter and output."""
    tensors = model.graph.tensors
    found = [op for op in model.graph.operators if op.kind in LAYERS]
    return [[tensors[i] for i in (*op.inputs[:2], op.outputs[0])] for op in found]


def assert_is_scheme(model, scheme):
    assert not any(t.type.is_float for t in model.graph.tensors)
    work = [(f"w{bits(w)}a{bits(x)}", y.size // y.shape[-1] * w.size) for x, w, y in layers(model)]
    assert sum(n for name, n in work if name == scheme) >= 0.9 * sum(n for _, n in work)


@pytest.mark.parametrize(
    ("scheme", "target", "source"),
    [
        *((scheme, target, "recorded") for scheme in LEAST_DECIBELS for target in TARGETS),
        *(slow(scheme, "circle", "records") for scheme in LEAST_DECIBELS),
        slow("w8a16", "tflite", "records"),
    ],
)
def test_the_model_is_of_the_scheme(scheme, target, source):
    case = two_layers() if source == "records" else mobile()
    model = case.quantized(source, scheme=scheme, target=target)
    assert_is_scheme(model, scheme)
    assert case.decibels(model, target) > LEAST_DECIBELS[scheme] - 8 * (source == "recorded")


@pytest.mark.slow
def test_records_gain_over_ranges():
    plain = mobile().quantized("recorded", target="tflite")
    assert_is_scheme(quantized_mobile(), "w8a8")
    assert mobile().decibels(quantized_mobile(), "tflite") > mobile().decibels(plain, "tflite") + 5


@pytest.mark.slow
def test_the_same_seed_gives_the_same_file_from_an_iterator_too():
    case = two_layers()
    first, second = (jaxrt.quantize(case.model, data, seed=3) for data in (case.records, iter(case.records)))
    assert serialize_graph(first.graph) == serialize_graph(second.graph)


@pytest.mark.slow
def test_effort_best_learns_the_rounding(capsys):
    case = dense()
    model = case.quantized(scheme="w4a8", effort="best", tune_steps=50, target="tflite", progress=True)
    assert "with learned rounding: error" in capsys.readouterr().err
    assert_is_scheme(model, "w4a8")
    assert case.decibels(model, "tflite") > 18
    np.testing.assert_array_equal(
        layers(jaxrt.Twin(model, case.model).to_model())[0][1].data, layers(model)[0][1].data
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("given", "returned"), [("float32", "int16"), ("int16", "float32"), ("uint8", "uint8")]
)
def test_the_ends_have_the_types_asked_for(given, returned, target):
    model = dense().quantized("recorded", input_type=given, output_type=returned, target=target)
    assert [str(t.type) for t in (*model.inputs, *model.outputs)] == [given, returned]
    assert bits(layers(model)[0][0]) == 8
    assert dense().decibels(model, target) > 28


@pytest.mark.parametrize("source", ["recorded", slow("records")])
def test_granularity_layer_gives_each_filter_one_scale(source):
    case = two_layers() if source == "records" else dense()
    model = case.quantized(source, granularity="layer", target="tflite")
    assert {len(w.quantization.scale) for x, w, _ in layers(model) if bits(x) == 8} == {1}
    assert case.decibels(model, "tflite") > 25


def test_sixteen_bits_by_layer_are_refused():
    with pytest.raises(jaxrt.JaxrtError, match="For int16, use granularity channel"):
        dense().quantized("recorded", scheme="w8a16", granularity="layer")


def test_int8_is_int8_for_any_target():
    assert dense().quantized("recorded", dtype="int8", target="circle").inputs[0].type is TensorType.INT8


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_method_chooses_the_ranges(dtype):
    x = np.array([x for (x,) in dense().records])
    model = dense().quantized("ranges", dtype=dtype, min_percentile=50, max_percentile=50)
    low, high = np.median(x.min(axis=(1, 2))), np.median(x.max(axis=(1, 2)))
    step = (high - low) / 255 if dtype == "int8" else max(high, -low) / 32767
    np.testing.assert_allclose(model.inputs[0].quantization.scale, step, rtol=1e-5)


def test_fake_is_the_integer_model_in_float():
    fake, real = (mobile().quantized("recorded", target="tflite", fake=fake) for fake in (True, False))
    assert all(t.type.is_float for t in (*fake.inputs, *fake.outputs, *(w for _, w, _ in layers(fake))))
    assert mobile().decibels(fake, "tflite") == pytest.approx(mobile().decibels(real, "tflite"), abs=1)


def layer_types(model):
    return [str(x.type) for x, _, _ in layers(model)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize(
    ("name", "position"),
    [("stem", 0), ("expand", 1), ("norm", 1), ("relu", 1), ("depthwise", 2), ("logits", 4)],
)
def test_a_configuration_names_layers_as_the_float_model_does(name, position, dtype, target):
    config = {"layers": [{"name": name, "dtype": dtype}]}
    expected = ["int8" if target == "tflite" else "uint8"] * 5
    expected[position] = dtype
    assert layer_types(mobile().quantized("recorded", config=config, target=target)) == expected


@pytest.mark.slow
def test_a_configuration_holds_through_the_search():
    asked = {"stem": "float32", "norm": "int8", "swish": "int8", "project": "int16"}
    config = {"layers": [{"name": name, "dtype": dtype} for name, dtype in asked.items()]}
    model = mobile().quantized(config=config, target="tflite")
    assert layer_types(model)[:2] + layer_types(model)[3:4] == ["float32", "int8", "int16"]
    assert any("/scaled" in t.name for t in model.graph.tensors)
    assert mobile().decibels(model, "tflite") > 27
