"""Large batches reuse memory, and are converted in pieces."""

import zlib

import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.calibration.results import checksums_of
from jaxrt.data import buffers
from jaxrt.data.formats import numpy_files
from jaxrt.pipelines.records import open_records


def test_memory_is_reused_only_once_its_last_view_is_gone():
    def allocate():
        return buffers.empty((9, 1 << 20), np.dtype(np.float32))

    view = allocate()[:1].reshape(-1).view(np.uint8)
    view[:], address = 7, view.ctypes.data
    other = allocate()
    assert not np.may_share_memory(other, view)
    del view
    again = allocate()
    assert (again.ctypes.data, again.view(np.uint8)[0, 0]) == (address, 7)


@pytest.fixture
def read(monkeypatch):
    monkeypatch.setattr(buffers, "_PIECE_VALUES", 3 * 48)
    b = Builder()
    model = b.model(b.op("NEG", [b.input((1, 4, 4, 3))]))
    return lambda data, options=None: next(open_records(data, model, options).batches(lambda _: 100)).inputs[
        0
    ]


def test_pieces_give_the_values_of_the_whole(read):
    pixels = np.random.default_rng(0).integers(256, size=(100, 4, 4, 3), dtype=np.uint8)
    found = read(pixels, jaxrt.DataOptions(scale=1 / 255, mean=(0.1, 0.2, 0.3), std=0.7, layout="nhwc"))
    np.testing.assert_array_equal(found[:, 0], np.float32((pixels * (1 / 255) - (0.1, 0.2, 0.3)) / 0.7))


def test_a_fault_in_a_piece_names_its_record(read):
    values = np.zeros((100, 4, 4, 3))
    values[98, 0, 0, 0] = 1e300
    with pytest.raises(jaxrt.DataError, match=r"record 98.*too large"):
        read(values)


@pytest.mark.parametrize("suffix", ["npy", "h5"])
def test_threads_read_and_sum_up_the_same_records(suffix, model_of, write_hdf5, monkeypatch):
    monkeypatch.setattr(buffers, "_SHARED_BYTES", 1)
    monkeypatch.setattr(numpy_files, "_PIECE_BYTES", 50)
    values = np.arange(23 * 6, dtype=np.float32).reshape(23, 1, 6)
    np.save("data.npy", values)
    write_hdf5([[x.astype(">f4" if r == 13 else "<f4")] for r, x in enumerate(values)])
    batches = list(open_records(f"data.{suffix}", model_of([1, 6]), None).batches(lambda _: 10))
    np.testing.assert_array_equal(np.concatenate([batch.inputs[0] for batch in batches]), values)
    expected = [zlib.crc32(b"((1, 6),)" + x.tobytes()) for x in values]
    assert np.concatenate([checksums_of(batch) for batch in batches]).tolist() == expected
