"""Error feedback, the survey's moments and the noise gains, each against plain NumPy."""

import numpy as np
import pytest
from accuracy.default.cases import UNSEEN, Net, in_litert, normal
from optimized import window

from jaxrt.accuracy.error_feedback import Grid, nearest, round_with_feedback
from jaxrt.accuracy.layers import as_matrices, from_matrices
from jaxrt.accuracy.rounding import round_layer
from jaxrt.accuracy.sensitivity import Importance, noise_gains
from jaxrt.accuracy.survey import Moments, survey
from jaxrt.graph.batch import Batch
from jaxrt.graph.edit.opening import close_drafts, open_drafts
from jaxrt.quantization.schemes import precisions
from jaxrt.runtime.runner import RunOptions


def correlated(rows, terms, seed=0):
    return normal(rows, terms, seed=seed) @ (
        np.eye(terms) / 4 + normal(terms, 4) @ normal(4, terms) / 4
    ).astype("f4")


def int4_grid(weights):
    scale = abs(weights).max(axis=2) / 9  # so that some are clipped
    return Grid(scale, np.full_like(scale, -8), np.full_like(scale, 7))


def gptq(weights, hessian, scale):
    """Algorithm 1 of the paper, in its first form: the inverse loses a row at each step."""
    weights, inverse = np.float64(weights), np.linalg.inv(hessian)
    for term in np.argsort(-np.diag(hessian)):
        rounded = np.clip(np.rint(weights[:, term] / scale), -8, 7) * scale
        weights -= np.outer(weights[:, term] - rounded, inverse[term] / inverse[term, term])
        inverse -= np.outer(inverse[:, term], inverse[term]) / inverse[term, term]
        inverse[term, :] = inverse[:, term] = 0
    return weights


@pytest.mark.parametrize("terms", [5, 64, 150])
def test_feedback_is_gptq(terms, monkeypatch):
    monkeypatch.setattr("jaxrt.accuracy.error_feedback._DAMPING", 0)
    weights, covariance = normal(1, 12, terms), np.cov(correlated(2000, terms).T)
    grid = int4_grid(weights)
    found = nearest(round_with_feedback(weights, covariance[None].copy(), grid, 10**15), grid)
    np.testing.assert_allclose(found[0], gptq(weights[0], covariance, grid.scale[0]), atol=1e-5)


@pytest.mark.parametrize("rows", [20, 2000])
def test_feedback_beats_the_nearest_step_on_other_records(rows):
    weights, seen, unseen = normal(2, 12, 80), correlated(rows, 80), correlated(500, 80, seed=1)
    seen[:, 3] = 0  # as behind a RELU that never fired
    grid, covariance = int4_grid(weights), np.float32([np.cov(seen.T)] * 2)
    moved = round_with_feedback(weights, covariance, grid, rows)
    fed, plain = (np.square((nearest(w, grid) - weights) @ unseen.T).mean() for w in (moved, weights))
    assert fed < plain / 2


def test_an_input_that_never_varies_gets_the_nearest_steps():
    weights = normal(1, 3, 6)
    moved = round_with_feedback(weights, np.zeros((1, 6, 6), np.float32), int4_grid(weights), 10)
    np.testing.assert_allclose(moved, weights, rtol=1e-6)


