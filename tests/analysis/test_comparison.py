"""The figures of a comparison, against NumPy and LiteRT."""

import json

import numpy as np
import pytest
from builder import Builder, litert
from compared import BIASES, RECORDS, WEIGHTS, classifier, quantized, ranges, tensor_named, with_table

import jaxrt
from jaxrt.graph import Quantization, TensorType
from jaxrt.graph.storage import SparseLevel, Sparsity

approx = pytest.approx


def by_name(report):
    return {layer.name: layer for layer in report.layers}


def snr(a, b):
    return 10 * np.log10(np.square(a, dtype=float).sum() / np.square(a - b, dtype=float).sum())


def real(stored, tensor):
    table = tensor.quantization
    shape = (-1,) + (1,) * (stored.ndim - 1)
    return (stored - np.reshape(table.zero_point, shape).astype(float)) * np.reshape(table.scale, shape)


def stored(values, tensor):
    return np.round(values / tensor.quantization.scale[0]) + tensor.quantization.zero_point[0]


def float_layers():
    values = [RECORDS]
    for weights, bias in zip(WEIGHTS, BIASES, strict=True):
        values.append(np.maximum(values[-1] @ weights.T + bias, 0 if len(values) < 3 else -np.inf))
    return values


def test_outputs_against_litert():
    model, logits = quantized(), float_layers()[-1]
    inputs = stored(RECORDS, model.inputs[0]).clip(-128, 127).astype(np.int8)
    theirs = real(np.concatenate([litert(model.graph, x[None])[0] for x in inputs]), model.outputs[0])
    labels = np.r_[logits.argmax(1)[:9], logits.argmin(1)[9:]]
    (output,) = jaxrt.compare(classifier(), model, iter(RECORDS[:, None]), labels=labels).outputs

    error = abs(logits - theirs)
    tops = [np.argsort(-scores, axis=1, kind="stable")[:, :5] for scores in (logits, theirs)]
    assert (output.mae, output.mse) == approx((error.mean(), (error**2).mean()), rel=1e-4)
    assert output.mpeir == approx((error.max(1) / np.ptp(logits, axis=1)).mean(), rel=1e-4)
    assert output.snr == approx(snr(logits, theirs), abs=1e-3)
    cosine = np.vdot(logits, theirs) / np.linalg.norm(logits) / np.linalg.norm(theirs)
    assert 1 - output.cosine == approx(1 - cosine, rel=1e-2)
    assert output.top1_agreement == approx((tops[0][:, 0] == tops[1][:, 0]).mean())
    assert output.kl_divergence is output.next_token_agreement is None
    assert output.top5_agreement == approx(
        np.mean([len({*a} & {*b}) / 5 for a, b in zip(*tops, strict=True)])
    )
    assert (output.first_accuracy, output.second_accuracy) == approx((0.75, (tops[1][:, 0] == labels).mean()))


def test_a_layer_alone_has_its_own_weights_and_rounding_on_exact_inputs():
    model, (_, first, middle, _) = quantized(), float_layers()
    layers = by_name(jaxrt.compare(classifier(), model, RECORDS))
    _, weights, bias = (model.graph.tensors[i] for i in model.graph.operators[1].inputs)
    output = tensor_named(model, "middle")
    exact = np.maximum(first @ real(weights.data, weights).T + real(bias.data, bias), 0)
    layer = layers["middle"]
    assert layer.snr_alone == approx(
        snr(middle, real(stored(exact, output).clip(-128, 127), output)), abs=0.01
    )
    assert layer.clipped == approx((stored(middle, output) > 127).mean()) and layer.clipped > 0
    assert layer.range == approx(tuple(real(np.array([-128, 127]), output)))
    assert (layer.operator, layer.position, layer.depth, layer.type) == ("FULLY_CONNECTED", 1, 2, "int8")
    bars = layer.histogram
    expected = np.histogram(middle, len(bars.counts), (bars.low, bars.high))[0]
    assert sum(bars.counts) == middle.size and abs(np.cumsum(bars.counts - expected)).max() <= 2
    assert (layers["reshaped"].snr_alone, layers["reshaped"].snr) == (200, approx(layer.snr))


@pytest.mark.slow
def test_integer_fake_and_float_ended_twins_agree():
    expected = by_name(jaxrt.compare(classifier(), quantized(), RECORDS))
    for twin in (quantized(fake=True), quantized(input_type="float32", output_type="float32")):
        report = jaxrt.compare(classifier(), twin, RECORDS)
        assert not report.only_in_first and not report.only_in_second
        for name in ("x", "first", "middle", "logits"):
            found, wanted = by_name(report)[name], expected[name]
            assert (found.snr_alone, found.clipped) == approx((wanted.snr_alone, wanted.clipped), abs=0.01)
            assert found.snr == approx(wanted.snr, abs=0.5) and found.type == "int8"


