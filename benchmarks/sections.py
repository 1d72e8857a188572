"""The measurements, a function for each section. Times are in seconds; in a race, for one record."""

import math
import tempfile
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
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
from stopwatch import CORES, ONE_CORE, TWO_CORES, Contender, Worker, command, race

import jaxrt

Figures = dict[str, Any]


@dataclass(frozen=True)
class Effort:
    pass_seconds: float = 0.3  # a pass has as many records as LiteRT's inference gets through in this time
    least_rounds: int = 4  # of the stored records, so that a large model too fills two batches
    repeats: int = 5
    slow_repeats: int = 3  # where a repeat takes seconds
    runs: int = 10_000
    operators: tuple[int, ...] = (300, 1000, 3000)
    widths: tuple[int, ...] = (256, 2048)


QUICK = Effort(0.01, 1, 1, 1, 200, (8, 24), (64, 256))


@dataclass(frozen=True)
class Bench:
    """One model, and the process on one core in which jaxrt and LiteRT take turns at it."""

    folder: Path
    scratch: Path
    worker: Worker
    effort: Effort
    count: int

    def entry(self, prepare: Any, *more: Any, worker: Worker | None = None) -> Contender:
        return Contender(worker or self.worker, prepare, (self.folder, self.count, *more))

    def race(self, repeats: int, **contenders: Contender) -> Figures:
        return {name: seconds / self.count for name, seconds in race(contenders, repeats).items()}

    def calibrate_command(
        self, data: Path, cores: list[int], cache: Path | str
    ) -> AbstractContextManager[Any]:
        output = self.scratch / f"minmax_{data.name}"
        return command(
            ["calibrate", self.folder / "model.circle", "--data", data, "-o", output], cores, cache
        )


def records_per_pass(worker: Worker, folder: Path, effort: Effort) -> int:
    """Whole rounds of the stored records."""
    stored = len(zoo.stored_records(folder))
    seconds = race({"probe": Contender(worker, peers.litert_inference, (folder, stored))}, 2)["probe"]
    return stored * max(effort.least_rounds, math.ceil(effort.pass_seconds / seconds))


def in_memory(bench: Bench) -> Figures:
    bench.worker.call(peers.check_same_ranges, bench.folder, len(zoo.stored_records(bench.folder)))
    return bench.race(
        bench.effort.repeats,
        jaxrt=bench.entry(workloads.calibration),
        litert=bench.entry(peers.litert_inference),
        litert_calibration=bench.entry(peers.litert_calibration),
    )


def hdf5(bench: Bench) -> Figures:
    source = zoo.write_inputs(bench.folder, bench.count, bench.scratch / "pass.h5")
    ours = Contender(bench.worker, workloads.file_to_file, (bench.folder, source, bench.scratch / "out.h5"))
    return bench.race(bench.effort.repeats, jaxrt=ours, litert=bench.entry(peers.litert_inference))


def cores(bench: Bench) -> Figures:
    if len(CORES) < 2:
        return {}
    with Worker(TWO_CORES) as wide:
        one, two = bench.entry(workloads.calibration), bench.entry(workloads.calibration, worker=wide)
        return bench.race(bench.effort.repeats, one=one, two=two)


def other_peers(bench: Bench) -> Figures:
    """Each beside jaxrt, so that the ratio comes from one race."""
    found: Figures = {}
    ours, repeats = bench.entry(workloads.calibration), bench.effort.slow_repeats
    if find_spec("onert"):
        with Worker(ONE_CORE) as apart:
            try:
                refusal = apart.call(peers.onert_refusal, bench.folder)
            except BrokenProcessPool:
                refusal = "it crashes"
            theirs = bench.entry(peers.onert_inference, worker=apart)
            found["onert"] = {"fails": refusal} if refusal else bench.race(repeats, jaxrt=ours, peer=theirs)
    if bench.folder.name == "resnet18" and find_spec("onnx") and find_spec("onnxruntime"):
        theirs = bench.entry(onnx_peer.onnx_calibration, bench.scratch)
        found["onnxruntime"] = bench.race(repeats, jaxrt=ours, peer=theirs)
    return found


