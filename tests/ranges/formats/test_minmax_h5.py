import os
import shutil
import subprocess
from dataclasses import replace

import h5py
import numpy as np
import pytest
from range_tables import (
    assert_same,
    chain_ranges,
    mixed_graph,
    ranges_for,
    read_plainly,
    tables,
    write_plainly,
)

from jaxrt import DataError, JaxrtWarning, Ranges
from jaxrt.ranges import entries
from jaxrt.ranges.table import Column

MAIN = "model_0/subg_0"


def expected_pairs(ranges):
    return {
        f"run_{r}/model_{c.model}/subg_{c.subgraph}/{c.kind}_{c.index}": (low, high)
        for r, row in enumerate(zip(ranges.minima, ranges.maxima, strict=True))
        for c, low, high in zip(ranges.columns, *row, strict=True)
        if not np.isnan(low)
    }


# A leaf holds 8 names and a tree node 32 leaves, so these sizes end at and just past each limit.
@pytest.mark.parametrize(("runs", "operators"), [(1, 0), (8, 7), (9, 8), (257, 1), (2, 255), (2, 256)])
def test_the_hdf5_library_reads_every_run(tmp_path, runs, operators):
    ranges = chain_ranges(runs, operators)
    ranges.save(tmp_path / "m.h5")
    assert read_plainly(tmp_path / "m.h5") == expected_pairs(ranges)
    assert_same(Ranges.load(tmp_path / "m.h5"), ranges)


def test_every_run_is_found_by_name_in_a_tree_of_three_levels(tmp_path):
    ranges = chain_ranges(8200, 0)
    ranges.save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5") as file:
        value = file["value"]
        assert len(value) == 8200
        assert all(f"run_{r}" in value for r in range(8200))
        assert file[f"value/run_999/{MAIN}/input_0"][0] == ranges.minima[999, 0]  # the last by name


def test_runs_differ_in_their_entries_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "_CHUNK_RANGES", 100)
    columns = tuple(Column(s, "op", i, model=m) for m in (0, 1) for s in (0, 11) for i in range(2))
    ranges = Ranges(columns, *tables(30, 8))
    absent = np.random.default_rng(1).random((30, 8)) < 0.4
    absent[[4, 29]] = True
    ranges.minima[absent] = ranges.maxima[absent] = np.nan
    ranges.save(tmp_path / "m.h5")
    assert read_plainly(tmp_path / "m.h5") == expected_pairs(ranges)
    with h5py.File(tmp_path / "m.h5") as file:
        assert (len(file["value"]), len(file["value/run_4"])) == (30, 0)


@pytest.mark.skipif(not shutil.which("h5diff") and not os.environ.get("CI"), reason="needs HDF5's tools")
def test_another_hdf5_release_finds_no_difference_from_a_plain_file(tmp_path):
    """CI has the tools of 1.8.16, the release that ONE builds."""
    ranges = chain_ranges(9, 20)
    ranges.minima[:, 3] = ranges.maxima[:, 3] = np.nan
    ranges.save(tmp_path / "ours.h5")
    with h5py.File(tmp_path / "plain.h5", "w", libver=("earliest", "v108")) as file:
        for name, pair in expected_pairs(ranges).items():
            file[f"value/{name}"] = np.array(pair)
        file.create_dataset(f"value/run_0/{MAIN}/op_2", data=np.zeros(2, "f4")).attrs["jaxrt_placeholder"] = 1
    command = ["h5diff", "ours.h5", "plain.h5", "/value"]
    compared = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert (compared.returncode, compared.stdout) == (0, b"")
    with h5py.File(tmp_path / "plain.h5", "r+") as file:  # it does look at the values
        file[f"value/run_8/{MAIN}/op_19"][1] += 1
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1


def test_a_placeholder_has_the_oldest_structures(tmp_path):
    ranges_for(mixed_graph()).save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5") as file:
        placeholder = file[f"value/run_0/{MAIN}/op_3"]
        assert "jaxrt_placeholder" in placeholder.attrs and h5py.h5o.get_info(placeholder.id).hdr.version == 1


