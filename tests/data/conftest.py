import h5py
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.pipelines.records import open_records


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model_of():
    """A model of inputs alone, named a, b, c: each a shape, (shape, dtype) or (shape, dtype, scale, zero)."""

    def build(*inputs, **fields):
        b = Builder()
        for name, spec in zip("abcdefghijkl", inputs, strict=False):
            shape, dtype, *table = spec if isinstance(spec, tuple) else (spec, np.float32)
            quantization = Quantization((table[0],), (table[1],)) if table else None
            b.input(shape, dtype, name, quantization=quantization)
        return b.model(*b.inputs, **fields)

    return build


@pytest.fixture
def read():
    """Every record, through batches of three, checked for its inputs' types and ranks."""

    def records(data, model, **options):
        found = []
        for batch in open_records(data, model, jaxrt.DataOptions(**options)).batches(lambda _: 3):
            assert batch.start == len(found) and 0 < batch.count <= 3
            for array, tensor in zip(batch.inputs, model.inputs, strict=True):
                assert array.dtype == tensor.dtype and len(array) == batch.count
                assert tensor.accepts_shape(array.shape[1:])
            found += [[array[row].tolist() for array in batch.inputs] for row in range(batch.count)]
        return found

    return records


@pytest.fixture
def write_hdf5():
    def write(records, path="data.h5", *, raw=False, libver=None, userblock_size=None, **storage):
        with h5py.File(path, "w", libver=libver, userblock_size=userblock_size) as file:
            value = file.create_group("value")
            if raw:
                value.attrs["rawData"] = "1"
            for r, record in enumerate(records):
                group = value.create_group(str(r))
                for i, array in enumerate(record):
                    stored = np.frombuffer(array.tobytes(), np.uint8) if raw else array
                    group.create_dataset(str(i), data=stored, **storage)
                if raw:
                    group.attrs["desc"] = f"file{r}"
        return path

    return write
