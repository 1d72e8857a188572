"""Each method for transformers against its statement in NumPy."""

import numpy as np
import pytest
from builder import Builder
from transformers_in_numpy import DEPTH, HEADS, WIDTH, Tiny, sentences

import jaxrt
from jaxrt.accuracy.blocks import fitting
from jaxrt.accuracy.blocks.job import Job
from jaxrt.accuracy.blocks.noise import LayerNoise, input_factors, output_factors
from jaxrt.accuracy.blocks.scaling import scale_input, scale_output
from jaxrt.accuracy.blocks.statistics import input_channels, output_channels, products
from jaxrt.accuracy.error_feedback import Grid, round_with_feedback
from jaxrt.accuracy.layers import is_layer
from jaxrt.accuracy.rewrites import optimized
from jaxrt.accuracy.rotation.matrices import learned_matrix, mixing_matrix
from jaxrt.accuracy.rotation.rotating import rotated
from jaxrt.graph import TensorType
from jaxrt.graph.batch import Batch
from jaxrt.graph.edit.opening import close_drafts, open_drafts
from jaxrt.quantization.weight_formats import Rounded, WeightFormat
from jaxrt.runtime.runner import RunOptions

UINT4 = WeightFormat(TensorType.UINT4)
TOKENS = sentences(1)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def prepared(tiny, target="circle"):
    return optimized(tiny.model().graph, target)


def logits(graph):
    return jaxrt.Model(graph)(TOKENS)[0]


def filter_of(graph, layer):
    (op,) = [
        op
        for op in open_drafts(graph)[0].operators()
        if op.outputs[0].name.split("/")[0] == layer and is_layer(op)
    ]
    return op.sources[1].tensor.data


@pytest.mark.parametrize("size", [4, 64, 36, 7])
def test_a_mixing_matrix_is_orthogonal_keeps_the_ones_and_spreads_a_channel(size):
    matrix = mixing_matrix(size, 0)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-6)
    np.testing.assert_allclose(np.ones(size) @ matrix, 1, atol=1e-5)
    assert size < 32 or abs(matrix).max() < 0.6


