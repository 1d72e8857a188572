"""What jaxrt does on the clock. These functions run in a worker."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import zoo
from networks import loaded, random_records

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Graph, Usage

Work = Callable[[], Any]


@cache
def model_of(folder: Path) -> "jaxrt.Model":
    return jaxrt.load(folder / "model.circle")


def facts(folder: Path) -> dict[str, int]:
    tensors = model_of(folder).graph.tensors
    return {
        "tensors": sum(tensor.usage in (Usage.INPUT, Usage.OUTPUT) for tensor in tensors),
        "weight_bytes": sum(tensor.byte_size or 0 for tensor in tensors if tensor.usage is Usage.CONSTANT),
    }


def long_job(folder: Path, count: int) -> int:
    """The least multiple of `count` for which jaxrt compiles what it would for any larger number."""
    from jaxrt.runtime.job_size import job_of

    graph = model_of(folder).graph
    return next(n for n in itertools.count(count, count) if not job_of(graph, 0, n).is_brief)


def write_tflite(folder: Path, path: Path) -> None:
    path.write_bytes(serialize_graph(model_of(folder).graph, tflite=True))


@cache
def _in_type(folder: Path, dtype: str) -> "jaxrt.Model":
    if dtype == "float32":
        return model_of(folder)
    return jaxrt.quantize(model_of(folder), _ranges(folder), dtype=dtype, effort="none", force=True)


@cache
def _ranges(folder: Path) -> "jaxrt.Ranges":
    """From an iterator, which gets the long job's program: that one is compiled already."""
    return jaxrt.calibrate(model_of(folder), iter(zoo.stored_records(folder)))


def calibration(folder: Path, count: int) -> Work:
    return partial(jaxrt.calibrate, model_of(folder), zoo.arrays(folder, count))


def file_to_file(folder: Path, source: Path, target: Path) -> Work:
    return lambda: jaxrt.calibrate(model_of(folder), source).save(target)


def running(folder: Path, source: Path, target: Path, dtype: str) -> Work:
    """What `jaxrt run` does once the model is loaded."""
    from jaxrt.pipelines.run import write_outputs

    return partial(write_outputs, _in_type(folder, dtype), source, target)


def calling(folder: Path, count: int) -> Work:
    """A plain `model(x)` for each record, from NumPy to NumPy."""
    model, records = model_of(folder), zoo.records(folder, count)
    return lambda: [list(map(np.asarray, model(*record))) for record in records]


def histograms(folder: Path, count: int) -> Work:
    return partial(calibration(folder, count), histograms=True)


def comparison(folder: Path, count: int) -> Work:
    """Layer by layer against the uint8 model, which runs in exact integers."""
    return partial(jaxrt.compare, model_of(folder), _in_type(folder, "uint8"), zoo.arrays(folder, count))


def gradient(folder: Path, count: int) -> Work:
    """By every weight and every float input at once, the forward pass included."""
    import jax

    def loss(model: "jaxrt.Model", inputs: Any) -> Any:
        return sum((output**2).sum() for output in model(*inputs))

    jitted = jax.jit(jax.grad(loss, (0, 1), allow_int=True))
    model, records = model_of(folder), jax.device_put(zoo.records(folder, count))

    def work() -> None:
        for record in records:
            jax.block_until_ready(jitted(model, record))

    return work


def saving(folder: Path, runs: int, path: Path) -> Work:
    """The model's real ranges, repeated: running that many records would only take longer."""
    ranges = jaxrt.calibrate(model_of(folder), folder / "inputs.h5")
    rows = np.arange(runs) % len(ranges.records)
    ranges = replace(ranges, minima=ranges.minima[rows], maxima=ranges.maxima[rows], records=np.arange(runs))
    return partial(ranges.save, path)


def loading(path: Path) -> Work:
    return partial(jaxrt.Ranges.load, path)


def compile_seconds(build: Callable[[int], Graph], size: int) -> float:
    """The wall-clock time that a first calibration spends tracing and compiling, for a long job."""
    import jax.monitoring

    spans = []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    graph = build(size)
    jax.monitoring.register_event_time_span_listener(listen)
    jaxrt.calibrate(loaded(graph), iter(random_records(graph, 8)))
    jax.monitoring.unregister_event_time_span_listener(listen)
    if not spans:
        raise RuntimeError("JAX reported no compilation: have its monitoring events been renamed?")
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):  # they nest
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
