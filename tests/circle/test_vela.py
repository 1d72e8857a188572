"""The form that Arm's Vela gives a model: one custom operator, which reads memory that nothing writes."""

import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.cli.main import main
from jaxrt.graph import Quantization


def compiled(kind="CUSTOM:ethos-u"):
    net, table = Builder(), Quantization((0.5,), (1,))
    commands = net.constant(np.arange(32, dtype=np.uint8), name="commands")
    weights = net.constant(np.ones(16, np.uint8), name="weights")
    scratch = net.tensor((64,), np.uint8, "scratch")
    x, y = (
        net.input((1, 4), np.int8, "x", quantization=table),
        net.tensor((1, 2), np.int8, "y", quantization=table),
    )
    net.op(kind, [commands, weights, scratch, scratch, x], out=y, custom_options=bytes([1, 4, 1]))
    return serialize_graph(net.graph(y), tflite=True)


def test_it_is_described_and_saved_but_not_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(compiled())
    np.save("x.npy", np.zeros((2, 4), np.int8))
    assert main(["info", "m.tflite"]) == 0
    assert "CUSTOM:ethos-u" in capsys.readouterr().out
    jaxrt.load("m.tflite").save("again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == compiled()
    with pytest.raises(jaxrt.UnsupportedError, match="ethos-u"):
        jaxrt.load("m.tflite")(np.zeros((1, 4), np.int8))
    for command in ("run", "calibrate"):
        assert main([command, "m.tflite", "--data", "x.npy", "-o", "out.h5"]) == 1
        assert "ethos-u" in capsys.readouterr().err


def test_no_other_operator_may_read_what_nothing_writes():
    with pytest.raises(jaxrt.ModelError, match="'scratch' before it is defined"):
        jaxrt.load(compiled("CUSTOM:Erf"))
