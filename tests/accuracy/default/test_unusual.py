"""Unusual records and models. Most have layers that plain 8 bits ruin, so that the whole search runs."""

import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest
from accuracy.default.cases import (
    UNSEEN,
    Net,
    bounded,
    decibels,
    interpreter,
    normal,
    outputs,
    slow,
    two_layers,
    uneven,
)
from optimized import finished, window

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Quantization, Signature, TensorType
from jaxrt.optimizer.passes import optimize_graph

FLOAT_ENDS = {"input_type": "float32", "output_type": "float32"}
DATA = bounded(40 + UNSEEN, 1, 4)


def quietly(model, data, **options):
    with warnings.catch_warnings(action="ignore", category=jaxrt.JaxrtWarning):
        return jaxrt.quantize(model, data, **options)


def is_scaled(model):
    return any(t.name.endswith("/scaled") for subgraph in model.graph.subgraphs for t in subgraph.tensors)


@pytest.mark.parametrize("count", [1, slow(2), slow(5)])
def test_very_few_records(count):
    case = two_layers()
    records = case.records[:count]
    model = quietly(case.model, records, target="tflite")
    assert replace(case, unseen=records).decibels(model, "tflite") > 15


@pytest.mark.slow
def test_records_that_are_not_finite_do_no_harm():
    net, data = Net(), bounded(40 + UNSEEN, 2, 4)
    data[:40:4, 0, 1], data[1:40:4, 0, 1] = np.nan, np.inf
    case = net.case([uneven(net, net.input((2, 4)))], data)
    assert case.decibels(quietly(case.model, case.records, target="tflite"), "tflite") > 25


def test_a_faulty_record_does_not_judge():
    case, data = two_layers(), DATA[:40, 0].copy()
    data[number := np.random.default_rng(0).permutation(40)[0]] *= 1000  # the first to be held aside
    with pytest.warns(jaxrt.JaxrtWarning) as heard:
        model = jaxrt.quantize(case.model, data, target="tflite")
    assert str(heard[0].message).startswith(f"record {number}: an input is over 4 times")
    assert case.decibels(model, "tflite") > 27


@pytest.mark.slow
def test_sizes_that_vary_stay_so():
    net = Net()
    graph = finished(net, uneven(net, net.input((-1, -1, 4))))
    records = [(normal(1, 2 + seed % 2, 4, seed=seed),) for seed in range(30)]
    model = jaxrt.quantize(jaxrt.Model(graph), records, target="tflite", **FLOAT_ENDS)
    assert is_scaled(model) and model.inputs[0].signature == model.outputs[0].signature == (-1, -1, 4)
    x = normal(3, 7, 4)
    found, expected = (
        interpreter(g).get_signature_runner("serve")(in0=x)["out0"] for g in (model.graph, graph)
    )
    assert decibels(found, expected) > 25


@pytest.mark.slow
def test_state_is_carried_through_the_records():
    """A recurrent cell that adds up its inputs, so that its range depends on the records before."""
    net, eye = Net(), np.eye(4, dtype=np.float32)
    state = net.tensor((1, 4), is_variable=True)
    total = net.op("RNN", [net.input((1, 4)), eye, eye * 0.9, np.zeros(4, "f4"), state], "RNNOptions")
    case = net.case([uneven(net, total)], 2 + DATA)
    model = quietly(case.model, case.records, carry_state=True, target="tflite")
    assert case.decibels(model, "tflite") > 25


@pytest.mark.slow
def test_the_signature_that_was_chosen_is_quantized():
    first, second = Net(1), two_layers().graph.subgraphs[0]
    x = first.input((1, 4))
    y = first.op("NEG", [x], out=first.tensor((1, 4)))
    signatures = (
        Signature("negate", 0, (("x", x),), (("y", y),)),
        Signature("layers", 1, (("x", second.inputs[0]),), (("y", second.outputs[0]),)),
    )
    source = jaxrt.load(
        serialize_graph(first.graph(y, others=[second], signatures=signatures)), signature="layers"
    )
    model = quietly(source, DATA, target="tflite", **FLOAT_ENDS)
    lite, unseen = interpreter(model.graph), two_layers().unseen
    found = [lite.get_signature_runner("layers")(x=x)["y"] for (x,) in unseen]
    assert is_scaled(model) and decibels(found, two_layers().expected[0]) > 25
    np.testing.assert_array_equal(lite.get_signature_runner("negate")(x=DATA[0])["y"], -DATA[0])
    jaxrt.Twin(model, source)


def branching():
    net, branches = Net(), []
    for seed in (1, 2):
        branch = Net(seed)
        y = branch.dense(branch.input((1, 4)), 4)
        branches += branch.case([y], DATA).graph.subgraphs
    y = uneven(net, net.input((1, 4)))
    calls = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    y = net.op("IF", [net.input((1,), bool), y], "IfOptions", out=net.tensor(), **calls)
    return net.case([y], DATA, np.arange(len(DATA))[:, None] % 2 == 0, others=branches)


