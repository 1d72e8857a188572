"""What holds for every method, and for the histograms and per-channel extremes behind them."""

import json
from functools import cache

import h5py
import numpy as np
import pytest
from builder import Builder
from range_tables import embedded

import jaxrt
from jaxrt.calibration.statistics.histograms import SAMPLE
from jaxrt.cli.main import main
from jaxrt.graph import TensorType
from jaxrt.ranges.estimators import HISTOGRAM_METHODS, METHODS

_random = np.random.default_rng(0)
RECORDS = (_random.laplace(size=(24, 40, 3)) * np.exp(_random.normal(size=(24, 1, 1)))).astype(np.float32)
RECORDS[7, 0, 2] = 400
MASK = np.float32([0, np.finfo(np.float32).min, -np.inf])
FLOATS = {"x", "relu", "moved", "masked", "zero", "left", "right", "chosen", "x0", "tripled", "x1", "negated"}


@cache
def model():
    """A float tensor of each kind, from operators whose results no batch size can change."""
    shape = (1, 40, 3)
    then, otherwise, b = Builder(), Builder(), Builder()
    x = then.input(shape, name="x0")
    tripled = then.op("MUL", [x, np.float32(3)], "MulOptions", out=then.tensor(shape, name="tripled"))
    negated = otherwise.op(
        "NEG", [otherwise.input(shape, name="x1")], out=otherwise.tensor(shape, name="negated")
    )
    x = b.input(shape, name="x")
    relu = b.op("RELU", [x], out=b.tensor(shape, name="relu"))
    moved = b.op("TRANSPOSE", [relu, np.int32([0, 2, 1])], out=b.tensor((1, 3, 40), name="moved"))
    masked = b.op("ADD", [x, MASK], "AddOptions", out=b.tensor(shape, name="masked"))
    zero = b.op("SUB", [x, x], "SubOptions", out=b.tensor(shape, name="zero"))
    halves = [b.tensor((1, 20, 3), name=name) for name in ("left", "right")]
    b.op("SPLIT", [np.int32(1), x], "SplitOptions", out=halves, num_splits=2)
    best = b.op(
        "ARG_MAX",
        [x, np.int32(1)],
        "ArgMaxOptions",
        out=b.tensor((1, 3), np.int32),
        output_type=TensorType.INT32,
    )
    first = b.op("SLICE", [best, np.int32([0, 0]), np.int32([1, 1])], out=b.tensor((1, 1), np.int32))
    early = b.op("LESS", [first, np.int32(20)], out=b.tensor((1, 1), bool))
    options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    chosen = b.op("IF", [early, x], "IfOptions", out=b.tensor(shape, name="chosen"), **options)
    return b.model(
        moved, masked, zero, *halves, chosen, others=[then.subgraph(tripled), otherwise.subgraph(negated)]
    )


def measure(records, batch_size=8):
    return jaxrt.calibrate(model(), records, histograms=True, channels=True, batch_size=batch_size)


@cache
def variants():
    shards = [measure(RECORDS[part]) for part in (slice(1), slice(1, 11), slice(11, None))]
    return {
        "plain": measure(RECORDS),
        "order": measure(RECORDS[::-1]),
        "batch size": measure(RECORDS, 3),
        "sharding": jaxrt.Ranges.merge(*shards, renumber=True),
    }


def chosen(ranges, method):
    return embedded(jaxrt.embed(model(), ranges, method=method).graph)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("change", ["order", "batch size", "sharding"])
def test_ranges_do_not_depend_on(change, method):
    is_same = chosen(variants()[change], method) == chosen(variants()["plain"], method)
    assert is_same != ((change, method) == ("order", "moving_average"))  # which is defined by the order


@pytest.mark.parametrize("method", METHODS)
def test_every_float_tensor_gets_a_range_within_its_extremes(method, tmp_path):
    ranges = variants()["plain"]
    found = chosen(ranges, method)
    assert set(found) == FLOATS
    for name, (low, high) in found.items():
        minima, maxima = ranges.series(name)
        assert minima.min() <= low <= high <= maxima.max() and (low < high) == (name != "zero")
    ranges.save(tmp_path / "ranges.h5")
    assert chosen(tmp_path / "ranges.h5", method) == found


def assert_counts(histogram, values):
    lower, upper = histogram.edges()
    for side in (1, -1):  # a bin holds the edge that is nearer to zero
        ordered = np.sort(side * values[side * values > 0])
        held = side * histogram.bins > 0
        inner, outer = np.sort([side * lower[held], side * upper[held]], axis=0)
        expected = np.searchsorted(ordered, outer) - np.searchsorted(ordered, inner)
        assert (histogram.counts[held] == expected).all() and (outer <= inner * (1 + 1 / 64)).all()
    assert histogram.counts.sum() == values.size


def test_counts_against_numpy():
    records = np.where(abs(RECORDS) < 0.02, 0, RECORDS)  # nothing is too small for its record's window
    ranges, early = measure(records), records[:, :, 0].argmax(1) < 20
    expected = {
        "x": records,
        "moved": records.clip(0),
        "masked": records[..., 0],
        "tripled": records[early] * 3,
    }
    for name, values in expected.items():
        assert_counts(ranges.histogram(name), values)


