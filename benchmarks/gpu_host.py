"""Time the host's side of a calibration on a GPU: reading, batching, checksums and writing. Prints JSON.

usage: python benchmarks/gpu_host.py [--quick]

The command's own code runs on ResNet-18's records with a GPU's batch size. Only the device's work is left
out: its program returns at once, with fixed ranges. Figures are records a second, less the cost of
starting, and leave out the copy over PCIe.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import h5py
import h100
import jax
import numpy as np
from networks import loaded, resnet18

from jaxrt.backends.devices import core_count
from jaxrt.cli.main import main as jaxrt
from jaxrt.runtime.batching import Batched

BATCH = 256


class IdleDevice:
    """Stands in for compiling. Every array of the program's result holds zeros."""

    results: Any = None

    def __call__(self, batched: Batched, shared: Any, batch: Any, tiling: Any) -> Callable[..., Any]:
        if self.results is None:
            function, *shapes = batched.traceable(batch, tiling)
            like = jax.eval_shape(function, shared, *shapes)
            self.results = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like)
        return lambda *_: self.results


def seconds_of(arguments: list[Any], device: IdleDevice) -> np.ndarray:
    """On the clock, on all cores together, and on the busiest of the command's threads."""
    busy, run = [], threading.Thread.run

    def timed(thread: threading.Thread) -> None:
        run(thread)
        busy.append(time.thread_time())

    started = time.perf_counter(), time.process_time(), time.thread_time()
    with (
        patch.object(Batched, "_load_or_compile", lambda *given: device(*given)),
        patch.object(threading.Thread, "run", timed),
        redirect_stderr(StringIO()) as log,
    ):
        if jaxrt(list(map(str, arguments))):
            raise SystemExit(log.getvalue())
    wall, used, main = np.subtract((time.perf_counter(), time.process_time(), time.thread_time()), started)
    return np.array([wall, used, max([main, *busy])])


def data_sets(folder: Path, count: int) -> dict[str, list[Any]]:
    """The flags that name each."""
    pixels = np.random.default_rng(0).integers(256, size=(count, 3, 224, 224), dtype=np.uint8)
    np.save(folder / "pixels.npy", pixels)
    np.save(folder / "floats.npy", pixels.astype(np.float32))
    with h5py.File(folder / "floats.h5", "w") as file:
        for number, record in enumerate(pixels):
            file[f"value/{number}/0"] = record[None].astype(np.float32)
    normalizing = ["--scale", "1/255", "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
    found = {
        "float32 .npy": [folder / "floats.npy"],
        "float32 HDF5": [folder / "floats.h5"],
        "uint8 .npy": [folder / "pixels.npy", *normalizing],
    }
    if find_spec("PIL"):
        from PIL import Image

        (photos := folder / "photos").mkdir()
        for number, record in enumerate(pixels):
            smooth = Image.fromarray(record[:, :48, :64].transpose(1, 2, 0)).resize((500, 375))
            smooth.save(photos / f"{number}.jpg", quality=90)
        found["JPEG, 500 x 375"] = [photos, "--preset", "imagenet"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="768 records instead of 4,096")
    count = 768 if parser.parse_args().quick else 4096
    report: dict[str, Any] = {"cores": core_count()}
    with tempfile.TemporaryDirectory() as scratch, h100.posing_as_gpu():
        folder, device = Path(scratch), IdleDevice()
        loaded(resnet18()).save(model := folder / "model.circle")
        for name, flags in data_sets(folder, count).items():
            arguments = ["calibrate", model, "--data", *flags, "-o", folder / "out.h5", "--no-compile-cache"]
            # The first run traces. The second costs what any run does, whatever its length.
            _, short, long = (seconds_of([*arguments, "--limit", n], device) for n in (BATCH, BATCH, count))
            rates = ((count - BATCH) / (long - short)).round().tolist()
            report[name] = dict(
                zip(("a second", "a core second", "if each thread had a core"), rates, strict=True)
            )
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