def test_the_first_model_may_be_the_integer_one():
    forward = jaxrt.compare(classifier(), quantized(), RECORDS).outputs[0]
    assert jaxrt.compare(quantized(), classifier(), RECORDS).outputs[0].mse == approx(forward.mse)


@pytest.mark.parametrize("factor", [40, 0.05])
def test_a_spoiled_range_ranks_first(factor):
    # The RESHAPE hands its range back to the layer before it, which does the rounding.
    spoiled = jaxrt.quantize(
        with_table(jaxrt.embed(classifier(), ranges()), "reshaped", max=factor), effort="none"
    )
    worst, runner_up, *_ = jaxrt.compare(classifier(), spoiled, RECORDS).layers
    assert worst.name == "middle" and worst.snr_alone < runner_up.snr_alone - 10
    assert (worst.clipped > 0.2) == (factor < 1)


def test_a_forced_scale_ranks_first_although_the_next_layer_suffers_more():
    with pytest.warns(jaxrt.JaxrtWarning, match="bias of 'middle'.*its input 'first'"):
        report = jaxrt.compare(classifier(), with_table(quantized(), "first", scale=50), RECORDS)
    assert report.layers[0].name == "first"
    assert by_name(report)["middle"].snr < report.layers[0].snr - 10


def scaling(factors, shape=(1, 4), name="y"):
    b = Builder()
    x = b.input(shape, name="x")
    return b.model(b.op("MUL", [x, np.float32(factors)], "MulOptions", out=b.tensor(shape, name=name)))


def test_masks_and_nan_poison_nothing():
    lowest = np.finfo(np.float32).min
    data = np.float32([[3, 4, -np.inf, lowest], [np.nan] * 4, [3, np.nan, np.inf, 4]])
    report = jaxrt.compare(scaling(1), scaling(1.1), data)
    assert (report.outputs[0].snr, report.outputs[0].mae) == approx((20, 0.35), abs=1e-3)
    assert (report.layers[0].snr, report.layers[0].snr_alone, report.layers[0].cosine) == approx(
        (20, 20, 1), 1e-4
    )
    assert not report.warnings and json.loads(report.to_json())["format_version"] == 1


def test_a_mask_before_a_softmax_may_be_clipped():
    def attention(level):
        b = Builder()
        mask = np.float32([0, 0, 0, level])
        scores = b.op("ADD", [b.input((1, 4)), mask], "AddOptions", out=b.tensor((1, 4), name="scores"))
        return b.model(b.op("SOFTMAX", [scores], "SoftmaxOptions", out=b.tensor((1, 4)), beta=1.0))

    assert by_name(jaxrt.compare(attention(-1e4), attention(-50), RECORDS[:, :4]))["scores"].snr == 200


def test_nan_in_the_second_model_alone_is_reported():
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN, infinite or huge.*first in 'y'"):
        report = jaxrt.compare(scaling(1), scaling([1, 1, np.nan, np.inf]), np.ones((3, 4), np.float32))
    assert (report.outputs[0].non_finite, report.outputs[0].snr) == (6, approx(3.0103))


def test_samples_of_a_large_tensor_find_an_outlier_that_keeps_its_place():
    size = 6000
    data = np.random.default_rng(0).normal(size=(200, size)).astype(np.float32)
    data[:, 10] = 100
    b = Builder()
    table = Quantization((0.05,), (0,))
    second = b.model(b.input((1, size), np.int8, "x", quantization=table))
    b = Builder()
    (layer,) = jaxrt.compare(b.model(b.input((1, size), name="x")), second, data).layers
    assert layer.clipped == approx(1 / size, rel=0.5)
    assert layer.snr == approx(snr(data, np.round(data / 0.05).clip(-128, 127) * 0.05), abs=1.5)
    assert layer.histogram.high >= 100 and layer.histogram.counts[-1] > 0