@pytest.mark.parametrize("variant", ["plain", "sharding"])
def test_channels_remember_their_records(variant, tmp_path):
    variants()[variant].save(tmp_path / "ranges.h5")
    ranges = jaxrt.Ranges.load(tmp_path / "ranges.h5")
    for name, values in (("x", RECORDS), ("moved", RECORDS.clip(0).transpose(0, 2, 1))):
        found, lows, highs = ranges.channels(name), values.min(1), values.max(1)
        assert (found.minima == lows.min(0)).all() and (found.min_records == lows.argmin(0)).all()
        assert (found.maxima == highs.max(0)).all() and (found.max_records == highs.argmax(0)).all()
    assert ranges.channels("masked").max_records.tolist()[1:] == [-1, -1]


def test_every_turn_of_a_loop_is_counted():
    condition, body, b = Builder(), Builder(), Builder()
    top = condition.op("REDUCE_MAX", [condition.input((2,)), np.int32([0])], "ReducerOptions")
    below = condition.op("LESS", [top, np.float32(100)], out=condition.tensor((), bool))
    grown = body.op(
        "MUL", [body.input((2,)), np.float32(5)], "MulOptions", out=body.tensor((2,), name="grown")
    )
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    y = b.op("WHILE", [b.input((2,))], "WhileOptions", out=b.tensor((2,)), **options)
    looping = b.model(y, others=[condition.subgraph(below), body.subgraph(grown)])
    ranges = jaxrt.calibrate(looping, list(np.float32([[1, -3], [30, 0]])), histograms=True, channels=True)
    assert_counts(ranges.histogram("grown"), np.float32([5, -15, 25, -75, 125, -375, 150, 0]))
    assert ranges.channels("grown").minima.tolist() == [5, -375]


def test_a_sampled_tensor_keeps_its_percentiles_and_its_outliers():
    values = np.random.default_rng(1).normal(size=(4, 3 * SAMPLE)).astype(np.float32)
    values[:, 1] = 300  # off the sample, and too costly to clip
    b = Builder()
    plain = b.model(b.input((1, 3 * SAMPLE), name="x"))
    ranges = jaxrt.calibrate(plain, values, histograms=True)
    assert ranges.histogram("x").counts.sum() == pytest.approx(values.size, rel=1e-4)
    recorded = jaxrt.embed(plain, ranges, method="value_percentile", min_percentile=1, max_percentile=90)
    assert embedded(recorded.graph)["x"] == pytest.approx(np.percentile(values, [1, 90]), rel=0.01)
    assert embedded(jaxrt.embed(plain, ranges, method="mse").graph)["x"][1] > 200


@pytest.mark.parametrize("method", HISTOGRAM_METHODS)
def test_histograms_of_some_records_never_stand_for_all(method):
    bare = jaxrt.Ranges(**vars(variants()["plain"]) | {"histograms": None})
    with pytest.warns(jaxrt.JaxrtWarning, match="only some of the runs come with histograms"):
        merged = jaxrt.Ranges.merge(variants()["plain"], bare, renumber=True, allow_repeats=True)
    with pytest.raises(jaxrt.DataError, match=r"needs histograms.*--histograms"):
        chosen(merged, method)


def test_a_damaged_histogram_is_refused(tmp_path):
    variants()["plain"].save(tmp_path / "ranges.h5")
    with h5py.File(tmp_path / "ranges.h5", "r+") as file:
        file["jaxrt/histograms"][0] = (0, 0, -1)
    with pytest.raises(jaxrt.DataError, match=r"damaged.*impossible bins or counts"):
        jaxrt.Ranges.load(tmp_path / "ranges.h5")


def test_calibrate_embed_and_info_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    b.model(b.input((1, 40, 3), name="x")).save("m.circle")
    np.save("x.npy", RECORDS)
    calibrate = ["calibrate", "m.circle", "--data", "x.npy", "--channels", "--method", "value_percentile"]
    assert main([*calibrate, "-o", "r.bin"]) == 2
    assert main([*calibrate, "-o", "r.h5", "--output-model", "a.circle", "--max-percentile", "99"]) == 0
    expected = np.percentile(RECORDS, [0.01, 99], method="inverted_cdf")
    assert embedded(jaxrt.load("a.circle").graph)["x"] == pytest.approx(expected, rel=1 / 64)
    assert (
        main(["embed", "m.circle", "r.h5", "-o", "b.circle", "--method", "entropy", "--dtype", "int16"]) == 0
    )
    assert embedded(jaxrt.load("b.circle").graph)["x"] == (RECORDS.min(), 400)

    capsys.readouterr()
    assert main(["info", "r.h5", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    lows, highs = RECORDS.min((1, 2)), RECORDS.max((1, 2))
    stretch = (400 - lows.min()) / (np.median(highs) - np.median(lows))
    (tensor,) = facts["tensors"]
    assert (tensor["min"], tensor["min_record"], tensor["max_record"]) == (lows.min(), lows.argmin(), 7)
    assert [(item["record"], item["stretch"]) for item in facts["stretching_records"]] == [
        (7, pytest.approx(stretch))
    ]
    assert main(["info", "r.h5"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["7", "1", f"{stretch:.2f}x", "input_0", "x"]