@pytest.mark.parametrize("edit", ["in place", "replaced", "deleted", "run replaced", "none"])
def test_a_value_that_was_edited_is_not_passed_over(tmp_path, edit):
    ranges, path, name = chain_ranges(5, 4), tmp_path / "m.h5", f"value/run_3/{MAIN}/op_2"
    ranges.save(path)
    with h5py.File(path, "r+") as file:
        pair = file[name][...]
        if edit == "in place":
            file[name][1] += 1
        elif edit == "run replaced":
            file["kept"] = file["value/run_3"]
            del file["value/run_3"]
            file.copy("kept", "value/run_3")
            file[name][1] += 1
        else:
            del file[name]
            if edit != "deleted":
                file[name] = pair + (edit == "replaced")
    if edit == "none":
        assert_same(Ranges.load(path), ranges)
    else:
        with pytest.raises(DataError, match=f"{name} has been edited"):
            Ranges.load(path)


def test_unions_placeholders_and_names(tmp_path):
    ranges = ranges_for(mixed_graph(), runs=2)
    ranges.minima[:, 1] = ranges.maxima[:, 1] = np.nan  # `scaled`, in every run
    ranges.minima[1, 2] = ranges.maxima[1, 2] = np.nan  # `left`, in one
    ranges.save(tmp_path / "m.h5")
    pairs = read_plainly(tmp_path / "m.h5")
    assert pairs[f"run_0/{MAIN}/op_1"] == (ranges.minima[0, 2:4].min(), ranges.maxima[0, 2:4].max())
    assert pairs[f"run_1/{MAIN}/op_1"] == (ranges.minima[1, 3], ranges.maxima[1, 3])
    assert [name for name, pair in pairs.items() if pair == (0, 0)] == [
        f"run_0/{MAIN}/op_{i}" for i in (0, 3)
    ]
    assert_same(Ranges.load(tmp_path / "m.h5"), ranges)
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        assert dict(file[f"name/{MAIN}"].attrs) == {
            "input_0": "x",
            "op_0": "scaled",
            "op_1": "left",
            "op_2": "best",
        }
        del file["jaxrt"]
    # The mark on a placeholder outlives our table.
    assert [column.name for column in Ranges.load(tmp_path / "m.h5").columns] == ["x", "left", "best"]


def test_any_name_survives(tmp_path):
    names = ["", "a/b", "naïve", "nul\0inside", b"\xff\xfe".decode(errors="surrogateescape"), "x" * 70_000]
    ranges = Ranges(tuple(Column(0, "op", i, name=n) for i, n in enumerate(names)), *tables(1, len(names)))
    ranges.save(tmp_path / "m.h5")
    assert_same(Ranges.load(tmp_path / "m.h5"), ranges)
    with h5py.File(tmp_path / "m.h5") as file:
        assert file[f"name/{MAIN}"].attrs["op_4"] == r"\xff\xfe"


def test_the_table_alone_expands_to_the_same_file(tmp_path):
    ranges = ranges_for(mixed_graph())
    ranges.save(tmp_path / "table.h5", runs=False)
    with h5py.File(tmp_path / "table.h5") as file:
        assert list(file) == ["jaxrt"]
    ranges.save(tmp_path / "direct.h5")
    Ranges.load(tmp_path / "table.h5").save(tmp_path / "expanded.h5")
    assert read_plainly(tmp_path / "expanded.h5") == read_plainly(tmp_path / "direct.h5")


def test_appended_runs_are_used_with_a_warning(tmp_path):
    ranges, path = replace(chain_ranges(8, 1), records=np.arange(10, 18)), tmp_path / "m.h5"
    ranges.save(path)
    write_plainly(path, {r: {f"{MAIN}/op_0": (-r, r)} for r in range(8, 30)}, ">f4", "r+")
    with pytest.warns(JaxrtWarning, match="appended 22 runs"):
        loaded = Ranges.load(path)
    assert loaded.columns == ranges.columns
    assert loaded.records.tolist() == list(range(10, 40))
    assert loaded.series("t0")[1].tolist() == [*ranges.maxima[:, 1], *range(8, 30)]
    assert len(loaded.series(input=0)[0]) == 8


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8"])
def test_other_writers(tmp_path, dtype):
    runs = {r: {f"{MAIN}/op_10": (r, r + 1), f"{MAIN}/input_0": (-1, 1)} for r in range(12)}
    runs[3]["model_1/subg_2/op_0"] = (5, 6)
    path = write_plainly(tmp_path / "m.h5", runs, dtype)
    with h5py.File(path, "r+") as file:
        file.create_group(f"name/{MAIN}").attrs.update(op_10=np.bytes_(b"fixed"), input_0=["listed"])
    ranges = Ranges.load(path)
    assert ranges.series(op=10)[0].tolist() == ranges.series("fixed")[0].tolist() == list(range(12))
    assert np.ravel(ranges.series(op=0, subgraph=2, model=1)).tolist() == [5, 6]
    assert ranges.series("listed")[1].dtype == np.float32


