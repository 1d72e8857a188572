import re
import warnings

import numpy as np
import pytest
from accuracy.tuned_nets import Net, branching, correlated, dense, error, file_of
from quantization.nets import PLAIN, ints, named, random, real, table

import jaxrt
from jaxrt.accuracy.tuning import sample, tune
from jaxrt.cli.main import main
from jaxrt.graph import TensorType
from jaxrt.graph.batch import Batch
from jaxrt.pipelines.quantize import quantize
from jaxrt.pipelines.records import open_records

RECORDS, UNSEEN = correlated(100, 12), correlated(32, 12, seed=1)
INT4 = {"weights_only": "int4", "tune": True, "force": True}


def errors_in(text):
    return {name: float(value) for name, value in re.findall(r"([a-z-]+) ([\d.e+-]+)%", text)}


@pytest.mark.slow
def test_four_bit_weights_gain_and_a_seed_decides_the_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = dense()
    model.save("model.circle")
    np.save("data.npy", RECORDS)
    words = "quantize model.circle --data data.npy --weights-only int4 --tune --tune-steps 300 --seed 3"
    assert main([*words.split(), "-o", "q.circle"]) == 0
    said = capsys.readouterr().err
    assert "20 held-out records" in said and "Kept the fitted model" in said
    tuned, nearest = jaxrt.load("q.circle"), quantize(model, weights_only="int4")
    assert error(tuned, model, UNSEEN) < 0.4 * error(nearest, model, UNSEEN)
    assert errors_in(said)["fitted"] == pytest.approx(100 * error(tuned, model, UNSEEN), rel=0.4)
    filter = named(tuned, "d0_w")
    assert (
        filter.type is TensorType.INT4
        and abs(filter.data).max() == 7
        and not any(filter.quantization.zero_point)
    )
    once = (record[None] for record in RECORDS)
    assert file_of(quantize(model, once, **INT4, tune_steps=300, seed=3)) == file_of(tuned)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_a_wide_layer_after_a_relu_does_not_overshoot(capsys):
    records = np.maximum(random(300, 40) @ random(40, 4608) / 6 + 0.5 * random(300, 4608) + 0.3, 0)
    quantize(dense((4608, 32, 10)), records, **INT4, tune_steps=200, progress=True)
    found = errors_in(capsys.readouterr().err)
    assert found["fitted"] < 0.9 * found["bias-corrected"] < 0.9 * found["untuned"]


@pytest.mark.slow
def test_bias_correction_removes_the_mean_error():
    model, records = dense((12, 6)), RECORDS + 3
    nearest, tuned = quantize(model, weights_only="int4"), quantize(model, records, **INT4, tune_steps=0)
    np.testing.assert_array_equal(named(tuned, "d0_w").data, named(nearest, "d0_w").data)
    fitted, _ = sample.draw_sample(open_records(records, model), model, np.random.default_rng(0), False)
    shift = (real(nearest, "d0_w") - real(model, "d0_w")) @ fitted[0].inputs[0].mean((0, 1))
    np.testing.assert_allclose(real(tuned, "d0_b"), real(model, "d0_b") - shift, atol=1e-5)
    assert file_of(quantize(model, records, **INT4, tune_steps=0, seed=1)) != file_of(tuned)


def test_a_worse_model_is_never_returned(monkeypatch):
    def ruined(context):
        params = context.twin.stored_params()
        return params | {"weights": {name: -values for name, values in params["weights"].items()}}

    monkeypatch.setattr(tune, "METHODS", dict.fromkeys(tune.METHODS, ruined))
    model = dense((12, 6))
    with pytest.warns(jaxrt.JaxrtWarning, match="tuning gained nothing.* fitted 20?[0-9]"):
        result = quantize(model, RECORDS, **INT4)
    assert file_of(result) == file_of(quantize(model, weights_only="int4"))


