"""What the commands say about a file that is no model, a hostile name, a limit and a failing system."""

import gzip
import io
import json
import os
import pickle
import shlex
import struct
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from builder import Builder
from jaxrt.converters import read_tza
from model_files import network, raw, zipped

import jaxrt
from jaxrt import limits
from jaxrt.circle import write_graph
from jaxrt.cli.commands import info
from jaxrt.cli.main import main
from jaxrt.graph import Metadata, Signature
from jaxrt.io import file_kinds

HOSTILE = "a\x1b[2J\x9b\r\n\u202e\u2066\udcff"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(limits.VARIABLE, raising=False)
    write_graph(network(), "m.circle")
    np.save("x.npy", np.ones((2, 4, 4, 2), np.float32))


def failure(line, capsys, status=1):
    assert main(shlex.split(line)) == status
    assert not list(Path().glob("*out*"))
    return capsys.readouterr().err


def keras_hdf5():
    with h5py.File(image := io.BytesIO(), "w") as file:
        file.create_group("model_weights")
    return image.getvalue()


WRONG_FILES = {
    "an empty file": b"",
    "an ONNX model": b"\x08\x09\x12\x07pytorch\x1a\x052.4.0:",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "a web page": b"\xef\xbb\xbf\n\n<!DOCTYPE html>\n<html>",
    "a PyTorch file": zipped({"model/data.pkl": "", "model/version": "3"}),
    "a PyTorch exported program": zipped({"m/models/model.json": "{}", "m/archive_format": "pt2"}),
    "a compiled AOTInductor package": zipped({"m/models/model.json": "{}", "m/data/aotinductor/m/a.so": ""}),
    "a TorchScript program": zipped({"m/data.pkl": "", "m/constants.pkl": ""}),
    "a pickle": pickle.dumps({"weights": [1.0]}),
    "a safetensors file": struct.pack("<Q", 20) + b'{"__metadata__":{}} ',
    "a Keras model": keras_hdf5(),
    "a GGUF file": b"GGUF\3\0\0\0",
    "a gzip archive": gzip.compress(b"model"),
    "a tar archive": tarfile.TarInfo("m.tflite").tobuf(),
    "a zip archive of models": zipped({"m.tflite": ""}),
}


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_file_of_another_kind_is_named(kind, capsys):
    Path("wrong").write_bytes(WRONG_FILES[kind])
    for line in ("info wrong", "run wrong --data x.npy -o out.h5", "convert wrong out.circle"):
        assert failure(line, capsys).startswith(f"error: 'wrong': it is {kind}")
    for read in (lambda: jaxrt.load(WRONG_FILES[kind]), lambda: read_tza("wrong")):
        with pytest.raises(jaxrt.JaxrtError, match=f"it is {kind}"):
            read()


@pytest.mark.parametrize(
    ("kind", "tool"),
    [
        ("an ONNX model", "one-import-onnx"),
        ("a Keras model", "from_keras_model"),
        ("a PyTorch file", "jaxrt.from_torch"),
        ("a safetensors file", "jaxrt.from_torch"),
        ("a GGUF file", "gguf_file"),
        ("a PyTorch exported program", "jaxrt convert"),
    ],
)
def test_a_model_of_another_format_gets_its_converter(kind, tool, capsys):
    Path("wrong").write_bytes(WRONG_FILES[kind])
    for line in ("info wrong", "run wrong --data x.npy -o out.h5", "convert wrong out.circle"):
        message = failure(line, capsys)
        assert f"it is {kind}, not a Circle or TFLite model. " in message and tool in message


def test_a_checkpoint_folder_is_named(capsys):
    Path("hub").mkdir()
    for name in ("config.json", "model.safetensors"):
        Path("hub", name).touch()
    assert "a Hugging Face checkpoint, not a Circle" in failure("info hub", capsys)


def test_arguments_in_the_wrong_place(capsys):
    assert "not a model. Are the arguments swapped?" in failure("run x.npy --data m.circle -o out.h5", capsys)
    assert failure("info x.npy", capsys).endswith("it is a NumPy array, not a model or a file of ranges.\n")
    Path("saved").mkdir()
    assert "it is a folder, not a model" in failure("info saved", capsys)
    Path("saved/saved_model.pb").touch()
    assert "SavedModel, not a Circle or TFLite model. Convert it" in failure("info saved", capsys)
    assert file_kinds.explain("m.circle", file_kinds.RANGES).startswith("it is a Circle model, not ranges.")
    os.mkfifo("pipe")
    for path, expected in [
        ("m.circle", file_kinds.MODEL),
        ("x.npy", file_kinds.RECORDS),
        ("absent", ""),
        ("pipe", ""),
    ]:
        assert file_kinds.explain(path, expected) is None