def test_ends_match_by_name_whatever_their_order():
    def model(order):
        b = Builder()
        x = {name: b.input((1, 2), name=name) for name in "ab"[::order]}
        difference = b.op("SUB", [x["a"], x["b"]], "SubOptions", out=b.tensor((1, 2), name="difference"))
        return b.model(*[difference, b.op("NEG", [x["a"]], out=b.tensor((1, 2), name="negated"))][::order])

    report = jaxrt.compare(model(1), model(-1), (RECORDS[:, :2], RECORDS[:, 2:4]))
    assert [(output.name, output.mae) for output in report.outputs] == [("difference", 0), ("negated", 0)]


def test_loops_and_shapes_that_depend_on_values():
    def model(factor):
        condition, body, b = Builder(), Builder(), Builder()
        total = condition.op("SUM", [condition.input((2,)), np.int32([0])], "ReducerOptions")
        below = condition.op("LESS", [total, np.float32(20)], out=condition.tensor((), bool))
        grown = body.op("MUL", [body.input((2,)), np.float32(factor)], "MulOptions", out=body.tensor((2,)))
        options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
        y = b.op("WHILE", [b.input((2,))], "WhileOptions", out=b.tensor((2,), name="y"), **options)
        large = b.op("GREATER", [y, np.float32(10)], out=b.tensor((2,), bool))
        places = b.op("WHERE", [large], out=b.tensor((-1, 1), np.int64))
        picked = b.op("GATHER_ND", [y, places], out=b.tensor((-1,), name="picked"))
        return b.model(y, picked, others=[condition.subgraph(below), body.subgraph(grown)])

    # The loops end at (8, 16) and (9, 18), then at (8, 12) and (18, 27).
    with pytest.warns(jaxrt.JaxrtWarning, match="differ in shape for 1 of 2 records"):
        report = jaxrt.compare(model(2), model(3), [np.float32([1, 2]), np.float32([2, 3])])
    assert [(output.mae, output.records) for output in report.outputs] == [(7, 2), (2, 1)]
    worst = report.layers[0]
    assert (worst.name, worst.snr_alone, by_name(report)["picked"].snr_alone) == ("y", None, 200)


def test_a_cast_of_stored_integers_is_not_run_alone():
    b = Builder()
    x = b.input((1, 4), np.uint8, quantization=Quantization((0.5,), (3,)))
    model = b.model(b.op("CAST", [x], out=b.tensor((1, 4), name="y")))
    layer = by_name(jaxrt.compare(model, model, np.uint8([[1, 2, 3, 200]])))["y"]
    assert (layer.snr, layer.snr_alone) == (200, None)


def test_errors_name_the_model_and_its_own_operator():
    def lookup(rows):
        b = Builder()
        return b.model(b.op("GATHER", [np.ones(rows, np.float32), b.input((1,), np.int32)], "GatherOptions"))

    with pytest.raises(jaxrt.DataError, match=r"the second model: record 1: operator 0 \(GATHER"):
        jaxrt.compare(lookup(9), lookup(3), np.int32([[1], [5]]))
    with pytest.raises(jaxrt.DataError, match=r"for the second model.*\[1, 5\]"):
        jaxrt.compare(scaling(1), scaling(1, (1, 5)), RECORDS[:, :4])
    b = Builder()
    x = b.input((1, 4))
    with pytest.raises(jaxrt.ModelError, match="different numbers of outputs"):
        jaxrt.compare(scaling(1), b.model(x, b.op("NEG", [x])), RECORDS[:, :4])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0] * 11, "11 labels for 12 records"),
        ([0] * 13, "13 labels for 12 records"),
        ([8] * 12, "run up to 8.*'logits' has 8 scores"),
        ([0] * 11 + [-1], "record 11 the class -1"),
        ([0.5] * 12, "record 0 the class 0.5"),
        (np.eye(12), "one class number for each record"),
    ],
)
def test_labels_that_do_not_fit(labels, message):
    with pytest.raises(jaxrt.DataError, match=message):
        jaxrt.compare(classifier(), quantized(), RECORDS, labels=labels)


def test_labels_that_the_data_carries_count_if_they_fit():
    def accuracy(labels):
        return jaxrt.compare(classifier(), quantized(), (RECORDS, labels)).outputs[0].first_accuracy

    labels = float_layers()[-1].argmax(1)
    assert [accuracy(each) for each in (labels, labels + 8, np.eye(12, dtype=int))] == [1, None, None]


