"""A slip in a configuration is an error, and what it states is used."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from builder import litert
from quantization.nets import FLOAT_ENDS, PLAIN, Recorded, chain, ints, named, random

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.cli.commands.quantize import command
from jaxrt.cli.main import main
from jaxrt.graph import Graph

LAYER = {"name": "b", "dtype": "int16"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain().save("m.circle")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"layer": [LAYER]}, "unknown key 'layer'; the nearest known key is 'layers'"),
        ({"LAYERS": [LAYER]}, "nearest known key is 'layers'"),
        ({"default_dtype": "int16"}, "nearest known key is 'default_quantization_dtype'"),
        ({"layers": [LAYER | {"granularty": "layer"}]}, "layer 0 .* 'granularty'; .* is 'granularity'"),
        ({"layers": [LAYER | {"min": 0, "max": 6}]}, "unknown key 'min'.*Ranges come from calibration"),
        ({"layers": [LAYER, {"name": "a", "type": "int16"}]}, "layer 1 .* 'type'; .* is 'dtype'"),
        ({"layers": [LAYER | {"alternates": {}}]}, "nearest known key is 'alternate'"),
        ({1: 2}, "unknown key '1'"),
        ([LAYER], "is a list, expected a dict"),
    ],
)
def test_unknown_keys(config, message):
    with pytest.raises(jaxrt.DataError, match=message):
        jaxrt.quantize(chain(), config=config)


def test_a_repeated_key():
    Path("q.json").write_text('{"layers": [{"name": "a", "name": "b", "dtype": "int16"}]}')
    with pytest.raises(jaxrt.DataError, match=r"q\.json.* the key 'name' 2 times"):
        jaxrt.quantize(chain(), config="q.json")


def test_the_file_that_ones_solver_writes_and_its_defaults():
    config = {"default_quantization_dtype": "int16", "default_granularity": "channel", "layers": []}
    Path("q.json").write_text(json.dumps(config | {"model_path": "m.circle"}))
    assert str(named(jaxrt.quantize(chain(), config="q.json"), "b").type) == "int16"
    assert str(named(jaxrt.quantize(chain(), config="q.json", dtype="uint8"), "b").type) == "uint8"
    by_layer = jaxrt.quantize(chain(), config={"default_granularity": "layer"})
    assert len(named(by_layer, "b_w").quantization.scale) == 1


@pytest.mark.parametrize(
    ("key", "meant"), [("granularty", "granularity"), ("Quantized-Dtype", "quantized_dtype")]
)
def test_a_misspelt_key_of_one_quantize(key, meant, capsys):
    Path("q.cfg").write_text(f"[one-quantize]\ninput_path=m.circle\noutput_path=out.circle\n{key}=x\n")
    assert main(["one-quantize", "-C", "q.cfg"]) == 255
    assert f"the nearest known key is '{meant}'" in capsys.readouterr().err
    assert not Path("out.circle").exists()


def test_a_tflite_file_gets_the_type_that_litert_runs():
    ends = [word for name, type in FLOAT_ENDS.items() for word in (f"--{name.replace('_', '-')}", type)]
    assert main(["quantize", "m.circle", *ends, "-o", "q.tflite"]) == 0
    model, x = jaxrt.load("q.tflite"), abs(random(1, 4))
    assert str(named(model, "b").type) == "int8"
    assert litert(model.graph, x)[0].tolist() == model(x)[0].tolist()


def types(model):
    """Of each dense layer's filter."""
    graph = model.graph
    return [str(graph.tensors[op.inputs[1]].type) for op in graph.operators if op.kind == "FULLY_CONNECTED"]


@pytest.mark.parametrize("effort", ["none", "fast"])
def test_the_later_selector_wins_then_a_name_in_the_file_and_then_the_command_line(effort):
    wide = {"select": "FULLY_CONNECTED", "dtype": "int16"}
    entries = [{"name": "a", "dtype": "uint8"}, wide, {"select": [2], "dtype": "float32"}]
    Path("q.json").write_text(json.dumps({"layers": entries}))
    line = ["quantize", "m.circle", "--effort", effort, "--config", "q.json", "-o", "q.circle"]
    assert main(line) == 0
    assert types(jaxrt.load("q.circle")) == ["uint8", "int16", "float32"]
    assert main([*line, "--layer", "0-1=float32", "--layer", "b = UINT8"]) == 0
    assert types(jaxrt.load("q.circle")) == ["float32", "uint8", "float32"]


