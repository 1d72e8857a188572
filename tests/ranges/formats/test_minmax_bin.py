import struct
from pathlib import Path

import numpy as np
import pytest
from builder import Builder
from range_tables import chain_ranges

import jaxrt
from jaxrt import DataError, Ranges


def dump(runs, order="<", version=1):
    """A run is (operators, inputs), each a list of (model, subgraph, index, min, max)."""
    data = struct.pack(f"{order}3I", 0x4F4D4D44, version, len(runs))
    for operators, inputs in runs:
        data += struct.pack(f"{order}2I", len(operators), len(inputs))
        data += b"".join(struct.pack(f"{order}3I2f", *row) for row in operators + inputs)
    return data


RUNS = [
    ([(0, 0, 1, -3, 4), (0, 0, 0, -1, 2)], [(0, 0, 0, 5, 6)]),
    ([(0, 2, 0, 7, 8)], []),
    ([(0, 0, 0, -9, 9), (0, 0, 1, 0, 0)], [(0, 0, 0, 1, 1)]),
]


@pytest.mark.parametrize("order", "<>")
def test_reads_any_order_under_any_name(tmp_path, order):
    (tmp_path / "dump").write_bytes(dump(RUNS, order))
    ranges = Ranges.load(tmp_path / "dump")
    assert np.array(ranges.series(op=0)).tolist() == [[-1, -9], [2, 9]]
    assert np.array(ranges.series(input=0)).tolist() == [[5, 1], [6, 1]]
    assert np.array(ranges.series(op=0, subgraph=2)).tolist() == [[7], [8]]


def test_the_trip_through_hdf5_gives_the_layout_byte_for_byte(tmp_path):
    (tmp_path / "in.bin").write_bytes(dump(RUNS))
    Ranges.load(tmp_path / "in.bin").save(tmp_path / "m.h5")
    Ranges.load(tmp_path / "m.h5").save(tmp_path / "out.bin")
    assert (tmp_path / "out.bin").read_bytes() == dump([(sorted(ops), inputs) for ops, inputs in RUNS])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dump(RUNS)[:7], "header alone"),
        (dump(RUNS)[:-1], "promises 3 runs and ends in run 2"),
        (dump(RUNS) + b"..", "2 bytes follow"),
        (dump(RUNS, version=2), "version 2"),
        (dump([]), "no range"),
        (dump([([(0, 0, 0, 1, 2)] * 2, [])]), "an entry twice"),
        (dump(RUNS)[:12] + b"\xff" * 8, "ends in run 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_refused(tmp_path, data, message):
    (tmp_path / "m.bin").write_bytes(data)
    with pytest.raises(DataError, match=message):
        Ranges.load(tmp_path / "m.bin")


def test_a_dump_cannot_be_the_table_alone(tmp_path):
    with pytest.raises(DataError, match="no table"):
        chain_ranges(1, 1).save(tmp_path / "m.bin", runs=False)


def test_a_dump_by_onert_matches_ours(tmp_path):
    """onert 0.1.0 wrote the fixture for this model and these records, with MINMAX_DUMP=1 BACKENDS=cpu."""
    theirs = Path(__file__).parents[2] / "fixtures" / "onert-minmax.bin"
    b = Builder()
    x = b.input((1, 6))
    doubled = b.op("ADD", [x, x], "AddOptions", out=b.tensor((1, 6)))
    model = b.model(b.op("RELU", [doubled], out=b.tensor((1, 6))))
    records = (np.arange(18, dtype=np.float32).reshape(3, 1, 6) * 7 % 19 - 9) / 4
    Ranges.load(theirs).save(tmp_path / "sorted.bin")
    jaxrt.calibrate(model, list(records)).save(tmp_path / "ours.bin")
    assert (tmp_path / "ours.bin").read_bytes() == (tmp_path / "sorted.bin").read_bytes()
    assert (tmp_path / "ours.bin").stat().st_size == theirs.stat().st_size
