"""A statistic that jaxrt has never heard of shards, runs on workers, resumes and is saved."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import h5py
import jax.numpy as jnp
import numpy as np
import pytest
from builder import Builder
from long_runs import VALUES, ctrl_c_after

import jaxrt
from jaxrt.calibration.statistics.histograms import Histograms
from jaxrt.calibration.statistics.statistic import Statistic
from jaxrt.cli.main import main
from jaxrt.pipelines.calibrate import calibrate_with, summaries_by_tensor
from jaxrt.ranges.summaries import Summary

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning", "ignore:the first .* are saved")
WEIGHTS = np.random.default_rng(2).normal(size=(3, 6)).astype(np.float32)


class Covariance(Statistic):
    def observe(self, values, *_):
        rows = values.reshape(-1, values.shape[-1])
        return {"count": jnp.float32(len(rows)), "sum": rows.sum(axis=0), "products": rows.T @ rows}


@dataclass
class Peak(Summary):
    value: np.ndarray

    @classmethod
    def merge(cls, parts):
        return cls(np.max([part.value for part in parts]))


class Peaks(Statistic):
    """Not a sum, so it brings its own merge."""

    def observe(self, values, *_):
        return abs(values).max()

    def combine(self, first, second):
        return jnp.maximum(first, second)

    def summarize(self, note, records):
        return Peak(note.max())


STATISTICS = [Covariance("covariance", ("hidden",)), Peaks("peaks")]


@pytest.fixture(scope="module")
def model():
    b = Builder()
    hidden = b.op("RELU", [b.input((1, 6), name="x")], out=b.tensor((1, 6), name="hidden"))
    y = b.op(
        "FULLY_CONNECTED", [hidden, WEIGHTS, None], "FullyConnectedOptions", out=b.tensor((1, 3), name="y")
    )
    return b.model(y)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measure(model, data=VALUES, statistics=STATISTICS, **options):
    return calibrate_with(statistics, model, data, batch_size=4, **options)


def assert_whole(ranges, model):
    [(name, sums)] = summaries_by_tensor(ranges, model.graph, "covariance").items()
    mean = sums.sum / sums.count
    expected = np.cov(VALUES[:, 0].clip(0), rowvar=False, bias=True)
    assert (name, sums.count) == ("hidden", 40)
    np.testing.assert_allclose(sums.products / sums.count - np.outer(mean, mean), expected, atol=1e-7)
    peaks = {name: peak.value for name, peak in summaries_by_tensor(ranges, model.graph, "peaks").items()}
    outputs = abs(VALUES.clip(0) @ WEIGHTS.T).max()
    assert peaks == {"x": abs(VALUES).max(), "hidden": VALUES.max(), "y": pytest.approx(outputs)}


def test_in_one_go_and_on_threads(model):
    assert_whole(measure(model), model)
    with ThreadPoolExecutor(2) as pool:
        assert_whole(measure(model, executor=pool), model)


@pytest.mark.slow
def test_on_another_process(model, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])  # the worker imports this file
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_whole(measure(model, executor=pool), model)


def test_shards_merge_in_memory_and_through_files(model):
    shards = [measure(model, VALUES, shard=(i, 3), histograms=True) for i in (2, 0, 1)]
    assert_whole(jaxrt.Ranges.merge(*shards), model)
    for i, shard in enumerate(shards):
        shard.save(f"{i}.h5")
    assert main(["merge", "0.h5", "1.h5", "2.h5", "-o", "all.h5"]) == 0
    assert_whole(jaxrt.Ranges.load("all.h5"), model)


def test_a_stopped_run_resumes_but_not_with_other_statistics(model):
    for batches in (2, 3):
        with ctrl_c_after(batches), pytest.raises(KeyboardInterrupt):
            measure(model, checkpoint="c")
    with pytest.raises(jaxrt.DataError, match=r"other statistics was .*'hidden'.* and is .*'x'"):
        measure(model, statistics=[Covariance("covariance", ("x",)), Peaks("peaks")], checkpoint="c")
    assert_whole(measure(model, checkpoint="c"), model)


def test_appending_keeps_it_or_is_refused(model):
    earlier = measure(model, VALUES[:9])
    assert_whole(measure(model, VALUES[9:], append_to=earlier), model)
    with pytest.raises(jaxrt.DataError, match="have the statistic 'peaks'"):
        measure(model, VALUES[9:], STATISTICS[:1], append_to=earlier)


def test_a_tensor_that_only_some_shards_observed_has_no_result(model):
    first = measure(model, statistics=[Covariance("covariance", ("x", "hidden"))], shard=(0, 2))
    merged = jaxrt.Ranges.merge(first, measure(model, statistics=STATISTICS[:1], shard=(1, 2)))
    assert list(summaries_by_tensor(merged, model.graph, "covariance")) == ["hidden"]


def test_every_turn_of_a_loop_is_added():
    condition, body, b = Builder(), Builder(), Builder()
    below = condition.op("LESS", [condition.input((1,)), np.float32(100)], out=condition.tensor((1,), bool))
    grown = body.op("MUL", [body.input((1,)), np.float32(5)], out=body.tensor((1,), name="grown"))
    y = b.op(
        "WHILE",
        [b.input((1,))],
        "WhileOptions",
        out=b.tensor((1,)),
        cond_subgraph_index=1,
        body_subgraph_index=2,
    )
    looping = b.model(y, others=[condition.subgraph(below), body.subgraph(grown)])
    ranges = measure(looping, np.float32([[1], [200], [30]]), [Covariance("covariance", ("grown",))])
    sums = summaries_by_tensor(ranges, looping.graph, "covariance")["grown"]
    assert (sums.count, sums.sum.tolist()) == (4, [5 + 25 + 125 + 150])


def test_histograms_of_chosen_tensors(model):
    ranges = measure(model, statistics=[Histograms(tensors=("y",))])
    assert [item and item.counts.sum() for item in ranges.histograms] == [None, None, 120]


def test_mistakes_are_named(model):
    with pytest.raises(jaxrt.DataError, match="covariance is asked of 'hiden'"):
        measure(model, statistics=[Covariance("covariance", ("hiden",))])
    with pytest.raises(jaxrt.JaxrtError, match="a name of its own"):
        measure(model, statistics=[Peaks("histograms")], histograms=True)
    b = Builder()
    records = [np.ones((1, length), np.float32) for length in (1, 3)]
    with pytest.raises(jaxrt.DataError, match="shapes change"):
        measure(b.model(b.input((1, -1))), records, [Covariance("covariance")])


def test_a_file_opens_where_a_type_of_result_is_unknown(model, monkeypatch):
    measure(model).save("m.h5")
    monkeypatch.delitem(Summary.types, "Peak")
    with pytest.warns(jaxrt.JaxrtWarning, match="passed over the statistic 'peaks'"):
        ranges = jaxrt.Ranges.load("m.h5")
    assert summaries_by_tensor(ranges, model.graph, "covariance")["hidden"].count == 40


@pytest.mark.parametrize(
    "index", [b"[1]", b'{"c": [[9, "Sums", {}]]}', b'{"c": [[0, "Sums", {"a": 1}]]}', b'{"histograms": []}']
)
def test_a_damaged_index_is_refused(model, index):
    measure(model).save("m.h5")
    with h5py.File("m.h5", "r+") as file:
        del file["jaxrt/statistics"]
        file["jaxrt/statistics"] = np.frombuffer(index, np.uint8)
    with pytest.raises(jaxrt.DataError, match="damaged"):
        jaxrt.Ranges.load("m.h5")
