"""Data to ONE's input HDF5."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from jaxrt.converters.dataset import convert_dataset

import jaxrt
from jaxrt.cli.main import main

VALUES = np.arange(8, dtype="f").reshape(4, 1, 2)


@pytest.fixture(autouse=True)
def lists(in_scratch_folder):
    Path("d").mkdir()
    for n, array in enumerate(VALUES):
        array.tofile(f"d/{n}.bin")
        np.save(f"{n}.npy", array)
    Path("raw.txt").write_text("d/0.bin d/1.bin\n\nd/2.bin d/3.bin\n")
    Path("npy.txt").write_text("0.npy 1.npy\n2.npy 3.npy\n")


def stored(path="out.h5"):
    with h5py.File(path) as file:
        records = list(file["value"].values())
        arrays = [dataset[()] for record in records for dataset in record.values()]
        return file["value"].attrs.get("rawData"), [record.attrs.get("desc") for record in records], arrays


@pytest.mark.parametrize(
    "command", ["rawdata2hdf5 -l raw.txt -o", "one-create-quant-dataset -i rawdata --data_list raw.txt -p"]
)
def test_raw_files_are_packaged(command, capsys):
    assert main([*command.split(), "out.h5"]) == 0
    assert capsys.readouterr().out == "Raw data have been packaged to out.h5\nNumber of packaged data: 2\n"
    flag, descriptions, arrays = stored()
    assert (flag, descriptions) == ("1", ["0.bin,1.bin", "2.bin,3.bin"])
    np.testing.assert_array_equal(np.array(arrays), VALUES[:, 0].view(np.uint8), strict=True)


def test_numpy_files_are_packaged(capsys):
    assert main(["one-create-quant-dataset", "-i", "numpy", "-l", "npy.txt", "-p", "out.h5"]) == 0
    assert capsys.readouterr().out.startswith("Numpy data have been packaged to out.h5\n")
    assert stored()[0] is None
    np.testing.assert_array_equal(np.array(stored()[2]), VALUES, strict=True)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("rawdata2hdf5 -l raw.txt", 2, "output_path"),
        ("rawdata2hdf5 -l absent.txt -o out.h5", 1, "No such file"),
        ("rawdata2hdf5 -l uneven.txt -o out.h5", 1, "line 2: it names 2 file(s)"),
        ("rawdata2hdf5 -l raw.txt -o d/1.bin", 1, "also reads"),
        ("one-create-quant-dataset -i h5 -l raw.txt -p out.h5", 2, "rawdata"),
        ("one-create-quant-dataset -i numpy -l raw.txt -p out.h5", 255, "cannot be read as NumPy"),
        ("one-create-quant-dataset -i rawdata -l npy.txt -p out.h5", 255, "not raw bytes"),
    ],
)
def test_a_failure_keeps_the_old_output(command, status, message, capsys):
    Path("out.h5").write_text("old")
    Path("uneven.txt").write_text("d/0.bin\nd/1.bin d/2.bin")
    assert main(command.split()) == status
    assert message in capsys.readouterr().err
    assert Path("out.h5").read_text() == "old"


def test_a_model_gives_types_and_shapes(model_of):
    model = model_of([1, 2], ([], np.int64), ([1], np.bool_))
    assert (
        convert_dataset((VALUES[:, 0].astype("f8"), np.arange(4), [1, 0, 0, 1]), "out.h5", model=model) == 4
    )
    flag, _, arrays = stored()
    assert flag is None
    for found, expected in zip(arrays[9:], (VALUES[3], np.int64(3), np.array([True])), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_types_that_one_reads_only_as_bytes_are_stored_so(model_of, read):
    model = model_of(([1, 2], np.int16, 0.5, 0))
    convert_dataset(VALUES, "out.h5", model=model)
    assert stored()[0] == "1" and stored()[2][1].tolist() == [4, 0, 6, 0]
    assert read("out.h5", model) == (2 * VALUES[:, None]).tolist()


def test_without_a_model(model_of, read):
    assert convert_dataset("d", "out.h5", data_options=jaxrt.DataOptions(limit=3)) == 3
    assert read("out.h5", model_of([1, 2])) == VALUES[:3, None].tolist()
    convert_dataset("npy.txt", "out.h5")
    assert read("out.h5", model_of([1, 2], [1, 2])) == VALUES.reshape(2, 2, 1, 2).tolist()
    for source in ("0.npy", VALUES, "out.h5"):
        with pytest.raises(jaxrt.DataError, match="--model"):
            convert_dataset(source, "other.h5")
