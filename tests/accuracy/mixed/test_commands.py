import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder
from chains import RECORDS, WIDTH, chain, promoted
from quantization.nets import ints, named

import jaxrt
from jaxrt.accuracy.mixed.patterns import pattern_layers
from jaxrt.cli.main import main
from jaxrt.cli.one import one_quantize

AMPQ = "one-quantize -i model.circle -d data.h5 --ampq"
INI = b"[one-quantize]\ninput_path=model.circle\noutput_path=out.circle\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain().save("model.circle")
    with h5py.File("data.h5", "w") as file:
        for index, record in enumerate(RECORDS):
            file[f"value/{index}/0"] = record[None]


def run(line):
    assert main(line.split()) == 0


def int16_layers(names):
    model = jaxrt.load("out.circle")
    return "".join(name for name in names if str(named(model, name).type) == "int16")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_quantize_with_the_json_gives_the_same_file(capsys):
    common = "model.circle --data data.h5 --output-type float32 --max-percentile 100"
    run(f"mix {common} --cosine 0.999 --granularity layer --judge-output 0 -o out.circle")
    assert capsys.readouterr().out.startswith("1 of 5 layers (20.0%) are int16; cosine 0.999")
    assert promoted(json.loads(Path("out.mpq.json").read_text())) == ["c"]
    run(f"quantize {common} --effort none --config out.mpq.json -o again.circle")
    assert Path("again.circle").read_bytes() == Path("out.circle").read_bytes()


@pytest.mark.slow
def test_ampq_from_a_configuration_file_meets_ones_target():
    keys = "input_data=data.h5 ampq=True ampq_qerror_ratio=0.1 ampq_algorithm=bisection bisection_type=auto"
    Path("one.cfg").write_bytes(INI + f"{keys} save_intermediate=True".replace(" ", "\n").encode())
    run("one-quantize -C one.cfg")
    assert int16_layers("abcde") == "c"
    log = Path("out.circle.log").read_text()
    assert log.startswith("record-minmax --input_model model.circle") and "1 of 5 layers" in log

    step = "circle-quantizer --quantize_with_minmax float32 {} channel model.minmax_recorded.circle"
    run(f"{step.format('uint8')} again.circle --config FinalConfiguration.mpq.json")
    assert Path("again.circle").read_bytes() == Path("out.circle").read_bytes()
    run(f"{step.format('uint8')} uint8.circle")
    run(f"{step.format('int16')} int16.circle --input_type uint8 --output_type uint8")
    low, found, high = (
        jaxrt.compare("model.circle", f"{name}.circle", "data.h5", outputs_only=True).outputs[0].mae
        for name in ("int16", "out", "uint8")
    )
    assert found <= low + 0.1 * (high - low)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--bisection_type i16_front", "abc"),
        ("--bisection_type i16_back", "cde"),
        ("--ampq_qerror_ratio 1", ""),
        ("--ampq_qerror_ratio 0", "abcde"),
    ],
)
def test_ampq_cuts_by_depth_and_takes_the_extremes(flags, expected):
    run(f"{AMPQ} {flags} -o out.circle")
    assert int16_layers("abcde") == expected


def normalized(axis=-1):
    net = Builder()

    def op(kind, name, *inputs, width=WIDTH):
        reduces = kind in ("MEAN", "SUM", "REDUCE_MAX")
        options = {"table": "ReducerOptions", "keep_dims": True} if reduces else {}
        return net.op(kind, list(inputs), out=net.tensor((1, 1 if reduces else width), name=name), **options)

    x = net.input((1, WIDTH), name="x")
    centred = op("SUB", "c", x, op("MEAN", "m", x, ints(1)))
    variance = op("MEAN", "V", op("MUL", "S", centred, centred), ints(axis))
    y = op(
        "MUL", "y", op("RSQRT", "R", op("ADD", "A", np.float32(1e-5), variance, width=1), width=1), centred
    )
    exp = op("EXP", "E", op("SUB", "D", y, op("REDUCE_MAX", "p", y, ints(axis))))
    return net.model(op("DIV", "z", exp, op("SUM", "t", exp, ints(1))))


