"""`jaxrt compare`, and the stand-in for circle-eval-diff."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder

from jaxrt.cli.main import main

COMPARE = ["compare", "a.circle", "b.circle", "--data", "x.h5"]
MODELS = ["circle-eval-diff", "--first_model", "a.circle", "--second_model", "b.circle"]
EVAL_DIFF = [*MODELS, "--first_input_data", "x.h5", "--second_input_data", "x.h5"]
RECORDS = np.float32([[1, 2, 4, 5], [4, 1, 2, 1]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, offsets in (("a.circle", [0, 0, 0, 0]), ("b.circle", [0, 0, 2, 0])):
        b = Builder()
        x, y = b.input((1, 4), name="x"), b.tensor((1, 4), name="y\x1b")
        b.model(b.op("ADD", [x, np.float32(offsets)], "AddOptions", out=y)).save(path)
    with h5py.File("x.h5", "w") as file:
        for number, record in enumerate(RECORDS):
            file[f"value/{number}/0"] = record[None]
    Path("labels.txt").write_text("3\n0\n")


def test_tables_a_page_and_thresholds_that_hold(capsys):
    limits = ["--min-snr", "9", "--max-accuracy-drop", "50"]
    assert main([*COMPARE, "--labels", "labels.txt", "--html", "r.html", "--worst", "1", *limits]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == r"0.5 1 0.5833 9.3 50.00% - 100.00% 50.00% y\x1b"  # 9.3 dB is 68 to 8
    assert lines[4].startswith("0 ADD float32 9.3 9.3") and lines[5] == "and 1 more"
    assert '"first": "a.circle"' in Path("r.html").read_text()


def test_json_is_whole_although_thresholds_fail(capsys):
    np.save("labels.npy", [[3], [0]])
    assert (
        main([*COMPARE, "--json", "--labels", "labels.npy", "--min-snr", "10", "--max-accuracy-drop", "1"])
        == 3
    )
    printed, errors = capsys.readouterr()
    report = json.loads(printed)
    assert (report["format_version"], report["records"], report["layers"][0]["name"]) == (1, 2, "y\x1b")
    assert "9.29 dB, below --min-snr 10" in errors and "loses 50.00 points" in errors


def test_a_limit_takes_the_first_labels(capsys):
    assert main([*COMPARE, "--json", "--labels", "labels.txt", "--limit", "1", "--outputs-only"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["outputs"][0]["second_accuracy"], report["layers"]) == (0, [])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--max-accuracy-drop", "1"], 2, "needs --labels"),
        (["--min-snr", "nan"], 2, "expected a number"),
        (["--html", "b.circle"], 1, "cannot write 'b.circle'"),
        (["--labels", "absent.txt"], 1, "cannot read the labels 'absent.txt'"),
        (["--labels", "names.txt"], 1, "have 'cat' on line 2"),
        (["--labels", "x.h5"], 1, "cannot read the labels 'x.h5'"),
    ],
)
def test_bad_arguments(words, status, message, capsys):
    Path("names.txt").write_text("1\ncat\n")
    assert main([*COMPARE, *words]) == status
    assert message in capsys.readouterr().err


def test_eval_diff_prints_as_ones_tool_does(capsys):
    metrics = [f"--print_{name}" for name in ("mse", "top5_match", "top1_match", "mpeir", "mape", "mae")]
    assert main([*EVAL_DIFF, *metrics, "--dump_output_with_prefix", "out"]) == 0
    assert capsys.readouterr().out.replace(r"\x1b", "") == (
        "Top-5metric for y is ignored, because it has elements less than 5\n"
        "Evaluating 0'th data\nEvaluating 1'th data\n"
        "Mean Absolute Error (MAE)\nMAE for y is 0.5\n\n"
        "Mean Absolute Percentage Error (MAPE)\nMAPE for y is 18.75%\n\n"
        "Mean Peak Error to Interval Ratio (MPEIR)\nMPEIR for y is 0.583333\n\n"
        "Ratio of Matched Indices between Top-1 results of the models\n"
        "Mean Top-1 match ratio for y is 0.5\n\n"
        "Ratio of Matched Indices between Top-5 results of the models\n\n"
        "Mean Squared Error (MSE)\nMSE for y is 1\n\n"
    )
    assert np.fromfile("out.1.second.output0", np.float32).tolist() == [4, 1, 4, 1]


def test_eval_diff_gives_both_models_the_same_random_data(capsys):
    assert main([*MODELS, "--print_mae"]) == 0
    assert " is 0.5\n" in capsys.readouterr().out


def test_eval_diff_fails_with_ones_words(capsys):
    b = Builder()
    b.model(b.input((1, 4), np.uint8)).save("bytes.circle")
    for words, message in (
        ([*EVAL_DIFF, "--input_data_format", "hdf5"], "Unsupported input format."),
        (EVAL_DIFF[:-2], "should be given for both"),
        ([*EVAL_DIFF, "--second_model", "bytes.circle"], "Output dtype mismatch"),
    ):
        assert main(words) == 255
        assert message in capsys.readouterr().err


def test_a_limit_does_not_hide_the_header_that_pandas_writes(capsys):
    Path("labels.txt").write_text("0\n3\n0\n")
    assert main([*COMPARE, "--labels", "labels.txt", "--limit", "1"]) == 1
    assert "3 labels for 2 records" in capsys.readouterr().err
