"""`quantize` on tiny language models, as a user calls it."""

import json
from functools import cache

import numpy as np
import pytest
from builder import Builder
from quantized_cases import litert_optimized
from transformers_in_numpy import VOCABULARY, WIDTH, Tiny, divergence, sentences

import jaxrt
from jaxrt.accuracy.blocks import rounding
from jaxrt.accuracy.judge import Judge
from jaxrt.accuracy.work import work_by_width
from jaxrt.circle import serialize_graph
from jaxrt.cli.main import main
from jaxrt.graph import TensorType
from jaxrt.graph.batch import Batch
from jaxrt.runtime.runner import RunOptions

RECORDS, OTHERS = sentences(128), sentences(16, seed=1)
LLAMA, GPT = Tiny("llama"), Tiny("gpt")


@cache
def quantized(tiny, **options):
    return jaxrt.load(serialize_graph(jaxrt.quantize(tiny.model(), RECORDS, **options).graph))


def loss(tiny, model):
    run = model.float_io()
    return divergence(tiny.logits(OTHERS), np.concatenate([run(tokens[None])[0] for tokens in OTHERS]))


def filters(model):
    tensors = model.graph.tensors
    layers = (op for op in model.graph.operators if op.kind == "FULLY_CONNECTED")
    return {tensors[op.outputs[0]].name.split("/")[0].split("_")[0]: tensors[op.inputs[1]] for op in layers}


def share_without_head(model, widths):
    layers = [op for op in model.graph.operators if op.kind == "FULLY_CONNECTED"]
    body = model.cut(outputs=layers[-1].inputs[0])
    return work_by_width(body.graph.subgraphs[0])[widths]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "options", "widths", "type"),
    [
        (LLAMA, {"scheme": "w4a16"}, "w4a16", TensorType.UINT4),
        (GPT, {"scheme": "w4", "group_size": 32}, "w4a32", TensorType.GGML_Q4_0),
        (GPT, {"scheme": "w4a16"}, "w4a16", TensorType.UINT4),
    ],
)
def test_four_bits_lose_far_less_than_by_the_nearest_steps(tiny, options, widths, type):
    model = quantized(tiny, **options)
    nearest = jaxrt.quantize(tiny.model(), scheme="w4", effort="none", layers={"head": "w8"})
    assert loss(tiny, model) < loss(tiny, nearest) / 3
    assert filters(model)["down1"].type is type
    assert share_without_head(model, widths) >= 0.9 - 0.06  # the bridge is a twentieth of so small a model
    tables = [t for t in model.graph.tensors if t.shape == (VOCABULARY, WIDTH) and t.type is not type]
    assert {t.type for t in tables} <= {TensorType.UINT8, TensorType.GGML_Q8_0}
    assert len([t for t in tables if t.name.startswith("table")]) == 1
    assert len(filters(model)["head"].used_by) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "most"), [("w8a8", 0.02), ("w8a16", 0.002)])
def test_eight_bits(scheme, most):
    model = quantized(LLAMA, scheme=scheme)
    assert loss(LLAMA, model) < most
    assert work_by_width(model.graph.subgraphs[0])[scheme] >= 0.9
    assert not any(t.type.is_float for t in model.graph.tensors)
    assert len(filters(model)["head"].used_by) == 2


@pytest.mark.slow
def test_a_tflite_model_runs_in_litert():
    model = quantized(GPT, scheme="w4a16", target="tflite")
    tables = [
        t for t in model.graph.tensors if t.shape == (VOCABULARY, WIDTH) and t.type is not TensorType.INT4
    ]
    assert len({t.buffer for t in tables if t.name.startswith("table")}) == 1
    found = [litert_optimized(model.graph, tokens[None])[0] for tokens in OTHERS]
    assert (
        divergence(GPT.logits(OTHERS), np.concatenate(found) * model.outputs[0].quantization.scale[0]) < 0.04
    )


@pytest.mark.parametrize("group_size", [None, 32])
def test_litert_runs_weights_alone_with_their_table(group_size, tmp_path):
    model = jaxrt.quantize(GPT.model(), scheme="w4", group_size=group_size, target="tflite")
    model.save(tmp_path / "w4.tflite")
    assert filters(model)["head"].type is TensorType.INT8
    assert len(filters(model)["head"].used_by) == 2
    expected = model(OTHERS[:1])[0]
    # LiteRT rounds the activations to 8 bits as it goes.
    assert divergence(np.float64(expected), litert_optimized(model.graph, OTHERS[:1])[0]) < 0.005


def test_learned_rotations_round_better_without_any_records():
    def error(model):
        return np.mean(
            [
                np.square(t.quantization.scale).mean()
                for t in filters(model).values()
                if t.type is TensorType.INT4
            ]
        )

    fast, best = (jaxrt.quantize(LLAMA.model(), scheme="w4", effort=effort) for effort in ("fast", "best"))
    assert error(best) < 0.8 * error(fast)
    assert loss(LLAMA, best) < loss(LLAMA, fast)


def test_a_configuration_sets_layers_apart():
    config = {"layers": [{"select": "down*", "dtype": "w8"}, {"name": "q1", "dtype": "float32"}]}
    model = jaxrt.quantize(LLAMA.model(), scheme="w4", config=config, layers={"head": "int4"})
    types = {name: str(tensor.type) for name, tensor in filters(model).items()}
    assert [types[name] for name in ("down0", "down1", "q1", "q0", "head")] == [
        "int8",
        "int8",
        "float32",
        "int4",
        "int4",
    ]
    assert len(filters(model)["head"].used_by) == 2


