"""Prefill and decode quantized together: one set of weights, and a cache whose integers can be fed back."""

import re
import warnings

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from builder import Builder
from cached_pairs import (
    DEPTH,
    HEADS,
    LAYERS,
    LENGTH,
    TOKENS,
    loaded,
    logits_of,
    one_model,
    subgraph,
    two_models,
    weights,
    without_embeddings,
)
from click.testing import CliRunner

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.cli.commands.quantize import command
from jaxrt.graph import TensorType

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning", "ignore:tuning gained nothing")
CACHE = 2 * LAYERS


def grid(tensor):
    return tensor.type, tensor.quantization.scale, tensor.quantization.zero_point


def real(values, tensor):
    return (np.asarray(values, np.float64) - tensor.quantization.zero_point[0]) * tensor.quantization.scale[0]


def filters(graph):
    return [graph.tensors[op.inputs[1]] for op in graph.operators if op.kind == "FULLY_CONNECTED"]


def assert_fit_together(prefill, decode, layers=4 * LAYERS + 1):
    sides = prefill.output_tensors, decode.input_tensors, decode.output_tensors
    for ends in zip(*(side[-CACHE:] for side in sides), strict=True):
        assert len(set(map(grid, ends))) == 1
    assert len(filters(decode)) == layers
    for a, b in zip(filters(prefill), filters(decode), strict=True):
        assert a.type.is_integer
        assert grid(a) == grid(b)
        np.testing.assert_array_equal(a.data, b.data)


def stepped_logits(run_prefill, run_decode, decode, tokens, start):
    """TICO's convention, written out. Returns prefill's stored logits and decode's, from `start` on."""
    logits, *filled = run_prefill(tokens[None])
    cache, found = [np.array(entries[:, :, :-1]) for entries in filled], []
    limits, zero = np.iinfo(decode.input_tensors[2].dtype), decode.input_tensors[2].quantization.zero_point[0]
    for position in range(start, LENGTH - 1):
        mask = np.full((1, 1, 1, LENGTH), max(limits.min, -32767), limits.dtype)
        mask[..., :position] = mask[..., -1] = zero
        step, *new = run_decode(tokens[None, [position]], np.int32([position]), mask, *cache)
        for past, entry in zip(cache, new, strict=True):
            past[:, :, position] = entry[:, :, 0]
        found.append(np.array(step[0, 0]))
    return np.asarray(logits)[0, start:-1], np.array(found)


def error_of(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.slow
def test_two_models_with_no_names_to_go_by():
    prefill, decode = two_models("entry")
    model = jaxrt.quantize({"prefill": prefill, "decode": decode}, TOKENS, scheme="w8a16")
    graph = model.graph
    assert [signature.key for signature in graph.signatures] == ["prefill", "decode"]
    assert_fit_together(*graph.subgraphs)
    whole, stepped = stepped_logits(
        model, jaxrt.Model(graph, signature="decode"), graph.subgraphs[1], TOKENS[0], 3
    )
    np.testing.assert_array_equal(stepped, whole)
    masked = [
        [s.operators[s.tensors[op.inputs[0]].defined_by] for op in s.operators if op.kind == "SOFTMAX"]
        for s in graph.subgraphs
    ]
    grids = [
        [grid(s.tensors[op.inputs[1]]) for op in ops] for s, ops in zip(graph.subgraphs, masked, strict=True)
    ]
    assert grids[0] == grids[1]
    assert error_of(real(stepped, graph.subgraphs[1].output_tensors[0]), logits_of(TOKENS[0])[3:-1]) < 0.05
    assert jaxrt.generate(model, [3, 17], 10) == jaxrt.generate(model, [3, 17], 10, cache=False)


@pytest.mark.parametrize("options", [{"effort": "none"}, {"effort": "none", "scheme": "w8a16"}])
def test_two_signatures_run_in_litert(options):
    graph = jaxrt.quantize(one_model("entry"), TOKENS, target="tflite", force=True, **options).graph
    decode, prefill = graph.subgraphs
    assert_fit_together(prefill, decode)
    content = serialize_graph(graph, tflite=True)
    assert all(content.count(filter.raw.tobytes()) == 1 for filter in filters(decode))
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)

    def runner(signature):
        def run(*inputs):
            named = dict(zip((name for name, _ in signature.inputs), inputs, strict=True))
            outputs = interpreter.get_signature_runner(signature.key)(**named)
            return [outputs[name] for name, _ in signature.outputs]

        return run

    _, stepped = stepped_logits(*map(runner, graph.signatures[::-1]), decode, TOKENS[0], 3)
    assert error_of(real(stepped, decode.output_tensors[0]), logits_of(TOKENS[0])[3:-1]) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["whole", "longer", "growing"])
