import errno
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builder import Builder
from long_runs import VALUES, contents, ctrl_c_after, heard, saving_every_batch, scaling
from runtime.test_control_flow import accumulating, looping

import jaxrt
from jaxrt.calibration.accumulator import Accumulator
from jaxrt.calibration.checkpoint import file_format as checkpoint_file
from jaxrt.calibration.checkpoint import saving as checkpoint
from jaxrt.calibration.checkpoint.file_format import read_checkpoint
from jaxrt.calibration.checkpoint.saving import checkpoint_at
from jaxrt.cli.main import main
from jaxrt.io.files import exclusive

pytestmark = pytest.mark.filterwarnings("ignore:the first .* are saved")
FIXTURES = Path(__file__).parents[2] / "fixtures"
STATISTICS = {"histograms": True, "channels": True}
COMMAND = "calibrate m.circle --data x.npy -o o.h5 --batch-size 4"
SPOILT = VALUES.copy()
SPOILT[[2, 13, 17, 21, 38], 0, 1] = np.nan, np.inf, np.nan, 1e20, np.nan
SPOILT[30] = np.nan


@pytest.fixture(scope="module")
def model():
    return scaling()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("m.circle")
    np.save("x.npy", VALUES)


def calibrate(model, data, **options):
    return jaxrt.calibrate(model, data, **{"checkpoint": "c", "batch_size": 4} | options)


def stop(batches, *arguments, **options):
    with ctrl_c_after(batches), pytest.raises(KeyboardInterrupt):
        calibrate(*arguments, **options)


def assert_resumes(model, data, stops=(1, 2, 2), **options):
    expected, warnings = heard(calibrate, model, data(), checkpoint=None, **options)
    reached = 0
    for batches in stops:
        stop(batches, model, data(), **options)
        assert reached < (reached := read_checkpoint("c").parts[-1].stop)
    for _ in range(2):  # the second finds nothing left to do
        found, said = heard(calibrate, model, data(), **options)
        assert (contents(found), said) == (contents(expected), warnings)
    return found


@pytest.mark.parametrize(
    "data",
    [lambda: SPOILT, lambda: iter(SPOILT), lambda: (SPOILT[i : i + 7] for i in range(0, 40, 7))],
    ids=["array", "iterator", "loader"],
)
def test_a_resumed_run_is_the_unbroken_one(model, data):
    found = assert_resumes(model, data, (1, 3, 2, 2), skip_bad_records=True, **STATISTICS)
    assert list(found.skipped) == [30] and found.left_out.tolist() == [[3, 1, 0]] * 2
    np.testing.assert_array_equal(found.minima[:, 0], np.nanmin(np.delete(SPOILT, 30, 0), axis=(1, 2)))


def test_a_shard_resumes(model):
    assert assert_resumes(model, lambda: "x.npy", (2, 1), shard=(1, 2)).records.tolist() == [*range(20, 40)]


@pytest.mark.parametrize("data", [lambda: "spoilt.npy", lambda: iter(SPOILT)], ids=["stored", "sent"])
def test_a_run_on_an_executor_resumes(model, data, monkeypatch):
    monkeypatch.setattr("jaxrt.calibration.parallel.dispatch._UNCOUNTED_TASK", 8)
    np.save("spoilt.npy", SPOILT)
    options = {"skip_bad_records": True, **STATISTICS}
    with ThreadPoolExecutor(2) as pool:
        found = assert_resumes(model, data, (1, 3), executor=pool, **options)
    assert contents(found) == contents(heard(calibrate, model, SPOILT, checkpoint=None, **options)[0])


def test_carried_state_resumes_and_passes_over_a_skipped_record():
    records = [(np.float32([n, 1]) * (np.nan if n == 3 else 1),) for n in range(8)]
    options = {"carry_state": True, "skip_bad_records": True}
    found = assert_resumes(accumulating(), lambda: records, (2, 2, 1), **options)
    assert found.series("total")[1].tolist() == [101, 102, 103, 107, 112, 118, 125]


