import io
import struct

import numpy as np
import pytest
from builder import Builder
from jaxrt.converters import convert, read_tza, write_tza
from model_files import zipped

import jaxrt
from jaxrt import DataError, JaxrtWarning, limits

FILTER = np.arange(6, dtype=np.float32).reshape(1, 2, 3, 1)
BIAS = np.float16([1.5, -2])
VERSION_1 = (
    b"\xd7\x41\x01\x00" + struct.pack("<i", 2)
    + b"\x03a/W\x04" + struct.pack("<4i", 1, 2, 3, 1) + b"oihwf" + FILTER.tobytes()
    + b"\x02\xc3\xa9\x01" + struct.pack("<i", 2) + b"xf" + BIAS.astype("<f4").tobytes()
)  # fmt: skip
VERSION_2 = (
    (b"\xd7\x41\x02\x00" + struct.pack("<Q", 192)).ljust(64, b"\0")
    + FILTER.tobytes().ljust(64, b"\0") + BIAS.tobytes().ljust(64, b"\0") + struct.pack("<I", 2)
    + b"\x03\x00a/W\x04" + struct.pack("<4I", 1, 2, 3, 1) + b"oihwf" + struct.pack("<Q", 64)
    + b"\x02\x00\xc3\xa9\x01" + struct.pack("<I", 2) + b"xh" + struct.pack("<Q", 128)
)  # fmt: skip


@pytest.mark.parametrize(("version", "data"), [(1, VERSION_1), (2, VERSION_2)], ids=["1", "2"])
def test_the_layout_byte_for_byte(tmp_path, version, data):
    path = tmp_path / "a.tza"
    write_tza({"a/W": FILTER.astype(">f4"), "é": BIAS}, path, version=version)
    assert path.read_bytes() == data
    tensors = read_tza(path)
    assert {name: values.tolist() for name, values in tensors.items()} == {
        "a/W": FILTER.tolist(),
        "é": [1.5, -2],
    }
    assert all(values.flags.aligned and not values.flags.writeable for values in tensors.values())
    assert tensors["a/W"].flags.owndata == (version == 1)


@pytest.mark.parametrize("data", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_every_truncation_is_refused_and_no_changed_byte_crashes(tmp_path, data):
    path, refused = tmp_path / "a.tza", 0
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(DataError):
            read_tza(path)
        path.write_bytes(data[:length] + b"\xff" + data[length + 1 :])
        try:
            assert len(read_tza(path)) == 2
        except DataError:
            refused += 1
    assert refused > 30


def test_a_repeated_name_keeps_its_first_tensor(tmp_path):
    (tmp_path / "a.tza").write_bytes(VERSION_1.replace(b"\x02\xc3\xa9", b"\x03a/W"))
    with pytest.warns(JaxrtWarning, match="repeats 'a/W'"):
        assert read_tza(tmp_path / "a.tza")["a/W"].shape == FILTER.shape


def test_what_tza_cannot_hold(tmp_path):
    path = tmp_path / "a.tza"
    for tensors, version, message in [
        ({"a": np.arange(3)}, 2, "is int64"),
        ({"a": [1e300]}, 2, "too large for float32"),
        ({"a" * 256: BIAS}, 1, "256 bytes"),
        ({}, 3, "no TZA version 3"),
    ]:
        with pytest.raises(DataError, match=message):
            write_tza(tensors, path, version=version)
    assert not list(tmp_path.iterdir())
    with pytest.warns(JaxrtWarning, match="rounded from float64"):
        write_tza({"a": [0.1]}, path)


def test_npz_both_ways(tmp_path):
    tensors = {"file": FILTER.T, "a/b": BIAS, "s": np.array(3, np.int8), "e": np.zeros((0, 2), np.uint8)}
    write_tza(tensors, tmp_path / "a.tza")
    convert(tmp_path / "a.tza", tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as arrays:
        assert list(arrays) == list(tensors)
        for name, values in tensors.items():
            np.testing.assert_array_equal(arrays[name], values, strict=True)
    convert(tmp_path / "a.npz", tmp_path / "b.tza")
    assert (tmp_path / "b.tza").read_bytes() == (tmp_path / "a.tza").read_bytes()
    np.savez(tmp_path / "objects.npz", a=np.array([{}]))
    with pytest.raises(DataError, match="plain arrays"):
        convert(tmp_path / "objects.npz", tmp_path / "c.tza")


@pytest.fixture
def model_path(tmp_path):
    b = Builder()
    weights = np.arange(2 * 27, dtype=np.float32).reshape(2, 3, 3, 3)  # only the layout tells its axes apart
    bias = b.op("DEQUANTIZE", [b.constant(BIAS, name="bias")], out=b.tensor((2,)))
    inputs = [b.input((1, 4, 4, 3)), b.constant(weights, name="filter"), bias]
    b.model(b.op("CONV_2D", inputs, "Conv2DOptions", stride_h=1, stride_w=1)).save(tmp_path / "m.circle")
    return tmp_path / "m.circle"


def test_a_models_weights_go_out_and_back_by_name(tmp_path, model_path):
    convert(model_path, tmp_path / "w.tza")
    weights, params = read_tza(tmp_path / "w.tza"), jaxrt.load(model_path).params
    assert weights["bias"].dtype == np.float16
    np.testing.assert_array_equal(weights["filter"], np.einsum("ohwi->oihw", params["filter"]))
    write_tza({"filter": -weights["filter"]}, tmp_path / "new.tza")
    with pytest.warns(JaxrtWarning, match="lacks 1 weights, such as 'bias'"):
        convert(tmp_path / "new.tza", tmp_path / "new.circle", model=model_path)
    new = jaxrt.load(tmp_path / "new.circle").params
    np.testing.assert_array_equal(new["filter"], -params["filter"])
    np.testing.assert_array_equal(new["bias"], params["bias"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"kernel": FILTER}, "'kernel' is no weight of the model"),
        ({"filter": FILTER}, r"\[1, 2, 3, 1\] with layout 'oihw', but the model's is \[2, 3, 3, 3\]"),
        ({"bias": np.int8([1, 2])}, "int8 with no scale"),
        ({"bias": np.float32([1, 1e6])}, "too large for the model's float16"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, model_path, tensors, message):
    write_tza(tensors, tmp_path / "w.tza")
    with pytest.raises(DataError, match=message):
        convert(tmp_path / "w.tza", tmp_path / "new.circle", model=model_path)


def test_a_small_archive_cannot_stand_for_a_huge_one(tmp_path):
    size, path = 1 << 20, tmp_path / "a.tza"
    entries = [struct.pack("<HHBI2sQ", 2, name, 1, size, b"xb", 12) for name in range(300)]
    header = b"\xd7\x41\x02\x00" + struct.pack("<Q", 12 + size)
    path.write_bytes(header + bytes(size) + struct.pack("<I", 300) + b"".join(entries))
    with pytest.raises(jaxrt.UnsupportedError, match="expansion=N"):
        read_tza(path)
    np.save(file := io.BytesIO(), np.zeros(1))
    (tmp_path / "a.npz").write_bytes(
        zipped({"a.npy": file.getvalue().replace(b"(1,), }" + b" " * 11, b"(999999999999,), }")})
    )
    with pytest.raises(DataError, match="8 bytes of values"):
        convert(tmp_path / "a.npz", path)
    with (
        limits.overridden({"archive_bytes": 100}),
        pytest.raises(jaxrt.UnsupportedError, match="archive_bytes=N"),
    ):
        convert(tmp_path / "a.npz", path)
