from pathlib import Path

import h5py
import numpy as np
import pytest

from jaxrt import DataError
from jaxrt.data.formats import hdf5

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")


def numbered(count=12, shape=(1, 2)):
    return [
        [np.full(shape, r, "f"), np.full(shape, -r, "i8"), np.full(shape, r % 2, "?")] for r in range(count)
    ]


def listed(records):
    return [[array.tolist() for array in record] for record in records]


@pytest.fixture
def model(model_of):
    return model_of([1, 2], ([1, 2], np.int64), ([1, 2], np.bool_))


@pytest.mark.parametrize(
    "storage",
    [{}, {"raw": True}, {"libver": "latest"}, {"userblock_size": 512}, {"compression": "gzip"}],
    ids=str,
)
def test_any_storage_gives_the_records_in_numeric_order(model, read, write_hdf5, storage):
    assert read(write_hdf5(numbered(), **storage), model) == listed(numbered())


@pytest.mark.parametrize("raw", [False, True])
def test_alike_records_need_no_library_call(model_of, read, write_hdf5, monkeypatch, raw):
    opened, open_datasets = [], hdf5._Reader._datasets
    monkeypatch.setattr(hdf5._Reader, "_datasets", lambda r, i: opened.append(i) or open_datasets(r, i))
    records = [record[:2] for record in numbered(300)]
    assert read(write_hdf5(records, raw=raw), model_of([1, 2], ([1, 2], np.int64))) == listed(records)
    assert opened == [0, 1]


def test_a_record_may_differ_from_those_before_it(model_of, read, write_hdf5):
    kinds = [((1, 2, 3), "<f4")] * 4 + [((1, 3, 2), "<f4"), ((1, 3, 2), ">f4"), ((1, 3, 2), "<f8")]
    kinds += [((1, 3, 2), "<f4")] * 3 + kinds[:4]
    values = [np.arange(r, r + 6).reshape(shape).astype(type) for r, (shape, type) in enumerate(kinds)]
    path = write_hdf5([[array] for array in values])
    assert read(path, model_of([1, -1, -1])) == [[array.tolist()] for array in values]


def test_other_layouts(model_of, read, write_hdf5):
    with h5py.File("flat.h5", "w") as file:
        for r in range(4):
            file[f"value/{r}"] = np.float32([r, r])
        file["value/4"] = h5py.SoftLink("/value/1")
    assert read("flat.h5", model_of([1, 2])) == [[[[r, r]]] for r in (0, 1, 2, 3, 1)]
    assert read(write_hdf5([[np.ones((5, 1), "f")]]), model_of([-1, 1])) == [[[[1]] * 5]]
    assert read(write_hdf5([[]] * 4), model_of()) == [[]] * 4
    odd = [[np.float32(r), np.zeros((0, 2), "f")] for r in range(5)]
    assert read(write_hdf5(odd), model_of([], [0, 2])) == listed(odd)
    many = [[np.float32([r + i]) for i in range(12)] for r in range(5)]
    assert read(write_hdf5(many), model_of(*[[1]] * 12)) == listed(many)


def test_raw_bytes_tell_an_unknown_length(model_of, read, write_hdf5):
    path = write_hdf5([[np.ones(n, "f")] for n in (2, 6)], raw=True)
    assert read(path, model_of([-1, -1, 2])) == [[[[[1, 1]]]], [[[[1, 1]] * 3]]]
    with pytest.raises(DataError, match=r"record 1: .*cannot tell its unknown dimensions apart"):
        read(path, model_of([1, -1, -1, 2]))
    with pytest.raises(DataError, match=r"record 1: .*a larger batch needs \.npy"):
        read(path, model_of([-1, 2]))


def test_raw_floats_are_quantized(model_of, read, write_hdf5):
    path = write_hdf5([[np.float32([r, -r])] for r in range(5)], raw=True)
    expected = [[[[2 * r, -2 * r]]] for r in range(5)]
    assert read(path, model_of(([1, 2], np.int8, 0.5, 0))) == expected
    assert read(path, model_of(([-1, 2], np.int8, 0.5, 0))) == expected


def replacing(name, make):
    def spoil(file):
        del file[name]
        file[name] = make(file)

    return spoil