@pytest.mark.parametrize("grow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_loops_resume(grow):
    records = [(np.float32([n, 5]).reshape((1, 2) if grow else 2),) for n in range(1, 20)]
    assert_resumes(looping(grow), lambda: records, (1, 1), channels=True)


def test_channels_that_change_their_length_in_one_part_stay_lost():
    b = Builder()
    model = b.model(b.op("NEG", [b.input((1, -1), name="x")]))
    records = [
        np.full((1, length), value, np.float32) for length, value in [(2, 1), (3, np.inf), (2, np.inf)]
    ]
    found = assert_resumes(model, lambda: records, [1], channels=True, plain=True)
    assert found.channel_extremes == (None, None)


def test_the_way_of_measuring_a_batch_survives_a_stop(model, monkeypatch):
    """The quick and the safe way may round differently, though they do not on this model."""
    values, ways, enter = VALUES.copy(), {}, Accumulator.update
    values[[4, 8, 12], 0, 0] = np.inf

    def watched(self, attempt, *rest):
        ways[attempt.batch.start] = "safe" if attempt.values[0].counted else "quick"
        enter(self, attempt, *rest)

    monkeypatch.setattr(Accumulator, "update", watched)
    for batches in (3, 2):
        stop(batches, model, values)
    calibrate(model, values)
    assert list(ways.values()) == ["quick"] + ["safe"] * 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": scaling(4)}, "another model"),
        ({"data": VALUES[::-1]}, "record 0 of the data is not the one"),
        ({"data": np.where(VALUES[7, 0, 3] == VALUES, 0, VALUES)}, "record 7 of the data is not the one"),
        ({"data_options": jaxrt.DataOptions(scale=2)}, "record 0 of the data is not the one"),
        ({"data": VALUES[:-1]}, "number of records was 40 then, and is 39 now"),
        ({"histograms": True}, "was off then, and is on now"),
        ({"channels": True}, "--channels was off"),
        ({"plain": True}, "--plain"),
        ({"precision": "bf16"}, "--precision was float32"),
        ({"batch_size": None}, "--batch-size was 4 then, and is not given now"),
        ({"carry_state": True}, "--carry-state"),
        ({"shard": (0, 2)}, "--shard"),
    ],
)
def test_another_run_is_refused_and_the_checkpoint_kept(model, change, message):
    stop(2, model, VALUES)
    before = Path("c").read_bytes()
    with pytest.raises(jaxrt.DataError, match=f"cannot resume from 'c': .*{message}"):
        calibrate(**{"model": model, "data": VALUES} | change)
    assert Path("c").read_bytes() == before


def test_another_number_of_cores_is_worth_a_warning(model, monkeypatch):
    stop(2, model, VALUES, device="cpu")
    monkeypatch.setattr("jaxrt.calibration.checkpoint.resuming.core_count", lambda: 999)
    with pytest.warns(jaxrt.JaxrtWarning, match="999 core.*may round differently"):
        assert len(calibrate(model, VALUES, device="cpu").records) == 40


def test_a_limit_below_what_an_iterator_has_given_is_refused(model):
    stop(2, model, iter(VALUES))
    with pytest.raises(jaxrt.DataError, match="8 records were measured, but the limit is now 5"):
        calibrate(model, iter(VALUES), data_options=jaxrt.DataOptions(limit=5))


def test_a_shard_that_longer_data_has_moved_is_refused(model):
    stop(1, model, VALUES[:32], shard=(7, 8), batch_size=1)  # record 28, which is then another shard's
    with pytest.raises(jaxrt.DataError, match="first record was 28 then, and is 29 now"):
        calibrate(model, VALUES[:33], shard=(7, 8), batch_size=1)


def test_one_stalled_save_does_not_put_off_the_next_for_hours(monkeypatch):
    clock = iter([0, 0, 300, 300 + 601])
    monkeypatch.setattr("jaxrt.calibration.checkpoint.saving.time", SimpleNamespace(monotonic=clock.__next__))
    with checkpoint_at("c", True, "") as checkpoint:
        checkpoint.save()
        assert checkpoint.tick()


def test_merging_refuses_a_part_whose_run_is_unfinished(capsys):
    assert main(COMMAND.split()) == main(["merge", "o.h5", "-o", "all.h5"]) == 0
    assert "out of date" not in capsys.readouterr().err
    with ctrl_c_after(2):
        assert main(COMMAND.split()) == 130
    assert main(["merge", "o.h5", "-o", "all.h5"]) == 1
    assert "'o.h5' may be out of date" in capsys.readouterr().err


def test_an_iterator_that_now_ends_early_is_refused(model):
    stop(2, model, iter(VALUES))
    with pytest.raises(jaxrt.DataError, match="8 records were measured, but the data now ends after 5"):
        calibrate(model, iter(VALUES[:5]))


