"""Every scheme in both conventions: ONE's rules for Circle, LiteRT for TFLite, and the float results."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from quantization.measured import Net, encoder, in_litert, mobile_net
from quantization.nets import WINDOW, ints, random
from quantization.one_verifier import verify

import jaxrt
from jaxrt.graph import TensorType
from jaxrt.graph.edit.opening import close_drafts, open_drafts
from jaxrt.quantization.passes import quantize_graph
from jaxrt.quantization.schemes import filter_grid, has_kernel, precisions, with_grid
from jaxrt.quantization.settings import Precision, Settings

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")

NETS = {
    "mobile": cache(mobile_net),
    "encoder": cache(encoder),
    "selected mask": cache(partial(encoder, "SELECT_V2")),
    "filled mask": cache(partial(encoder, "fill")),
}
DECIBELS = {"w8a8": 22, "w8a16": 33, "w4a8": 10, "w16a16": 62}
CASES = [(s, t) for s in DECIBELS for t in ("circle", "tflite") if (s, t) != ("w16a16", "tflite")]
WEIGHTS = {"w8a16": [TensorType.UINT8], "w4a8": [TensorType.UINT4]}


def some(names, seed):
    rng = np.random.default_rng(seed)
    return [name for name in names if rng.random() < seed / 10]


def conversions(graph):
    """The types on both sides of each QUANTIZE between integers."""
    sides = [
        [graph.tensors[i] for i in op.inputs + op.outputs] for op in graph.operators if op.kind == "QUANTIZE"
    ]
    return [f"{x.name} {y.type}" for x, y in sides if x.type.is_integer]


@pytest.mark.parametrize("scheme", DECIBELS)
@pytest.mark.parametrize("net", NETS)
def test_circle_models_pass_ones_verifier_with_any_operators_wide(net, scheme):
    net = NETS[net]()
    for seed in range(10):
        verify(net.quantized(scheme, "circle", some(net.names, seed)), WEIGHTS.get(scheme, ()))


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a8"])
@pytest.mark.parametrize("net", NETS)
def test_tflite_models_run_in_litert_with_any_operators_wide(net, scheme):
    net = NETS[net]()
    for seed in range(10):
        graph = net.quantized(scheme, "tflite", some(net.names, seed))
        floats = [op.kind for op in graph.operators if graph.tensors[op.outputs[0]].type.is_float]
        assert floats == ["DEQUANTIZE"]
        assert net.decibels(in_litert(graph, *net.inputs)) > DECIBELS[scheme]


@pytest.mark.parametrize(
    ("net", "scheme", "target"),
    [
        pytest.param(net, *case, marks=[pytest.mark.slow] * (number % 2))  # the nets take turns
        for start, net in enumerate(["encoder", "mobile"])
        for number, case in enumerate(CASES, start)
    ],
)
def test_jaxrt_runs_every_scheme(net, scheme, target):
    net = NETS[net]()
    graph = net.quantized(scheme, target, some(net.names, 3))
    found = jaxrt.Model(graph)(*net.inputs)
    assert net.decibels(found) > DECIBELS[scheme]
    if target == "tflite":  # a step's difference in one operator spreads, but stays below the rounding noise
        assert replace(net, outputs=in_litert(graph, *net.inputs)).decibels(found) > net.decibels(found)


@pytest.mark.parametrize(("target", "narrow"), [("circle", "uint8"), ("tflite", "int8")])
def test_conversions_stand_only_between_widths_and_are_shared(target, narrow):
    net = Net()
    a = net("MUL", net.fed(random(4, 8)), 2.0, name="a")
    moved = net("RESHAPE", net("ADD", net("TANH", a, name="b"), a, name="c"), ints(8, 4))
    d = net("MUL", moved, moved, name="d")
    net = net.measured(net("SUB", net("GELU", d), d))
    assert conversions(net.quantized("w8a8", target, "bcd")) == ["a int16", f"d {narrow}"]
    graph = net.quantized("w8a8", target, "bcd", narrow_ranges={"d": (0, 2.55)})
    assert [t.quantization.scale for t in graph.tensors if t.name == "d_Quantize"] == [pytest.approx((0.01,))]


@pytest.mark.parametrize("target", ["circle", "tflite"])
def test_operators_that_only_pick_values_round_nothing(target):
    net = Net()
    x = net.fed(random(1, 4, 4, 2))
    y = net("SLICE", net("PAD", x, ints([0, 0], [1, 1], [1, 1], [0, 0])), ints(0, 0, 0, 0), ints(1, 3, 3, 2))
    y = net("MAXIMUM", net("MAX_POOL_2D", y, **WINDOW, filter_width=2, filter_height=2), 0.0)
    graph = net.measured(net("RELU", y), net("TANH", x), y).quantized("w8a8", target)
    tables = {t.name: t.quantization for t in graph.tensors if t.is_quantized and "TANH" not in t.name}
    assert len({(table.scale, table.zero_point) for table in tables.values()}) == 1


@pytest.mark.parametrize(("scheme", "target"), CASES)
def test_a_filter_on_its_grid_keeps_those_integers(scheme, target):
    net, (precision, _) = Net(), precisions(scheme, target)
    x = net.fed(random(1, 4, 4, 5))
    y = net("DEPTHWISE_CONV_2D", x, random(1, 3, 3, 5), random(5), depth_multiplier=1, **WINDOW)
    graph = net.measured(y).graph
    (draft,) = open_drafts(graph)
    (op,) = draft.operators()
    grid = filter_grid(op, precision, op.sources[1].tensor.data, 0.01)
    steps = np.random.default_rng(0).integers(grid.low + 1, grid.high, (1, 3, 3, 5))
    with_grid(op, precision, (steps - grid.zero_point) * grid.scale, grid)
    result = quantize_graph(close_drafts(graph, [draft]), Settings(precision, faithful=False))
    filter = result.tensors[result.operators[0].inputs[1]]
    assert (filter.type, filter.quantization.scale) == (precision.weights, tuple(grid.scale.ravel()))
    np.testing.assert_array_equal(filter.data, steps)


def test_an_operator_without_a_kernel_takes_the_nearest_precision():
    net = Net()
    x = net.fed(random(1, 4, 4, 2))
    y = net("TRANSPOSE_CONV", ints(1, 4, 4, 2), random(2, 3, 3, 2), x, **WINDOW)
    net = net.measured(net("ELU", y, name="elu"), net("SIN", y))
    four_bits, wide = precisions("w4a8", "tflite")
    ops = open_drafts(net.graph)[0].operators()
    assert [has_kernel(op, four_bits, "tflite") for op in ops] == [False, True, False]
    assert [has_kernel(op, wide, "tflite") for op in ops] == [True, False, False]
    with pytest.warns(jaxrt.JaxrtWarning, match="read and write float32: SIN$"):
        graph = net.quantized("w4a8", "tflite", ["elu"])
    assert {t.type for t in graph.tensors if t.is_quantized} == {TensorType.INT8}
    assert net.decibels(in_litert(graph, *net.inputs)) > 20


def test_litert_has_no_scheme_with_int16_weights():
    with pytest.raises(jaxrt.UnsupportedError, match="Use w8a16"):
        precisions("w16a16", "tflite")


@pytest.mark.parametrize(("scheme", "target"), CASES)
def test_only_what_litert_runs_is_saved_as_tflite(scheme, target, tmp_path):
    net = NETS["mobile"]()
    model = jaxrt.Model(net.quantized(scheme, target))
    if target == "tflite":
        model.save(tmp_path / "q.tflite")
        assert (
            net.decibels(in_litert(jaxrt.load(tmp_path / "q.tflite").graph, *net.inputs)) > DECIBELS[scheme]
        )
    else:
        with pytest.raises(jaxrt.UnsupportedError, match=r"no kernel for CONV_2D .*to a \.tflite output"):
            model.save(tmp_path / "q.tflite")
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("scheme", "kind"), [("w8a8", "NEG"), ("w16a16", "HARD_SWISH"), ("w8a8", "SIN")])
def test_an_operator_that_litert_lacks_is_not_saved_as_tflite(scheme, kind, tmp_path):
    net = Net()
    net = net.measured(net(kind, net.fed(random(4))))
    graph = net.quantized(scheme, "circle")
    with pytest.raises(RuntimeError):
        in_litert(graph, *net.inputs)
    with pytest.raises(jaxrt.UnsupportedError, match=f"no kernel for {kind} on "):
        jaxrt.Model(graph).save(tmp_path / "q.tflite")


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_the_rest_of_a_partly_quantized_model_joins_it_in_integers(scheme):
    net = NETS["mobile"]()
    part = net.quantized(
        "w8a8", "tflite", layers=dict.fromkeys(net.names[3:8], Precision(TensorType.FLOAT32))
    )
    tables = {t.name: t.quantization for t in net.graph.tensors}
    floats = [t for t in part.tensors if t.type.is_float and t.raw is None]
    ranged = {
        (0, t.index): replace(t, quantization=tables[t.name.removesuffix("_Dequantize")]) for t in floats
    }
    graph = replace(net, graph=part.with_tensors(ranged)).quantized(scheme, "tflite")
    assert [op.kind for op in graph.operators].count("DEQUANTIZE") == 1
    assert net.decibels(in_litert(graph, *net.inputs)) > DECIBELS["w8a8"]