def against_minmax(workload: Any, bench: Bench) -> Figures:
    minmax = bench.entry(workloads.calibration)
    return bench.race(bench.effort.slow_repeats, minmax=minmax, jaxrt=bench.entry(workload))


def gradients(bench: Bench) -> Figures:
    forward, gradient = bench.entry(workloads.forward), bench.entry(workloads.gradient)
    return bench.race(bench.effort.slow_repeats, forward=forward, gradient=gradient)


def start_up(bench: Bench) -> Figures:
    """The whole process on the stored records: with an empty compile cache, then with what that left."""

    def cold_and_warm(cores: list[int], cache: str) -> Figures:
        times = {}
        for state in ("cold", "warm"):
            with bench.calibrate_command(bench.folder / "inputs.h5", cores, bench.scratch / cache) as wait:
                times[state] = wait().seconds
        return times

    found = {"records": len(zoo.stored_records(bench.folder)), "one_core": cold_and_warm(ONE_CORE, "cache")}
    if bench.folder.name == "resnet18":
        tries = [cold_and_warm(TWO_CORES, f"cache_{n}") for n in range(bench.effort.slow_repeats)]
        found["best"] = {state: min(times[state] for times in tries) for state in ("cold", "warm")}
        found["cores"] = len(TWO_CORES)
    return found


def peak_memory(bench: Bench) -> Figures:
    """Of the whole command, HDF5 to HDF5, with no compile cache. Nothing is timed, so both run at once."""
    count = max(8, bench.count // 2)
    few, many = (zoo.write_inputs(bench.folder, n, bench.scratch / f"{n}.h5") for n in (count, 10 * count))
    with (
        bench.calibrate_command(few, CORES[:1], "off") as wait_for_few,
        bench.calibrate_command(many, ONE_CORE, "off") as wait_for_many,
    ):
        return {"records": count, "few": wait_for_few().peak_bytes, "many": wait_for_many().peak_bytes}


def export(folder: Path, effort: Effort) -> Figures:
    with tempfile.TemporaryDirectory() as scratch, Worker(ONE_CORE) as worker:
        path = Path(scratch, "export.h5")
        saving = Contender(worker, workloads.saving, (folder, effort.runs, path))
        times = race(
            {"save": saving, "load": Contender(worker, workloads.loading, (path,))}, effort.slow_repeats
        )
        return times | worker.call(workloads.facts, folder) | {"runs": effort.runs, "model": folder.name}


def compile_time(effort: Effort) -> Figures:
    with Worker(ONE_CORE) as worker:

        def seconds(build: Any, size: int, repeats: int = 1) -> float:
            return min(worker.call(workloads.compile_seconds, build, size) for _ in range(repeats))

        seconds(networks.residual_chain, 4)  # the first compile of a process also sets the compiler up
        return {
            "operators": [(n, seconds(networks.residual_chain, n)) for n in effort.operators],
            "weight_bytes": [
                (networks.STACK_DEPTH * 4 * n * n, seconds(networks.dense_stack, n, min(2, effort.repeats)))
                for n in effort.widths
            ],
        }


def on_gpu(effort: Effort) -> Figures:
    with Worker(CORES, settings={}) as worker:
        try:
            worker.call(gpu.device_name, "gpu")
        except jaxrt.JaxrtError:
            return {}
        return worker.call(gpu.throughput, "resnet18", "gpu", effort == QUICK)


BY_MODEL = {
    "in-memory": in_memory,
    "hdf5": hdf5,
    "cores": cores,
    "peers": other_peers,
    "histograms": partial(against_minmax, workloads.histograms),
    "compare": partial(against_minmax, workloads.comparison),
    "gradients": gradients,
    "start-up": start_up,
    "peak-memory": peak_memory,
}
NAMES = [*BY_MODEL, "export", "compile", "gpu"]
