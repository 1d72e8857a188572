"""A slip in a configuration is an error, and what it states is used."""

import json
from pathlib import Path

import pytest
from builder import litert
from quantization.nets import FLOAT_ENDS, chain, named, random

import jaxrt
from jaxrt.cli.main import main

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