def test_the_early_layout_and_linked_runs(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["value/0/0/0/3"] = np.float32([1, 2])
        file["value/0/0/0/4"] = file["value/0/0/0/3"]
        file["value/1"] = file["value/0"]
    assert Ranges.load(tmp_path / "m.h5").series(op=4)[1].tolist() == [2, 2]


def test_gaps_and_strays_lose_no_run(tmp_path):
    runs = {run: {f"{MAIN}/op_0": (0, high)} for run, high in {0: 0, 5: 5, "old": 9}.items()}
    path = write_plainly(tmp_path / "m.h5", runs)
    with pytest.warns(JaxrtWarning, match="run_old"), pytest.warns(JaxrtWarning, match="drops run 5"):
        assert Ranges.load(path).series(op=0)[1].tolist() == [0, 5]


@pytest.mark.parametrize(
    ("pair", "dtype", "message"),
    [
        ((1, 2, 3), "f4", r"op_0' is float32\[3\], expected float32\[2\]"),
        ((1, 2), "i4", r"is int32\[2\]"),
        ((2, 1), "f4", "minimum 2.0 and the maximum 1.0"),
        ((np.nan, 1), "f4", "which is no range"),
    ],
)
def test_a_bad_pair_is_refused(tmp_path, pair, dtype, message):
    with pytest.raises(DataError, match=message):
        Ranges.load(write_plainly(tmp_path / "m.h5", {0: {f"{MAIN}/op_0": pair}}, dtype))


def test_what_is_no_minmax_file_is_refused(tmp_path):
    path = tmp_path / "m.h5"
    with pytest.raises(DataError, match="No such file"):
        Ranges.load(path)
    path.write_text("1 2 3")
    with pytest.raises(DataError, match="neither a min/max HDF5 file"):
        Ranges.load(path)
    with h5py.File(path, "w") as file:
        file["value/0/0"] = np.zeros(2, np.float32)
    with pytest.raises(DataError, match="input records"):
        Ranges.load(path)


def test_damage_to_our_file_is_noticed(tmp_path):
    ranges, path = chain_ranges(3, 4), tmp_path / "m.h5"
    ranges.save(path)
    whole = path.read_bytes()
    for damaged in whole[:-100], whole.replace(ranges.minima.tobytes(), ranges.maxima.tobytes()):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match="damaged"):
            Ranges.load(path)
    path.write_bytes(whole)
    with h5py.File(path, "r+") as file:
        del file["value/run_2"]
    with pytest.raises(DataError, match="has 2 runs, but jaxrt wrote 3"):
        Ranges.load(path)


def test_unknown_datasets_pass_and_a_newer_version_does_not(tmp_path):
    ranges, path = chain_ranges(1, 1), tmp_path / "m.h5"
    ranges.save(path)
    with h5py.File(path, "r+") as file:
        file["jaxrt/extra"] = [1]
    assert_same(Ranges.load(path), ranges)
    with h5py.File(path, "r+") as file:
        file["jaxrt"].attrs["version"] = 2
    with pytest.raises(DataError, match=r"format version 2.*Upgrade"):
        Ranges.load(path)


def test_series():
    ranges = ranges_for(mixed_graph())
    np.testing.assert_array_equal(ranges.series(op=1)[0], ranges.minima[:, 2:4].min(axis=1))
    np.testing.assert_array_equal(ranges.series(op=1, output=1), ranges.series("right"))
    for wanted in ("igh", "op 1.1"):
        np.testing.assert_array_equal(ranges.series(wanted), ranges.series("right"))
    np.testing.assert_array_equal(ranges.series(input=0)[1], ranges.maxima[:, 0])
    twins = replace(ranges, columns=tuple(replace(column, name="x") for column in ranges.columns))
    for call, message in [
        (lambda: ranges.series(op=9), "no model_0/subg_0/op_9"),
        (lambda: ranges.series("x", op=0), "exactly one"),
        (lambda: twins.series("x"), "several tensors"),
    ]:
        with pytest.raises(DataError, match=message):
            call()
