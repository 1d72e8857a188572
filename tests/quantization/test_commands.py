import json
import os
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
from quantization.nets import Recorded, chain, conv_net, named, quantized, random, real, single, steps, table

import jaxrt
from jaxrt.cli.main import main

STORED = Path(__file__).parents[2].parent / "shared/data/quantized"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain().save("recorded.circle")
    quantized(chain(), effort="none").save("uint8.circle")
    conv_net().save("model.circle")
    with h5py.File("data.h5", "w") as file:
        for index, record in enumerate(random(3, 1, 6, 6, 2)):
            file[f"value/{index}/0"] = record


def run(line):
    assert main(line.split()) == 0
    return jaxrt.load("out.circle")


def test_one_quantize_equals_quantize_and_keeps_a_log(capsys):
    Path("q.json").write_text(
        json.dumps({"default_quantization_dtype": "int16", "default_granularity": "channel"})
    )
    Path("one.cfg").write_text(
        "[one-quantize]\ninput_path=model.circle ; the float one\n"
        "output_path=other.circle\ninput_data=data.h5\nquant_config=q.json\nsave_intermediate=True\n"
        "evaluate_result=True\ntest_data=data.h5\nprint_mae=True\n"
    )
    theirs = run("one-quantize -C one.cfg -o out.circle")
    log = Path("out.circle.log").read_text()
    assert log.startswith("circle-quantizer --quantize_dequantize_weights float32 int16 channel")
    printed = capsys.readouterr().out
    assert "Number of recorded data: 3" in printed and "Number of recorded data: 3" in log
    assert float(printed.split("MAE for y is ")[1].split()[0]) < 0.01
    stages = sorted(path.name for path in Path().glob("model.*.circle"))
    assert stages == [f"model.{s}.circle" for s in ("fake_quant", "minmax_recorded", "weights_fake_quant")]

    ours = run("quantize model.circle --data data.h5 --config q.json --effort none -o out.circle")
    assert np.array_equal(named(ours, "filter").data, named(theirs, "filter").data)
    assert table(ours, "y") == pytest.approx(table(theirs, "y"))


INT16 = {"default_quantization_dtype": "int16"}


@pytest.mark.parametrize(
    ("line", "data", "options", "outcome"),
    [
        ("model.circle --data data.h5 --equalize", "data.h5", {"equalize": True}, ""),
        (
            "model.circle --ranges ranges.h5 --method moving_average",
            "ranges.h5",
            {"method": "moving_average"},
            "",
        ),
        ("model.circle --weights-only int4", None, {"weights_only": "int4"}, ""),
        ("recorded.circle --config q.json --fake", None, {"config": INT16, "fake": True}, ""),
        pytest.param(
            "model.circle --data odd.npy --max-percentile 100",
            "odd.npy",
            {"max_percentile": 100},
            "warning: ",
            marks=pytest.mark.slow,
        ),
        ("model.circle", None, {}, "error: "),
        (
            "model.circle --weights-only int4 --config q.json",
            None,
            {"weights_only": "int4", "config": INT16},
            "error: ",
        ),
        ("recorded.circle --tune", None, {"tune": True}, "error: "),
    ],
)
def test_the_command_and_the_library_give_the_same_file_and_messages(line, data, options, outcome, capsys):
    Path("q.json").write_text(json.dumps(INT16))
    np.save("odd.npy", np.concatenate([random(99, 6, 6, 2), 1000 * random(1, 6, 6, 2)]))
    if data == "ranges.h5":
        jaxrt.calibrate("model.circle", "data.h5").save(data)
    main(["quantize", *line.split(), "-o", "out.circle"])
    printed = [text for text in capsys.readouterr().err.splitlines() if text.startswith(("warning", "error"))]
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", jaxrt.JaxrtWarning)
        try:
            jaxrt.quantize(line.split()[0], data, **options).save("library.circle")
            assert Path("library.circle").read_bytes() == Path("out.circle").read_bytes()
        except jaxrt.JaxrtError as error:
            errors.append(f"error: {error}")
    assert printed == [f"warning: {item.message}" for item in caught] + errors
    assert "".join(printed).startswith(outcome)


def test_a_configuration_may_come_through_a_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "w") as file:
            json.dump(INT16, file)
        model = run(f"quantize recorded.circle --config /dev/fd/{reader} -o out.circle")
    assert table(model, "a")[0] == "int16"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ini_file_as_windows_saves_it(encoding):
    lines = "[DEFAULT]", "stem=uint8", "[one-quantize]", "input_path=%(stem)s.circle", "force_quantparam=1"
    Path("one.cfg").write_text(
        "\n".join([*lines, "tensor_name=b", "scale=2", "zero_point=7"]), encoding, newline="\r\n"
    )
    model = run("one-quantize -C one.cfg -o out.circle --tensor_name a --scale 0.5 --zero_point 3")
    assert (table(model, "a"), table(model, "b")) == (("uint8", 0.5, 3), ("uint8", 2, 7))


def test_force_and_copy():
    flags = "--tensor_name a --scale 0.5 --zero_point 3 --tensor_name b --scale 0.1 --zero_point 7"
    model = run(f"one-quantize -i uint8.circle -o out.circle --force_quantparam {flags}")
    assert (table(model, "a"), table(model, "b")) == (("uint8", 0.5, 3), ("uint8", single(0.1), 7))
    model.save("forced.circle")
    copied = run("circle-quantizer --copy_quantparam a c forced.circle out.circle")
    assert table(copied, "c") == ("uint8", 0.5, 3)