def test_a_run_that_met_a_bad_record_goes_on_once_it_is_mended_or_skipped(model):
    values = VALUES.copy()
    values[30] = np.nan
    with pytest.raises(jaxrt.DataError, match="record 30"):
        calibrate(model, values)
    assert not os.path.exists("c")  # a short run leaves nothing
    with saving_every_batch(), pytest.raises(jaxrt.DataError, match="record 30"):
        calibrate(model, values)
    shutil.copy("c", "d")
    assert contents(calibrate(model, VALUES, checkpoint="d")) == contents(jaxrt.calibrate(model, VALUES))
    assert list(heard(calibrate, model, values, skip_bad_records=True)[0].skipped) == [30]
    with pytest.raises(jaxrt.DataError, match="--skip-bad-records is now off"):
        calibrate(model, values)


def test_a_torn_checkpoint_loses_only_its_tail(model):
    with saving_every_batch():
        expected = contents(calibrate(model, VALUES[:16]))
    whole, kept = Path("c").read_bytes(), []
    for length in (*range(0, len(whole) - 1, 7), len(whole) - 1, len(whole)):
        Path("c").write_bytes(whole[:length])
        kept.append(len(read_checkpoint("c").parts))
    assert kept == sorted(kept) and set(kept) == {0, 1, 2, 3, 4} and kept[-2:] == [3, 4]
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for torn in (b"", whole[:50], whole[: len(whole) // 2], flipped, whole[:-300] + bytes(4096)):
        Path("c").write_bytes(torn)
        with pytest.warns(jaxrt.JaxrtWarning, match="is torn"):
            assert contents(calibrate(model, VALUES[:16])) == expected
        assert not read_checkpoint("c").is_torn and read_checkpoint("c").parts[-1].stop == 16


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"my notes", "something else"), (checkpoint_file.MAGIC + b"\3\0\0\0", "version 3.*Upgrade")],
)
def test_a_file_that_is_no_checkpoint_of_ours_is_left_alone(model, content, message):
    Path("c").write_bytes(content)
    with pytest.raises(jaxrt.DataError, match=message):
        calibrate(model, VALUES)
    assert Path("c").read_bytes() == content


def test_what_is_written_grows_in_proportion_and_what_is_kept_hardly(model, monkeypatch):
    written, write = [], checkpoint.write_part

    def counted(file, *rest):
        before = file.tell()
        write(file, *rest)
        written.append(file.tell() - before)

    monkeypatch.setattr(checkpoint, "write_part", counted)
    values = np.tile(VALUES[:4], (100, 1, 1))
    with saving_every_batch():
        found = calibrate(model, values, **STATISTICS)
    assert sum(written) < 100 * 2 * written[0] and os.path.getsize("c") < 25 * written[0]
    assert contents(found) == contents(calibrate(model, values, **STATISTICS))
    assert contents(found) == contents(calibrate(model, values, checkpoint=None, **STATISTICS))


def test_a_full_disk_does_not_end_the_run_and_the_checkpoint_catches_up(model, monkeypatch):
    calls, write = iter(range(99)), checkpoint.write_part

    def failing(file, *rest):
        if 2 <= next(calls) < 5:
            file.write(b"part")
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, *rest)

    monkeypatch.setattr(checkpoint, "write_part", failing)
    with saving_every_batch():
        found, [warning] = heard(calibrate, model, VALUES)
    assert "No space left" in warning and read_checkpoint("c").parts[-1].stop == 40
    assert contents(calibrate(model, VALUES)) == contents(found)


def test_a_callers_own_interruption_in_mid_entry_saves_no_half_batch(model, monkeypatch):
    advance = Accumulator._advance

    def interrupted(self, batch, faults):
        if batch.start == 8:
            raise KeyboardInterrupt
        advance(self, batch, faults)

    with saving_every_batch(), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Accumulator, "_advance", interrupted)
        calibrate(model, VALUES)
    assert calibrate(model, VALUES).records.tolist() == [*range(40)]


def fixture_run():
    """Each fixture is this run, stopped after 2 and then 1 more record. Never write one anew."""
    records = [(np.float32(pair),) for pair in [(1, 4), (np.nan, np.nan), (-9, 30), (4, 9)]]
    return {
        "model": accumulating(),
        "data": records,
        "carry_state": True,
        "skip_bad_records": True,
        **STATISTICS,
    }


