from pathlib import Path

import numpy as np
import pytest
from builder import Builder

from jaxrt.cli.main import main

WORDS = ["circle-interpreter", "m.circle", "m.input", "m.output"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    x, mask = b.input((2,), np.int64), b.input((3,), bool)
    total = b.op("ADD", [x, x], "AddOptions")
    b.model(total, b.op("WHERE", [mask], out=b.tensor((1, 1), np.int64))).save("m.circle")
    np.int64([2**40, -1]).tofile("m.input0")
    Path("m.input1").write_bytes(b"\xff\x00\x01")


def test_raw_files_in_and_out_at_their_run_time_size(capsys):
    assert main(WORDS) == 0
    assert capsys.readouterr() == ("", "")
    assert np.fromfile("m.output0", np.int64).tolist() == [2**41, -2]
    assert np.fromfile("m.output1", np.int64).tolist() == [0, 2]


def test_failures_have_ones_statuses_and_words(capsys):
    Path("m.input1").write_bytes(bytes(4))
    assert main(WORDS) == 255
    assert 'ERROR: Input tensor size mismatches with "m.input1". It has 4 bytes' in capsys.readouterr().err
    Path("m.input1").unlink()
    assert main(WORDS) == 255
    assert 'ERROR: Cannot open file "m.input1".' in capsys.readouterr().err
    Path("m.circle").unlink()
    assert main(WORDS) == 1
    assert "ERROR: Failed to load 'm.circle'" in capsys.readouterr().err
    assert main(WORDS[:-1]) == 1
    assert not list(Path().glob("m.output*"))