def test_moments_merge_parts_and_keep_a_small_variance_beside_a_large_mean():
    rows = np.stack([correlated(3000, 5), 1000 + correlated(3000, 5, seed=1)])
    rows[:, 1500:] += 2
    moments = Moments()
    for part in np.split(rows, [1, 700, 1500, 2999], axis=1):
        moments.add(part)
    moments.flush()
    assert moments.count == 3000
    np.testing.assert_allclose(moments.mean, rows.mean(axis=1, dtype=float), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(moments.covariance, [np.cov(x.T, bias=True) for x in rows], atol=5e-3)


@pytest.fixture(scope="module")
def surveyed():
    """A layer of each kind on one input, with so few rows that the survey takes all."""
    net = Net()
    x = net.input((1, 6, 5, 3))
    dilated = {"dilation_w_factor": 2, "dilation_h_factor": 1}
    layers = [
        net.conv(x, 3, stride=2),
        net.conv(x, 3, padding="VALID", **dilated),
        net.CONV_2D(x, net.weights(4, 2, 3, 3), np.zeros(4, np.float32), **window()),
        net.depthwise(x, 3, 2),
        net.FULLY_CONNECTED(x, net.weights(4, 3), None, keep_num_dims=False),
    ]
    data = 1 + normal(UNSEEN, 1, 6, 5, 3) + 2 * normal(UNSEEN, 1, 1, 1, 1)
    case = net.case(layers, data)
    (draft,) = open_drafts(case.graph)
    found = survey(case.model, draft, Batch(0, UNSEEN, (data,)), RunOptions(), np.random.default_rng(0))
    return case, draft, found


def by_channel(y):
    return y.reshape(-1, y.shape[-1])


def test_the_survey_predicts_each_layers_output(surveyed):
    case, draft, found = surveyed
    for op, y in zip(draft.operators(), case.expected, strict=True):
        filter, moments = op.sources[1].tensor.data, found.moments[op]
        weights, bias = as_matrices(op, filter), op.input(2).tensor.data if op.input(2) else 0
        np.testing.assert_array_equal(from_matrices(op, weights), filter)
        mean = (weights @ moments.mean[..., None]).ravel() + bias
        variance = np.einsum("goi,gij,goj->go", weights, moments.covariance, weights).ravel()
        np.testing.assert_allclose([mean, variance], [by_channel(y).mean(0), by_channel(y).var(0)], atol=2e-3)
        rows = y.reshape(UNSEEN, -1, y.shape[-1])
        np.testing.assert_allclose(found.extremes[op.outputs[0]], [rows.min(1), rows.max(1)], atol=1e-4)


@pytest.mark.parametrize("target", ["circle", "tflite"])
@pytest.mark.parametrize("divisors", [None, np.array([1, 0.5, 0.2])])
def test_a_rounded_layer_has_few_steps_and_its_old_mean(surveyed, target, divisors):
    case, measured, found = surveyed
    drafts, by = open_drafts(case.graph), np.float32(1 if divisors is None else divisors)
    drafts[0].inputs[0].set_range((-40, 40))
    for op, old in zip(drafts[0].operators(), measured.operators(), strict=True):
        round_layer(op, precisions("w4a8", target)[0], found.moments[old], divisors)
        rows = as_matrices(op, op.sources[1].tensor.data)
        assert max(len(np.unique(row)) for row in rows.reshape(-1, rows.shape[-1])) <= 16
    records = [(x / by,) for (x,) in case.unseen]
    rounded = in_litert(close_drafts(case.graph, drafts), records)
    for a, b in zip(rounded, in_litert(case.graph, records), strict=True):
        np.testing.assert_allclose(by_channel(a).mean(0), by_channel(b).mean(0), atol=1e-3)
        assert 0 < np.square(a - b).mean() < b.var() / 50


def test_noise_gains_are_the_jacobians_squares():
    net, first, second = Net(), normal(6, 4), normal(5, 6) * np.geomspace(0.1, 10, 6, dtype=np.float32)
    hidden = net.named("hidden", net.FULLY_CONNECTED(net.input((2, 4), name="x"), first, None, act="RELU"))
    record = normal(2, 4)
    case = net.case([net.named("y", net.FULLY_CONNECTED(hidden, second, None))], [record] * UNSEEN)
    values = {value.name: value for value in open_drafts(case.graph)[0].activations()}
    widths = {value: value.tensor.shape[-1] for value in values.values()}
    batch = Batch(0, 400, (np.array([record] * 400),))
    is_on, signal = record @ first.T > 0, np.square(case.expected[0][0]).sum()
    outputs = [Importance(float(signal))]
    gains = noise_gains(case.model, widths, outputs, batch, "cpu", np.random.default_rng(0))

    exact = {
        "y": np.full(5, 2),
        "hidden": is_on.sum(0) * np.square(second).sum(0),  # a zero is not rounded
        "x": sum(np.square(second * on @ first).sum(0) for on in is_on),
    }
    for name, squares in exact.items():
        np.testing.assert_allclose(gains[values[name]], squares / signal, rtol=0.2, err_msg=name)
