"""The line for each output, and the refusal of a model that has collapsed."""

import re
from pathlib import Path

import numpy as np
import pytest
from accuracy.default.cases import UNSEEN, Net, dense, in_litert, normal

import jaxrt
from jaxrt.accuracy.verdict import Verdict
from jaxrt.analysis.metrics import OutputMetrics, errors_of
from jaxrt.cli.main import main

LOGITS = normal(32, 10)
CLASSES = LOGITS.argmax(axis=1, keepdims=True)
FAINT = np.full((32, 5000), 1e-5)
SPARSE = np.where(np.arange(5000) == 7, 0.9, FAINT)


def score(kind, expected, found):
    net = Net()
    y = net.op(kind, [net.input((1,))], out=net.tensor((1, expected.shape[1]), expected.dtype, "y"))
    metrics = OutputMetrics("y")
    metrics.add(errors_of(expected, found))
    return Verdict.of(net.graph(y), 0, [metrics]).scores[0]


CASES = {
    "close logits": ("FULLY_CONNECTED", LOGITS, LOGITS * 1.001, "good"),
    "other logits": ("FULLY_CONNECTED", LOGITS, LOGITS[::-1], "collapsed"),
    "zeros for logits": ("FULLY_CONNECTED", LOGITS, 0 * LOGITS, "collapsed"),
    "a lost order behind an offset": ("FULLY_CONNECTED", LOGITS + 5, LOGITS[::-1] + 5, "collapsed"),
    "near ties": ("SOFTMAX", 0.1 + LOGITS / 1000, 0.1 + LOGITS[::-1] / 1000, "usable"),
    "a regression": ("FULLY_CONNECTED", LOGITS[:, :1], LOGITS[:, :1] + LOGITS[:, 1:2] / 10, "usable"),
    "one value near zero": ("FULLY_CONNECTED", np.array([[0.001]]), np.array([[0.0]]), "usable"),
    "all zero": ("RELU", 0 * LOGITS, 0 * LOGITS, "good"),
    "noise on all zero": ("RELU", 0 * LOGITS, LOGITS / 1000, "usable"),
    "scores that are all but zero": ("LOGISTIC", FAINT, 0 * FAINT, "usable"),
    "lost detections": ("LOGISTIC", SPARSE, 0 * SPARSE, "collapsed"),
    "the same classes": ("ARG_MAX", CLASSES, CLASSES, "good"),
    "other classes": ("ARG_MAX", CLASSES, (CLASSES + 1) % 10, "collapsed"),
    "another class in two records": ("ARG_MAX", CLASSES[:2], CLASSES[:2] + 1, "usable"),
    "another map of classes": ("ARG_MAX", CLASSES.T, CLASSES.T + 1, "collapsed"),
    "another order of indices": ("TOPK_V2", LOGITS.argsort(), LOGITS.argsort()[::-1], "usable"),
    "a few other booleans": ("GREATER", LOGITS > 0, LOGITS > 0.1, "usable"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict(name):
    *given, expected = CASES[name]
    found = score(*given)
    assert (found.is_good, found.has_collapsed) == (expected == "good", expected == "collapsed")


def test_whole_numbers_have_their_share_of_equal_values():
    assert (
        str(score("ARG_MAX", CLASSES, CLASSES + (np.arange(32) < 8)[:, None]))
        == "output 'y': top-1 agreement 75.0%"
    )
    assert str(score("LESS", np.eye(4, dtype=bool), np.zeros((4, 4), bool))) == "output 'y': agreement 75.0%"


def command(case, options=""):
    case.model.save("model.circle")
    np.save("data.npy", np.concatenate([x for (x,) in case.records]))
    return main(f"quantize model.circle --data data.npy -o out.tflite {options}".split())


def test_the_line_has_the_cosine_and_the_agreement(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    case = dense(4)  # too few to hold one aside, so we know which are judged
    assert command(case) == 0
    (a,), (b,) = (in_litert(graph, case.records) for graph in (case.graph, jaxrt.load("out.tflite").graph))
    line = r"output 'y': cosine (\S+), top-1 agreement (\S+)%, on 4 calibration records\n"
    cosine, agreement = map(float, re.fullmatch(line, capsys.readouterr().out).groups())
    assert cosine == pytest.approx((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b), abs=2e-5)
    assert agreement == 100 * np.mean(a.argmax(-1) == b.argmax(-1))


@pytest.mark.slow
def test_a_collapsed_model_is_written_only_by_force(tmp_path, monkeypatch, capsys):
    """The signal rides on an offset that the last layer takes away."""
    monkeypatch.chdir(tmp_path)
    net, eye = Net(), np.eye(4, dtype=np.float32)
    y = net.named("lifted", net.FULLY_CONNECTED(net.input((1, 4)), eye, np.full(4, 3000, np.float32)))
    y = net.named("y", net.FULLY_CONNECTED(y, eye - np.roll(eye, 1, 0), None))
    case = net.case([y], normal(40 + UNSEEN, 1, 4))
    assert command(case, "--method percentile") == 1
    printed = capsys.readouterr()
    assert not printed.out and not Path("out.tflite").exists()
    assert re.search(
        r"collapsed.*8 calibration records.*at fault are '.*--scheme w8a16.*--force", printed.err
    )
    assert command(case, "--effort none --force") == 0
    assert float(re.search(r"cosine ([-\d.]+)", capsys.readouterr().out)[1]) < 0.8
    assert Path("out.tflite").exists()
