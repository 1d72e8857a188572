"""Models from PyTorch. Those tests that need torch and TICO are slow, and skip without them."""

import copy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from compared import RECORDS, classifier
from model_files import zipped

import jaxrt
from jaxrt.circle import pytorch, serialize_graph
from jaxrt.cli.main import main
from jaxrt.runtime import model as model_module

PT2 = zipped({"m/models/model.json": "{}", "m/archive_format": "pt2"})


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    pytest.importorskip("tico")
    return pytest.importorskip("torch")


def test_what_tico_returns_loads():
    converted = SimpleNamespace(circle_binary=serialize_graph(classifier().graph))
    assert [tensor.name for tensor in jaxrt.load(converted).outputs] == ["logits"]


def test_the_extra_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setattr(pytorch, "find_spec", lambda name: None)
    Path("m.pt2").write_bytes(PT2)
    for convert in (lambda: jaxrt.from_torch(object(), RECORDS), lambda: jaxrt.load("m.pt2")):
        with pytest.raises(jaxrt.UnsupportedError, match=r"needs torch and tico: .*jaxrt\[torch\]"):
            convert()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.circle", PT2),
        ("m.pt2.zip", PT2),
        (None, PT2),
        ("m.pt2", zipped({"m/data.pkl": ""})),
        ("m.pt2", zipped({"m/models/model.json": "{}", "m/data/aotinductor/m/a.so": ""})),
        ("m.pt2", b"\x80\x04\x95"),
        ("m.pt2", zipped({"metadata/MANIFEST": '{"models": ["m.pt2"]}', "m.pt2": PT2})),
    ],
    ids=["circle", "zip", "bytes", "checkpoint", "compiled", "pickle", "in a package"],
)
def test_torch_gets_only_a_file_that_is_named_and_built_as_a_pt2(name, content, monkeypatch):
    monkeypatch.setattr(model_module, "convert_pt2", lambda path: pytest.fail("it went to torch"))
    if name:
        Path(name).write_bytes(content)
    with pytest.raises(jaxrt.ModelError, match="it is a"):
        jaxrt.load(name or content)


def test_every_command_takes_a_pt2_but_no_stand_in(monkeypatch, capsys):
    def convert(path):
        raise jaxrt.ModelError("it went to torch")

    monkeypatch.setattr(model_module, "convert_pt2", convert)
    Path("m.pt2").write_bytes(PT2)
    np.save("x.npy", RECORDS)
    to_file = [f"{name} m.pt2 --data x.npy -o out" for name in ("run", "calibrate", "optimize", "quantize")]
    for line in (
        *to_file,
        "info m.pt2",
        "embed m.pt2 x.npy -o out",
        "mix m.pt2 --data x.npy --cosine 0.9 -o out",
        "compare m.pt2 m.pt2 --data x.npy",
        "evaluate m.pt2 --data x.npy",
        "convert m.pt2 out.tflite",
    ):
        assert main(line.split()) == 1 and "'m.pt2': it went to torch" in capsys.readouterr().err, line
    for line in (
        "circle-interpreter m.pt2 in out",
        "circle-eval-diff --first_model m.pt2 --second_model m.pt2",
        "record-minmax --input_model m.pt2 --output_model out",
        "circle2circle m.pt2 out",
    ):
        assert main(line.split()) and "jaxrt convert NAME.pt2" in capsys.readouterr().err, line


def test_a_conversion_that_differs_is_refused(monkeypatch):
    def convert(*expected):
        conversion = pytorch.Conversion(classifier().graph, [RECORDS[:1]], expected)
        monkeypatch.setattr(model_module, "convert_module", lambda *_: conversion)
        return jaxrt.from_torch(None, None)

    logits = np.array(classifier()(RECORDS[:1])[0])
    assert convert(logits * 1.0001).graph is classifier().graph
    for factor in (1.01, np.nan):
        with pytest.raises(jaxrt.ModelError, match="of the 8 values of output 'logits' differ"):
            convert(logits * factor)
    with pytest.raises(jaxrt.ModelError, match=r"shapes \[\[1, 8\]\], and PyTorch \[\[8\]\]"):
        convert(logits[0])


@pytest.mark.slow
def test_a_module_in_training_converts_as_in_evaluation_and_stays_as_it_was(torch):
    nn, (example, x) = torch.nn, np.random.default_rng(0).normal(size=(2, 2, 3))
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    before = copy.deepcopy(net)
    model = jaxrt.from_torch(net, example)
    assert all(part.training for part in net.modules())
    torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)
    expected = before.eval()(torch.tensor(x).float()).detach()
    np.testing.assert_allclose(model(x)[0], expected, atol=1e-6)

    for name, module in (("eval.pt2", before), ("train.pt2", net)):
        torch.export.save(torch.export.export(module, (torch.ones(2, 3),)), name)
    assert main(["convert", "eval.pt2", "m.circle"]) == 0
    np.testing.assert_allclose(jaxrt.load("m.circle")(x)[0], expected, atol=1e-6)
    with pytest.raises(jaxrt.UnsupportedError, match=r"'train.pt2': TICO cannot .*dropout.*module.eval"):
        jaxrt.load("train.pt2")


@pytest.mark.slow
def test_keyword_inputs_and_state(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, a, b, times, counts=False):
            return {"y": a - times * b + (self.calls.add_(1) if counts else 0)}

    same = torch.ones(3)
    model = jaxrt.from_torch(Net(), {"times": 3, "b": same, "a": same})
    np.testing.assert_array_equal(model(a=[1, 2, 3], b=[1, 0, 0])[0], [-2, 2, 3])
    with pytest.raises(jaxrt.UnsupportedError, match="called again"):
        jaxrt.from_torch(Net(), (same, same, 3, True))
