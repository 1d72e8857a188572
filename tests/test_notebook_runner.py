"""notebooks/run.py, with a real kernel."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("nbclient")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def notebook(path, *sources):
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
    return path


def write_outputs(*paths):
    command = [sys.executable, ROOT / "notebooks/run.py", "--write", *paths]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_plot_shows_once_with_and_without_pyplot_and_a_warning_loses_its_path(tmp_path):
    draw = "jaxrt.plot.graph('model.circle')"
    shutil.copy(ROOT / "examples/digits/model.circle", tmp_path)
    path = notebook(
        tmp_path / "a.ipynb",
        f"import jaxrt.plot\n{draw}",
        "import matplotlib.pyplot as plt, warnings\nplt.close(plt.figure())\nwarnings.warn('look')",
        draw,
    )
    assert write_outputs(path).returncode == 0
    before, warned, after = nbformat.read(path, 4).cells
    for cell in (before, after):
        assert sum("image/png" in output.get("data", ()) for output in cell.outputs) == 1
    assert [output.text for output in warned.outputs] == ["UserWarning: look\n"]
    assert not before.metadata


def test_a_notebook_that_fails_or_shows_a_path_is_named_and_left_as_it_was(tmp_path):
    paths = notebook(tmp_path / "a.ipynb", "1 / 0"), notebook(tmp_path / "b.ipynb", "import click\nclick")
    stored = [path.read_bytes() for path in paths]
    result = write_outputs(*paths)
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr
    assert "b.ipynb: not written: it shows a path of this machine" in result.stderr
    assert [path.read_bytes() for path in paths] == stored
