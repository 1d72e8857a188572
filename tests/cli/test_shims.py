import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from builder import Builder

from jaxrt.circle import read_graph, write_graph
from jaxrt.cli.main import STAND_INS, main


def test_a_shim_passes_on_arguments_and_status(tmp_path, monkeypatch):
    odd = tmp_path / "it's $HOME `here`"
    odd.symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", str(odd / Path(sys.executable).relative_to(sys.prefix)))
    assert main(["shims", str(tmp_path / "new/bin")]) == 0
    assert {path.name for path in (tmp_path / "new/bin").iterdir() if os.access(path, os.X_OK)} == {
        *STAND_INS
    }

    b = Builder()
    write_graph(b.graph(b.op("ABS", [b.input((1,))])), tmp_path / "a b.tflite")
    (tmp_path / "click.py").write_text("raise SystemExit(7)")  # must not shadow the library
    shim = tmp_path / "new/bin/tflite2circle"
    assert subprocess.run([shim, "a b.tflite", "*.circle"], cwd=tmp_path).returncode == 0
    assert read_graph(tmp_path / "*.circle").operators[0].kind == "ABS"
    assert subprocess.run([shim, "absent", "m.circle"], cwd=tmp_path, capture_output=True).returncode == 255


RELEASED = """#!/bin/sh
# Written by `jaxrt shims`, version 1.
exec {python} -P -m jaxrt.cli.main {tool} "$@"
"""
RELEASED_TOOLS = (
    "record-minmax minmax-embedder circle-interpreter circle-quantizer circle-eval-diff one-quantize "
    "one-create-quant-dataset rawdata2hdf5 tflite2circle circle2circle one-import-tflite one-optimize "
    "one-pack onecc"
)


@pytest.mark.parametrize("tool", RELEASED_TOOLS.split())
def test_shims_that_are_already_installed_stay_valid(tool, tmp_path, capsys):
    """Today's shims, which the test above runs, have the text that users have on their disks."""
    assert main(["shims", str(tmp_path)]) == main([tool, "--help"]) == 0
    assert (tmp_path / tool).read_text() == RELEASED.format(python=shlex.quote(sys.executable), tool=tool)
    assert f"{tool} [OPTIONS]" in capsys.readouterr().out


def test_foreign_files_are_replaced_only_by_force_and_never_through_a_link(tmp_path, capsys):
    folder, real = tmp_path / "bin", tmp_path / "real"
    folder.mkdir()
    real.write_text("ONE's own")
    (folder / "record-minmax").symlink_to(real)
    (folder / "tflite2circle").write_text("mine")
    assert main(["shims", str(folder)]) == 1
    assert "already has record-minmax, tflite2circle" in capsys.readouterr().err
    assert len(list(folder.iterdir())) == 2
    assert main(["shims", str(folder), "--force"]) == main(["shims", str(folder)]) == 0
    assert real.read_text() == "ONE's own"
    assert os.access(folder / "tflite2circle", os.X_OK)
    assert main(["shims", str(real)]) == 1