def test_ampq_by_pattern():
    normalized().save("model.circle")
    run(f"{AMPQ} --ampq_algorithm pattern --u8_layernorm_with_s16_variance -o out.circle")
    assert int16_layers("mcSVARypDEtz") == "SVAR"
    assert pattern_layers(normalized().graph, layer_norm=False, softmax=True) == ["D", "E"]
    assert pattern_layers(normalized(axis=0).graph, layer_norm=True, softmax=True) == []


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("mix model.circle --data data.h5 -o out.circle", 2, "Give one budget"),
        ("mix model.circle --cosine 0.9 -o out.circle", 2, "Give --data"),
        ("mix model.circle --data data.h5 --cosine 0.9 -o model.circle", 1, "also reads"),
        (
            "mix model.circle --data data.h5 --cosine 0.9 -o a.circle --output-config a.circle",
            1,
            "also reads",
        ),
        (
            "mix model.circle --data data.h5 --cosine 0.9 -o a.circle --output-config no/a.json",
            1,
            "not exist",
        ),
        (f"{AMPQ} --ampq_qerror_ratio half -o out.circle", 255, "from 0 to 1"),
        (f"{AMPQ} --ampq_algorithm best -o out.circle", 255, "use bisection, pattern"),
        (f"{AMPQ} --bisection_type front -o out.circle", 255, "use auto, i16_front, i16_back"),
        (f"{AMPQ} --quantized_dtype int16 -o out.circle", 255, "use uint8"),
        (f"{AMPQ} -o no/out.circle", 255, "not exist"),
        (f"{AMPQ} --save_intermediate -o model.minmax_recorded.circle", 255, "also reads or writes"),
        ("one-quantize -i model.circle -d data.h5 -o model.circle", 255, "also reads"),
        ("one-quantize -i model.circle -d data.h5 -o data.h5", 255, "also reads"),
        (
            "circle-quantizer --quantize_weights float32 int8 channel model.circle model.circle",
            255,
            "also reads",
        ),
        ("circle-quantizer --fake_quantize model.circle no/out.circle", 255, "not exist"),
    ],
)
def test_refusals_come_before_any_work(line, status, message, capsys):
    before = contents()
    assert main(line.split()) == status
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out and contents() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "an empty file"),
        (b"# nothing\n", "No section: 'one-quantize'"),
        (INI[:7], "no section headers"),
        (INI[:20], "[line 2]"),
        (INI + b"x\x1b[2J\n" * 5000, "[line 4]"),
        (INI + b"input_path=b\n", "already exists"),
        (INI + b"input_data=100%\n", "'%' must be followed by"),
        (INI + b"[Environment]\nA=\0\n", "binary"),
        (b"\x1c\0\0\0CIR0" + bytes(50), "a Circle model, not an INI file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_configuration_file_gets_one_line(text, message, capsys):
    Path("one.cfg").write_bytes(text)
    before = contents()
    assert main(["one-quantize", "-C", "one.cfg"]) == 255
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot read the configuration 'one.cfg'" in line and message in line
    assert line.isprintable() and len(line) < 300 and contents() == before


def test_a_configuration_file_sets_only_harmless_variables_and_only_for_the_run(monkeypatch, capsys):
    names, seen = ("CUDA_VISIBLE_DEVICES", "JAXRT_LIMITS"), []
    for name in names:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(one_quantize, "run_steps", lambda *_: seen.extend(map(os.environ.get, names)))
    Path("one.cfg").write_bytes(INI + b"[Environment]\nCUDA_VISIBLE_DEVICES=3\nJAXRT_LIMITS=rank=99\n")
    run("one-quantize -C one.cfg")
    assert seen == ["3", None] and not os.environ.keys() & names
    assert "'JAXRT_LIMITS' is ignored" in capsys.readouterr().err
