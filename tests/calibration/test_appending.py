import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from long_runs import VALUES, contents, ctrl_c_after, heard, saving_every_batch, scaling
from range_tables import embedded, read_plainly, write_plainly

import jaxrt
from jaxrt.cli.main import main


@pytest.fixture(scope="module")
def model():
    return scaling()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("m.circle")
    np.save("a.npy", VALUES[:9])
    np.save("b.npy", VALUES[9:])


def run(flags):
    return main(f"calibrate m.circle --batch-size 4 {flags}".split())


def test_appending_gives_one_run_over_both_sets_and_keeps_the_details(model):
    details = {"histograms": True, "channels": True}
    found = jaxrt.calibrate(model, "b.npy", append_to=jaxrt.calibrate(model, "a.npy", **details))
    assert contents(found) == contents(jaxrt.calibrate(model, VALUES, **details))


@pytest.mark.parametrize("output", ["o.h5", "o.bin"])
def test_a_resumed_append_happens_once_however_often_it_is_repeated(output, capsys):
    def maxima():
        return jaxrt.Ranges.load(output).series(input=0)[1].tolist()

    assert run(f"--data a.npy -o {output} --append --resume") == 0
    with ctrl_c_after(2):
        assert run(f"--data b.npy -o {output} --append --resume") == 130
    assert len(maxima()) == 9
    for _ in range(2):
        assert run(f"--data b.npy -o {output} --append --resume") == 0
        assert maxima() == VALUES.max(axis=(1, 2)).tolist()
    assert "the 31 runs of the new data are already in the earlier ranges" in capsys.readouterr().err
    assert run(f"--data b.npy -o {output} --append") == 0 and len(maxima()) == 40
    assert run(f"--data b.npy -o {output} --append --allow-repeats") == 0 and len(maxima()) == 71


def test_a_script_of_several_appends_may_start_again_from_the_top():
    for data in "abab":
        assert run(f"--data {data}.npy -o o.h5 --append --resume") == 0
    assert jaxrt.Ranges.load("o.h5").series(input=0)[1].tolist() == VALUES.max(axis=(1, 2)).tolist()


@pytest.mark.parametrize(("factor", "runs"), [(1 + 1e-6, 9), (1.001, 18)])
def test_a_repeat_is_known_on_a_machine_that_rounds_differently(model, factor, runs):
    earlier = jaxrt.calibrate(model, "a.npy")
    replace(earlier, maxima=earlier.maxima * np.float32([1, factor])).save("o.h5")
    assert run("--data a.npy -o o.h5 --append --resume") == 0
    assert len(jaxrt.Ranges.load("o.h5").records) == runs


def test_a_kill_between_the_output_and_the_end_of_the_checkpoint_adds_nothing_twice(monkeypatch, capsys):
    run("--data a.npy -o o.h5")
    with monkeypatch.context() as patch, saving_every_batch():
        patch.setattr("jaxrt.calibration.checkpoint.saving.Checkpoint.remove", lambda _: None)
        run("--data b.npy -o o.h5 --append --resume")
    assert run("--data b.npy -o o.h5 --append --resume") == 0
    assert "the checkpoint held every record" in capsys.readouterr().err
    assert jaxrt.Ranges.load("o.h5").records.tolist() == list(range(40))
    assert not os.path.exists("o.h5.checkpoint")


@pytest.mark.parametrize("again", [VALUES[:9], VALUES[8::-1], VALUES[2:7:2]])
def test_the_same_records_in_any_order_are_not_added_again(model, again):
    earlier = jaxrt.calibrate(model, "a.npy", histograms=True)
    assert contents(heard(jaxrt.calibrate, model, again, append_to=earlier)[0]) == contents(earlier)


def test_a_data_set_that_has_grown_counts_once(model):
    earlier = jaxrt.calibrate(model, "a.npy", histograms=True)
    found, _ = heard(jaxrt.calibrate, model, VALUES, append_to=earlier)
    assert contents(found) == contents(jaxrt.calibrate(model, VALUES, histograms=True))


def test_data_sets_that_overlap_are_refused_but_may_share_blank_records(model):
    earlier = jaxrt.calibrate(model, "a.npy")
    with pytest.raises(jaxrt.DataError, match=r"4 of the 35 runs of the new data.*--allow-repeats"):
        jaxrt.calibrate(model, VALUES[5:], append_to=earlier)
    assert len(jaxrt.calibrate(model, VALUES[5:], append_to=earlier, allow_repeats=True).records) == 44
    first, second = (np.concatenate([part, 0 * VALUES[:3]]) for part in (VALUES[:9], VALUES[9:]))
    assert len(jaxrt.calibrate(model, second, append_to=jaxrt.calibrate(model, first)).records) == 46


def test_appending_to_a_lone_shard_is_refused(model):
    earlier = jaxrt.calibrate(model, "b.npy", shard=(0, 2))
    with pytest.raises(jaxrt.DataError, match="only 16 of the data set's 31"):
        jaxrt.calibrate(model, "a.npy", append_to=earlier)


def test_runs_are_added_to_a_file_of_ones(capsys):
    write_plainly("o.h5", {0: {"model_0/subg_0/input_0": (-50, 1), "model_0/subg_0/op_0": (-150, 3)}})
    assert (
        run("--data a.npy -o o.h5 --append --output-model r.circle --min-percentile 0 --max-percentile 100")
        == 0
    )
    assert "nothing shows that they had its weights" in capsys.readouterr().err
    pairs = read_plainly("o.h5")
    assert len(pairs) == 20 and pairs["run_0/model_0/subg_0/op_0"] == (-150, 3)
    assert pairs["run_9/model_0/subg_0/input_0"] == (VALUES[8].min(), VALUES[8].max())
    assert embedded(jaxrt.load("r.circle").graph)["y"] == (-150, 3 * VALUES[:9].max())


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: jaxrt.calibrate(scaling(4), "a.npy").save("o.h5"), "", "another model"),
        (lambda: write_plainly("o.h5", {0: {"model_0/subg_0/op_1": (0, 1)}}), "", "no such op"),
        (lambda: Path("o.h5").write_text("notes"), "", "'o.h5'"),
        (lambda: run("--data a.npy -o o.h5"), "--histograms", "earlier runs have none"),
        (lambda: run("--data a.npy -o o.h5"), "--shard 0/2", "cannot be appended"),
    ],
)
def test_what_cannot_be_appended_to_is_refused_before_the_data_is_opened(make, flags, message, capsys):
    make()
    before = Path("o.h5").read_bytes(), os.listdir()
    assert run(f"--data absent.npy -o o.h5 --append {flags}") == 1
    assert message in capsys.readouterr().err and (Path("o.h5").read_bytes(), os.listdir()) == before