LAYERS = {"layers": [{"name": "left", "dtype": "int16"}, {"name": "right", "dtype": "float32"}]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        {"granularity": "layer", "config": LAYERS},
        {"dtype": "int8", "input_type": "float32", "equalize": True},
    ],
    ids=["mixed", "int8"],
)
@pytest.mark.filterwarnings("ignore:no two layers")
def test_ranges_that_clip_are_learned(how):
    model, records, unseen = branching(), correlated(100, 4, 4, 2), correlated(32, 4, 4, 2, seed=1)
    records, unseen = records.clip(-2, 4), unseen.clip(-2, 4)
    how = how | {"min_percentile": 40, "max_percentile": 60} | PLAIN
    untuned, tuned = (
        quantize(model, records, **how),
        quantize(model, records, **how, tune=True, tune_steps=300),
    )
    assert error(tuned, model, unseen) < 0.6 * error(untuned, model, unseen)
    assert table(tuned, "logits")[1] > table(untuned, "logits")[1] and table(tuned, "pooled") == table(
        tuned, "flat"
    )
    source = "x_Quantize" if "input_type" in how else "x"
    assert table(tuned, source) == table(untuned, source)
    assert [t.type for t in tuned.graph.tensors] == [t.type for t in untuned.graph.tensors]


def attention():
    """Token ids and a mask of the lowest float in; a vector and a class number out."""
    net = Net()
    ids, mask = net.input((4,), np.int64, name="ids"), net.input((1, 4), name="mask")
    x = net.then("GATHER", "x", [net.constant(correlated(9, 8), name="table"), ids], (4, 8), "GatherOptions")
    q, k = (net.layer("FULLY_CONNECTED", n, x, random(8, 8, seed=ord(n)) / 6, (4, 8)) for n in "qk")
    scores = net.then("BATCH_MATMUL", "scores", [q, k], (4, 4), "BatchMatMulOptions", adjoint_rhs=True)
    scores = net.then("ADD", "masked", [scores, mask], (4, 4), "AddOptions")
    weights = net.then("SOFTMAX", "weights", [scores], (4, 4), "SoftmaxOptions", beta=1.0)
    y = net.then("BATCH_MATMUL", "mixed", [weights, x], (4, 8), "BatchMatMulOptions")
    y = net.layer("FULLY_CONNECTED", "y", y, random(3, 8), (4, 3))
    best = net.op("ARG_MAX", [y, ints(1)], "ArgMaxOptions", out=net.tensor((4,), np.int64, name="best"))
    return net.model(y, best)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"weights_only": "int4"}, {"granularity": "layer"}])
def test_attention_with_a_mask_and_whole_numbers(how, capsys):
    generator, lowest = np.random.default_rng(0), np.finfo(np.float32).min
    records = [(generator.integers(0, 9, 4), np.float32([[0, 0, 0, lowest * (n % 2)]])) for n in range(80)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxrt.JaxrtWarning)
        quantize(attention(), records, **how, **PLAIN, tune=True, tune_steps=300, progress=True)
    found = errors_in(capsys.readouterr().err)
    assert found["fitted"] < 0.9 * found["untuned"]


def test_a_bad_record_is_named():
    records = [(np.int64([0, 1, 2, 99 if n == 13 else 3]), np.zeros((1, 4), np.float32)) for n in range(20)]
    with pytest.raises(jaxrt.DataError, match=r"record 13: .*GATHER"):
        quantize(attention(), records, **INT4)


@pytest.mark.slow
def test_a_transposed_convolution_has_its_bias_corrected():
    """One large weight leaves the others few steps, and they all round down."""
    net, filter = Net(), np.full((2, 2, 2, 3), 0.14, np.float32)
    filter[0, 0, 0, 0], x = 25.5, net.input((1, 2, 2, 3))
    operands = [ints(1, 4, 4, 2), filter, x, np.float32([0.1, -0.2])]
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2}
    model = net.model(
        net.then("TRANSPOSE_CONV", "y", operands, (1, 4, 4, 2), "TransposeConvOptions", **window)
    )
    records = np.float32([0.01, 1, 1]) * (1 + 0.05 * random(20, 2, 2, 3))
    how = {"granularity": "layer", "output_type": "float32"} | PLAIN
    untuned = quantize(model, records, **how)
    assert error(quantize(model, records, **how, tune=True, tune_steps=0), model, records) < error(
        untuned, model, records
    )