@pytest.mark.slow
def test_a_stopped_run_goes_on_to_the_same_file(tmp_path, monkeypatch):
    path, options, calls = tmp_path / "kept", {"scheme": "w4", "group_size": 32}, []
    fit = rounding.fit_layer

    def counted(*arguments):
        calls.append(None)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return fit(*arguments)

    expected = serialize_graph(jaxrt.quantize(GPT.model(), RECORDS, force=True, **options).graph)
    monkeypatch.setattr(rounding, "fit_layer", counted)
    with pytest.raises(KeyboardInterrupt):
        jaxrt.quantize(GPT.model(), RECORDS, checkpoint=path, **options)
    path.write_bytes(path.read_bytes()[:-10])  # the last step was cut short
    resumed = jaxrt.quantize(GPT.model(), RECORDS, checkpoint=path, **options)
    assert serialize_graph(resumed.graph) == expected
    assert len(calls) - 5 == 9 - 3
    assert not path.exists()


def test_the_command_says_what_it_did_and_how_close_the_model_is(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    GPT.model().save("model.circle")
    np.save("tokens.npy", RECORDS)
    (tmp_path / "config.json").write_text(json.dumps({"layers": [{"name": "up0", "dtype": "int8"}]}))
    options = "--data tokens.npy --scheme w4 --group-size 32 --config config.json"
    assert not main(["quantize", "model.circle", *options.split(), "-o", "w4.circle"])
    printed = capsys.readouterr()
    assert "KL divergence 0.0" in printed.out and "next-token agreement" in printed.out
    assert "rotated 8 heads" in printed.err
    assert filters(jaxrt.load("w4.circle"))["up0"].type is TensorType.GGML_Q8_0
    assert not list(tmp_path.glob("*checkpoint*"))


def test_a_model_that_predicts_other_tokens_has_collapsed_whatever_its_cosine(monkeypatch):
    monkeypatch.setattr("jaxrt.accuracy.verdict._MOST_DIVERGENCE", 1e-3)
    monkeypatch.setattr("jaxrt.pipelines.quantize_check._blame", lambda *_: "")
    with pytest.raises(jaxrt.ModelError, match=r"collapsed.*cosine 0\.9.*KL divergence"):
        jaxrt.quantize(GPT.model(), RECORDS, scheme="w4", group_size=32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w4a16", "group_size": 32}, "groups are for weights under float activations"),
        ({"scheme": "w8", "group_size": 32, "target": "tflite"}, "only of 4-bit weights"),
        ({"scheme": "w4", "group_size": 16, "target": "tflite"}, "multiples of 32"),
        ({"scheme": "w4", "group_size": 320, "target": "tflite", "effort": "none"}, "no weights can have"),
        ({"scheme": "w4", "group_size": 0}, "at least 2"),
        ({"weights_only": "int16", "group_size": 32}, "4- and 8-bit weights"),
        ({"scheme": "w4", "layers": {"q0": "w8a8"}}, "keeps them float"),
        ({"scheme": "w4a16", "layers": {"q0": "w8"}}, "integer weights alone"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.quantize(LLAMA.model(), **options)


def test_convolutions_are_fitted_too_and_the_other_methods_say_that_they_do_not_apply(capsys):
    b, random = Builder(), np.random.default_rng(0)
    window = {"stride_w": 1, "stride_h": 1, "padding": "SAME"}

    def weights(*shape):
        return random.normal(size=shape).astype(np.float32)

    x = b.input((1, 6, 6, 4))
    for kind, table, filter, options in (
        ("CONV_2D", "Conv2DOptions", weights(8, 3, 3, 4), {}),
        ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", weights(1, 3, 3, 8), {"depth_multiplier": 1}),
    ):
        x = b.op(kind, [x, filter, weights(8)], table, out=b.tensor((1, 6, 6, 8)), **window, **options)
    model = b.model(x)
    images = weights(100, 1, 1, 4) + weights(100, 6, 6, 4) / 5 + 1
    fitted = jaxrt.quantize(model, images[:80], scheme="w4", progress=True)
    errors = [
        sum(np.square(m(image[None])[0] - model(image[None])[0]).sum() for image in images[80:])
        for m in (fitted, jaxrt.quantize(model, scheme="w4"))
    ]
    assert errors[0] < errors[1] / 3
    assert "not rotated: no residual stream" in capsys.readouterr().err


def test_the_logits_of_the_last_token_alone_are_checked_as_logits():
    b, table = Builder(), LLAMA.weights["table"]
    rows = b.op("GATHER", [table, b.input((1, 1), np.int64)], "GatherOptions", out=b.tensor((1, 1, WIDTH)))
    shares = b.op("SOFTMAX", [rows], "SoftmaxOptions", out=b.tensor((1, 1, WIDTH)), beta=1.0)
    model = b.model(
        b.op("FULLY_CONNECTED", [shares, table], "FullyConnectedOptions", out=b.tensor((1, VOCABULARY)))
    )
    (output,) = Judge(model, [Batch(0, 2, (np.int64([[[3]], [[5]]]),))], RunOptions()).measure(model)
    assert (output.mean("kl_divergence"), output.mean("next_token_agreement")) == (0, 1)
