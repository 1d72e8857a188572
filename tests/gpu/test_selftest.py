"""`jaxrt selftest`, with the CPU as its device."""

import json

import numpy as np
import pytest

from jaxrt.cli.main import main
from jaxrt.pipelines import selftest


@pytest.fixture(autouse=True)
def same_settings(monkeypatch):
    monkeypatch.setattr("jaxrt.cli.commands.selftest.prepare_jax", lambda **_: None)


@pytest.mark.slow
def test_every_check_passes(capsys):
    assert main(["selftest", "--device", "cpu", "--quick"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report["faults"].values()) == [None] * 8
    assert report["records_a_second"]["jaxrt"] > 0


def test_a_last_bit_that_differs_fails_the_command(capsys, monkeypatch):
    outputs = selftest._outputs
    monkeypatch.setattr(selftest, "_outputs", lambda *a, **k: np.nextafter(outputs(*a, **k), np.float32(0)))
    for other in ("_floats", "_integers", "_unusual_values", "_resuming", "_speed"):
        monkeypatch.setattr(selftest, other, lambda *_: None)
    assert main(["selftest", "--device", "cpu", "--quick"]) == 1
    printed = capsys.readouterr()
    assert "Mismatched" in json.loads(printed.out)["faults"]["division and root"]
    assert "these checks failed on cpu: division and root" in printed.err
