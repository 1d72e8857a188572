"""The same records in every format, and how a format is told."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt import DataError
from jaxrt.cli.main import main

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
COUNT = 12  # so that alphabetical order would differ


class Loader:
    """Like PyTorch's: batches are lists of tensors that NumPy can read."""

    class Tensor:
        def __init__(self, values):
            self.values, self.shape, self.dtype = values, values.shape, "torch.float32"

        def __array__(self, dtype=None, copy=None):
            return self.values

    def __init__(self, *arrays):
        self.arrays = arrays

    def __iter__(self):
        for start in range(0, COUNT, 5):
            yield [self.Tensor(array[start : start + 5]) for array in self.arrays]


def every_format(x, y, write_hdf5):
    records = [(a[None], b[None]) for a, b in zip(x, y, strict=True)]
    for folder in ("joined", "parts", "archives"):
        Path(folder).mkdir()
    lines = {"raw": [], "npy": [], "joined": [], "csv": []}
    for r, (a, b) in enumerate(records):
        Path(f"joined/r{r}.bin").write_bytes(a.tobytes() + b.tobytes())
        np.savez(f"archives/r{r}.npz", y=b, x=a)
        for i, array in enumerate((a, b)):
            array.tofile(f"parts/{r}_{i}.bin")
            np.save(f"parts/{r}_{i}.npy", array)
            array.tofile(f"parts/{r}_{i}.raw", sep=" ")
            lines["csv"].insert(0, f"{10 * r}, {i}, parts/{r}_{i}.raw")
        lines["raw"].append(f"parts/{r}_0.bin parts/{r}_1.bin")
        lines["npy"].append(f"parts/{r}_0.npy parts/{r}_1.npy")
        lines["joined"].append(f"joined/r{r}.bin")
    for name, content in lines.items():
        Path(f"{name}.txt").write_text("\n".join(content))
    np.savez("positions.npz", x, y)
    np.savez_compressed("names.npz", y=np.asfortranarray(y), x=x.astype(">f8"))
    return {
        "typed HDF5": write_hdf5(records, "typed.h5"),
        "raw HDF5": write_hdf5(records, "raw.h5", raw=True),
        **{f"list of {name}": f"{name}.txt" for name in lines},
        "raw folder": Path("joined"),
        "npz folder": "archives",
        "npz by position": "positions.npz",
        "npz by name": "names.npz",
        "tuple": (x, y),
        "tuple with batch axes": (x[:, None], y[:, None]),
        "dict": {"y": y, "x": x},
        "list": records,
        "generator of dicts": ({"x": a, "y": b} for a, b in zip(x, y, strict=True)),
        "representative_dataset": lambda: ([a, b] for a, b in records),
        "loader": Loader(x, y),
    }


def test_every_format_gives_the_same_ranges(write_hdf5):
    b = Builder()
    model = b.model(b.op("ADD", [b.input((1, 2, 3), name="x"), b.input((1, 1, 3), name="y")], "AddOptions"))
    random = np.random.default_rng(0)
    x, y = random.normal(size=(COUNT, 2, 3)).astype("f"), random.normal(size=(COUNT, 1, 3)).astype("f")
    minima, maxima = (np.stack([f(t, axis=(1, 2)) for t in (x, y, x + y)], 1) for f in (np.min, np.max))
    for name, data in every_format(x, y, write_hdf5).items():
        ranges = jaxrt.calibrate(model, data, batch_size=4)
        np.testing.assert_array_equal(ranges.minima, minima, name)
        np.testing.assert_array_equal(ranges.maxima, maxima, name)


def test_limit_takes_the_first_records_of_every_format(read, write_hdf5):
    b = Builder()
    model = b.model(b.input((1, 2), name="x"), b.input((1, 3), name="y"))
    x, y = np.arange(2 * COUNT, dtype="f").reshape(-1, 2), -np.arange(3 * COUNT, dtype="f").reshape(-1, 3)
    expected = [[[a], [b]] for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    for limit in (7, 99):
        Path(str(limit)).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(str(limit))
            for name, data in every_format(x, y, write_hdf5).items():
                assert read(data, model, limit=limit) == expected[:limit], name


def test_random_data_is_seeded_and_warns(model_of, read):
    model = model_of([-1, 500], ([500], np.int64), ([], np.bool_), ([500], np.int8, 0.5, 0))
    with pytest.warns(jaxrt.JaxrtWarning, match="smoke tests"):
        first, again, other = (
            read(None, model, format="random", seed=s, limit=n) for s, n in [(1, None), (1, 5), (2, None)]
        )
    assert len(first) == 3 and first == again[:3] and first[0] != first[1] and first != other
    floats, wholes, _, steps = map(np.array, first[0])
    assert -5 <= floats.min() < -4 and 4 < floats.max() <= 5
    assert (wholes.min(), wholes.max()) == (0, 100) and steps.min() < -100


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("absent.h5", None, {}, "'absent.h5': No such file"),
        ("x.h5", b"junk", {}, "cannot be read as HDF5"),
        ("x.h5", b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
        ("x.pkl", b"\x80\x04\x95\x01\x00", {}, "it is a pickle"),
        ("x.txt", b"", {}, "holds no records"),
        ("x.txt", b"a.bin", {"format": "hdf5"}, "text, not HDF5"),
        ("x.txt", b"a.bin", {"format": "directory"}, "not a folder"),
        ("x.bin", b"\0\1\0\1\1", {"format": "list"}, "not text"),
        ("x.bin", bytes(8), {"crop": True}, "--crop does not apply"),
        ("x.bin", bytes(8), {"format": "random"}, "reads no data"),
        (".", None, {"format": "list"}, "is a folder"),
    ],
)
def test_what_is_not_data(model_of, read, name, content, options, message):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read(name, model_of([1, 2]), **options)


@pytest.mark.parametrize(
    "options",
    [{"format": "h6"}, {"limit": 0}, {"mean": 0.5}, {"scale": 1, "std": (1, 0)}, {"resize": (1, 2, 3)}],
)
def test_bad_options(options):
    with pytest.raises(DataError, match=f"{[*options][-1]}"):
        jaxrt.DataOptions(**options)


def test_flags_reach_the_reader(model_of, capsys):
    model_of([1, 2]).save("m.circle")
    np.savez("d.npz", pixels=np.uint8([[0, 51], [255, 102], [1, 1]]), labels=np.arange(3))
    command = ["run", "m.circle", "-o", "out.h5", "--data", "d.npz"]
    flags = ["--bind", "pixels=a", "--scale", "1/255", "--mean", "0.2,0.4", "--std", "0.5", "--limit", "2"]
    assert main([*command, *flags]) == 0
    with h5py.File("out.h5") as file:
        outputs = [record["0"][0] for record in file["value"].values()]
    np.testing.assert_allclose(outputs, [[-0.4, -0.4], [1.6, 0]], atol=1e-7)
    for bad in (["--scale", "1/0"], ["--scale", "nan"], ["--bind", "7"], ["--mean", "1"], ["--resize", "2x"]):
        assert main([*command, *bad]) == 2
    assert main(command[:-2]) == 2
    assert "--data-format random" in capsys.readouterr().err
