"""`jaxrt optimize` and `jaxrt.optimize`: what they print and write, and their check of the result."""

from pathlib import Path

import numpy as np
import pytest
from builder import litert
from click.testing import CliRunner
from optimized import NCHW, NHWC, Net, finished, kinds

import jaxrt
from jaxrt.circle import read_graph, write_graph
from jaxrt.cli.main import jaxrt as command
from jaxrt.graph import Signature
from jaxrt.optimizer.layers import Layer
from jaxrt.optimizer.passes import FAMILIES, RULES


def classifier():
    net = Net()
    features = net.TRANSPOSE(net.conv(net.TRANSPOSE(net.input((-1, 3, 4, 5)), NHWC), 3), NCHW)
    return finished(net, net.RELU(net.MUL(features, net.weights(4, 1, 1))))


def run(tmp_path, graph, *words, output="out.circle"):
    write_graph(graph, tmp_path / "in.circle")
    arguments = ["optimize", tmp_path / "in.circle", "-o", tmp_path / output, *words]
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_command_says_what_it_did_and_checks_on_data(tmp_path):
    graph, images = classifier(), Net().weights(3, 3, 4, 5)
    np.save(tmp_path / "images.npy", images)
    printed = run(tmp_path, graph, "--data", tmp_path / "images.npy", "--nhwc-inputs", "--nhwc-outputs")
    assert printed.startswith("5 operators became 1\n") and "     1 fold_mul_into_layer\n" in printed
    assert "checked against the original on 3 records" in printed
    (found,) = litert(read_graph(tmp_path / "out.circle"), images.transpose(NHWC).copy())
    np.testing.assert_allclose(found, litert(graph, images)[0].transpose(NHWC), atol=1e-5)


def test_the_outputs_name_chooses_the_target(tmp_path):
    net = Net()
    norm = net.op("RMS_NORM", [net.input((1, 2, 4)), np.float32([1, 2, 3, 4])], "RmsNormOptions", epsilon=0.5)
    assert run(tmp_path, net.graph(norm)) == "nothing to simplify in 1 operators\n"
    run(tmp_path, net.graph(norm), output="out.tflite")
    x = net.weights(1, 2, 4)
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * [1, 2, 3, 4]
    np.testing.assert_allclose(litert(read_graph(tmp_path / "out.tflite"), x)[0], expected, atol=1e-5)


def test_a_wrong_result_is_not_written(tmp_path, monkeypatch):
    scale = Layer.scale
    monkeypatch.setattr(Layer, "scale", lambda self, factor: scale(self, factor * 1.001))
    with pytest.raises(jaxrt.JaxrtError, match=r"on record 0, output 't\d+' differs by 0.001 of its size"):
        run(tmp_path, classifier())
    assert not (tmp_path / "out.circle").exists()
    assert "not checked" in run(tmp_path, classifier(), "--no-check")
    assert "checked against" in run(tmp_path, classifier(), "--skip", "weights")


@pytest.mark.parametrize("rows", [1, 3])
def test_seeded_integers_are_valid_indices(rows, capsys):
    net = Net()
    embedded = net.GATHER(net.weights(rows, 4), net.input((1, 9), np.int64))
    result = jaxrt.optimize(net.model(net.DIV(embedded, 4.0)))
    assert kinds(result.graph) == "GATHER MUL" and "on 2 records" in capsys.readouterr().err


def test_a_model_that_takes_no_seeded_input_asks_for_data():
    net = Net()
    places = net.ADD(net.input((2,), np.int32), np.int32(-100), out=np.int32)
    model = net.model(net.DIV(net.GATHER(net.weights(3), places), 4.0))
    with pytest.raises(jaxrt.UnsupportedError, match="--data"):
        jaxrt.optimize(model)
    assert kinds(jaxrt.optimize(model, [np.int32([100, 102])], quiet=True).graph) == "ADD GATHER MUL"


def test_branches_and_every_signature_are_optimized_and_checked(capsys):
    def branch(factor):
        net = Net()
        return finished(net, net.MUL(net.dense(net.input((2, 3)), 3), factor))

    net, first, second = Net(), branch(2.0), branch(-3.0)
    flag, x = net.input((1,), np.bool_), net.input((2, 3))
    y = net.op(
        "IF", [flag, x], "IfOptions", out=net.tensor((2, 4)), then_subgraph_index=1, else_subgraph_index=2
    )
    other = Signature("other", 2, first.signatures[0].inputs, first.signatures[0].outputs)
    model = net.model(y, others=first.subgraphs + second.subgraphs, signatures=(other,))
    result, values = jaxrt.optimize(model).graph, net.weights(2, 3)
    assert [len(subgraph.operators) for subgraph in result.subgraphs] == [1, 1, 1]
    assert "on 4 records" in capsys.readouterr().err
    for taken, graph in ((True, first), (False, second)):
        np.testing.assert_allclose(
            litert(result, np.array([taken]), values)[0], litert(graph, values)[0], atol=1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "onnx"}, "expected circle or tflite"),
        ({"skip": ["fusion"]}, "no rule 'fusion'"),
        ({"data": np.zeros((1, 3, 4, 5), "f4"), "check": False}, "serves only the check"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.optimize(jaxrt.Model(classifier()), **options)


def test_the_docs_list_every_rule():
    page = (Path(__file__).parents[2] / "docs/optimize.md").read_text(encoding="utf-8")
    assert not [name for name in [*FAMILIES, *RULES] if f"`{name}`" not in page]
