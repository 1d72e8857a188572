"""Ordinary slips get a message, and never a result that passes over what was asked for."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxrt
from jaxrt.cli.main import main
from jaxrt.data.labels import read_labels

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    model = shutil.copy(EXAMPLE / "model.circle", folder / "m.circle")
    np.save(folder / "x.npy", np.load(EXAMPLE / "images.npy")[:4])
    (folder / "list.txt").write_text("x.npy\n")
    ranges = jaxrt.calibrate(model, folder / "x.npy")
    replace(ranges, total_records=4).save(folder / "all.h5")
    replace(ranges, total_records=8).save(folder / "shard.h5")
    jaxrt.embed(model, ranges).save(folder / "recorded.circle")
    return folder


@pytest.fixture(autouse=True)
def inside(prepared, monkeypatch):
    monkeypatch.chdir(prepared)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run m.circle --data x.npy -o out.npy", 2, "this writes HDF5"),
        ("calibrate m.circle --data x.npy -o out.circle", 2, "this writes HDF5"),
        ("embed m.circle all.h5 -o out.h5", 2, "this writes a model"),
        ("embed m.circle all.h5 -o out --moving-avg-batch 3", 2, "is for the method moving_average"),
        ("embed m.circle all.h5 -o out --method mse --min-percentile 5", 2, "but the method is mse"),
        ("quantize recorded.circle -o out --method mse", 1, "from data or saved ranges"),
        ("quantize m.circle --ranges all.h5 --limit 2 -o out", 1, "only to calibration data"),
        ("quantize recorded.circle --dtype uint8 --effort none -o out.tflite", 1, "LiteRT has no kernel for"),
        ("embed m.circle shard.h5 -o out", 1, "only 4 of the data set's 8 records"),
        ("quantize m.circle --ranges shard.h5 -o out", 1, "only 4 of the data set's 8 records"),
        ("embed m.circle all.h5 -o out --max-percentile 0.99", 2, "percentiles run to 100: use 99"),
        ("embed m.circle all.h5 -o out --min-percentile 99 --max-percentile 2", 2, "swapped"),
        ("run m.circle --data x.npy --seed 3 -o out", 1, "--seed does not apply"),
        ("run m.circle --data recorded.circle -o out", 1, "it is a Circle model, not input records"),
        ("record-minmax --input_model m.circle --input_data list.txt --output_model out", 255, "format list"),
    ],
)
def test_refusals(line, status, message, capsys):
    assert main(shlex.split(line)) == status
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize recorded.circle --dtype uint8 -o w.tflite", None),
        ("calibrate m.circle --data x.npy -o w.h5 --min-percentile 5", "without --output-model"),
        ("quantize m.circle --ranges all.h5 --dtype int8 -o w.tflite", None),
    ],
)
def test_warnings(line, message, capsys):
    assert main(shlex.split(line)) == 0
    warnings = [text for text in capsys.readouterr().err.splitlines() if text.startswith("warning")]
    assert [message in text for text in warnings] == ([True] if message else [])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxrt.calibrate("m.circle", "x.npy", data_options={"limit": 3}), "jaxrt.DataOptions"),
        (lambda: jaxrt.embed("m.circle", np.zeros(3)), "not ndarray"),
        (lambda: jaxrt.embed("m.circle", "all.h5", moving_avg_const=0.5), "moving_average"),
        (lambda: jaxrt.Ranges.merge(["all.h5", "shard.h5"]), "not list"),
        (lambda: jaxrt.quantize("recorded.circle", input_type=np.float32), "not a string"),
    ],
)
def test_wrong_arguments_in_python(call, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        call()


def test_labels_as_numpy_and_windows_save_them(tmp_path):
    np.savetxt(tmp_path / "numpy.txt", [3, 0, 12])
    (tmp_path / "windows.txt").write_bytes("3\r\n0\r\n12\r\n".encode("utf-16"))
    for name in ("numpy.txt", "windows.txt"):
        assert read_labels(tmp_path / name).tolist() == [3, 0, 12]
