"""circle2circle, one-optimize and onecc, as a user of ONE runs them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt.circle import read_graph, write_graph
from jaxrt.cli.main import main
from jaxrt.graph.edit.driver import rule
from jaxrt.optimizer.building import substitute
from jaxrt.optimizer.one import passes

X = np.random.default_rng(0).uniform(-1, 1, (8, 1, 3)).astype(np.float32)
ORIGINAL = "FULLY_CONNECTED MUL RELU HARD_SWISH"
PATHS = "input_path=m.circle\noutput_path=out.circle\n"
OPTIMIZE = f"[one-optimize]\n{PATHS}"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    y = b.input((1, 3), name="x")
    for kind, operands, table in [
        ("FULLY_CONNECTED", [X[:3, 0], X[3, 0]], "FullyConnectedOptions"),
        ("MUL", [np.float32([1, -2, 3])], "MulOptions"),
        ("RELU", [], None),
        ("HARD_SWISH", [], None),
    ]:
        y = b.op(kind, [y, *operands], table, out=b.tensor((1, 3), name=kind.lower()))
    for name in ("m.circle", "m.tflite"):
        write_graph(b.graph(y), name)
    return b.graph(y)


def run(line, text=None):
    if text is not None:
        Path("c").write_text(text if isinstance(text, str) else json.dumps(text))
    return main(line.split())


def kinds(path="out.circle"):
    return " ".join(op.kind for op in read_graph(path).operators)


def files():
    return {path.name for path in Path().iterdir()} - {"m.circle", "m.tflite", "c"}


def test_circle2circle_runs_only_what_is_asked_and_names_idle_flags(capsys):
    assert run("circle2circle m.circle out.circle") == 0
    assert kinds() == ORIGINAL and capsys.readouterr() == ("", "")
    flags = "--fuse_activation_function --fuse_gelu --fold_cast --fuse_bcq --nchw_to_nhwc_input_shape"
    assert run(f"circle2circle {flags} m.circle out.circle") == 0
    assert kinds() == "FULLY_CONNECTED MUL HARD_SWISH"
    assert capsys.readouterr().err.splitlines() == [
        "did nothing, found nothing to rewrite: --fold_cast --fuse_gelu",
        "did nothing, needs --convert_nchw_to_nhwc: --nchw_to_nhwc_input_shape",
        "did nothing, jaxrt does not build BCQ operators, and leaves the weights float: --fuse_bcq",
    ]
    assert run(f"circle2circle {flags} --mute_warnings --change_outputs mul m.circle out.circle") == 0
    assert kinds() == "FULLY_CONNECTED MUL" and not capsys.readouterr().err


def test_a_pass_that_changes_the_outputs_is_caught(monkeypatch, capsys):
    faulty = rule("RELU")(lambda op, draft: substitute(op.outputs[0], op.sources[0]))
    monkeypatch.setitem(passes._PREPARING, "fuse_gelu", [faulty])
    assert run("circle2circle --fuse_gelu m.circle out.circle") == 255
    error = capsys.readouterr().err
    assert "output 'hard_swish' differs" in error and "fuse_gelu" in error and "--skip" not in error
    assert not files()
    assert run("circle2circle --fuse_gelu --disable_validation m.circle out.circle") == 0
    assert kinds() == "FULLY_CONNECTED MUL HARD_SWISH"


def test_a_new_layout_passes_the_check_and_an_unknown_operator_skips_it(capsys):
    flags = "--convert_nchw_to_nhwc --nchw_to_nhwc_input_shape --nchw_to_nhwc_output_shape"
    for kind, is_checked in [("TANH", True), ("CUSTOM:Mine", False)]:
        b = Builder()
        write_graph(b.graph(b.op(kind, [b.input((1, 2, 3, 4))], out=b.tensor((1, 2, 3, 4)))), "m.circle")
        assert run(f"circle2circle {flags} m.circle out.circle") == 0
        assert read_graph("out.circle").subgraphs[0].output_tensors[0].shape == (1, 3, 4, 2)
        assert ("not checked" in capsys.readouterr().err) != is_checked


@pytest.mark.parametrize(
    ("line", "text", "status", "message"),
    [
        ("circle2circle --O1 m.circle out.circle", None, 255, "'--O1'"),
        ("circle2circle absent out.circle", None, 1, "absent"),
        ("circle2circle m.circle m.circle", None, 255, "also reads"),
        ("circle2circle --sparsify_tensor w m.circle out.circle", None, 255, "--sparsify_block_size"),
        ("one-optimize -i m.circle", None, 2, "required: --output_path"),
        ("one-optimize -O9 -i m.circle -o out.circle", None, 255, "no optimization group 'O9'"),
        ("one-optimize -C absent", None, 255, "absent"),
        ("one-optimize -C c", "[onecc]\n", 255, "one-optimize"),
        ("one-optimize -C c", OPTIMIZE + "remove_duplicate_const=True", 2, "unrecognized: 'remove_duplicate"),
        ("onecc", None, 2, "-C/--config"),
        ("onecc -O9 -C c", "", 2, "Invalid optimization option"),
        ("onecc import", None, 2, "expected import tflite"),
        ("onecc import onnx -i a -o b", None, 255, "no 'one-import-onnx'"),
        ("onecc codegen -b npu", None, 255, "no 'one-codegen'"),
        ("onecc -C c", OPTIMIZE, 255, "[onecc] section is required"),
        ("onecc -C c", "[onecc]\none-optimize=maybe\n" + OPTIMIZE, 255, "expected True or False"),
        ("onecc -C c", "[onecc]\none-optimize=1\ninclude=O9\n" + OPTIMIZE, 255, "'O9'"),
        ("onecc -C c", "[onecc]\none-optimize=1\none-pack=1\n" + OPTIMIZE, 255, "no section [one-pack]"),
        (
            "onecc -C c",
            "[onecc]\none-optimize=True\none-codegen=on\none-import-tf=yes\none-infer=no\n" + OPTIMIZE,
            255,
            "onecc: UnsupportedError: jaxrt has no 'one-codegen, one-import-tf',",
        ),
        ("onecc -W c", "{", 255, "cannot read the workflow file"),
        ("onecc -W c", [], 255, "the key 'workflows'"),
        ("onecc -W c", {"workflows": ["a"], "a": {}}, 255, "either 'steps' or 'cfg-reference'"),
        ("onecc -W c", {"workflows": ["a"], "a": {"run-after": ["a"]}}, 255, "cycle"),
        ("onecc -W c", {"workflows": ["a"], "a": {"run-after": ["b"]}}, 255, "runs after 'b'"),
    ],
)
def test_refusals_write_nothing(line, text, status, message, capsys):
    assert run(line, text) == status
    assert message in capsys.readouterr().err
    assert not files()


@pytest.mark.parametrize(
    ("flags", "keys", "expected"),
    [
        ("-O1", "", "FULLY_CONNECTED HARD_SWISH"),
        ("-O1", "fuse_activation_function=False", "FULLY_CONNECTED RELU HARD_SWISH"),
        ("-O1", "fuse_activation_function=", "FULLY_CONNECTED HARD_SWISH"),
        ("--fuse_activation_function", "fuse_activation_function=N", "FULLY_CONNECTED MUL HARD_SWISH"),
        ("", "fuse_activation_function=0", ORIGINAL),
        ("", "fuse_activation_function=off", "FULLY_CONNECTED MUL HARD_SWISH"),
        ("-OMY", "", "FULLY_CONNECTED MUL RELU ADD RELU6 MUL MUL"),
        ("-OMY", "decompose_hardswish=false", ORIGINAL),
    ],
)
def test_priorities(flags, keys, expected, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    Path("optimization").mkdir()
    Path("optimization/OMY.cfg").write_text("[one-optimize]\ndecompose_hardswish=True\n")
    assert run(f"one-optimize -C c {flags}", OPTIMIZE + keys) == 0
    assert kinds() == expected
    assert ("turns the switch on" in capsys.readouterr().err) == keys.endswith("off")


def test_a_failing_step_is_logged_and_ends_the_run_with_its_status(capsys):
    Path("m.circle").write_text("no model")
    assert run("onecc -C c", f"[one-build]\none-pack=1\none-optimize=1\n{OPTIMIZE}[one-pack]\n{PATHS}") == 1
    assert files() == {"out.circle.log"}
    command, error = Path("out.circle.log").read_text().splitlines()
    assert command == "circle2circle m.circle out.circle"
    assert error.startswith("circle2circle: ERROR: ") and error in capsys.readouterr().err


WHOLE = """
[DEFAULT]
name=net

