"""For a GPU, uint8 pixels are normalized by the program. The CPU stands in."""

import h5py
import numpy as np
import pytest
from networks import loaded
from on_device import bounds
from sketch import Sketch

import jaxrt
from jaxrt.calibration.checkpoint.file_format import read_checkpoint
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.batching import Batched

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXELS = np.random.default_rng(0).integers(256, size=(6, 1, 2, 5, 3), dtype=np.uint8)
VALUES = np.float32((PIXELS * (1 / 255) - MEAN) / STD)


def normalizing(**others):
    return jaxrt.DataOptions(**{"scale": 1 / 255, "mean": tuple(MEAN), "std": tuple(STD)} | others)


def negating(shape=(1, 2, 5, 3)):
    s = Sketch()
    return loaded(s.graph(s.op("NEG", [s.input(shape)], shape)))


def assert_ranges_of(values, ranges):
    flat = values.reshape(len(values), -1)
    expected = [[t.min(1), t.max(1)] for t in (flat, -flat)]
    np.testing.assert_array_equal(bounds(ranges), np.transpose(expected, (2, 0, 1)))


@pytest.fixture
def sent(gpu_programs, monkeypatch):
    """The type of each batch that goes to the device."""
    types, call = {}, Batched.__call__

    def watched(batched, shared, batch, tiling):
        types[batch.start] = batch.inputs[0].dtype.name
        return call(batched, shared, batch, tiling)

    monkeypatch.setattr(Batched, "__call__", watched)
    return types


@pytest.mark.parametrize(("layout", "axes"), [("nhwc", (0, 1, 2, 3, 4)), ("nchw", (0, 1, 4, 2, 3))])
def test_each_table_gives_the_bits_of_the_formula(layout, axes, sent):
    pixels = PIXELS.transpose(axes)
    model = negating(pixels.shape[1:])
    for options, values in (normalizing(layout=layout), VALUES), (jaxrt.DataOptions(scale=0.1), PIXELS * 0.1):
        ranges = jaxrt.calibrate(model, pixels, data_options=options, batch_size=4)
        assert_ranges_of(np.float32(values), ranges)
        assert sent == {0: "uint8", 4: "uint8"}


def test_a_batch_ends_where_the_type_changes(sent, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for number, record in enumerate(PIXELS):
            file[f"value/{number}/0"] = record.astype(np.float32 if number == 3 else np.uint8)
    model = negating()
    records = open_records(tmp_path / "x.h5", model, normalizing())
    assert_ranges_of(VALUES, jaxrt.calibrate(model, records, batch_size=4))
    assert sent == {0: "uint8", 3: "float32", 4: "uint8"}
    np.testing.assert_array_equal([record for (record,) in records], VALUES)  # for any other reader


def test_records_that_run_alone_are_normalized_too(sent):
    assert_ranges_of(
        VALUES, jaxrt.calibrate(negating(), PIXELS, data_options=normalizing(), carry_state=True)
    )


def test_a_mean_for_other_channels_is_refused(sent):
    with pytest.raises(jaxrt.DataError, match="--mean has 2 numbers"):
        jaxrt.calibrate(negating(), PIXELS, data_options=normalizing(mean=(0, 1), std=1))


def test_a_checkpoint_holds_the_checksums_of_the_values(sent, tmp_path):
    model, paths = negating(), (tmp_path / "pixels", tmp_path / "values")
    options = {"data_options": normalizing(), "checkpoint": paths[0], "batch_size": 4}
    jaxrt.calibrate(model, PIXELS, **options)
    jaxrt.calibrate(model, VALUES, checkpoint=paths[1], batch_size=4)
    found, expected = (np.concatenate([p.checksums for p in read_checkpoint(path).parts]) for path in paths)
    assert found.tolist() == expected.tolist() and len(set(found)) == 6
    assert_ranges_of(VALUES, jaxrt.calibrate(model, PIXELS, **options))
    changed = PIXELS.copy()
    changed[4, 0, 1, 1, 1] ^= 1
    with pytest.raises(jaxrt.JaxrtError, match=r"record 4 .* is not the one"):
        jaxrt.calibrate(model, changed, **options)