def test_info_lists_what_a_selector_takes(capsys):
    assert main(["info", "m.circle", "--layers", "1-"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "op 1    FULLY_CONNECTED   'b' with 'b_w', 'b_b'",
        "op 2    FULLY_CONNECTED   'c' with 'c_w', 'c_b'",
    ]


def test_a_selector_gives_the_file_that_its_names_give():
    by_name = jaxrt.quantize(chain(), config={"layers": [{"names": ["b", "c"], "dtype": "int16"}]}, **PLAIN)
    selected = jaxrt.quantize(chain(), layers={range(1, 3): "int16"}, **PLAIN)
    assert serialize_graph(selected.graph) == serialize_graph(by_name.graph)


def dense_layers(*names):
    net = Recorded()
    y = net.source("x", -1, 3)
    for name in names:
        y = net.dense(y, name, -8, 8)
    return net.model(y)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ({"TRANSPOSE": "int16"}, ["uint8", "uint8"]),
        ({"0-3": "int16"}, ["int16", "uint8"]),
        ({4: "int16"}, ["uint8", "int16"]),
        ({"RELU": "int16"}, ["int16", "uint8"]),
        ({"*": "float32", "FULLY_CONNECTED": "int16"}, ["int16", "int16"]),
        ({"FULLY_CONNECTED": "int16", "relu": "float32"}, ["float32", "int16"]),
    ],
)
def test_kinds_and_positions_are_those_before_the_optimizer(layers, expected):
    net = Recorded()
    y = net.op("RELU", [net.dense(net.source("x", -1, 3), "a", -8, 8)], out=net.ranged("relu", 0, 8))
    for name, shape in (("there", (4, 1)), ("back", (1, 4))):
        y = net.op("TRANSPOSE", [y, ints(1, 0)], out=net.ranged(name, 0, 8, shape))
    result = jaxrt.quantize(net.model(net.dense(y, "b", -20, 30)), layers=layers)
    assert {"RELU", "TRANSPOSE"}.isdisjoint(op.kind for op in result.graph.operators)
    assert types(result) == expected


def test_names_that_look_like_selectors_stay_names(capsys):
    dense_layers("*", "k=v,0", "0").save("odd.circle")
    assert (
        main(["quantize", "odd.circle", "--layer", "k=v,0=int16", "--layer", "0=float32", "-o", "q.circle"])
        == 0
    )
    assert types(jaxrt.load("q.circle")) == ["uint8", "int16", "float32"]
    Path("q.json").write_text(json.dumps({"layers": [{"name": "?", "dtype": "int16"}]}))
    stand_in = (
        "circle-quantizer --quantize_with_minmax float32 uint8 channel --config q.json odd.circle q.circle"
    )
    assert main(stand_in.split()) == 255
    assert "No such layer named '?'" in capsys.readouterr().err


def test_positions_are_those_of_the_signature_that_runs():
    net, own = Recorded(), np.eye(4, dtype=np.float32)  # layers with equal weights would share a type
    first = net.subgraph(net.dense(net.dense(net.source("x", -1, 3), "p", -8, 8, own), "q", -8, 8, own))
    both = Graph((first, chain().graph.subgraphs[0]))
    result = jaxrt.quantize(jaxrt.Model(both, subgraph=1), layers={1: "int16"}, **PLAIN)
    assert [str(named(result, name).type) for name in ("q_w", "b_w")] == ["uint8", "int16"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": {"last": "float32", "*": "int16"}}, "'last' would change nothing.*wider ones first"),
        ({"layers": {0: "int16"}}, "operator 1 of subgraph 0 shares the name 'same'"),
        ({"layers": {"last": "float16"}}, "Unsupported layer type"),
        ({"layers": ["last"]}, "takes {selector: type}"),
        ({"layers": {"last": "uint8"}, "scheme": "w8"}, "type: int4, int8, int16 or float32"),
        ({"layers": {"last": "int8"}, "weights_only": "float16"}, "for all weights alike"),
        ({"config": {"layers": [{"name": "las", "dtype": "int16"}]}}, "named 'las'; did you mean 'last'"),
        ({"config": {"layers": [{"select": None, "dtype": "int16"}]}}, "cannot select layers by a NoneType"),
        ({"config": {"layers": [{"select": [], "dtype": "int16"}]}}, "selects nothing"),
    ],
)
def test_bad_selections(options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.quantize(dense_layers("same", "same", "last"), **options)


def test_layers_have_their_own_weights_in_a_model_that_stays_float():
    dense_layers("a", "b", "c").save("m.circle")
    flags = ["--scheme=w4", "--layer=0=int8", "--layer=c=float32"]
    assert main(["quantize", "m.circle", *flags, "-o", "q.circle"]) == 0
    graph = jaxrt.load("q.circle").graph
    assert [str(graph.tensors[op.inputs[1]].type) for op in graph.operators] == ["int8", "int4", "float32"]


@pytest.mark.parametrize("texts", [["b"], ["=int16"], ["int16=b"], ["b=int16", "b=uint8"]])
def test_a_malformed_layer_flag_is_a_usage_error(texts):
    assert main(["quantize", "m.circle", "-o", "q.circle", *(f"--layer={text}" for text in texts)]) == 2


def test_the_help_starts_with_five_options_and_loses_none(capsys):
    assert main(["quantize", "--help"]) == 0
    groups = capsys.readouterr().out.partition("\nOptions:\n")[2].split("\n\n")
    flags = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", group, re.MULTILINE) for group in groups]
    assert flags[0] == ["--output", "--data", "--scheme", "--effort", "--layer"]
    listed = {flag for group in flags for flag in group}
    assert listed == {"--help", *(option.opts[-1] for option in command.params[1:])}