def test_other_forms_of_cache(form):
    model = one_model(form, "kv_cache_{}", "kv_cache_{}")
    decode, prefill = jaxrt.quantize(model, TOKENS, effort="none", force=True).graph.subgraphs
    assert_fit_together(prefill, decode)
    assert all(tensor.type.is_integer for tensor in decode.tensors)
    if form == "whole":
        assert [*map(grid, prefill.input_tensors[-CACHE:])] == [*map(grid, prefill.output_tensors[-CACHE:])]


@pytest.mark.slow
def test_hidden_states_in_place_of_tokens():
    prefill, decode = map(without_embeddings, two_models("whole"))
    table, positions, *_ = weights()
    mask = np.float32(-1e9) * (1 - np.tri(LENGTH, dtype=np.float32))[None, None]
    empty = [np.zeros((1, HEADS, LENGTH, DEPTH), np.float32)] * CACHE
    data = [(table[row][None], positions, np.arange(LENGTH, dtype=np.int32), mask, *empty) for row in TOKENS]
    subgraphs = jaxrt.quantize([prefill, decode], data, effort="none", force=True).graph.subgraphs
    assert_fit_together(*subgraphs)
    assert [*map(grid, subgraphs[0].input_tensors[-CACHE:])] == [
        *map(grid, subgraphs[1].input_tensors[-CACHE:])
    ]


@pytest.mark.slow
def test_rounding_and_tuning_change_the_filters_of_both(capsys):
    """With no head, this is no language model, and takes the methods of any other."""
    pair = [loaded(subgraph(count, "entry", with_logits=False)) for count in (LENGTH, 1)]
    options = {"scheme": "w4a8", "effort": "best", "tune_steps": 60, "force": True, "progress": True}
    prefill, decode = jaxrt.quantize(pair, TOKENS, **options).graph.subgraphs
    assert re.search(r"error feedback.*%\n", capsys.readouterr().err)  # and not left out
    assert_fit_together(prefill, decode, layers=4 * LAYERS - 2)  # the cache needs no last attention


@pytest.mark.slow
def test_a_layer_set_apart_is_so_in_both():
    model = jaxrt.quantize(two_models("entry"), TOKENS, layers={"k1": "int16"}, effort="none", force=True)
    assert_fit_together(*model.graph.subgraphs)
    assert [filter.type for filter in filters(model.graph.subgraphs[1])].count(TensorType.INT16) == 1


@pytest.mark.slow
def test_the_command_writes_a_file_for_each_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    floats = two_models("entry")
    for model, name in zip(floats, ("prefill.circle", "decode.circle"), strict=True):
        model.save(name)
    np.save("tokens.npy", TOKENS)
    words = [
        "decode.circle",
        "prefill.circle",
        "--data",
        "tokens.npy",
        "--effort",
        "none",
        "--dtype",
        "int16",
        "-o",
        "d.circle",
    ]
    result = CliRunner().invoke(
        command, [*words, "-o", "p.circle", "--tie", "1-4=3-6"], catch_exceptions=False
    )
    assert "steps of 'decode' with the integer cache" in result.stdout
    assert "'mask' is the additive mask of the new token last" in result.stderr
    graphs = [jaxrt.load(name).graph for name in ("p.circle", "d.circle")]
    assert_fit_together(*(graph.subgraphs[0] for graph in graphs))
    for graph, original in zip(graphs, floats, strict=True):
        assert (len(graph.subgraphs), graph.signatures) == (1, ())
        assert {"k0", "logits"} <= {t.name for t in graph.tensors} & {t.name for t in original.graph.tensors}
    for more in (["-o", "a.circle", "-o", "b.circle"], ["-o", "p.tflite"]):
        assert CliRunner().invoke(command, [*words, *more]).exit_code == 2


def test_a_pair_that_does_not_fit():
    with pytest.raises(jaxrt.ModelError, match=r"does not repeat its results\. The best guess is off by"):
        jaxrt.quantize(two_models("entry", seed=1), TOKENS)


