"""The measurements, a function for each section. Times are in seconds; in a race, for one record."""

import math
import os
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpu
import networks
import onnx_peer
import peers
import workloads
import zoo
from stopwatch import CORES, JAXRT, ONE_CORE, TWO_CORES, UNCACHED, Contender, Worker, command, race

import jaxrt

Figures = dict[str, Any]

_SCRIPT = Path(__file__).with_name("litert_script.py")


@dataclass(frozen=True)
class Effort:
    pass_seconds: float = 0.3  # a pass has as many records as LiteRT's inference gets through in this time
    least_rounds: int = 4  # of the stored records, so that a large model too fills two batches
    repeats: int = 3
    slow_repeats: int = 2  # where a repeat takes seconds
    command_records: int = 1000
    command_seconds: float = 6  # whole commands take turns again, until they have had this much time
    runs: int = 10_000
    operators: int = 3000
    widths: tuple[int, ...] = (256, 2048)


QUICK = Effort(0.01, 1, 1, 1, 16, 0, 200, 24, (64, 256))


@dataclass(frozen=True)
class Bench:
    """One model, and the process on one core in which jaxrt and LiteRT take turns at it."""

    folder: Path
    scratch: Path
    worker: Worker
    effort: Effort
    count: int  # of the records in a pass
    long_count: int  # in a pass of calibration, which picks its program by their number

    def entry(self, prepare: Any, *more: Any, worker: Worker | None = None) -> Contender:
        return Contender(worker or self.worker, prepare, (self.folder, self.count, *more), self.count)

    def calibration(self, prepare: Any = workloads.calibration, worker: Worker | None = None) -> Contender:
        return Contender(worker or self.worker, prepare, (self.folder, self.long_count), self.long_count)

    def on_files(self, prepare: Any, count: int, *more: Any) -> Contender:
        files = self.inputs(count), self.scratch / "out.h5"
        return Contender(self.worker, prepare, (self.folder, *files, *more), count)

    def inputs(self, count: int) -> Path:
        path = self.scratch / f"{count}.h5"
        return path if path.exists() else zoo.write_inputs(self.folder, count, path)

    def calibrate_command(self, count: int) -> list[Any]:
        output = self.scratch / f"minmax_{count}.h5"
        return [JAXRT, "calibrate", self.folder / "model.circle", "--data", self.inputs(count), "-o", output]


def records_per_pass(worker: Worker, folder: Path, effort: Effort) -> int:
    """Whole rounds of the stored records."""
    stored = len(zoo.stored_records(folder))
    seconds = race({"probe": Contender(worker, peers.litert_inference, (folder, stored))}, 2)["probe"]
    return stored * max(effort.least_rounds, math.ceil(effort.pass_seconds / seconds))


def _seconds(words: list[Any], cache: Path | str = "off") -> float:
    with command(words, TWO_CORES, cache) as wait:
        return wait().seconds


def _best(rounds: list[Figures]) -> Figures:
    return {name: min(times[name] for times in rounds) for name in rounds[0]}


def whole_command(bench: Bench) -> Figures:
    """From a process's start to its exit: the script, jaxrt with an empty cache, and with what that left."""
    count, model = bench.effort.command_records, bench.scratch / "model.tflite"
    bench.worker.call(workloads.write_tflite, bench.folder, model)
    ours, theirs = bench.calibrate_command(count), [sys.executable, _SCRIPT, model, bench.inputs(count)]
    with open(bench.inputs(count), "rb") as file:
        os.fsync(file.fileno())  # or whoever first syncs a file of its own would wait for this one
    rounds: list[Figures] = []
    while not rounds or sum(sum(times.values()) for times in rounds) < bench.effort.command_seconds:
        cache = bench.scratch / f"cache_{len(rounds)}"
        times = {state: _seconds(ours, cache) for state in ("cold", "warm")}
        rounds.append(times | {"script": _seconds(theirs)})
    return _best(rounds)


def one_record(bench: Bench) -> Figures:
    ours, cache = bench.calibrate_command(1), bench.scratch / "cache"
    cold, bare = _seconds(ours, cache), [sys.executable, "-c", "import jax"]
    rounds = [{"warm": _seconds(ours, cache), "import": _seconds(bare)} for _ in range(bench.effort.repeats)]
    return _best(rounds) | {"cold": cold}


def in_memory(bench: Bench) -> Figures:
    bench.worker.call(peers.check_same_ranges, bench.folder, len(zoo.stored_records(bench.folder)))
    contenders = {
        "jaxrt": bench.calibration(),
        "litert": bench.entry(peers.litert_inference),
        "litert_calibration": bench.entry(peers.litert_calibration),
    }
    return race(contenders, bench.effort.repeats)


def hdf5(bench: Bench) -> Figures:
    ours = bench.on_files(workloads.file_to_file, bench.long_count)
    return race({"jaxrt": ours, "litert": bench.entry(peers.litert_inference)}, bench.effort.repeats)


def cores(bench: Bench) -> Figures:
    if len(CORES) < 2:
        return {}
    with Worker(TWO_CORES) as wide:
        return race({"one": bench.calibration(), "two": bench.calibration(worker=wide)}, bench.effort.repeats)


