"""Damaged, hostile and mistaken files other than HDF5, and what the commands make of bad files."""

import io
import os
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from range_tables import chain_ranges

import jaxrt
from jaxrt import DataError, Ranges, limits
from jaxrt.cli.main import main
from jaxrt.data.labels import read_labels

VALUES = np.float32([[1, 2], [3, 4]])
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes and /dev")


def npy(descr="'<f4'", shape="(2, 2)", version=1, values=None):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    start = b"\x93NUMPY" + struct.pack("<BxH", version, len(header))
    return start + header + (VALUES.tobytes() if values is None else values)


def npz(content, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(image := io.BytesIO(), "w", method) as archive:
        archive.writestr("a.npy", content)
    return image.getvalue()


def declaring(archive, size):
    at = archive.index(b"PK\1\2") + 24
    return archive[:at] + struct.pack("<I", size) + archive[at + 4 :]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(descr="()"), "header is garbled"),
        (npy(shape="{[]}"), "header is garbled"),
        (npy(shape="(" * 300), "header is garbled"),
        (npy(descr="'\\\x1b'"), "header is garbled"),
        (npy(shape="(True, 4)"), "its shape is"),
        (npy(shape="(-2, -2)"), "its shape is"),
        (npy(shape=f"({2**40}, 2)"), "cut short"),
        (npy(shape=f"({2**40}, 0)", values=b""), "--limits count=N"),
        (npy(descr="'|V0'", shape=f"({2**40}, 2)", values=b""), "not numbers"),
        (npy(version=9), "unknown version 9.0"),
        (npz(npy(), zipfile.ZIP_BZIP2), "method 12, expected deflate"),
        (npz(npy()).replace(VALUES.tobytes(), VALUES[::-1].tobytes()), "Bad CRC"),
        (declaring(npz(npy(), zipfile.ZIP_DEFLATED), 2**31), "--limits expansion=N"),
        (b"", "an empty file"),
        (LFS, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_numpy_file(model_of, read, content, message):
    Path("x.npy").write_bytes(content)
    with pytest.raises(DataError, match=f"^'x.npy'.*{message}"):
        read("x.npy", model_of([1, -1]))
    with pytest.raises(DataError, match=r"the labels 'x\.npy'"):
        read_labels("x.npy")


def test_nothing_is_unpickled(model_of, read):
    np.save("x.npy", np.array([Trap()]))
    np.savez("x.npz", np.array([Trap()]))
    Path("list.txt").write_text("x.npy")
    for path in ("x.npy", "x.npz", "list.txt"):
        with pytest.raises(DataError, match="pickled"):
            read(path, model_of([1]))
    with pytest.raises(DataError, match="pickled"):
        read_labels("x.npy")
    assert not Path("unpickled").exists()


def test_a_wrong_checksum_is_not_blamed_on_the_last_records_alone(model_of):
    values = np.arange(20_000, dtype="f").reshape(-1, 100)
    np.savez("x.npz", values)
    Path("x.npz").write_bytes(Path("x.npz").read_bytes().replace(values[1].tobytes(), values[0].tobytes()))
    with pytest.raises(DataError, match="Bad CRC"):
        jaxrt.calibrate(model_of([1, 100]), "x.npz", skip_bad_records=True)


@needs_pipes
def test_pipes_and_devices_are_never_waited_on_or_read_for_ever(model_of, read):
    model = model_of([1, 2])
    os.mkfifo("pipe")
    for name in ("pipe", "/dev/zero"):
        Path("list.txt").write_text(name)
        Path("set.csv").write_text(f"0,0,{name}")
        for path in ("list.txt", "set.csv"):
            with pytest.raises(DataError, match=f"line 1: '{name}' is a pipe or a device"):
                read(path, model)
        for format in ("hdf5", "numpy"):
            with pytest.raises(DataError, match="needs a regular file"):
                read(name, model, format=format)
        with pytest.raises(DataError, match="needs a regular file"):
            Ranges.load(name)
    with pytest.raises(DataError, match="not text"):
        read("/dev/zero", model)
    with pytest.raises(DataError, match=r"neither \.npy nor text"):
        read_labels("/dev/zero")


def test_a_huge_file_is_refused_by_its_size(model_of, read):
    with open("x.bin", "wb") as file:
        file.truncate(1 << 21)
    with pytest.raises(DataError, match="2,097,152 bytes, far more than one record"):
        read("x.bin", model_of([1, 2]))
    with limits.overridden({"tensor_bytes": 1000}), pytest.raises(DataError, match="tensor_bytes=N"):
        read("x.bin", model_of([1, -1]))
    Path("list.txt").write_text("x.bin\n" * 11)
    with limits.overridden({"count": 10}), pytest.raises(DataError, match="its number of lines is 11"):
        read("list.txt", model_of([1, -1]))


def test_a_pointer_of_the_right_size_does_not_pass_for_values(model_of, read):
    Path("x.bin").write_bytes(LFS)
    with pytest.raises(DataError, match="git lfs pull"):
        read("x.bin", model_of(([len(LFS)], np.uint8)))


def test_a_line_with_billions_of_readings_is_refused(model_of, read):
    for name in ("a", "a a", "a a a", "b c"):
        Path(name).write_bytes(bytes(8))
    Path("list.txt").write_text("a " * 38 + "b c")
    with pytest.raises(DataError, match="several ways"):
        read("list.txt", model_of([1, 2]))


@pytest.mark.parametrize("last", ["x.bin", "0,0,x.bin"])
def test_other_text_does_not_get_a_warning_for_every_line(model_of, read, last):
    Path("x.txt").write_text("some words\n" * 1000 + last)
    format = "csv" if "," in last else "list"
    with pytest.warns(jaxrt.JaxrtWarning) as caught, pytest.raises(DataError, match="line 21"):
        read("x.txt", model_of([1, 2]), format=format)
    assert len(caught) == 20


def test_an_id_of_thousands_of_digits_is_refused(model_of, read):
    Path("set.csv").write_text("0,0,x.txt\n1." + "0" * 5000 + ",0,x.txt")
    with pytest.raises(DataError, match="line 2: the pass id is"):
        read("set.csv", model_of([1, 2]))


def test_bad_images(model_of, read):
    model = model_of([1, 64, 64, 3])
    Image.new("L", (1, 60_000)).save("thin.png")
    with pytest.raises(DataError, match="resizing would make it 3840000x64"):
        read("thin.png", model, scale=1, crop=True)
    Image.new("L", (2, 2)).save("x.png")
    content = bytearray(Path("x.png").read_bytes())
    content[content.index(b"IEND") - 5] ^= 1  # the checksum of the pixels
    Path("x.png").write_bytes(content)
    with pytest.raises(DataError, match=r"cannot be read as an image.*checksum"):
        read("x.png", model, scale=1)


def dump(places):
    runs = b"".join(struct.pack("<5I2f", 1, 0, 0, 0, index, 0, 1) for index in places)
    return struct.pack("<3I", 0x4F4D4D44, 1, len(places)) + runs


@pytest.mark.parametrize(
    ("places", "message"), [([2**31], "the index 2147483648"), (range(6000), "--limits expansion=N")]
)
def test_a_dump_that_would_not_fit_a_table(places, message):
    Path("m.bin").write_bytes(dump(places))
    with pytest.raises(DataError, match=message):
        Ranges.load("m.bin")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("calibrate m.circle --data m.circle", "it is a Circle model, not input records"),
        ("calibrate m.circle --data model.h5", "it is a Circle model, not input records"),
        ("calibrate m.circle --data ranges.h5", "recorded ranges, not input records"),
        ("calibrate m.circle --data table.h5", "recorded ranges, not input records"),
        ("calibrate m.circle --data ranges.bin", "min/max dump, not input records"),
        ("calibrate m.circle --data pointer.txt", "Git LFS pointer"),
        ("calibrate m.circle --data pointer.h5", "Git LFS pointer"),
        ("calibrate m.circle --data pointers", "Git LFS pointer"),
        ("calibrate m.circle --data empty.h5", "an empty file"),
        ("calibrate m.circle --data cut.h5", "cut short"),
        ("calibrate m.circle --data escape.txt", r"no file '\x1b[2J.bin'"),
        ("embed m.circle data.h5", "input records, not ranges"),
        ("embed m.circle x.npy", "a NumPy array, not ranges"),
        ("embed m.circle m.circle", "a Circle model, not ranges"),
        ("embed m.circle pointers", "a folder, not ranges"),
        ("merge ranges.h5 pointer.h5", "Git LFS pointer"),
        ("merge ranges.h5 empty.h5", "an empty file"),
        ("quantize m.circle --data cut.h5", "cut short"),
    ],
)
def test_a_command_gives_one_message_and_no_output(model_of, write_hdf5, capsys, line, message):
    model_of([1, 2]).save("m.circle")
    shutil.copy("m.circle", "model.h5")
    np.save("x.npy", VALUES)
    ranges = chain_ranges(1, 1)
    ranges.save("ranges.h5"), ranges.save("ranges.bin"), ranges.save("table.h5", runs=False)
    Path("pointers").mkdir()
    contents = dict.fromkeys(["pointer.txt", "pointer.h5", "pointers/0.bin"], LFS)
    contents |= {"empty.h5": b"", "escape.txt": b"\x1b[2J.bin"}
    contents["cut.h5"] = Path(write_hdf5([[VALUES[0]]])).read_bytes()[:-9]
    for name, content in contents.items():
        Path(name).write_bytes(content)
    before = set(os.listdir())
    assert main([*line.split(), "-o", "out"]) == 1
    output, errors = capsys.readouterr()
    assert not output and errors.startswith("error: ") and message in errors
    assert errors.removesuffix("\n").isprintable()
    assert set(os.listdir()) == before