@pytest.mark.parametrize(("family", "target"), [("llama", "circle"), ("gpt", "tflite")])
def test_rotation_is_quarot_and_keeps_the_function(family, target):
    tiny = Tiny(family)
    result, w = rotated(prepared(tiny, target), Job(0, [], RunOptions()), seed=3), tiny.weights
    np.testing.assert_allclose(logits(result.graph), tiny.logits(TOKENS), atol=1e-4)

    stream, head = mixing_matrix(WIDTH, 3), mixing_matrix(DEPTH, 3)
    written, read = (np.kron(np.eye(heads), head) for heads in (len(w["v1"]) // DEPTH, HEADS))
    expected = {
        "k1": w["k1"] * w["first1"] @ stream,
        "v1": written.T @ (w["v1"] * w["first1"]) @ stream,
        "o1": stream.T @ w["o1"] @ read,
        "down0": stream.T @ w["down0"],
        "head": w["table"] @ stream,
    }
    for layer, values in expected.items():
        np.testing.assert_allclose(filter_of(result.graph, layer), values, atol=1e-5, err_msg=layer)
    assert result.heads == tiny.blocks * len(w["v1"]) // DEPTH


def test_heads_stay_apart_where_the_file_declares_one_token():
    b, heads, depth = Builder(), 96, 4
    width, order = heads * depth, np.int32([0, 2, 1, 3])

    def dense(x, *shape):
        y = b.tensor((1, -1, shape[0]))
        return b.op(
            "FULLY_CONNECTED", [x, normal(*shape)], "FullyConnectedOptions", out=y, keep_num_dims=True
        )

    def reshape(x, *shape):
        return b.op("RESHAPE", [x, np.int32(shape)], out=b.tensor(shape))

    values = reshape(dense(b.input((1, -1, 8)), width, 8), 1, -1, heads, depth)
    values = b.op("TRANSPOSE", [values, order], out=b.tensor((1, heads, -1, depth)))
    factors = [b.input((1, heads, -1, -1)), values]
    mixed = b.op("BATCH_MATMUL", factors, "BatchMatMulOptions", out=b.tensor((1, heads, -1, depth)))
    mixed = b.op("TRANSPOSE", [mixed, order], out=b.tensor((1, -1, heads, depth)))
    model = b.model(dense(reshape(mixed, 1, -1, width), 8, width))
    result, inputs = (
        rotated(model.graph, Job(0, [], RunOptions()), 0),
        [normal(1, 3, 8), normal(1, heads, 3, 3)],
    )
    np.testing.assert_allclose(jaxrt.Model(result.graph)(*inputs)[0], model(*inputs)[0], atol=1e-3)
    assert result.heads == heads


def test_a_tensor_that_keeps_its_name_through_a_rotation_keeps_its_values():
    graph = prepared(Tiny(blocks=1), "tflite")
    before, after = (
        jaxrt.Model(g).activations(TOKENS) for g in (graph, rotated(graph, Job(0, [], RunOptions()), 0).graph)
    )
    assert "q0" in after
    for name in set(before) & set(after):
        np.testing.assert_allclose(after[name], before[name], rtol=1e-3, atol=1e-3, err_msg=name)


def test_values_that_leave_the_graph_are_not_rotated():
    graph = prepared(Tiny(gives_values=True, is_tied=False))
    result = rotated(graph, Job(0, [], RunOptions()), seed=0)
    assert (result.heads, result.streams) == (0, 15)
    for found, expected in zip(*(jaxrt.Model(g)(TOKENS) for g in (result.graph, graph)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_stream_that_begins_and_ends_outside_the_graph_gets_bridges():
    whole = jaxrt.Model(prepared(Tiny(is_tied=False)))
    last = whole.graph.tensors[whole.graph.operators[-2].inputs[0]].name
    body, x = whole.cut(inputs="embedded", outputs=last), normal(1, TOKENS.size, WIDTH)
    result = rotated(body.graph, Job(0, [], RunOptions()), seed=0)
    turned = jaxrt.Model(result.graph)
    assert result.streams == 14 + 2
    assert [t.name for t in turned.inputs + turned.outputs] == ["embedded", last]
    np.testing.assert_allclose(turned(x)[0], body(x)[0], atol=1e-4)


def test_a_learned_rotation_finds_the_axes_on_which_rows_have_no_tails():
    hidden = mixing_matrix(8, 1)
    vectors, start = np.sign(normal(3000, 8)) @ hidden.T, mixing_matrix(8, 2)
    matrix = learned_matrix(vectors, start, 100)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(8), atol=1e-5)
    np.testing.assert_allclose(np.ones(8) @ matrix, 1, atol=1e-5)
    assert np.mean((vectors @ start) ** 4) > 2
    assert np.mean((vectors @ matrix) ** 4) == pytest.approx(1, abs=0.01)  # the least that there is


def test_the_correction_for_earlier_layers_is_least_squares():
    x, weights = normal(1, 500, 20), normal(1, 6, 20)
    q, skip = 0.8 * x + 0.2 * normal(1, 500, 20, seed=1), normal(1, 500, 6) / 10 + x[..., :6] / 5
    found = fitting.corrected_weights(weights, products(x, q, skip, centred=False), 0)
    expected = np.linalg.lstsq(q[0], x[0] @ weights[0].T + skip[0])[0].T
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_the_bias_takes_the_mean_error():
    x, weights = normal(1, 500, 20) + 3, normal(1, 6, 20)
    q, skip = x + 0.5, normal(1, 500, 6) + 1
    rounded, shift = fitting.fit_layer(weights, products(x, q, skip, centred=True), 500, UINT4)
    errors = q[0] @ rounded.values().T + shift - (x[0] @ weights[0].T + skip[0])
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=1e-4)


def test_one_huge_token_does_not_outweigh_the_others():
    x = normal(1, 1000, 8)
    x[0, 0] *= 1000
    power = np.square(x[0], dtype=float).sum(1)
    weights = np.minimum(1, np.sqrt(4 * np.median(power) / power))
    expected = (x[0].T * weights) @ x[0] / weights.sum()
    np.testing.assert_allclose(products(x, x, None, centred=False).covariance[0], expected, atol=1e-4)


def test_gptq_with_a_scale_for_each_group():
    weights, covariance = normal(1, 5, 96), np.cov((normal(2000, 96) @ normal(96, 96)).T) + np.eye(96)
    scale = np.repeat(abs(weights).reshape(5, 3, 32).max(2) / 7 * [1, -1, 1], 32, axis=1).astype(np.float32)
    grid = Grid(scale[None], np.full((1, 5), -8), np.full((1, 5), 7))
    moved = round_with_feedback(weights, covariance[None].copy(), grid, 10**15, damping=0)

    expected, inverse = np.float64(weights[0]), np.linalg.inv(covariance)
    for term in np.argsort(-np.diag(covariance)):
        rounded = np.clip(np.rint(expected[:, term] / scale[:, term]), -8, 7) * scale[:, term]
        expected -= np.outer(expected[:, term] - rounded, inverse[term] / inverse[term, term])
        inverse -= np.outer(inverse[:, term], inverse[term]) / inverse[term, term]
        inverse[term, :] = inverse[:, term] = 0
    np.testing.assert_allclose(np.clip(np.rint(moved[0] / scale), -8, 7) * scale, expected, atol=1e-5)


def test_the_search_clips_each_row_where_its_weighted_error_is_least():
    weights, variances = (
        np.float32(np.random.default_rng(0).standard_t(4, (40, 200))),
        np.exp(normal(40, 200)),
    )

    def error(shrink):
        scale = np.ptp(weights, axis=1, keepdims=True) * shrink / 15
        zero = np.rint(-weights.min(axis=1, keepdims=True) * shrink / scale)
        return (
            np.square(np.clip(np.rint(weights / scale), -zero, 15 - zero) * scale - weights) * variances
        ).sum(1)

    found = Rounded.nearest(weights, UINT4, fitting.best_grid(weights, variances, UINT4)).values()
    least = np.min([error(shrink) for shrink in np.linspace(1, 0.5, 11)], axis=0)
    np.testing.assert_allclose((np.square(found - weights) * variances).sum(1), least, rtol=1e-3)
    assert least.sum() < 0.8 * error(1).sum()


def noise_of(x, weights, format, bits):
    outputs = output_channels(x, weights, np.zeros(len(weights), np.float32), None)
    return LayerNoise(weights, format, bits, input_channels(x), outputs)


def in_bytes(x):
    step = np.ptp(x) / 255
    return np.rint(x / step) * step


@pytest.mark.parametrize(("format", "bits"), [(UINT4, None), (WeightFormat(TensorType.UINT8), 8)])
def test_scaling_the_inputs_lowers_the_error_as_predicted(format, bits):
    x, weights = normal(2000, 128), normal(48, 128)
    x[:, :24] *= 12
    model, y = noise_of(x, weights, format, bits), x @ weights.T

    def error(factors):
        found = (in_bytes(x * factors) if bits else x * factors) @ Rounded.nearest(
            weights / factors, format
        ).values().T
        return (np.square(found - y).sum(1) / np.square(y).sum(1)).mean()

    factors, ones = input_factors([model]), np.ones(128, np.float32)
    assert factors[:24].max() < factors[24:].min()
    assert error(factors) < 0.7 * error(ones)
    for each in (ones, factors):
        assert model.of_inputs(each) == pytest.approx(error(each), rel=0.3)


def test_scaling_the_outputs_lowers_the_error_as_predicted():
    x, weights = normal(2000, 32), normal(64, 32)
    even = output_factors(noise_of(x, weights, UINT4, 8))
    weights[0] *= 20
    model, y = noise_of(x, weights, UINT4, 8), x @ weights.T
    factors = output_factors(model)
    error = (np.square(in_bytes(y / factors) * factors - y).sum(1) / np.square(y).sum(1)).mean()
    assert (even == 1).all()
    assert model.of_outputs(factors) == pytest.approx(error, rel=0.3)
    assert error < model.of_outputs(even) / 10


@pytest.mark.parametrize(("family", "added"), [("llama", 2), ("gpt", 3)])
def test_factors_fold_into_the_weights_before_where_they_can(family, added):
    tiny = Tiny(family)
    graph = prepared(tiny)
    (draft,) = drafts = open_drafts(graph)
    named = {op.outputs[0].name.split("/")[0]: op for op in filter(is_layer, draft.operators())}
    for names in (["q0", "k0", "v0"], ["o0"], ["down0"]):
        layers = [named[name] for name in names]
        scale_input(layers, np.exp(normal(layers[0].sources[1].tensor.shape[1])), may_change_layers=True)
    scale_output(named["k1"], np.exp(normal(len(tiny.weights["k1"]))))
    scaled = close_drafts(graph, drafts)
    assert len(scaled.operators) == len(graph.operators) + added
    np.testing.assert_allclose(logits(scaled), tiny.logits(TOKENS), atol=1e-4)


def test_stages_give_the_models_tensors_and_blocks_share_their_code():
    graph, tokens = prepared(Tiny(blocks=4, is_tied=False)), sentences(3)
    (draft,), job = open_drafts(graph), Job(0, [Batch(0, 3, (tokens[:, None],))], RunOptions())
    stream, compiled, kept = job.stream(draft), [], []
    for stage in job.stages(draft, list(filter(is_layer, draft.operators())), "run"):
        stream.advance(stage)
        compiled.append(len(job.parts))
        kept.append(len(stream.values))
    head = stage.layers[0]
    found = stream.rows(head.sources[0]) @ head.sources[1].tensor.data.T
    np.testing.assert_allclose(
        found, Tiny(blocks=4, is_tied=False).logits(tokens).reshape(found.shape), atol=1e-4
    )
    assert len(compiled) == 4 * 4 + 1
    assert compiled[-2] == compiled[4] <= 5
    assert max(kept) == 2