@pytest.mark.parametrize("form", ["array", "iterator", "tuples", "list file", "folder"])
def test_labels_are_counted_against_all_records_under_a_limit(form, tmp_path):
    (tmp_path / "set").mkdir()
    for number, record in enumerate(RECORDS):
        np.save(tmp_path / f"set/{number}.npy", record)
    (tmp_path / "list").write_text("".join(f"set/{number}.npy\n" for number in range(12)))
    make = {
        "array": lambda: RECORDS,
        "iterator": lambda: iter(np.split(RECORDS, [3, 7])),
        "tuples": lambda: [(record,) for record in RECORDS],
        "list file": lambda: tmp_path / "list",
        "folder": lambda: tmp_path / "set",
    }[form]
    labels = float_layers()[-1].argmax(1)

    def compared(labels, limit=5):
        options = jaxrt.DataOptions(limit=limit)
        report = jaxrt.compare(classifier(), quantized(), make(), labels=labels, data_options=options)
        return report.records, report.outputs[0].first_accuracy

    assert compared(labels) == compared(labels[:5]) == (5, 1)
    assert compared(labels, 99) == (12, 1)
    with pytest.raises(jaxrt.DataError, match=r"13 labels for 12 records.*pandas"):
        compared(np.r_[0, labels])
    with pytest.raises(jaxrt.DataError, match=r"11 labels for (at least )?12 records"):
        compared(labels[1:])


def test_an_iterator_is_not_rounded_for_the_float_model_that_comes_second():
    whole, streamed = (
        jaxrt.compare(quantized(), classifier(), data, outputs_only=True) for data in (RECORDS, iter(RECORDS))
    )
    assert streamed.records == 12 and streamed.outputs[0].mse == approx(whole.outputs[0].mse, rel=1e-5)


def blockwise_weights(b, factor):
    details = {"scales": b.constant(np.full((1, 2), factor, np.float16)), "zero_points": -1, "block_size": 16}
    table = Quantization(details_type="BlockwiseQuantization", details=details)
    return b.constant(np.ones((1, 32), np.int8), TensorType.INT4, quantization=table)


def sparse_weights(b, column):
    rows = SparseLevel(True, segments=np.int32([0, 1]), indices=np.int32([column]))
    sparsity = Sparsity((0, 1), (), (SparseLevel(False, 1), rows))
    stored = b.tensor((1, 32), raw=np.float32([1]).view(np.uint8), sparsity=sparsity)
    return b.op("DENSIFY", [stored], out=b.tensor((1, 32)))


@pytest.mark.parametrize(
    ("weights", "difference"), [(blockwise_weights, sum(range(32))), (sparse_weights, 1)]
)
def test_weights_of_the_same_bytes_may_differ(weights, difference):
    def model(variant):
        b = Builder()
        return b.model(b.op("FULLY_CONNECTED", [b.input((1, 32)), weights(b, variant)], out=b.tensor((1, 1))))

    report = jaxrt.compare(model(1), model(2), np.arange(32, dtype=np.float32))
    assert report.outputs[0].mae == approx(difference)


def test_each_model_has_its_own_state_where_that_is_a_constant():
    b, ones = Builder(), np.ones((1, 1), np.float32)
    model = b.model(
        b.op("RNN", [b.input((1, 1)), ones, ones, ones[0], ones], "RNNOptions", out=b.tensor((1, 1)))
    )
    report = jaxrt.compare(model, model, ones)
    assert report.outputs[0].mae == 0


@pytest.mark.parametrize("outputs_only", [False, True])
def test_a_model_is_compared_with_its_current_weights(outputs_only):
    shifted = classifier().with_params({"logits/bias": BIASES[-1] + 3})
    for pair in ((classifier(), shifted), (shifted, classifier())):
        assert jaxrt.compare(*pair, RECORDS, outputs_only=outputs_only).outputs[0].mae == approx(3)


def test_language_models_are_compared_by_their_next_tokens():
    rng = np.random.default_rng(0)
    first = np.float32(rng.normal(size=(9, 9)))
    second = first + np.float32(rng.normal(size=(9, 9)))
    first[:, 0] = second[:, 0] = -np.inf  # a token that neither may predict
    tokens = rng.integers(0, 9, (3, 5), np.int32)

    def bigrams(logits):
        b = Builder()
        return b.model(b.op("GATHER", [logits, b.input((1, 5), np.int32)], out=b.tensor((1, 5, 9))))

    report = jaxrt.compare(bigrams(first), bigrams(second), tokens, outputs_only=True)
    p, q = (np.exp(logits[tokens][..., 1:].astype(float)) for logits in (first, second))
    p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
    (output,) = report.outputs
    assert output.kl_divergence == approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-5)
    assert 0 < output.next_token_agreement == approx((p.argmax(-1) == q.argmax(-1)).mean()) != 1
    assert "next token" in str(report)
