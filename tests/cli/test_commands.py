import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits"
MODEL, IMAGES = EXAMPLE / "model.circle", EXAMPLE / "images.npy"


def run(*words):
    return main([str(word) for word in words])


@pytest.fixture(scope="module")
def logits():
    graph = jaxrt.load(MODEL).graph
    return np.concatenate([litert(graph, image[None])[0] for image in np.load(IMAGES)[:40]])


def test_run_writes_litert_s_outputs(tmp_path, capsys, logits):
    assert (
        run("run", MODEL, "--data", IMAGES, "--limit", 40, "--batch-size", 16, "-o", tmp_path / "o.h5") == 0
    )
    with h5py.File(tmp_path / "o.h5") as file:
        found = np.concatenate([file[f"value/{record}/0"] for record in range(len(file["value"]))])
    np.testing.assert_allclose(found, logits, atol=1e-4)
    assert np.mean(found.argmax(1) == np.load(EXAMPLE / "labels.npy")[:40]) > 0.9
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.startswith("40 records on ") and "records/s" in printed.err


def test_calibrate_writes_ranges_and_a_recorded_model(tmp_path, logits):
    outputs = "-o", tmp_path / "r.h5", "--output-model", tmp_path / "r.circle"
    assert run("calibrate", MODEL, "--data", IMAGES, "--limit", 40, *outputs) == 0
    with h5py.File(tmp_path / "r.h5") as file:
        pairs = np.array([file[f"value/run_{record}/model_0/subg_0/op_4"] for record in range(40)])
    np.testing.assert_allclose(pairs, np.stack([logits.min(1), logits.max(1)], 1), atol=1e-4)
    table = jaxrt.load(tmp_path / "r.circle").outputs[0].quantization
    expected = np.percentile(logits.min(1), 1), np.percentile(logits.max(1), 99)
    np.testing.assert_allclose(table.min + table.max, expected, atol=1e-4)


def test_record_minmax_speaks_like_one_s(tmp_path, capsys):
    paths = "--input_model", MODEL, "--output_model", tmp_path / "r.circle"
    assert run("record-minmax", *paths, "--mode", "moving_average") == 0
    lines = [f"Recording {record}'th data" for record in range(3)]
    assert capsys.readouterr().out.splitlines() == [*lines, "Recording finished. Number of recorded data: 3"]
    table = jaxrt.load(tmp_path / "r.circle").inputs[0].quantization
    assert -5 <= table.min[0] < -4 and 4 < table.max[0] < 5
    assert run("record-minmax", *paths, "--mode", "mean") == 255
    assert capsys.readouterr().err.startswith("ERROR: Unsupported mode")


def test_info_describes_a_model_that_cannot_run(tmp_path, capsys):
    b = Builder()
    b.model(b.op("CUSTOM:Mine", [b.input((-1, 3), name="red\x1b[31m")])).save(tmp_path / "m.circle")
    assert run("info", tmp_path / "m.circle") == 0
    text = capsys.readouterr().out
    assert r"'red\x1b[31m' float32[-1, 3]" in text and "unsupported  CUSTOM:Mine" in text
    assert run("info", tmp_path / "m.circle", "--json") == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == [
        {"name": "red\x1b[31m", "type": "float32", "shape": [-1, 3]}
    ]


def test_failures_have_one_message_and_leave_no_file(tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.zeros((2, 8, 9, 1), np.float32))
    for words, status, message in [
        ([MODEL, "--data", tmp_path / "x.npy", "-o", tmp_path / "r.h5"], 1, "'image'"),
        ([IMAGES, "--data", MODEL, "-o", tmp_path / "r.h5"], 1, "swapped"),
        ([MODEL, "--data", tmp_path / "r.h5", "-o", tmp_path / "r.h5"], 1, "cannot write"),
        ([MODEL, "--data", IMAGES, "-o", tmp_path / "no" / "r.h5"], 1, "folder does not exist"),
        ([MODEL, "--data", IMAGES], 2, "--output"),
    ]:
        assert run("calibrate", *words) == status
        assert message in capsys.readouterr().err
        assert [path.name for path in tmp_path.iterdir()] == ["x.npy"]


@pytest.mark.slow
def test_the_compile_cache_is_private_and_survives_damage(tmp_path):
    def calibrate(*flags):
        words = ["calibrate", MODEL, "--data", IMAGES, "--limit", "2", "-o", tmp_path / "r.h5", *flags]
        settings = os.environ | {"JAXRT_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-m", "jaxrt.cli.main", *words], env=settings, check=True, capture_output=True
        )
        assert len(done.stderr.splitlines()) == 1
        return jaxrt.Ranges.load(tmp_path / "r.h5").maxima.tolist()

    expected = calibrate("--no-compile-cache")
    assert not (tmp_path / "cache").exists()
    assert calibrate() == expected
    (folder,) = (tmp_path / "cache").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    entries = list(folder.iterdir())
    assert entries
    assert calibrate() == expected
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:50])
    assert calibrate() == expected
    assert all(entry.stat().st_size > 50 for entry in entries)
