import os
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.cli.main import main
from jaxrt.pipelines import calibrate as calibration

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
VALUES = np.random.default_rng(1).normal(size=(50, 1, 6)).astype(np.float32)
COMMAND = "calibrate m.circle --data x.npy"


@pytest.fixture(scope="module")
def model():
    b = Builder()
    return b.model(b.op("NEG", [b.input((1, 6), name="x")], out=b.tensor((1, 6), name="y")))


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("m.circle")
    np.save("x.npy", VALUES)
    return lambda line: main(line.split())


@pytest.mark.parametrize("shards", [3, 52])
def test_merged_shards_equal_one_run_with_histograms_and_channels(model, shards):
    details = {"histograms": True, "channels": True}
    whole = jaxrt.calibrate(model, VALUES, **details)
    with ThreadPoolExecutor(2) as pool:
        parts = [
            jaxrt.calibrate(model, VALUES, shard=(i, shards), executor=pool if i % 2 else None, **details)
            for i in reversed(range(shards))
        ]
    merged = jaxrt.Ranges.merge(*parts)
    np.testing.assert_array_equal(merged.records, np.arange(50))
    np.testing.assert_array_equal(merged.series("y")[0], -VALUES.max(axis=(1, 2)))
    np.testing.assert_array_equal(merged.channels("x").max_records, VALUES[:, 0].argmax(axis=0))
    np.testing.assert_array_equal(merged.channels("x").min_records, VALUES[:, 0].argmin(axis=0))
    np.testing.assert_equal(vars(merged.histogram("y")), vars(whole.histogram("y")))


def test_files_of_shards_merge_and_a_missing_last_one_is_named(run, capsys):
    for i in range(4):  # the last has no record
        assert run(f"{COMMAND} --limit 3 --shard {i}/4 -o {i}.h5" + " --table-only" * (i < 2)) == 0
    with h5py.File("0.h5") as alone, h5py.File("2.h5") as full:
        assert "value" not in alone and "value" in full
    assert run("merge 3.h5 2.h5 1.h5 0.h5 -o all.h5") == 0
    assert "warning" not in capsys.readouterr().err
    np.testing.assert_array_equal(jaxrt.Ranges.load("all.h5").series("x")[1], VALUES[:3].max(axis=(1, 2)))
    for flags in "", "--renumber":
        assert run(f"merge 0.h5 1.h5 -o some.h5 {flags}") == 1 and not os.path.exists("some.h5")
        assert "no part holds record 2. Shard 2 of 4 is missing" in capsys.readouterr().err
    assert run("embed m.circle 0.h5 -o r.circle") == 1
    assert run("merge 0.h5 1.h5 -o some.h5 --allow-missing") == run("embed m.circle some.h5 -o r.circle") == 0
    assert run("merge some.h5 3.h5 -o all.h5") == 1 and run("merge some.h5 2.h5 -o all.h5") == 0


def test_every_missing_shard_is_named(model):
    parts = [jaxrt.calibrate(model, VALUES, shard=(i, 7)) for i in (1, 4, 5)]
    with pytest.raises(jaxrt.DataError, match="Shard 0, 2 to 3, 6 of 7 is missing"):
        jaxrt.Ranges.merge(*parts)


def test_shards_of_a_loader_that_shuffles_are_refused(model, tmp_path):
    for name, values, index in ("a", VALUES, 0), ("b", VALUES, 1), ("c", VALUES[::-1], 1):
        jaxrt.calibrate(model, iter(values), shard=(index, 2)).save(tmp_path / name)
    assert len(jaxrt.Ranges.merge(tmp_path / "a", tmp_path / "b").records) == 50
    with pytest.raises(jaxrt.DataError, match="shuffling"):
        jaxrt.Ranges.merge(tmp_path / "a", tmp_path / "c")


def test_shards_of_different_samples_are_refused(model, tmp_path):
    for name, seed, index in ("a", 1, 0), ("b", 1, 1), ("c", 2, 1):
        options = jaxrt.DataOptions(sample=20, seed=seed)
        jaxrt.calibrate(model, VALUES, data_options=options, shard=(index, 2)).save(tmp_path / name)
    assert len(jaxrt.Ranges.merge(tmp_path / "a", tmp_path / "b").records) == 20
    with pytest.raises(jaxrt.DataError, match="same --part, --sample and --seed"):
        jaxrt.Ranges.merge(tmp_path / "a", tmp_path / "c")


def test_shards_of_different_data_sets_are_refused(model):
    parts = jaxrt.calibrate(model, VALUES[:40], shard=(0, 2)), jaxrt.calibrate(model, VALUES, shard=(1, 2))
    with pytest.raises(jaxrt.DataError, match="part 0 is a shard of 40 records and part 1 is a shard of 50"):
        jaxrt.Ranges.merge(*parts)
    assert jaxrt.Ranges.merge(*parts, renumber=True, allow_missing=True).total_records is None


def test_a_shards_error_names_the_data_sets_record(model):
    values = VALUES.copy()
    values[41] = np.nan
    with pytest.raises(jaxrt.DataError, match="record 41"):
        jaxrt.calibrate(model, values, shard=(1, 2))


@pytest.mark.parametrize("shard", [(2, 2), (-1, 2), (0, 0), (0.0, 2), 1, "0/2"])
def test_impossible_shards_are_refused(model, shard):
    with pytest.raises(jaxrt.JaxrtError, match="from 0 to n - 1"):
        jaxrt.calibrate(model, VALUES, shard=shard)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--shard 2/2 -o o.h5", 2, "from 0 to N - 1"),
        ("--shard /2 -o o.h5", 2, "from 0 to N - 1"),
        ("--shard 0/2 -o o.bin", 2, ".h5 name"),
        ("--table-only -o o.bin", 2, ".h5 name"),
        ("--shard 0/2 -o o.h5 --output-model r.circle", 2, "jaxrt merge"),
        ("--shard 0/2 -o o.h5 --carry-state", 1, "depends on the one before"),
        ("--cluster tcp://127.0.0.1:0 -o o.h5 --carry-state", 1, "depends on the one before"),
    ],
)
def test_flags_that_cannot_go_together_write_nothing(run, capsys, flags, status, message):
    assert run(f"{COMMAND} {flags}") == status
    assert message in capsys.readouterr().err and sorted(os.listdir()) == ["m.circle", "x.npy"]


def test_precision_and_plain_reach_the_runtime(model, run, monkeypatch):
    seen, real = [], calibration.measure

    def watched(model, records, request, *rest):
        seen.append((request.settings.precision, request.settings.plain))
        return real(model, records, request, *rest)

    monkeypatch.setattr(calibration, "measure", watched)
    jaxrt.calibrate(model, VALUES, precision="tf32", plain=True)
    assert run(f"{COMMAND} --precision bf16 --plain -o o.h5") == 0
    assert seen == [("tf32", True), ("bf16", True)]
