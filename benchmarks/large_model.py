"""A model with more than 2 GB of weights: build, load, run, calibrate and save it, each in a fresh process.

python benchmarks/large_model.py [--gigabytes 2.4] [--folder FOLDER]

The weights are one embedding table, itself over 2 GiB, and dense layers that lie behind it in the file.
"""

import argparse
import filecmp
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sketch import Sketch
from stopwatch import CORES, Worker

import jaxrt
from jaxrt.circle import write_graph

WIDTH, LAYERS, TOKENS, RECORDS = 2048, 4, 16, 8
TOLERANCE = 2e-5  # of the largest value, for float32 sums of WIDTH terms against float64


def build(folder: Path, gigabytes: float) -> str:
    rows = round(gigabytes * 1e9 / (4 * WIDTH))
    sketch, random = Sketch(), np.random.default_rng(0)
    table = random.random((rows, WIDTH), np.float32)
    x = sketch.op("GATHER", [table, sketch.input((1, TOKENS), np.int32)], (1, TOKENS, WIDTH), "GatherOptions")
    tokens = random.integers(rows, size=(RECORDS, TOKENS), dtype=np.int32)
    tokens[:, 0], tokens[:, -1] = 0, rows - 1  # both ends of the table
    expected = table[tokens].astype(np.float64)
    for _ in range(LAYERS):
        weights, bias = sketch.random(WIDTH, WIDTH, spread=WIDTH**-0.5), sketch.random(WIDTH)
        options = {"keep_num_dims": True, "fused_activation_function": "RELU"}
        x = sketch.op(
            "FULLY_CONNECTED", [x, weights, bias], sketch.shape(x), "FullyConnectedOptions", **options
        )
        expected = np.maximum(expected @ weights.T + bias, 0)
    np.save(folder / "tokens.npy", tokens)
    np.save(folder / "expected.npy", expected)
    write_graph(sketch.graph(x), folder / "model.circle")
    return f"{(folder / 'model.circle').stat().st_size / 1e9:.2f} GB; the table has {table.nbytes:,} bytes"


def load(folder: Path) -> str:
    return f"{len(jaxrt.load(folder / 'model.circle').graph.operators)} operators"


def run(folder: Path, name: str = "model.circle") -> str:
    model = jaxrt.load(folder / name)
    found = np.concatenate([model(record[None])[0] for record in np.load(folder / "tokens.npy")])
    return _agreement(found, np.load(folder / "expected.npy"))


def calibrate(folder: Path) -> str:
    model = jaxrt.load(folder / "model.circle")
    ranges = jaxrt.calibrate(model, folder / "tokens.npy")
    jaxrt.embed(model, ranges).save(folder / "recorded.circle")
    column = [column.name for column in ranges.columns].index(model.outputs[0].name)
    return _agreement(ranges.maxima[:, column], np.load(folder / "expected.npy").max(axis=(1, 2)))


def save(folder: Path) -> str:
    jaxrt.load(folder / "model.circle").save(folder / "saved.circle")
    if not filecmp.cmp(folder / "model.circle", folder / "saved.circle", shallow=False):
        raise ValueError("the saved model differs from the one that was loaded")
    return "the same bytes"


def _agreement(found: np.ndarray, expected: np.ndarray) -> str:
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if not error <= TOLERANCE:
        raise ValueError(f"the result is {error:.1e} from NumPy's")
    return f"within {error:.0e} of NumPy"


def _measured(step: Callable[..., str], *arguments: object) -> tuple[float, float, str]:
    start = time.perf_counter()
    result = step(*arguments)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.4, help="of the embedding table")
    parser.add_argument("--folder", type=Path, help="where to keep three copies of the model meanwhile")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        steps = {
            "build": (build, folder, arguments.gigabytes),
            "load": (load, folder),
            "run": (run, folder),
            "save": (save, folder),
            "calibrate, embed and save": (calibrate, folder),
            "run what that saved": (run, folder, "recorded.circle"),
        }
        print("| Step | Seconds | Peak resident memory, GB | Result |\n|---|---|---|---|")
        for title, step in steps.items():
            with Worker(CORES) as worker:
                seconds, peak, result = worker.call(_measured, *step)
            print(f"| {title} | {seconds:.1f} | {peak / 1e9:.2f} | {result} |", flush=True)


if __name__ == "__main__":
    main()