def test_requantizing_keeps_the_real_numbers():
    before = run("quantize recorded.circle --dtype int8 -o out.circle")
    before.save("int8.circle")
    after = run("circle-quantizer --requantize INT8 uint8 int8.circle out.circle")
    assert table(before, "x") == ("int8", single(4 / 255), -64)
    assert table(after, "x") == ("uint8", single(4 / 255), 64)
    assert str(named(after, "a_w").type) == "uint8"
    assert np.array_equal(real(before, "a_w"), real(after, "a_w"))


def test_fake_quantization_of_a_model_with_float_ends():
    run("quantize recorded.circle --input-type float32 --output-type float32 -o out.circle").save("q.circle")
    names = [step.split()[1] for step in steps(run("circle-quantizer --fake_quantize q.circle out.circle"))]
    assert names[:4] == ["x_Quantize", "x_Quantize_FQ_Dequantize", "a", "a_FQ_Quantize"]
    assert names[-1] == "c_FQ_Quantize_FQ_Dequantize"


def test_profile_tables_are_written_on_request():
    mode = "--quantize_with_minmax float32 uint8 layer --output_type float32"
    model = run(f"circle-quantizer {mode} --generate_profile_data recorded.circle out.circle")
    tables = {entry.name: entry.raw for entry in model.graph.metadata}
    assert tables["ONE_op_table"].view("<u4").tolist() == [4, 0, 1, 0, 1, 1, 1, 2, 1, 2, 3, 1, 2]
    assert tables["ONE_source_table"].tobytes().endswith(b"\2\0\0\0\2\0\0\0c\0")


def test_the_stand_in_keeps_ones_result_for_a_mild_mask_and_says_so(capsys):
    net = Recorded()
    inputs = [net.source("x", -3, 3), net.constant(np.float32([0, 0, 0, -10197]), name="mask")]
    y = net.op("ADD", inputs, out=net.ranged("masked", -10197, 3))
    net.model(net.op("SOFTMAX", [y], out=net.ranged("p", 0, 1))).save("m.circle")
    model = run("circle-quantizer --quantize_with_minmax float32 uint8 layer m.circle out.circle")
    assert table(model, "masked")[1] == 40
    assert "attention mask 'mask'" in capsys.readouterr().err
    assert table(run("quantize m.circle -o out.circle"), "masked")[1] < 0.1


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("circle-quantizer uint8.circle", 255, "Use only one"),
        ("circle-quantizer --fake_quantize --requantize int8 uint8 uint8.circle", 255, "Use only one"),
        ("circle-quantizer --fake_quantize gone.circle", 1, "gone.circle"),
        ("circle-quantizer --force_quantparam gone 1 0 uint8.circle", 255, "no tensor named 'gone'"),
        ("circle-quantizer --force_quantparam a nan 0 uint8.circle", 255, "positive float32"),
        ("circle-quantizer --force_quantparam a 1 300 uint8.circle", 255, "out of range"),
        ("circle-quantizer --copy_quantparam a_w a uint8.circle", 255, "do not fit"),
        ("circle-quantizer --requantize int8 uint8 uint8.circle", 255, "no quantized int8"),
        (
            "circle-quantizer --quantize_weights float32 int8 layer model.circle",
            255,
            "Unsupported granularity",
        ),
        (
            "circle-quantizer --quantize_with_minmax float32 uint8 layer --config no model.circle",
            255,
            "Cannot open",
        ),
        (
            "one-quantize -i model.circle --quantized_dtype int16 -o",
            255,
            "circle_quantizer: ERROR: Layer-wise",
        ),
        ("one-quantize -i model.circle --ampq -o", 2, "required: --input_data"),
        ("one-quantize -i model.circle -C gone.cfg -o", 255, "cannot read the configuration"),
        ("one-quantize -i model.circle --requantize -o", 2, "required: --input_model_dtype"),
        ("quantize model.circle -o", 1, "no recorded ranges"),
        ("quantize model.circle --config data.h5 -o", 1, "Cannot parse config file"),
        ("quantize model.circle --data data.h5 --ranges data.h5 -o", 2, "not both"),
    ],
)
def test_failures_write_no_model(line, status, message, capsys):
    assert main([*line.split(), "out.circle"]) == status
    assert message in capsys.readouterr().err
    assert not Path("out.circle").exists()


@pytest.mark.skipif(not STORED.is_dir(), reason="needs ONE's stored results")
@pytest.mark.parametrize("case", ["Extra_Attention", "Extra_UNet"])
def test_our_fake_quantized_model_gives_ones_outputs(case):
    model = jaxrt.quantize(STORED / case / "uint8_channel.recorded.circle", effort="none", fake=True)
    expected = np.load(STORED / case / "uint8_channel.fake_quant.npz")["r0_o0"]
    with h5py.File(STORED / case / "inputs.h5") as file:
        found = model(file["value/0/0"][()])[0]
    assert np.isclose(found, expected, rtol=1e-6, atol=0).mean() > 0.98
