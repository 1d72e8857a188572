import json
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder, litert
from jaxrt.converters import convert
from range_tables import mixed_graph, ranges_for, read_plainly, write_plainly

import jaxrt
from jaxrt import Ranges
from jaxrt.circle import read_graph, serialize_graph, write_graph
from jaxrt.cli.main import main
from jaxrt.graph import Signature

CONFORMANCE = Path(__file__).parents[3] / "shared/data/conformance"


def two_way_graph():
    """Its signature's names sort the other way round than its inputs and outputs."""
    b = Builder()
    x, y = b.input((1, 3), name="x"), b.input((1, 3), name="y")
    difference = b.op("SUB", [x, y], "SubOptions", fused_activation_function="RELU6")
    total = b.op("ADD", [x, y], "AddOptions")
    signature = Signature("serve", 0, (("b", x), ("a", y)), (("out2", difference), ("out10", total)))
    return b.graph(difference, total, signatures=(signature,))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_graph(two_way_graph(), "m.tflite")


def test_tflite_to_circle_and_back_keeps_options_and_order():
    assert main(["convert", "m.tflite", "m.circle"]) == main(["convert", "m.circle", "back.TFLITE"]) == 0
    assert Path("m.circle").read_bytes()[4:8] == b"CIR0"
    assert Path("back.TFLITE").read_bytes() == Path("m.tflite").read_bytes()
    outputs = litert(read_graph("m.circle"), np.float32([[9, 1, 3]]), np.float32([[1, 2, 1]]))
    assert np.concatenate(outputs).tolist() == [[6, 0, 2], [10, 3, 4]]


def test_an_nnpackage_gives_its_default_model():
    with zipfile.ZipFile("package", "w") as archive:
        archive.writestr("p/metadata/MANIFEST", json.dumps({"models": ["m.tflite"]}))
        archive.write("m.tflite", "p/m.tflite")
        archive.extractall()
    for source in "package", "p":
        convert(source, "out.tflite")
        assert Path("out.tflite").read_bytes() == Path("m.tflite").read_bytes()


def test_a_circle_only_operator_is_refused_by_name(capsys):
    b = Builder()
    ones = np.ones(2, np.float32)
    write_graph(b.graph(b.op("RMS_NORM", [b.input((1, 2)), ones], "RmsNormOptions")), "norm.circle")
    assert main(["convert", "norm.circle", "norm.tflite"]) == 1
    assert "RMS_NORM" in capsys.readouterr().err
    assert not Path("norm.tflite").exists()


def test_records_become_ones_input_file():
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.savez("records.npz", y=-x, x=x)
    assert main(["convert", "records.npz", "in.h5", "--model", "m.tflite", "--limit", "3"]) == 0
    convert("in.h5", "again.h5", model=jaxrt.load("m.tflite"))
    convert((x[:3], -x[:3]), "arrays.h5", model="m.tflite")
    for path in "in.h5", "again.h5", "arrays.h5":
        with h5py.File(path) as file:
            assert len(file["value"]) == 3
            np.testing.assert_array_equal(file["value/2/1"][()], -x[2:3], strict=True)
    assert (
        main(["convert", "-", "r.h5", "--model", "m.tflite", "--data-format", "random", "--limit", "2"]) == 0
    )
    with h5py.File("r.h5") as file:
        assert list(file["value"]) == ["0", "1"]


def test_ranges_between_their_three_forms():
    ranges = ranges_for(mixed_graph())
    ranges.save("m.h5")
    assert main(["convert", "m.h5", "table.h5", "--table-only"]) == 0
    assert main(["convert", "table.h5", "expanded.h5"]) == main(["convert", "table.h5", "m.bin"]) == 0
    assert Path("table.h5").stat().st_size < Path("expanded.h5").stat().st_size
    assert read_plainly("expanded.h5") == read_plainly("m.h5")
    assert main(["convert", "m.bin", "from_dump.h5"]) == 0
    assert read_plainly("from_dump.h5") == {k: pair for k, pair in read_plainly("m.h5").items() if any(pair)}


def test_a_model_adds_the_placeholders_that_a_dump_lacks(capsys):
    write_graph(mixed_graph(), "mixed.circle")
    write_plainly("onert.h5", {0: {f"model_0/subg_0/{name}": (1, 2) for name in ("input_0", "op_0")}})
    assert main(["convert", "onert.h5", "whole.h5", "--model", "mixed.circle"]) == 0
    assert "1 float entries, such as model_0/subg_0/op_1" in capsys.readouterr().err
    assert list(read_plainly("whole.h5").values()) == [(1, 2), (1, 2), (0, 0), (0, 0), (0, 0)]
    assert Ranges.load("whole.h5").series("scaled")[1].tolist() == [2]
    assert main(["convert", "onert.h5", "wrong.h5", "--model", "m.tflite"]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.circle m.circle", "cannot read 'absent.circle': No such file"),
        ("m.tflite m.onnx", "holds a model. The output's name must end in .circle or .tflite or .tza"),
        ("m.tflite m.tflite", "also reads"),
        ("m.tflite m.circle --limit 1", "no use for the data options"),
        ("m.tflite m.circle --tza-version 1", "no use for --tza-version"),
        ("m.tflite m.tza", "no float weights"),
        ("junk.circle m.circle", "not a Circle or TFLite model"),
        ("junk.tza m.circle", "no TZA archive"),
        ("junk.onnx m.circle", "holds no model"),
    ],
)
def test_refusals(capsys, words, message):
    for suffix in "circle", "tza", "onnx":
        Path(f"junk.{suffix}").write_text("not what the name says")
    assert main(["convert", *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_tflite2circle_sorts_by_signature_name(capsys):
    assert main(["tflite2circle", "-V", "m.tflite", "out.tflite"]) == 0
    assert capsys.readouterr() == ("", "")
    assert Path("out.tflite").read_bytes()[4:8] == b"CIR0"
    (subgraph,) = read_graph("out.tflite").subgraphs
    assert (subgraph.inputs, subgraph.outputs) == ((1, 0), (3, 2))

    Path("cut.tflite").write_bytes(serialize_graph(two_way_graph(), tflite=True)[:60])
    assert main(["tflite2circle", "cut.tflite", "cut.circle"]) == 255
    assert capsys.readouterr().err.startswith("ERROR: Failed to verify tflite 'cut.tflite'")


@pytest.mark.skipif(not CONFORMANCE.is_dir(), reason="needs ONE's stored results")
@pytest.mark.parametrize("name", ["SignatureDef_MultiOut_000", "SignatureDef_MultiOut_001"])
def test_tflite2circle_gives_the_real_tools_order(name):
    case = CONFORMANCE / name
    assert main(["tflite2circle", str(case / "model.tflite"), "m.circle"]) == 0
    ours, theirs = read_graph("m.circle").subgraphs[0], read_graph(case / "model.circle").subgraphs[0]
    assert (ours.inputs, ours.outputs) == (theirs.inputs, theirs.outputs)


def test_work_on_files_alone_does_not_import_jax():
    write_graph(mixed_graph(), "mixed.circle")
    ranges_for(mixed_graph()).save("m.h5")
    script = """
import sys
from jaxrt.cli.main import main
for words in "convert m.tflite m.circle", "convert m.h5 m.bin", "embed mixed.circle m.h5 -o r.circle":
    assert main(words.split()) == 0
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