[Environment]
LUCI_LOG=1

[onecc]
one-pack=True   ; the order here does not count
one-quantize=True
one-optimize=True
one-import-tflite=True
one-import-onnx=False
one-codegen=False
include=O1

[one-import-tflite]
input_path=m.tflite
output_path=%(name)s.circle

[one-optimize]
input_path=%(name)s.circle
output_path=%(name)s.opt.circle
decompose_hardswish=True

[one-quantize]
input_path=%(name)s.opt.circle
output_path=%(name)s.q.circle
input_data=data
input_data_format=dir
min_percentile=0
max_percentile=100
input_type=float32
output_type=float32

[one-pack]
input_path=%(name)s.q.circle
output_path=packages

[one-codegen]
command=--share 100%
"""


def test_from_tflite_to_a_package(model, capsys):
    Path("data").mkdir()
    for i, x in enumerate(X):
        x.tofile(f"data/{i}")
    assert run("onecc -C c", WHOLE) == 0
    assert capsys.readouterr().err.count("LUCI_LOG") == 1
    assert kinds("net.opt.circle") == "FULLY_CONNECTED ADD MUL MUL"
    assert {"net.circle.log", "net.opt.circle.log", "net.q.circle.log", "packages.log"} <= files()
    assert json.loads(Path("packages/net.q/metadata/MANIFEST").read_text()) == {
        "major-version": "1",
        "minor-version": "2",
        "patch-version": "0",
        "configs": [""],
        "models": ["net.q.circle"],
        "model-types": ["circle"],
    }
    package = jaxrt.load("packages/net.q")
    assert any(tensor.is_quantized for tensor in package.graph.tensors)
    expected = np.array([litert(model, x)[0] for x in X])
    np.testing.assert_allclose([package(x)[0] for x in X], expected, atol=0.03 * np.ptp(expected))


def test_tools_by_name(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run("onecc import tflite -i ~/m.tflite -o a.circle") == 0
    assert run("onecc optimize -O1 -i a.circle -o b.circle") == 0
    assert run("onecc pack -i b.circle -o ~/p") == run("onecc quantize -h") == 0
    assert kinds("p/b") == "FULLY_CONNECTED HARD_SWISH"
    assert run("onecc pack -i p/b/b.circle -o p") == run("onecc pack -i absent.circle -o q") == 1
    assert kinds("p/b") == "FULLY_CONNECTED HARD_SWISH" and not Path("q").exists()


def test_workflows(capsys):
    Path("pack.cfg").write_text("[onecc]\none-pack=True\n[one-pack]\ninput_path=b.circle\noutput_path=p\n")
    switches = {"fuse_activation_function": "True", "decompose_hardswish": "true", "O": "1"}
    content = {
        "workflows": ["last", "first"],
        "last": {"run-after": ["first"], "cfg-reference": {"path": "pack.cfg"}},
        "first": {
            "steps": ["IMPORT", "OPTIMIZE", "COMPILE"],
            "IMPORT": {
                "one-cmd": "one-import-tflite",
                "commands": {"input_path": "m.tflite", "output_path": "a.circle"},
            },
            "OPTIMIZE": {
                "one-cmd": "one-optimize",
                "commands": {"input_path": "a.circle", "output_path": "b.circle", **switches},
            },
            "COMPILE": {"one-cmd": "one-codegen", "commands": {}},
        },
    }
    assert run("onecc -W c", content) == 255
    assert "no 'one-codegen'" in capsys.readouterr().err and files() == {"pack.cfg"}
    content["first"]["steps"].pop()
    assert run("onecc -W c", content) == 0
    assert kinds("p/b") == "FULLY_CONNECTED MUL HARD_SWISH"
    warnings = capsys.readouterr().err
    assert "decompose_hardswish is off" in warnings and "'O' is unknown" in warnings
