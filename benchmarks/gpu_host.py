"""Time the host's side of a calibration on a GPU: reading, batching, checksums and writing. Prints JSON.

usage: python benchmarks/gpu_host.py [--quick]

The command's own code runs on ResNet-18's records with a GPU's batch size. Only the device's work is left
out: its program returns at once, with fixed ranges. Figures are records a second, and leave
out the copy over PCIe. A thread's limit counts its own processor time, not that of the threads that help it.
"""

import argparse
import json
import tempfile
import threading
import time
from collections import Counter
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
from jaxrt.ranges.ranges import Ranges
from jaxrt.runtime.batching import Batched

BATCHES, GPU_BATCH = 16, 256
STEADY = range(5, 13)  # before these, memory is fresh; after them, nothing is left to read


def clocks() -> Counter[str]:
    """Seconds on the wall, on all cores together, and on each of the command's threads."""
    threads = [thread for thread in threading.enumerate() if thread.name in ("MainThread", "jaxrt-reader")]
    busy = {t.name: time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads}
    return Counter(wall=time.perf_counter(), cores=time.process_time(), **busy)


def rates(arguments: list[Any], size: int) -> dict[str, int]:
    """Steady batches, and each record's share of the time that writing takes after the last."""
    results, marks = [], {}

    def idle_device(batched: Batched, shared: Any, batch: Any, tiling: Any) -> Any:
        if not results:
            function, *shapes = batched.traceable(batch, tiling)
            like = jax.eval_shape(function, shared, *shapes)
            results.append(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))
        if batch.start // size in (STEADY.start, STEADY.stop):
            marks[batch.start // size] = clocks()
        return results[0]

    def save(*given: Any, **options: Any) -> None:
        before = clocks()
        write(*given, **options)
        marks["writing"] = clocks() - before

    write = Ranges.save
    with (
        patch.multiple(Batched, compile=lambda *_: None, __call__=idle_device),
        patch.object(Ranges, "save", save),
        redirect_stderr(StringIO()) as log,
    ):
        if jaxrt([*map(str, arguments), f"--batch-size={size}", "--no-compile-cache"]):
            raise SystemExit(log.getvalue())
    steady = marks[STEADY.stop] - marks[STEADY.start]
    each = {key: (steady[key] / len(STEADY) + marks["writing"][key] / BATCHES) / size for key in steady}
    writing = marks["writing"]["cores"] / BATCHES / size
    return {
        "a second": round(1 / each["wall"]),
        "a core second": round(1 / each["cores"]),
        "at most, by the reading thread": round(1 / (each["jaxrt-reader"] + writing)),
        "at most, by the main thread": round(1 / each["MainThread"]),
        "at most, by writing alone": round(1 / writing),
    }


def data_sets(folder: Path, size: int) -> dict[str, tuple[list[Any], int]]:
    """The flags that name each, and its batch size. Pixels are small enough always to have a GPU's."""
    pixels = np.random.default_rng(0).integers(256, size=(BATCHES * GPU_BATCH, 3, 224, 224), dtype=np.uint8)
    np.save(folder / "pixels.npy", pixels)
    pixels = pixels[: BATCHES * size]
    np.save(folder / "floats.npy", pixels.astype(np.float32))
    with h5py.File(folder / "floats.h5", "w") as file:
        for number, record in enumerate(pixels):
            file[f"value/{number}/0"] = record[None].astype(np.float32)
    normalizing = ["--scale", "1/255", "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"]
    found = {
        "float32 .npy": ([folder / "floats.npy"], size),
        "float32 HDF5": ([folder / "floats.h5"], size),
        "uint8 .npy": ([folder / "pixels.npy", *normalizing], GPU_BATCH),
    }
    if find_spec("PIL"):
        from PIL import Image

        (photos := folder / "photos").mkdir()
        for number, record in enumerate(pixels):
            smooth = Image.fromarray(record[:, :48, :64].transpose(1, 2, 0)).resize((500, 375))
            smooth.save(photos / f"{number}.jpg", quality=90)
        found["JPEG, 500 x 375"] = [photos, "--preset", "imagenet"], size
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="batches of 64 instead of 256, but for uint8")
    size = 64 if parser.parse_args().quick else GPU_BATCH
    report: dict[str, Any] = {"cores": core_count()}
    with tempfile.TemporaryDirectory() as scratch, h100.posing_as_gpu():
        folder = Path(scratch)
        loaded(resnet18()).save(model := folder / "model.circle")
        for name, (flags, own_size) in data_sets(folder, size).items():
            report[name] = rates(["calibrate", model, "--data", *flags, "-o", folder / "out.h5"], own_size)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