@pytest.mark.slow
def test_loops_and_shapes_from_values_do_not_stop_it():
    net, condition, body = Net(), Net(), Net()
    for part in (condition, body):
        part.input((), np.int32), part.input((1, 8))
    test = condition.op("LESS", [0, ints(2).reshape(())], out=condition.tensor((), bool))
    results = (
        body.op("ADD", [0, ints(1).reshape(())]),
        body.layer("FULLY_CONNECTED", "in", 1, np.eye(8), (1, 8)),
    )
    y = net.layer("FULLY_CONNECTED", "before", net.input((1, 12)), random(8, 12), (1, 8))
    looped = [net.tensor((), np.int32), net.tensor((1, 8))]
    net.op(
        "WHILE",
        [ints(0).reshape(()), y],
        "WhileOptions",
        out=looped,
        cond_subgraph_index=1,
        body_subgraph_index=2,
    )
    y = net.layer("FULLY_CONNECTED", "after", looped[1], random(4, 8), (1, 4))
    positive = net.op("GREATER", [y, np.float32([-1e3])], out=net.tensor((1, 4), bool))
    where = net.op("WHERE", [positive], out=net.tensor((-1, 2), np.int64))
    picked = net.then("GATHER_ND", "picked", [y, where], (-1,))
    model = net.model(picked, others=(condition.subgraph(test), body.subgraph(*results)))
    tuned, nearest = quantize(model, RECORDS, **INT4, tune_steps=300), quantize(model, weights_only="int4")
    assert error(tuned, model, UNSEEN) < error(nearest, model, UNSEEN)
    moved = [
        (named(tuned, f"{n}_w").data != named(nearest, f"{n}_w").data).any()
        for n in ("before", "in", "after")
    ]
    assert moved == [True, False, True]


def test_the_sample_is_bounded_and_its_parts_are_apart(monkeypatch):
    net = Net()
    model = net.model(net.op("RELU", [net.input((1, -1))]))

    def numbers(count, seed=0):
        records = (np.full((1, 2 + n % 2), np.nan if n == 5 else n, np.float32) for n in range(count))
        drawn = sample.draw_sample(open_records(records, model), model, np.random.default_rng(seed), False)
        return [[int(n) for b in part for n in b.inputs[0][:, 0, 0]] for part in drawn]

    fitted, held_out = numbers(21)
    assert len(held_out) == 4 and sorted(fitted + held_out) == [n for n in range(21) if n != 5]
    assert set(numbers(21, seed=1)[1]) != set(held_out)
    monkeypatch.setattr(sample, "MOST_RECORDS", 50)
    fitted, held_out = numbers(1000)
    assert (len(fitted), len(held_out)) == (40, 10) and 300 < np.mean(fitted) < 700
    monkeypatch.setattr(sample, "MOST_BYTES", 160)
    assert 10 <= sum(map(len, numbers(1000))) <= 13  # of 12 or 16 bytes, with the output


def test_a_round_of_minibatches_has_every_record():
    batches = [Batch(0, 5, (np.arange(5),)), Batch(0, 2, (np.arange(5, 7),))]
    stream = sample.minibatches(batches, 3, np.random.default_rng(0))
    assert {n for _ in range(3) for n in next(stream)[0]} == set(range(7))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (None, {"tune": True}, "tuning runs the model on records"),
        (None, INT4, "tuning runs the model on records"),
        (None, {"equalize": True}, "equalization changes the ranges"),
        (RECORDS, {"seed": 1, "effort": "none"}, "a seed applies only to tuning"),
        (RECORDS, {"tune_steps": 5}, "steps applies only to tuning"),
        (RECORDS, {"weights_only": "int4", "effort": "none"}, "takes no data"),
        (RECORDS, INT4 | {"method": "mse"}, "chooses no ranges"),
        (RECORDS, INT4 | {"tune_steps": -1}, "steps must be a whole number"),
        (RECORDS, INT4 | {"seed": 1.5}, "seed must be a whole number"),
        (RECORDS, INT4 | {"carry_state": True}, "cannot carry state"),
        (RECORDS[:1], INT4, "at least 2 records"),
    ],
)
def test_mistakes(data, options, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        quantize(dense(), data, **options)


def test_without_optax(monkeypatch):
    monkeypatch.setattr(tune, "find_spec", lambda name: None)
    with pytest.raises(jaxrt.JaxrtError, match="needs optax"):
        quantize(dense(), RECORDS, tune=True)