@pytest.mark.filterwarnings("ignore::jaxrt.JaxrtWarning")
@pytest.mark.parametrize("version", [1, 2])
def test_every_format_always_resumes(version):
    shutil.copy(FIXTURES / f"calibration-v{version}.checkpoint", "c")
    assert [part.stop for part in read_checkpoint("c").parts] == [2, 3]
    ranges = calibrate(**fixture_run(), device="cpu")
    assert Path("c").read_bytes().startswith(checkpoint_file.MAGIC + b"\2\0\0\0")
    assert read_checkpoint("c").parts[-1].stop == 4
    assert contents(calibrate(**fixture_run(), device="cpu")) == contents(ranges)
    assert [bounds.tolist() for bounds in ranges.series("total")] == [[101, 92, 96], [104, 134, 143]]
    assert list(ranges.skipped) == [1] and ranges.histogram("total").counts.sum() == 6
    assert ranges.channels("total").min_records.tolist() == [2, 0]


@pytest.mark.filterwarnings("ignore::jaxrt.JaxrtWarning")
def test_channels_that_version_1_had_lost_stay_lost():
    """The fixture is this run, stopped after two records."""
    b = Builder()
    model = b.model(b.op("NEG", [b.input((1, -1), name="x")]))
    shutil.copy(FIXTURES / "lost-channels-v1.checkpoint", "c")
    records = [np.ones((1, length), np.float32) for length in (2, 3, 2)]
    ranges = calibrate(model, records, channels=True, device="cpu")
    assert (len(ranges.records), ranges.channel_extremes, ranges.histograms) == (3, (None, None), None)


def test_the_command_says_how_to_go_on_and_cleans_up(model, capsys):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    Path("o.h5").write_text("earlier")
    with ctrl_c_after(3):
        assert main([*COMMAND.split(), "--resume"]) == 130
    assert "12 record(s) are saved in 'o.h5.checkpoint'. To go on, repeat" in capsys.readouterr().err
    assert Path("o.h5").read_text() == "earlier"
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    os.rename("x.npy", "renamed.npy")
    assert main([*COMMAND.split(), "--resume", "--data", "renamed.npy"]) == 0
    assert "28 records on" in capsys.readouterr().err
    assert contents(jaxrt.Ranges.load("o.h5")) == contents(calibrate(model, VALUES, checkpoint=None))
    assert sorted(os.listdir()) == ["m.circle", "o.h5", "renamed.npy"]


def test_without_resume_only_a_short_run_is_given_up(model, capsys, monkeypatch):
    stop(3, model, VALUES, checkpoint="o.h5.checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_DISPENSABLE_SECONDS", 0)
        assert main(COMMAND.split()) == 1
    assert "Add --resume" in capsys.readouterr().err and os.path.exists("o.h5.checkpoint")
    assert main(COMMAND.split()) == 0
    assert "starting afresh" in capsys.readouterr().err and not os.path.exists("o.h5.checkpoint")


def test_a_second_run_on_one_output_is_refused(capsys):
    with exclusive("o.h5.checkpoint"):
        os.symlink("o.h5", "link.h5")
        assert main(COMMAND.split()) == main([*COMMAND.split(), "-o", "link.h5"]) == 1
    assert capsys.readouterr().err.count("another run is writing") == 2


def test_if_the_second_output_fails_neither_appears_and_the_work_is_kept(capsys, monkeypatch):
    def failing(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("jaxrt.circle.writer._write", failing)
    with saving_every_batch():
        assert main([*COMMAND.split(), "--output-model", "r.circle"]) == 1
    assert "cannot write 'r.circle': No space" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["m.circle", "o.h5.checkpoint", "x.npy"]
    assert read_checkpoint("o.h5.checkpoint").parts[-1].stop == 40


@pytest.mark.parametrize("command", ["calibrate", "run"])
def test_an_output_that_the_list_names_is_refused(command, capsys):
    VALUES[0].tofile("o.h5")
    Path("list.txt").write_text("o.h5\n")
    assert main([command, "m.circle", "--data", "list.txt", "-o", "o.h5"]) == 1
    assert "holds input records" in capsys.readouterr().err
    assert Path("o.h5").read_bytes() == VALUES[0].tobytes()
