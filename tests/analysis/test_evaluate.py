"""`jaxrt.evaluate` and its command. Most models here pass their input on, so the data is the scores."""

import json
import warnings
from functools import cache

import numpy as np
import pytest
from builder import Builder
from compared import BIASES, RECORDS, WEIGHTS, classifier, quantized
from PIL import Image
from scipy import special, stats

import jaxrt
from jaxrt.accuracy.work import work_by_width
from jaxrt.analysis import scoring
from jaxrt.analysis.task_metrics import accuracy, perplexity
from jaxrt.cli.main import main
from jaxrt.graph import TensorType

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(7, 7)).astype(np.float32)
TOKENS = RANDOM.integers(0, 7, (5, 4))


@cache
def passing(*shape, dtype=np.float32):
    b = Builder()
    return b.model(b.input(shape, dtype, "x"))


@cache
def bigrams(mask="attention_mask", softmax=False):
    b = Builder()
    ids, _ = b.input((1, 4), np.int64, "input_ids"), mask and b.input((1, 4), np.int64, mask)
    y = b.op("GATHER", [TABLE, ids], "GatherOptions", out=b.tensor((1, 4, 7)))
    return b.model(
        b.op("SOFTMAX", [y], "SoftmaxOptions", out=b.tensor((1, 4, 7)), beta=1.0) if softmax else y
    )


def logits_of(x):
    for weights, bias in zip(WEIGHTS, BIASES, strict=True):
        logits = x @ weights.T + bias
        x = np.maximum(logits, 0)
    return logits


def losses():
    return -special.log_softmax(TABLE.astype(float), axis=1)[TOKENS[:, :-1], TOKENS[:, 1:]]


def wilson(hits, count):
    return tuple(stats.binomtest(hits, count).proportion_ci(method="wilson"))


def test_models_side_by_side_from_a_loader():
    floats = logits_of(RECORDS)
    labels = np.where(np.arange(12) < 9, floats.argmax(1), floats.argmin(1))
    integers = np.concatenate([quantized().float_io()(x[None])[0] for x in RECORDS])
    models = {"twin": jaxrt.Twin(quantized()), "float": classifier()}
    loader = ((RECORDS[start : start + 7], labels[start : start + 7]) for start in (0, 7))
    scores = jaxrt.evaluate(models, loader, batch_size=5)
    assert (scores.metric, scores.records, len(scores)) == ("top1", 12, 2)
    assert scores["float"].value == 0.75 and scores["float"].interval == pytest.approx(wilson(9, 12))
    assert scores["twin"].value == np.mean(integers.argmax(1) == labels)
    assert scores[1].agreement == np.mean(integers.argmax(1) == floats.argmax(1))
    norms = np.linalg.norm(floats, axis=1) * np.linalg.norm(integers, axis=1)
    assert scores[1].cosine == pytest.approx(np.mean((floats * integers).sum(1) / norms)) != 1
    assert scores[0].agreement is scores[0].cosine is None
    assert [score.work for score in scores] == [{"w8a8": 1}, {"w32a32": 1}]
    assert "75.00%" in str(scores) and "75.00%" in scores._repr_html_()