def test_control_characters_in_names_never_reach_the_terminal(capsys):
    def write(path, *kinds):
        b = Builder()
        y = x = b.input((1, 4), name=f"{HOSTILE}x")
        weights = b.constant(np.eye(4, dtype=np.float32), name=f"{HOSTILE}w")
        y = b.op(
            "FULLY_CONNECTED", [x, weights, None], "FullyConnectedOptions", out=b.tensor((1, 4), name=HOSTILE)
        )
        for kind in kinds:
            y = b.op(kind, [y], out=b.tensor((1, 4), name=HOSTILE + kind))
        signature = Signature(HOSTILE, 0, ((HOSTILE, x),), ((HOSTILE, y),))
        graph = b.graph(
            y, description=HOSTILE, signatures=(signature,), metadata=(Metadata(HOSTILE, raw(1)),)
        )
        write_graph(replace(graph, subgraphs=(replace(graph.subgraphs[0], name=HOSTILE),)), path)

    write("a.circle", "LOG")
    write("custom.circle", f"CUSTOM:{HOSTILE}")
    np.save("v.npy", np.float32([[1, 2, 3, -4], [1, 2, 3, 4]]))
    for line, status in [
        ("info custom.circle", 0),
        ("run custom.circle --data v.npy -o o.h5", 1),
        ("run a.circle --data x.npy -o o.h5", 1),
        ("calibrate a.circle --data v.npy -o r.h5", 0),
        ("info r.h5", 0),
        ("embed m.circle r.h5 -o e.circle", 1),
        ("quantize a.circle --ranges r.h5 -o q.circle", 0),
        ("compare a.circle q.circle --data v.npy", 0),
        ("compare a.circle m.circle --data v.npy", 1),
        ("convert a.circle w.tza", 0),
        ("convert w.tza w.npz", 1),
        ("convert w.tza e.circle --model m.circle", 1),
    ]:
        assert main(shlex.split(line)) == status, line
        shown = "".join(capsys.readouterr())
        assert shown.replace("\n", "").isprintable() and "\n\\u202e" not in shown, line
    assert main(["info", "a.circle", "--json"]) == 0
    shown = capsys.readouterr().out
    assert shown.isascii() and json.loads(shown)["description"] == HOSTILE
    assert str(jaxrt.ModelError("a\x1b\nb")) == "a\\x1b\nb"


def test_limits_from_the_option_the_environment_and_python(monkeypatch, capsys):
    assert "rank of tensor 'image' is 4, over the limit of 3" in failure(
        "--limits rank=3 info m.circle", capsys
    )
    assert limits.current() == limits.Limits()
    monkeypatch.setenv(limits.VARIABLE, "rank=3")
    assert "limit of 3" in failure("tflite2circle m.circle out.circle", capsys, 255)
    assert main(["--limits", "rank=4", "--limits", "count=99", "info", "m.circle"]) == 0
    with limits.overridden({}):
        previous = jaxrt.set_limits(rank=4)
        jaxrt.load("m.circle")
        jaxrt.set_limits(**previous)
        with pytest.raises(jaxrt.UnsupportedError, match="set_limits"):
            jaxrt.load("m.circle")
        for value in (0, 1.5, "4", True, float("nan")):
            with pytest.raises(jaxrt.JaxrtError, match="whole number"):
                jaxrt.set_limits(rank=value)
    monkeypatch.setenv(limits.VARIABLE, "ranks=3")
    assert "JAXRT_LIMITS: there is no limit 'ranks'" in failure("info m.circle", capsys)
    assert "NAME=NUMBER" in failure("--limits 64 info m.circle", capsys, 2)


def test_the_text_of_limits():
    text = " Rank = 64, tensor-bytes=1.5 GiB;count=1e8\r\narchive_bytes=2GB,nesting=1_000,"
    expected = {
        "rank": 64,
        "tensor_bytes": 3 << 29,
        "count": 10**8,
        "archive_bytes": 2 * 10**9,
        "nesting": 1000,
    }
    assert limits.parse(text) == expected
    for text in (
        "count=1,000",
        "count=1.000",
        "rank=2.5",
        "rank=-1",
        "rank=4x",
        "rank=1,rank=2",
        "count=1e30",
    ):
        with pytest.raises(jaxrt.JaxrtError):
            limits.parse(text)


def test_a_failing_system_gives_one_line_and_our_own_bug_a_traceback(monkeypatch, capsys):
    def raising(error):
        def model_facts(_):
            raise error

        monkeypatch.setattr(info, "model_facts", model_facts)
        return failure("info m.circle", capsys)

    for error, start in [
        (MemoryError(), "error: out of memory. "),
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GB\nmore"), "error: out of memory (RESOURCE"),
        (OSError(5, "Input/output error", "a\x1b"), "error: 'a\\x1b': Input/output error"),
    ]:
        (line,) = raising(error).splitlines()
        assert line.startswith(start)
    for bug in (RuntimeError, KeyError):
        with pytest.raises(bug):
            raising(bug())


def test_a_closed_pipe_gives_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as output:
        command = [sys.executable, "-m", "jaxrt.cli.main", "shims", "bin"]
        ended = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert line.startswith("error: ") and "pipe" in line
