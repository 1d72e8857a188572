from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder
from long_runs import contents, ctrl_c_after, heard

import jaxrt
from jaxrt.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::jaxrt.JaxrtWarning")
TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
IDS = np.int32([[n % 10, 3] for n in range(12)])[:, None]
IDS[5, 0, 0] = 77
UNREADABLE = (0, 7, 8, 11)
GOOD = [1, 2, 3, 4, 6, 9, 10]


@pytest.fixture(scope="module")
def model():
    b = Builder()
    ids = b.input((1, 2), np.int32, name="ids")
    return b.model(b.op("GATHER", [TABLE, ids], "GatherOptions", out=b.tensor((1, 2, 2), name="y")))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def calibrate(model, data, **options):
    return jaxrt.calibrate(model, data, skip_bad_records=True, batch_size=4, channels=True, **options)


def ragged():
    return [np.zeros(3, np.int32) if n in UNREADABLE else ids for n, ids in enumerate(IDS)]


def fractions():
    return IDS + np.isin(range(12), UNREADABLE)[:, None, None] / 2


def hdf5():
    with h5py.File("x.h5", "w") as file:
        for number, ids in enumerate(ragged()):
            file[f"value/{number}/0"] = "words" if number == 7 else ids
    return "x.h5"


def listing():
    for number, ids in enumerate(ragged()):
        if number not in (0, 8):
            ids.tofile(f"{number}.bin")
    Path("list.txt").write_text("".join(f"{number}.bin\n" for number in range(12)))
    return "list.txt"


def csv():
    for number, ids in enumerate(ragged()):
        if number != 8:
            np.savetxt(f"{number}.txt", ids, "%d")
    Path("x.csv").write_text("".join(f"{number}, 0, {number}.txt\n" for number in range(12)))
    return "x.csv"


def numpy_folder():
    Path("x").mkdir(exist_ok=True)
    for number, ids in enumerate(ragged()):
        np.save(f"x/{number}.npy", ids)
    Path("x/7.npy").write_bytes(Path("x/6.npy").read_bytes()[:-1])
    return "x"


def iterator():
    return iter(ragged())


def loader():
    return iter(np.split(fractions(), 2))


FORMS = [ragged, fractions, hdf5, listing, csv, numpy_folder, iterator, loader]


@pytest.mark.parametrize("form", FORMS)
def test_bad_records_are_an_error_or_else_listed(model, form):
    with pytest.raises(jaxrt.DataError):
        jaxrt.calibrate(model, form(), batch_size=4, channels=True)
    ranges, [warning] = heard(calibrate, model, form())
    assert ranges.records.tolist() == GOOD and list(ranges.skipped) == [0, 5, 7, 8, 11]
    assert ranges.series("y")[1].tolist() == TABLE[IDS[GOOD]].max(axis=(1, 2, 3)).tolist()
    assert ranges.channels("y").max_records.tolist() == [9, 9]
    assert "GATHER" in ranges.skipped[5] and "skipped 5 of 12 records" in warning
    assert all(f"  {record}: {reason}" in warning for record, reason in ranges.skipped.items())


@pytest.mark.parametrize("form", FORMS)
def test_shards_workers_and_a_resumed_run_skip_the_same(model, form):
    expected = calibrate(model, form())
    shards = [calibrate(model, form(), shard=(i, 7)) for i in range(7)]
    assert not len(shards[4].records) and list(shards[4].skipped) == [7, 8]
    merged, warnings = heard(jaxrt.Ranges.merge, *shards[::-1])
    assert contents(merged)[3:] == contents(expected)[3:] and not warnings
    with ThreadPoolExecutor(1) as pool:
        assert contents(calibrate(model, form(), executor=pool)) == contents(expected)
    with ctrl_c_after(2), pytest.raises(KeyboardInterrupt):
        calibrate(model, form(), checkpoint="c")
    for _ in range(2):
        assert contents(calibrate(model, form(), checkpoint="c")) == contents(expected)


def test_a_skipped_record_that_was_mended_is_other_data(model):
    calibrate(model, listing(), checkpoint="c")
    IDS[0].tofile("11.bin")
    Path("list.txt").touch()
    with pytest.raises(jaxrt.DataError, match=r"record 11 of 'list\.txt' could not be read and was skipped"):
        calibrate(model, "list.txt", checkpoint="c")


def test_a_measured_record_that_is_out_of_reach_for_a_while_costs_no_work(model):
    expected = contents(calibrate(model, listing(), checkpoint="c"))
    Path("2.bin").rename("away")
    with pytest.raises(jaxrt.DataError, match=r"record 2 .* was measured, but cannot be read now .*2\.bin"):
        calibrate(model, "list.txt", checkpoint="c")
    Path("away").rename("2.bin")
    assert contents(calibrate(model, "list.txt", checkpoint="c")) == expected


def test_nothing_left_is_an_error(model):
    with pytest.raises(jaxrt.DataError, match=r"all 3 record.* nothing is left. The first: .*0\.5"):
        calibrate(model, np.full((3, 1, 2), 0.5))
    shards = [calibrate(model, IDS + 10, shard=(i, 2)) for i in range(2)]
    with pytest.raises(jaxrt.DataError, match=r"all 12 record.* nothing is left"):
        jaxrt.Ranges.merge(*shards)


def test_a_shape_that_the_operators_cannot_take_is_skipped():
    b = Builder()
    model = b.model(b.op("ADD", [b.input((1, -1)), np.ones((1, 2), np.float32)], "AddOptions"))
    ranges = calibrate(model, [np.ones((1, length), np.float32) for length in (2, 3, 3, 2)])
    assert ranges.records.tolist() == [0, 3] and "record 2: " in ranges.skipped[2]


def test_the_list_is_saved_and_keeps_its_numbers_when_joined(model, capsys):
    model.save("m.circle")
    assert main(["calibrate", "m.circle", "--data", hdf5(), "-o", "o.h5", "--skip-bad-records"]) == 0
    assert "skipped 5 of 12 records:\n  0: 'x.h5', record 0" in capsys.readouterr().err
    assert jaxrt.Ranges.load("o.h5").skipped == calibrate(model, "x.h5").skipped
    twice = jaxrt.Ranges.merge("o.h5", "o.h5", renumber=True, allow_repeats=True)
    assert twice.records.tolist() == GOOD + [12 + n for n in GOOD]
    assert list(twice.skipped) == [0, 5, 7, 8, 11, 12, 17, 19, 20, 23]


def test_a_skipped_record_is_no_missing_shard(model):
    parts = [calibrate(model, IDS, shard=(i, 2)) for i in range(2)]
    assert heard(jaxrt.embed, model, jaxrt.Ranges.merge(*parts))[1] == []
    with pytest.raises(jaxrt.DataError, match="only 6 of the data set's 12"):
        jaxrt.embed(model, parts[0])
