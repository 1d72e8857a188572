"""What `kind_of` says of files that their own libraries wrote."""

import io
import os
import zipfile

import h5py
import numpy as np
import pytest

from jaxrt.io.file_kinds import MODEL, RANGES, RECORDS, Kind, explain, kind_of


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "")
    return buffer.getvalue()


def saved(save):
    save(buffer := io.BytesIO(), np.zeros(3))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "format", "serves_as"),
    [
        (b"\x18\0\0\0CIR0", "flatbuffer", (MODEL,)),
        (b"PK\x03\x04TFL3", "flatbuffer", (MODEL,)),
        (b"DMMO\1\0\0\0", "minmax", (RANGES,)),
        (saved(np.save), "npy", (RECORDS,)),
        (saved(np.savez), "zip", (RECORDS,)),
        (saved(np.savez)[:40], "zip", ()),
        (zipped("package\\metadata\\MANIFEST"), "zip", (MODEL,)),
        (b"PKG/0.bin\n", None, ()),
        (b"", None, ()),
    ],
    ids=range(9),
)
def test_a_path_an_open_file_and_bytes_agree(tmp_path, content, format, serves_as):
    (path := tmp_path / "file").write_bytes(content)
    with open(path, "rb") as file:
        (kind,) = {kind_of(path), kind_of(file), kind_of(content)}
    assert (kind.format, kind.serves_as) == (format, serves_as)


@pytest.mark.parametrize("user_block", [0, 512, 1 << 17])
def test_hdf5_is_found_behind_a_user_block(tmp_path, user_block):
    h5py.File(path := tmp_path / "file", "w", userblock_size=user_block).close()
    with open(path, "r+b") as file:
        file.write(b"<?xml"[:user_block])
    assert kind_of(path).format == "hdf5"


def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert kind_of(tmp_path / "pipe") == Kind()


def test_a_missing_file_is_an_error_but_needs_no_explanation(tmp_path):
    with pytest.raises(FileNotFoundError):
        kind_of(tmp_path / "missing")
    assert explain(tmp_path / "missing", MODEL) is None