def test_the_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    passing(1, 3).save("a\x1b.circle")
    np.save("x.npy", np.eye(3, dtype=np.float32))
    np.save("y.npy", [0, 1, 1])
    assert main(["evaluate", "a\x1b.circle", "--data", "x.npy", "--labels", "y.npy", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (score,) = printed["models"]
    assert (printed["format_version"], printed["records"], score["value"]) == (1, 3, 2 / 3)
    assert score["bytes"] == (tmp_path / "a\x1b.circle").stat().st_size
    assert main(["evaluate", "a\x1b.circle", "a\x1b.circle", "--data", "x.npy"]) == 0
    heading, _, second, _ = capsys.readouterr().out.splitlines()
    assert heading.split() == ["agreement", "cosine", "size", "model"]
    assert second.split()[:2] == ["100.00%", "1.00000"] and second.endswith("a\\x1b.circle")
    assert main(["evaluate", "a\x1b.circle", "--data", "x.npy"]) == 1
    assert "nothing to score" in capsys.readouterr().err


@pytest.mark.parametrize("k", [1, 5])
def test_a_tie_goes_to_the_lower_class_and_nan_is_wrong(k):
    x = RANDOM.integers(0, 3, (60, 8)).astype(np.float32)
    labels = np.where(np.arange(60) % 3, np.argsort(-x, kind="stable")[:, k - 1], 7)
    x[1, (labels[1] + 1) % 8] = np.nan
    first, last = (
        (np.argsort(-x + e * (np.arange(8) == labels[:, None]))[:, :k] == labels[:, None])
        for e in (-0.5, 0.5)
    )
    hits = (np.argsort(-x, kind="stable")[:, :k] == labels[:, None]).any(1)
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN in 1 row"):
        (score,) = jaxrt.evaluate(passing(1, 8), x, labels=labels, metric=f"top{k}")
    assert hits[1] and score.value == (hits.sum() - 1) / 60 and score.non_finite == 1
    assert score.ties == np.delete(first.any(1) != last.any(1), 1).sum() > 0


@pytest.mark.parametrize(("classes", "shift"), [(1001, 1), (1001, 0), (1000, -1), (1000, 0)])
def test_imagenet_with_and_without_a_background_class(classes, shift):
    truth = np.array([3, 500, 998, classes - 1])
    x = np.eye(classes, dtype=np.float32)[[*truth[:3], 7]]
    with warnings.catch_warnings(action="ignore"):
        scores = jaxrt.evaluate(passing(1, classes), x, labels=truth - shift)
    assert scores[0].value == 0.75
    assert ["each label is taken one" in message for message in scores.warnings] == [True] * abs(shift)


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 1, 2], "run only up to 2 of 1000 classes"), ([5, 999, 1], "no better than guessing")],
)
def test_labels_of_another_numbering_get_a_warning(labels, message):
    with pytest.warns(jaxrt.JaxrtWarning, match=message):
        jaxrt.evaluate(passing(1, 1000), np.eye(1000, dtype=np.float32)[[0, 217, 482]], labels=labels)


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (8, {"labels": [0, 8, 1]}, "record 1 has the label 8, but the output has scores for 8"),
        (1000, {"labels": [5, 9, 1000]}, "record 2 has the label 1000"),
        (8, {"labels": [0, 1, 2, 3]}, "4 labels for 3 records"),
        (5, {"labels": [0, 1, 2], "metric": "top5"}, "more than 5 scores"),
        (1, {"labels": [0, 1, 0]}, "more than 1 scores"),
        (8, {"labels": np.ones((3, 8))}, "a single 1"),
        (8, {"metric": "top1"}, "nothing to score"),
        (8, {"metric": "perplexity"}, "token ids, but it has none"),
        (8, {"metric": "f1"}, "one of top1, top5, perplexity"),
        (8, {"labels": [0, 1, 2], "output": 1}, "no output 1"),
    ],
)
def test_what_cannot_be_scored_is_refused(classes, options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        jaxrt.evaluate(passing(1, classes), np.ones((3, classes), np.float32), **options)


def test_one_hot_labels():
    scores, labels = np.eye(8, dtype=np.float32)[[5, 1, 2, 0]], np.eye(8, dtype=np.float32)[[5, 1, 7, 0]]
    batch = {"x": scores, "y": labels}
    for data in (batch, iter([batch]), [{"x": x, "y": y} for x, y in zip(scores, labels, strict=True)]):
        assert jaxrt.evaluate(passing(1, 8), data)[0].value == 0.75


def test_a_limit_looks_past_the_first_class_when_the_labels_come_separately():
    model, labels = passing(1, 8), np.arange(40) // 20
    scores = np.eye(8, dtype=np.float32)[np.zeros(40, int)]  # right for the first class alone
    options = {"labels": labels, "data_options": jaxrt.DataOptions(limit=20)}
    value = jaxrt.evaluate(model, scores, **options)[0].value
    assert 0.25 < value < 0.75
    assert (
        jaxrt.compare(model, model, scores, outputs_only=True, **options).outputs[0].first_accuracy == value
    )


def test_compare_doubts_labels_that_it_was_not_given():
    data = {"x": np.eye(8, dtype=np.float32), "y": np.arange(8)[::-1]}
    with pytest.warns(jaxrt.JaxrtWarning, match="the labels in the data.*no better than guessing"):
        jaxrt.compare(passing(1, 8), passing(1, 8), data, outputs_only=True)


def test_one_of_several_outputs_and_a_class_number():
    def model(order):
        b = Builder()
        ends = {name: b.input((1, 3), name=name) for name in order}
        ends["class"] = b.op(
            "ARG_MAX",
            [ends["b"], np.int32(1)],
            "ArgMaxOptions",
            out=b.tensor((1,), np.int32, "class"),
            output_type=TensorType.INT32,
        )
        return b.model(*(ends[name] for name in (*order, "class")))

    data, models = (
        (np.float32([[1, 0, 0], [0, 1, 0]]), np.float32([[1, 0, 0], [0, 0, 1]])),
        [model("ab"), model("ba")],
    )
    with pytest.warns(jaxrt.JaxrtWarning, match="scored at output 0, 'a'"):
        assert [score.value for score in jaxrt.evaluate(models, data, labels=[0, 1])] == [1, 1]
    assert jaxrt.evaluate(models[0], data, labels=[0, 1], output="cla")[0].value == 0.5


def test_class_folders_at_each_models_size(tmp_path):
    def colours(size):
        b = Builder()
        mean = b.op(
            "MEAN", [b.input((1, size, size, 3)), np.int32([1, 2])], "ReducerOptions", out=b.tensor((1, 3))
        )
        return b.model(mean)

    for number, (folder, colour) in enumerate([("green", "lime"), ("red", "red"), ("red", "blue")]):
        (tmp_path / folder).mkdir(exist_ok=True)
        Image.new("RGB", (6, 6), colour).save(tmp_path / folder / f"{number}.png")
    models, options = [colours(5), colours(6)], jaxrt.DataOptions(scale=1)
    with pytest.raises(jaxrt.DataError, match="2 class name"):
        jaxrt.evaluate(models, tmp_path, data_options=options)
    assert jaxrt.evaluate(models[0], tmp_path, data_options=options, metric="none").records == 3
    options = jaxrt.DataOptions(scale=1, classes=["red", "green", "blue"])
    assert [score.value for score in jaxrt.evaluate(models, tmp_path, data_options=options)] == [2 / 3] * 2


def test_labels_of_tokens_may_be_shifted_or_not():
    own, shifted = TOKENS.copy(), np.c_[TOKENS[:, 1:], np.full(5, -100)]
    own[0, 1] = shifted[0, 0] = -100
    for labels in (own, shifted, shifted[:, :-1]):
        (score,) = jaxrt.evaluate(bigrams(), (TOKENS, TOKENS * 0 + 1), labels=labels, metric="perplexity")
        assert score.value == pytest.approx(np.exp(losses().ravel()[1:].mean()), rel=1e-5)


def test_perplexity_from_the_input_leaves_padding_out():
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    counted = losses()[mask[:, 1:] & mask[:, :-1] == 1]
    scores = jaxrt.evaluate([bigrams(), bigrams(softmax=True)], (TOKENS, mask), metric="perplexity")
    assert [score.value for score in scores] == pytest.approx([np.exp(counted.mean())] * 2, rel=1e-5)
    assert scores[1].agreement == 1
    with pytest.raises(jaxrt.DataError, match="any of 'input_ids', 'other'"):
        jaxrt.evaluate(bigrams("other"), (TOKENS, mask), metric="perplexity")


def test_perplexity_of_nan_is_infinite():
    x = np.float32([[0, 1, 2], [0, np.nan, 1]])
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN in 1 row"):
        scores = jaxrt.evaluate(passing(1, 3), x, labels=[0, 2], metric="perplexity")
    assert scores[0].value == np.inf and json.loads(scores.to_json())["models"][0]["value"] is None


@pytest.mark.parametrize("records", [2, 3, 4, 24])
def test_the_interval_of_a_perplexity_is_students(records):
    means = RANDOM.normal(3, 0.2, records)
    value, interval = perplexity(10 * means, np.full(records, 10))
    assert value == pytest.approx(np.exp(means.mean()))
    expected = stats.t.interval(0.95, records - 1, 0, stats.sem(means))
    np.testing.assert_allclose(np.log(interval) - means.mean(), expected, rtol=0.01)


def test_tokens_that_share_their_fate_count_as_one():
    hits = np.arange(400) % 4 > 0
    assert accuracy(50 * hits, np.full(400, 50))[1] == pytest.approx(wilson(300, 400), abs=1e-3)


def test_a_large_output_is_sampled_from_every_channel(monkeypatch):
    monkeypatch.setattr(scoring, "_COMPARED_VALUES", 100)
    b = Builder()
    halved = b.model(b.op("MUL", [b.input((1, 200, 2), name="x"), np.float32([1, 0])], "MulOptions"))
    scores = jaxrt.evaluate([passing(1, 200, 2), halved], np.ones((1, 200, 2), np.float32))
    assert scores[1].cosine == pytest.approx(np.sqrt(0.5))


def test_multiply_adds_by_width():
    b = Builder()
    x = b.input((1, 6, 6, 2), np.int16)
    b_filter = b.constant(np.ones((4, 3, 3, 2), np.int8), TensorType.INT4)
    y = b.op("CONV_2D", [x, b_filter, None], "Conv2DOptions", out=b.tensor((1, 4, 4, 4), np.int8))
    z = b.op("BATCH_MATMUL", [y, y], "BatchMatMulOptions", out=b.tensor((1, 4, 4, 4), np.int8))
    convolution, product = 64 * 18, 64 * 4
    total = convolution + product
    assert work_by_width(b.subgraph(z)) == {"w4a16": convolution / total, "w8a8": product / total}
