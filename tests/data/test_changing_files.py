"""Data whose file is overwritten in mid-run ends in an error, never in a mix of old and new records."""

import os
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.data.formats import numpy_files
from jaxrt.pipelines.records import open_records

OLD = np.arange(8 * 3 * 1024, dtype=np.float32).reshape(8, 1, 3, 1024)


@pytest.fixture(scope="module")
def model():
    b = Builder()
    return b.model(b.op("ABS", [b.input(OLD.shape[1:], name="x")], out=b.tensor(OLD.shape[1:])))


def write(folder, values):
    folder.mkdir()
    np.save(folder / "c.npy", values)
    np.save(folder / "fortran.npy", np.asfortranarray(values))
    np.savez(folder / "x.npz", x=values)
    with h5py.File(folder / "one.h5", "w") as one, h5py.File(folder / "stack.h5", "w") as stack:
        stack["x"] = values
        for number, record in enumerate(values):
            one[f"value/{number}/0"] = record
    for name, save in (("npy", lambda path, x: np.save(path, x)), ("bin", lambda path, x: x.tofile(path))):
        (folder / name).mkdir()
        for number, record in enumerate(values):
            save(folder / name / f"{number}.{name}", record)
    (folder / "list.txt").write_text("".join(f"bin/{number}.bin\n" for number in range(len(values))))


def overwrite(folder, other, is_cut):
    """In place and with the old times, as `cp -p` may. The list itself stays."""
    for path in (path for path in folder.rglob("*.*") if path.suffix != ".txt"):
        status = path.stat()
        path.write_bytes(b"" if is_cut else (other / path.relative_to(folder)).read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


NAMES = ["c.npy", "fortran.npy", "x.npz", "one.h5", "stack.h5", "npy", "bin", "list.txt"]
FORMATS = {name: lambda folder, name=name: folder / name for name in NAMES} | {
    "memory map": lambda folder: np.load(folder / "c.npy", mmap_mode="r"),
    "dataset": lambda folder: {"x": h5py.File(folder / "stack.h5")["x"]},
}


@pytest.fixture
def folders(tmp_path):
    write(tmp_path / "old", OLD)
    write(tmp_path / "new", -OLD)
    while (tmp_path / "old").stat().st_ctime_ns + 2e7 > (tmp_path / "new").stat().st_ctime_ns:
        os.utime(tmp_path / "new")  # until the file system's coarse clock has moved on
    return tmp_path / "old", tmp_path / "new"


@pytest.mark.parametrize("is_cut", [False, True], ids=["overwritten", "emptied"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_change_ends_this_pass_and_the_next(model, folders, format, is_cut):
    records = open_records(FORMATS[format](folders[0]), model, skips_bad=True)
    stream = iter(records)
    seen = [next(stream)[0] for _ in range(4)]
    overwrite(*folders, is_cut)
    with pytest.raises(jaxrt.JaxrtError, match="changed while its records were in use"):
        seen.extend(record for (record,) in stream)
    np.testing.assert_array_equal(seen, OLD[: len(seen)])
    with pytest.raises(jaxrt.JaxrtError, match="changed while"):
        list(records.batches(lambda _: 2, lambda *_: pytest.fail("it passed for one bad record")))


@pytest.mark.parametrize("name", ["c.npy", "bin"])
def test_a_change_that_no_worker_sees_is_an_error_too(model, folders, name):
    class Pool(ThreadPoolExecutor):
        def submit(self, function, task):
            future = super().submit(function, task)
            if future.result() and task.stop == len(OLD):
                overwrite(*folders, False)
            return future

    with Pool(1) as pool, pytest.raises(jaxrt.JaxrtError, match="changed while"):
        jaxrt.calibrate(model, folders[0] / name, executor=pool)


def test_a_large_array_in_fortran_order_is_read_a_window_at_a_time(model, tmp_path, monkeypatch):
    monkeypatch.setattr(numpy_files, "_WINDOW_BYTES", 3 * OLD[0].nbytes)
    np.save(tmp_path / "x.npy", np.asfortranarray(OLD))
    batches = open_records(tmp_path / "x.npy", model).batches(lambda _: 2)
    np.testing.assert_array_equal(np.concatenate([batch.inputs[0] for batch in batches]), OLD)