def running(bench: Bench) -> Figures:
    """`model(x)` beside calibration in memory, and `run` beside calibration from HDF5 to HDF5."""
    contenders = {
        "call": bench.entry(workloads.calling),
        "minmax": bench.calibration(),
        "run": bench.on_files(workloads.running, bench.long_count, "float32"),
        "minmax_files": bench.on_files(workloads.file_to_file, bench.long_count),
    }
    return race(contenders, bench.effort.slow_repeats)


def integers(bench: Bench) -> Figures:
    types = "float32", "uint8", "int16"
    contenders = {dtype: bench.on_files(workloads.running, bench.count, dtype) for dtype in types}
    return race(contenders, bench.effort.slow_repeats)


def other_peers(bench: Bench) -> Figures:
    """Each beside jaxrt, so that the ratio comes from one race."""
    found: Figures = {}
    ours, repeats = bench.calibration(), bench.effort.slow_repeats
    if find_spec("onert"):
        with Worker(ONE_CORE) as apart:
            try:
                refusal = apart.call(peers.onert_refusal, bench.folder)
            except BrokenProcessPool:
                refusal = "it crashes"
            theirs = bench.entry(peers.onert_inference, worker=apart)
            found["onert"] = {"fails": refusal} if refusal else race({"jaxrt": ours, "peer": theirs}, repeats)
    if bench.folder.name == "resnet18" and find_spec("onnx") and find_spec("onnxruntime"):
        theirs = bench.entry(onnx_peer.onnx_calibration, bench.scratch)
        found["onnxruntime"] = race({"jaxrt": ours, "peer": theirs}, repeats)
    return found


def histograms(bench: Bench) -> Figures:
    contenders = {"minmax": bench.calibration(), "jaxrt": bench.calibration(workloads.histograms)}
    return race(contenders, bench.effort.slow_repeats)


def compare(bench: Bench) -> Figures:
    contenders = {"minmax": bench.calibration(), "jaxrt": bench.entry(workloads.comparison)}
    return race(contenders, bench.effort.slow_repeats)


def gradients(bench: Bench) -> Figures:
    count = max(1, bench.count // 8)
    ours = Contender(bench.worker, workloads.gradient, (bench.folder, count), count)
    return race({"gradient": ours, "litert": bench.entry(peers.litert_inference)}, bench.effort.slow_repeats)


def peak_memory(bench: Bench) -> Figures:
    """Of the whole command, HDF5 to HDF5, with no compile cache. Nothing is timed, so both run at once."""
    count = bench.long_count
    few, many = bench.calibrate_command(count), bench.calibrate_command(10 * count)
    with command(few, CORES[:1], "off") as wait_for_few, command(many, ONE_CORE, "off") as wait_for_many:
        return {"records": count, "few": wait_for_few().peak_bytes, "many": wait_for_many().peak_bytes}


def export(folder: Path, effort: Effort) -> Figures:
    with tempfile.TemporaryDirectory() as scratch, Worker(ONE_CORE) as worker:
        path = Path(scratch, "export.h5")
        saving = Contender(worker, workloads.saving, (folder, effort.runs, path))
        times = race(
            {"save": saving, "load": Contender(worker, workloads.loading, (path,))}, effort.slow_repeats
        )
        return times | worker.call(workloads.facts, folder) | {"runs": effort.runs, "model": folder.name}


def _compile_seconds(build: Any, sizes: tuple[int, ...], repeats: int) -> list[float]:
    with Worker(ONE_CORE, UNCACHED) as worker:
        seconds = partial(worker.call, workloads.compile_seconds)
        seconds(networks.residual_chain, 4)  # the first compile of a process also sets the compiler up
        return [min(seconds(build, size) for _ in range(repeats)) for size in sizes]


def compile_time(effort: Effort) -> Figures:
    (seconds,) = _compile_seconds(networks.residual_chain, (effort.operators,), 1)
    return {"operators": effort.operators, "seconds": seconds}


def compile_by_weights(effort: Effort) -> Figures:
    return {
        "weight_bytes": [networks.STACK_DEPTH * 4 * n * n for n in effort.widths],
        "seconds": _compile_seconds(networks.dense_stack, effort.widths, effort.slow_repeats),
    }


def on_gpu(effort: Effort) -> Figures:
    with Worker(CORES, settings={}) as worker:
        try:
            worker.call(gpu.device_name, "gpu")
        except jaxrt.JaxrtError:
            return {}
        return worker.call(gpu.throughput, "resnet18", "gpu", effort == QUICK)


BY_MODEL = {
    "command": whole_command,
    "one-record": one_record,
    "in-memory": in_memory,
    "cores": cores,
    "run": running,
    "integers": integers,
    "compare": compare,
    "gradients": gradients,
    "hdf5": hdf5,
    "peers": other_peers,
    "histograms": histograms,
    "peak-memory": peak_memory,
}
NAMES = [*BY_MODEL, "compile", "compile-weights", "export", "gpu"]
MAIN = ["command", "one-record", "in-memory", "cores", "run", "integers", "compare", "gradients", "compile"]
