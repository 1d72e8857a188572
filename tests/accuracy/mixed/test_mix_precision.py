import jax
import numpy as np
import pytest
from builder import Builder
from chains import RECORDS, WIDTH, chain, dense, promoted
from quantization.nets import PLAIN, random

import jaxrt
from jaxrt.accuracy.judge import Judge
from jaxrt.accuracy.mixed.layers import find_choices
from jaxrt.accuracy.mixed.planning import Planner
from jaxrt.circle import serialize_graph
from jaxrt.ops.quantized.values import dequantize, quantize
from jaxrt.quantization.settings import Precision, Settings


@pytest.fixture(scope="module")
def model():
    return chain()


@pytest.fixture(scope="module")
def ranges(model):
    return jaxrt.calibrate(model, RECORDS)


def figures(model, integer, x):
    """The mean cosine and absolute error, by their formulas."""
    a = np.asarray(jax.vmap(model)(x[:, None])[0], float)[:, 0]
    stored = np.asarray(jax.vmap(integer)(quantize(x[:, None], integer.inputs[0]))[0])
    b = dequantize(stored, integer.outputs[0])[:, 0].astype(float)
    return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)), abs(a - b).mean()


def test_the_one_sensitive_layer_is_promoted_alone(model):
    found = jaxrt.mix_precision(model, iter(RECORDS[:, None]), cosine=0.999)
    assert promoted(found.config) == ["c"] and (found.promoted, found.layers) == (1, 5)
    written = serialize_graph(found.model.graph)
    cosine, mae = figures(model, jaxrt.load(written), RECORDS)
    assert cosine >= 0.999 and (found.cosine, found.mae) == pytest.approx((cosine, mae), rel=1e-5)
    assert written == serialize_graph(jaxrt.quantize(model, RECORDS, config=found.config, **PLAIN).graph)


@pytest.mark.slow
def test_gradients_find_the_sensitive_layer_when_evaluations_are_few():
    model = chain("abcdefghijklmnopqrst", sensitive=13)
    found = jaxrt.mix_precision(model, RECORDS, cosine=0.99, max_evaluations=10)
    assert promoted(found.config) == ["n"] and figures(model, found.model, RECORDS)[0] >= 0.99


@pytest.mark.slow
def test_a_budget_out_of_reach_says_what_can_be_reached(model, ranges):
    everything = {"layers": [{"names": list("abcde"), "dtype": "int16"}]}
    reachable = figures(model, jaxrt.quantize(model, ranges, config=everything, **PLAIN), RECORDS)[0]
    with pytest.raises(jaxrt.JaxrtError, match=r"out of reach.*int16 too") as error:
        jaxrt.mix_precision(model, ranges, validation=RECORDS, cosine=1)
    assert float(str(error.value).split("reaches ")[1].split()[0]) == pytest.approx(reachable, abs=2e-6)


def test_the_integer_model_has_the_last_word(model, ranges, monkeypatch):
    """With a simulation that shows a thousandth of the error, uint8 seems to do."""
    honest = Judge.measure

    def hopeful(judge, candidate, hook=None, *others):
        metrics = honest(judge, candidate, hook, *others)
        if hook is not None:
            cosine = 1 - (1 - metrics[0].mean("record_cosine")) / 1000
            metrics[0].mean = {"record_cosine": cosine, "mae": 0}.get
        return metrics

    monkeypatch.setattr(Judge, "measure", hopeful)
    found = jaxrt.mix_precision(model, ranges, validation=RECORDS[::2], cosine=0.999)
    assert promoted(found.config) == ["c"] and figures(model, found.model, RECORDS[::2])[0] >= 0.999


@pytest.mark.slow
def test_many_records_are_ranked_by_the_first_32(model, ranges, monkeypatch):
    measure, counts = Judge.measure, set()

    def counting(*arguments):
        metrics = measure(*arguments)
        counts.add(metrics[0].records)
        return metrics

    monkeypatch.setattr(Judge, "measure", counting)
    found = jaxrt.mix_precision(model, ranges, validation=np.tile(RECORDS, (3, 1)), cosine=0.999)
    assert promoted(found.config) == ["c"] and counts == {32, 3 * len(RECORDS)}


def test_ranges_may_be_given_as_their_file(model, ranges, tmp_path):
    ranges.save(tmp_path / "minmax.h5")
    found = jaxrt.mix_precision(model, tmp_path / "minmax.h5", validation=RECORDS, cosine=0.999)
    assert promoted(found.config) == ["c"]
    expected = jaxrt.quantize(model, ranges, config=found.config, **PLAIN)
    assert serialize_graph(found.model.graph) == serialize_graph(expected.graph)
    with pytest.raises(jaxrt.JaxrtError, match="give validation data"):
        jaxrt.mix_precision(model, str(tmp_path / "minmax.h5"), cosine=0.999)


@pytest.mark.slow
def test_layers_of_one_name_go_together():
    model = chain(["a", "", "", "d"])
    with pytest.warns(jaxrt.JaxrtWarning, match="2 layers share their names"):
        found = jaxrt.mix_precision(model, RECORDS, cosine=0.999)
    assert promoted(found.config) == [""] and (found.promoted, found.layers) == (2, 4)
    assert found.cosine >= 0.999


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:these operators")
def test_a_layer_in_a_branch_is_found():
    def branch(sensitive):
        return chain([f"p{sensitive}", f"q{sensitive}"], sensitive).graph.subgraphs[0]

    net = Builder()
    x, flag = net.input((1, WIDTH), name="x"), net.input((1,), bool, name="flag")
    out = net.tensor((1, WIDTH), name="y")
    net.op("IF", [flag, x], "IfOptions", out=out, then_subgraph_index=1, else_subgraph_index=2)
    model = net.model(out, others=(branch(1), branch(9)))
    found = jaxrt.mix_precision(model, (RECORDS, np.arange(len(RECORDS)) % 2 == 0), cosine=0.999)
    assert promoted(found.config) == ["q1"] and found.layers == 4


def test_a_name_that_the_configuration_refuses_is_left_out():
    net = Builder()
    y = dense(net, dense(net, net.input((1, WIDTH)), "a", random(WIDTH, WIDTH)), "b", random(WIDTH, WIDTH))
    model = net.model(net.op("CUSTOM:Erf", [y], out=net.tensor((1, WIDTH), name="b")))
    graph = jaxrt.embed(model, jaxrt.calibrate(model, RECORDS)).graph
    with pytest.warns(jaxrt.JaxrtWarning, match="cannot name 1 of the layers, such as 'b'"):
        choices = find_choices(graph, Planner(graph, Settings(Precision.named("uint8", "channel")), 0))
    assert [choice.name for choice in choices] == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one budget"),
        ({"cosine": 0.9, "qerror_ratio": 0.5}, "give one budget"),
        ({"cosine": 99}, "from 0 to 1"),
        ({"qerror_ratio": float("nan")}, "from 0 to 1"),
        ({"cosine": "0.9"}, "from 0 to 1"),
        ({"cosine": 0.9, "max_evaluations": 3}, "10 or more"),
        ({"cosine": 0.9, "outputs": "logits"}, "no float output 'logits'; it has 0: 'e'"),
        ({"cosine": 0.9, "outputs": [1]}, "no float output '1'"),
        ({"cosine": 0.9, "data": None}, "give validation data"),
        ({"cosine": 0.9, "data": np.full((2, WIDTH), np.nan, np.float32)}, "no finite value"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.mix_precision(model, **{"data": RECORDS} | options)
