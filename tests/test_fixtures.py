"""Files that users keep must open for ever. Never write a fixture again: a new version gets new ones.

They come from `doubler` and RECORDS:

    jaxrt calibrate m.circle --data x.npy -o ranges-v1.h5
    jaxrt calibrate m.circle --data x.npy -o details-v1.h5 --histograms --channels
    jaxrt calibrate m.circle --data x.npy -o shard-v1.h5 --shard 1/2
    jaxrt calibrate m.circle --data list.txt -o skipped-v1.h5 --skip-bad-records   (record 1 is missing)
    jaxrt convert ranges-v1.h5 table-v1.h5 --table-only
    jaxrt convert ranges-v1.h5 minmax-v1.bin
    jaxrt run m.circle --data x.npy -o outputs-v1.h5
"""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder
from range_tables import embedded

import jaxrt
from jaxrt import DataError, Ranges
from jaxrt.cli.main import main
from jaxrt.pipelines.records import open_records

FIXTURES = Path(__file__).parent / "fixtures"
RECORDS = np.float32([[-1, 2], [3, -4], [0.5, 6], [-8, 1]])
ALL = [0, 1, 2, 3]
HELD = {"ranges": ALL, "table": ALL, "details": ALL, "shard": [2, 3], "skipped": [0, 2, 3]}

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")


def doubler():
    b = Builder()
    x = b.input((1, 2), name="x")
    return b.model(b.op("MUL", [x, np.float32([2, 2])], "MulOptions", out=b.tensor((1, 2), name="y")))


def assert_holds(ranges, records):
    assert ranges.records.tolist() == records
    assert [(c.kind, c.index) for c in ranges.columns] == [("input", 0), ("op", 0)]
    np.testing.assert_array_equal(ranges.minima, RECORDS[records].min(1, keepdims=True) * [1, 2])
    np.testing.assert_array_equal(ranges.maxima, RECORDS[records].max(1, keepdims=True) * [1, 2])


@pytest.mark.parametrize("name", HELD)
def test_ranges_open_whole(name):
    ranges = Ranges.load(FIXTURES / f"{name}-v1.h5")
    assert_holds(ranges, HELD[name])
    assert [column.name for column in ranges.columns] == ["x", "y"]
    assert ranges.operator_counts == (1,) and not ranges.left_out.any()
    assert ranges.total_records == (4 if name == "shard" else None)
    assert list(ranges.skipped) == ([1] if name == "skipped" else [])
    assert (ranges.histograms is None) == (ranges.channel_extremes is None) == (name != "details")


def test_the_fingerprint_still_fits_the_model():
    assert Ranges.load(FIXTURES / "ranges-v1.h5").fingerprint
    recorded = jaxrt.embed(doubler(), FIXTURES / "ranges-v1.h5", min_percentile=0, max_percentile=100)
    assert embedded(recorded.graph) == {"x": (-8, 6), "y": (-16, 12)}


def test_histograms_and_channels():
    ranges = Ranges.load(FIXTURES / "details-v1.h5")
    histogram, channels = ranges.histogram("y"), ranges.channels("y")
    (lows, highs), values = histogram.edges(), np.sort(2 * RECORDS, axis=None)
    assert histogram.counts.tolist() == [1] * 8
    assert np.where(values < 0, highs, lows).tolist() == values.tolist()  # Each is the start of its bin.
    assert (channels.minima.tolist(), channels.min_records.tolist()) == ([-16, -8], [3, 1])
    assert (channels.maxima.tolist(), channels.max_records.tolist()) == ([6, 12], [1, 2])


def test_info_lists_what_was_skipped(capsys):
    assert main(["info", str(FIXTURES / "skipped-v1.h5")]) == 0
    assert "skipped record 1: 'list.txt', line 2: there is no file '1.bin'" in capsys.readouterr().out
    assert main(["info", str(FIXTURES / "skipped-v1.h5"), "--json"]) == 0
    assert [item["record"] for item in json.loads(capsys.readouterr().out)["skipped"]] == [1]


def test_the_runs_that_one_reads_and_the_dump(tmp_path):
    with h5py.File(shutil.copy(FIXTURES / "ranges-v1.h5", tmp_path / "m.h5"), "r+") as file:
        del file["jaxrt"]
    assert_holds(Ranges.load(tmp_path / "m.h5"), ALL)
    assert_holds(Ranges.load(FIXTURES / "minmax-v1.bin"), ALL)


def test_outputs_open_as_records():
    found = [record[0][0] for record in open_records(FIXTURES / "outputs-v1.h5", doubler())]
    np.testing.assert_array_equal(found, 2 * RECORDS)


@pytest.mark.parametrize("name", HELD)
def test_newer_ranges_ask_for_a_newer_jaxrt(tmp_path, name):
    with h5py.File(shutil.copy(FIXTURES / f"{name}-v1.h5", tmp_path / "m.h5"), "r+") as file:
        file["jaxrt"].attrs["version"] = 2
        del file["jaxrt/minima"]  # A new version may be laid out in any way.
    with pytest.raises(DataError, match=r"format version 2, and this jaxrt reads version 1\. Upgrade"):
        Ranges.load(tmp_path / "m.h5")


def test_a_newer_dump_and_newer_outputs_are_refused(tmp_path):
    content = (FIXTURES / "minmax-v1.bin").read_bytes()
    (tmp_path / "m.bin").write_bytes(content[:4] + b"\2" + content[5:])
    with pytest.raises(DataError, match="version 2, and jaxrt reads version 1"):
        Ranges.load(tmp_path / "m.bin")
    with h5py.File(shutil.copy(FIXTURES / "outputs-v1.h5", tmp_path / "out.h5"), "r+") as file:
        file.attrs["jaxrt_outputs_version"] = 2
    with pytest.raises(DataError, match=r"format version 2.*Upgrade"):
        open_records(tmp_path / "out.h5", doubler())