def stored_outside(file):
    del file["value/9/0"]
    file.create_dataset("value/9/0", (1, 2), "f", external=[("other.h5", 0, 8)])


def virtual(file):
    del file["value/9/0"]
    layout = h5py.VirtualLayout((1, 2), "f")
    layout[:] = h5py.VirtualSource("other.h5", "value/0/0", (1, 2))
    file.create_virtual_dataset("value/9/0", layout)


def linked_out_in_two_steps(file):
    file["door"] = h5py.ExternalLink("other.h5", "/value")
    return h5py.SoftLink("/door/0/0")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.move("value/5", "value/12"), "5 is missing and there is '12'. Renumber"),
        (lambda f: f.move("value/5", "value/05"), "5 is missing and there is '05'"),
        (lambda f: f.move("value/9/2", "value/9/3"), "record 9: .*2 is missing and there is '3'"),
        (lambda f: f.copy("value/9/2", "value/9/3"), "record 9: it has 4 input"),
        (lambda f: f.move("value", "inputs"), "no group /value"),
        (lambda f: f.move("value/0", "value/run_0"), "recorded ranges"),
        (replacing("value/9/0", lambda _: np.zeros((2, 1), "f")), r"record 9: input 'a'.*shape \[2, 1\]"),
        (replacing("value/9/0", lambda _: np.zeros((4, 2), "f")), "record 9: .*place for one record"),
        (replacing("value/9/0", lambda _: np.zeros((1, 2), "i4")), "record 9: input 'a'.*got int32"),
        (replacing("value/9/0", lambda _: "text"), "record 9: .*does not hold numbers"),
        (replacing("value/9/0", lambda f: f["value/0"]), "record 9: .*not a dataset"),
        (replacing("value/9/0", lambda _: h5py.SoftLink("/value/9/0")), "record 9: .*loop"),
        (replacing("value/9/0", lambda _: h5py.ExternalLink("other.h5", "/value/0/0")), "another file"),
        (replacing("value/9", lambda _: h5py.ExternalLink("other.h5", "/value/0")), "another file"),
        (replacing("value", lambda _: h5py.ExternalLink("other.h5", "/value")), "another file"),
        (replacing("value/9/0", linked_out_in_two_steps), "another file"),
        (stored_outside, "record 9: .*another file"),
        (virtual, "record 9: .*another file"),
    ],
)
def test_a_fault_is_found_among_good_records(model, read, write_hdf5, spoil, message):
    write_hdf5(numbered(1), "other.h5")
    with h5py.File(write_hdf5(numbered()), "r+") as file:
        spoil(file)
    with pytest.raises(DataError, match=f"^'data.h5'.*{message}"):
        read("data.h5", model)


def test_damage_is_one_error(model, read, write_hdf5):
    whole = Path(write_hdf5(numbered())).read_bytes()
    last = whole.rindex(b"SNOD")
    for damaged in (whole[: len(whole) // 2], whole[:last] + b"XXXX" + whole[last + 4 :]):
        Path("data.h5").write_bytes(damaged)
        with pytest.raises(DataError, match="may be damaged"):
            read("data.h5", model)


@pytest.mark.parametrize(
    "storage",
    [{}, *({"chunks": (4, 2), "compression": packing} for packing in (None, "gzip", "lzf"))],
    ids=str,
)
def test_stacked_datasets(model_of, read, storage, monkeypatch):
    values = np.arange(33, dtype=">f8").reshape(11, 3)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("images", data=values, **storage)
    expected = [[[row]] for row in values.tolist()]
    assert read("x.h5", model_of([1, 3])) == expected
    monkeypatch.setattr("jaxrt.data.formats.hdf5_stacked._BLOCK_BYTES", 1)
    with h5py.File("x.h5", "a") as file:
        file["weights"] = np.arange(11)
    assert read("x.h5", model_of([1, 3]), bind={"images": 0}) == expected
    with pytest.raises(DataError, match=r"its keys are 'images', 'weights'.*--bind"):
        read("x.h5", model_of([1, 3]))


@pytest.mark.parametrize("chunks", [None, (2, 3)])
def test_a_stacked_dataset_that_was_never_written(model_of, read, chunks):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (4, 3), "f", chunks=chunks)
    with pytest.raises(DataError, match=r"^'x\.h5'.*written"):
        read("x.h5", model_of([1, 3]))