def looping():
    net, test, body = Net(), Net(), Net()
    count, _ = test.input((1,), np.int32), test.input((1, 4))
    goes_on = test.op("LESS", [count, np.int32([3])], out=test.tensor((1,), bool))
    count = body.op("ADD", [body.input((1,), np.int32), np.int32([1])], out=body.tensor((1,), np.int32))
    grown = body.op("MUL", [body.input((1, 4)), np.float32([1.5])], out=body.tensor((1, 4)))
    results = [net.tensor((1,), np.int32), net.tensor((1, 4))]
    calls = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    net.op("WHILE", [np.int32([0]), uneven(net, net.input((1, 4)))], "WhileOptions", out=results, **calls)
    return net.case(results[1:], DATA, others=[test.subgraph(goes_on), body.subgraph(count, grown)])


def partly_quantized():
    net = Net()
    grid = {"quantization": Quantization((0.25,), (3,))}
    x = net.op("QUANTIZE", [uneven(net, net.input((1, 4)))], out=net.tensor((1, 4), np.int8, **grid))
    x = net.op("RELU", [x], out=net.tensor((1, 4), np.int8, **grid), version=2)
    return net.case([net.dense(net.op("DEQUANTIZE", [x], out=net.tensor(), version=2), 4)], DATA)


def classes():
    net = Net()
    y = uneven(net, net.input((64, 4)))
    y = net.ARG_MAX(y, np.int32(1), out=np.int32, output_type=TensorType.INT32)
    return net.case([y], bounded(40 + UNSEEN, 64, 4))


@pytest.mark.slow
@pytest.mark.parametrize("build", [branching, looping, partly_quantized, classes])
def test_the_search_works_before(build):
    case = build()
    model = quietly(case.model, case.records, target="tflite")
    (found,), (expected,) = outputs(model, case.unseen, "tflite"), case.expected
    assert np.mean(found == expected) > 0.95 if build is classes else decibels(found, expected) > 22


@pytest.mark.slow
def test_an_operator_without_a_gradient():
    @jaxrt.custom_operator("HostTwice")
    def twice(x):
        return jax.pure_callback(
            lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="sequential"
        )

    graph = two_layers().graph
    net = Net()
    net.tensors, net.operators, net.inputs = list(graph.tensors), list(graph.operators), [0]
    model = net.model(net.op("CUSTOM:HostTwice", [graph.subgraphs[0].outputs[0]], out=net.tensor((1, 4))))
    quantized = quietly(model, DATA, **FLOAT_ENDS)
    found = [quantized(*record)[0] for record in two_layers().unseen]
    assert decibels(np.array(found), 2 * two_layers().expected[0]) > 5


@pytest.mark.slow
def test_outputs_of_classes_booleans_and_zeros(capsys):
    net = Net()
    y = uneven(net, net.input((1, 4)))
    classes = net.ARG_MAX(y, np.int32(1), out=np.int32, output_type=TensorType.INT32)
    case = net.case([classes, net.GREATER(y, 0.0, out=bool), net.RELU(net.SUB(y, 100.0))], DATA)
    model = quietly(case.model, case.records, target="tflite", progress=True)
    lines = capsys.readouterr().err.splitlines()[-3:]
    assert ["top-1 agreement" in lines[0], ": agreement" in lines[1], "nothing to" in lines[2]] == [True] * 3
    for found, expected in zip(outputs(model, case.unseen, "tflite"), case.expected, strict=True):
        assert np.mean(found == expected) > 0.85


def test_an_output_behind_wide_operators_keeps_its_name():
    net = Net()
    y = net.named("y", net.RSQRT(net.ADD(net.SQUARE(net.dense(net.input((1, 4)), 4)), 1.0)))
    model = net.case([y], DATA).quantized("recorded")
    assert model.graph.operators[-1].kind == "QUANTIZE" and model.outputs[0].name == "y"
    assert len({t.name for t in model.graph.tensors}) == len(model.graph.tensors)


def test_ticos_broadcast_loads_in_litert():
    net = Net()
    y = net.op("BROADCAST_TO", [net.input((2,)), np.int32([2, 2])], out=net.tensor((2, 2)), version=1)
    assert interpreter(net.model(y).graph).get_output_details()[0]["shape"].tolist() == [2, 2]


def test_a_transposed_convolution_with_an_activation_has_version_4():
    net = Net()
    y = net.TRANSPOSE_CONV((1, 2, 2, 3), net.weights(3, 1, 1, 2), net.input((1, 2, 2, 2)), **window())
    case = net.case([net.RELU(net.ADD(y, net.weights(3)))], normal(20, 1, 2, 2, 2))
    for graph in (optimize_graph(case.graph)[0], case.quantized("recorded", target="tflite").graph):
        assert [(op.kind, op.version) for op in graph.operators] == [("TRANSPOSE_CONV", 4)]