@pytest.mark.slow
def test_ranges_stand_in_for_records_of_decode():
    """The way for a decode of any convention. Only names or `ties` can then say what is tied."""
    graph = one_model("entry", "a_{}", "b_{}").graph
    past = [np.resize(np.float32([-1, 9]), (1, HEADS, LENGTH - 1, DEPTH))] * CACHE
    steps = [(TOKENS[:1, :1], np.int32([1]), np.float32([[[[0] + [-1e4] * (LENGTH - 2) + [0]]]]), *past)]
    parts = (
        jaxrt.calibrate(jaxrt.Model(graph), steps),
        jaxrt.calibrate(jaxrt.Model(graph, subgraph=1), TOKENS),
    )
    ranges, options = jaxrt.Ranges.merge(*parts, renumber=True), {"dtype": "int16", "effort": "none"}
    with pytest.warns(
        jaxrt.JaxrtWarning, match="'prefill:b_k_0' and the input 'decode:a_k_0' look like a cache"
    ):
        untied = jaxrt.quantize(jaxrt.Model(graph), ranges, **options)
    with pytest.raises(jaxrt.ModelError, match=r"cannot be fed back|does not repeat"):
        jaxrt.generate(untied, [1], 2)
    decode, prefill = jaxrt.quantize(
        jaxrt.Model(graph), ranges, ties={"b_*": "a_*"}, **options
    ).graph.subgraphs
    assert_fit_together(prefill, decode)
    assert prefill.output_tensors[1].quantization.scale[0] * 32767 >= 8.99


def cell(state, new_state):
    """A recurrent cell, whose tanh fixes the scale of the new state."""
    net, random = Builder(), np.random.default_rng(0)
    x, h = net.input((1, 8), name="x"), net.input((1, 8), name=state)
    a, b = (random.normal(size=(8, 8)).astype(np.float32) / 3 for _ in range(2))
    terms = [
        net.op("FULLY_CONNECTED", [v, w, None], "FullyConnectedOptions", out=net.tensor((1, 8)))
        for v, w in ((x, a), (h, b))
    ]
    total = net.op("ADD", terms, "AddOptions", out=net.tensor((1, 8), name="y"))
    data = tuple(random.uniform(-top, top, (40, 8)).astype(np.float32) for top in (1, 2))
    return net.model(total, net.op("TANH", [total], out=net.tensor((1, 8), name=new_state))), data, (a, b)


@pytest.mark.parametrize(
    "options",
    [
        {"effort": "none"},
        {"effort": "none", "target": "tflite", "scheme": "w8a16"},
        pytest.param({"effort": "best", "tune_steps": 30}, marks=pytest.mark.slow),
    ],
)
def test_a_state_within_one_graph(options):
    model, (x, h), (a, b) = cell("state_in", "state_out")
    quantized = jaxrt.quantize(model, (x, h), **options)
    assert grid(quantized.inputs[1]) == grid(quantized.outputs[1])
    assert quantized.outputs[1].name == "state_out"
    found = [quantized.float_io()(x[[row]], h[[row]])[1][0] for row in range(len(x))]
    assert error_of(np.array(found), np.tanh(x @ a.T + h @ b.T)) < 0.03


def test_the_widest_type_holds_for_a_whole_tie():
    model, data, _ = cell("h", "h_new")
    quantized = jaxrt.quantize(model, data, effort="none", input_type="uint8,int16")
    assert grid(quantized.inputs[1]) == grid(quantized.outputs[1])
    assert [t.type for t in quantized.outputs] == [TensorType.UINT8, TensorType.INT16]


def test_an_untied_state_is_reported():
    model, data, _ = cell("a", "b")
    with pytest.warns(jaxrt.JaxrtWarning, match="the output 'b' and the input 'a' look like a cache"):
        jaxrt.quantize(model, data, effort="none")
    with warnings.catch_warnings(action="error", category=jaxrt.JaxrtWarning):
        tied, free = (jaxrt.quantize(model, data, effort="none", ties=ties) for ties in ("b=a", "none"))
    assert grid(tied.inputs[1]) == grid(tied.outputs[1])
    assert grid(free.inputs[1]) != grid(free.outputs[1])


def test_the_search_for_wide_layers_says_that_it_ties_nothing():
    model, data, _ = cell("h", "h_new")
    with pytest.raises(jaxrt.JaxrtWarning, match="'h_new' and the input 'h' look like a cache"):
        jaxrt.mix_precision(model, data, cosine=0.9)


def test_weights_alone_are_stored_once():
    graph = jaxrt.quantize(two_models("entry"), scheme="w8").graph
    content = serialize_graph(jaxrt.load(serialize_graph(graph)).graph)
    assert [content.count(filter.raw.tobytes()) for filter in filters(graph.subgraphs[1])] == [1] * (
        4 * LAYERS + 1
    )
