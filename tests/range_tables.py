"""Made-up ranges for tests of the files that hold them."""

import h5py
import numpy as np
from builder import Builder

from jaxrt import Ranges
from jaxrt.graph.fingerprint import fingerprint
from jaxrt.ranges.table import Column, columns_of, operator_counts


def mixed_graph(weight=2.0):
    """A float chain, an operator with two outputs, an integer output, and a last one with no output."""
    b = Builder()
    x = b.input((4,), name="x")
    scaled = b.op("MUL", [x, np.full(4, weight, np.float32)], "MulOptions", out=b.tensor((4,), name="scaled"))
    halves = [b.tensor((2,), name="left"), b.tensor((2,), name="right")]
    b.op("SPLIT", [np.int32(0), scaled], "SplitOptions", out=halves, num_splits=2)
    best = b.op("ARG_MAX", [halves[0], np.int32(0)], "ArgMaxOptions", out=b.tensor((), np.int32, "best"))
    b.op("CUSTOM:Log", [best], out=[])
    return b.graph(halves[1], best)


def tables(runs, width, seed=0):
    """Minima, maxima, records and counts."""
    random = np.random.default_rng(seed)
    minima, maxima = np.sort(random.normal(size=(2, runs, width)).astype(np.float32), axis=0)
    return minima, maxima, np.arange(runs), random.integers(0, 9, (width, 3))


def ranges_for(graph, runs=5, seed=0):
    columns = tuple(columns_of(graph).values())
    return Ranges(columns, *tables(runs, len(columns), seed), fingerprint(graph), operator_counts(graph))


def chain_ranges(runs, operators):
    columns = (
        Column(0, "input", 0, name="in"),
        *(Column(0, "op", i, name=f"t{i}") for i in range(operators)),
    )
    return Ranges(columns, *tables(runs, len(columns)), "chain")


def write_plainly(path, runs, dtype="<f4", mode="w"):
    """`runs` is {run number: {path below the run: pair}}."""
    with h5py.File(path, mode) as file:
        for number, pairs in runs.items():
            for name, pair in pairs.items():
                file[f"value/run_{number}/{name}"] = np.array(pair, dtype)
    return path


def read_plainly(path):
    """{path below /value: pair}, through the HDF5 library alone."""
    found = {}

    def collect(name, item):
        if isinstance(item, h5py.Dataset):
            assert (item.dtype, item.shape) == (np.dtype("<f4"), (2,))
            found[name] = tuple(item[()])

    with h5py.File(path) as file:
        file["value"].visititems(collect)
    return found


def assert_same(found, expected):
    for field in ("columns", "fingerprint", "operator_counts"):
        assert getattr(found, field) == getattr(expected, field)
    for field in ("minima", "maxima", "records", "left_out"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), strict=True)


def embedded(graph):
    """{name: (min, max)} over all subgraphs."""
    tensors = [t for subgraph in graph.subgraphs for t in subgraph.tensors]
    return {t.name: (*t.quantization.min, *t.quantization.max) for t in tensors if t.quantization}
