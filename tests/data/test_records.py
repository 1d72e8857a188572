import os
from pathlib import Path

import numpy as np
import pytest

import jaxrt
from jaxrt.calibration.parallel.sharding import share_of
from jaxrt.pipelines.records import open_records

VALUES = np.arange(22, dtype=np.float32).reshape(11, 1, 2)


def listed(folder="."):
    Path(folder).mkdir(exist_ok=True)
    for number, record in enumerate(VALUES):
        record.tofile(f"{number}.bin")
    Path(folder, "list.txt").write_text("".join(f"{number}.bin\n" for number in range(len(VALUES))))
    return Path(folder, "list.txt")


def numbered(records):
    batches = records.batches(lambda _: 3)
    return [
        (batch.start + row, batch.inputs[0][row].tolist()) for batch in batches for row in range(batch.count)
    ]


@pytest.mark.parametrize("limit", [None, 7, 50])
@pytest.mark.parametrize("shards", [1, 3, 13])
@pytest.mark.parametrize("format", ["array", "hdf5", "list", "loader", "tuples"])
def test_shards_hold_each_record_once_under_its_own_number(model_of, write_hdf5, format, shards, limit):
    make = {
        "array": lambda: VALUES,
        "hdf5": lambda: write_hdf5([[record] for record in VALUES]),
        "list": listed,
        "loader": lambda: iter(np.split(VALUES, [4, 5])),
        "tuples": lambda: [(part,) for part in np.split(VALUES, [4, 5])],
    }[format]
    expected, found, sizes = list(enumerate(VALUES[:limit].tolist())), [], []
    for index in range(shards):
        records = open_records(make(), model_of([1, 2]), jaxrt.DataOptions(limit=limit))
        with share_of(records, (index, shards)) as (share, facts):
            found += numbered(share)
            sizes.append(share.count)
        assert facts["total_records"] == len(expected) and sum(sizes) == len(found)
    assert found == expected and max(sizes) - min(sizes) <= 1


def test_a_window_reads_only_its_records_and_errors_keep_their_numbers(model_of, write_hdf5):
    records = [[np.zeros(5, np.float32) if number == 6 else record] for number, record in enumerate(VALUES)]
    opened = open_records(write_hdf5(records), model_of([1, 2]))
    assert [number for number, _ in numbered(opened.window(7, 9))] == [7, 8]
    with pytest.raises(jaxrt.DataError, match="record 6"):
        numbered(opened.window(5, 9))


def test_an_origin_opens_the_same_files_from_another_directory(model_of, monkeypatch):
    model = model_of([1, 2])
    origin = open_records(listed("lists"), model).origin
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    np.ones(2, np.float32).tofile("0.bin")
    assert numbered(origin.open(model.graph, 0)) == list(enumerate(VALUES.tolist()))


def test_only_stored_data_has_an_origin(model_of):
    reading, writing = os.pipe()
    os.write(writing, listed().read_bytes())
    os.close(writing)
    assert open_records(f"/dev/fd/{reading}", model_of([1, 2])).origin is None
    os.close(reading)
    assert open_records(VALUES, model_of([1, 2])).origin is None
