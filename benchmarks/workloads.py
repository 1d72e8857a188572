"""What jaxrt does on the clock, all through its public API. These functions run in a worker."""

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


def calibration(folder: Path, count: int) -> Work:
    return partial(jaxrt.calibrate, model_of(folder), zoo.arrays(folder, count))


def file_to_file(folder: Path, source: Path, target: Path) -> Work:
    return lambda: jaxrt.calibrate(model_of(folder), source).save(target)


def histograms(folder: Path, count: int) -> Work:
    return partial(calibration(folder, count), histograms=True)


def comparison(folder: Path, count: int) -> Work:
    """Layer by layer against the uint8 model, which runs in exact integers."""
    model = model_of(folder)
    quantized = jaxrt.quantize(model, folder / "inputs.h5", effort="none", force=True)
    return partial(jaxrt.compare, model, quantized, zoo.arrays(folder, count))


def forward(folder: Path, count: int) -> Work:
    return _for_each_record(_loss, folder, count)


def gradient(folder: Path, count: int) -> Work:
    """By every weight and every float input at once, the forward pass included."""
    import jax

    return _for_each_record(jax.grad(_loss, (0, 1), allow_int=True), folder, count)


def _loss(model: "jaxrt.Model", inputs: Any) -> Any:
    return sum((output**2).sum() for output in model(*inputs))


def _for_each_record(function: Callable[..., Any], folder: Path, count: int) -> Work:
    import jax

    jitted, model, records = jax.jit(function), model_of(folder), jax.device_put(zoo.records(folder, count))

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
    """The wall-clock time that a first calibration spends tracing, lowering and compiling."""
    import jax.monitoring

    spans = []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    graph = build(size)
    jax.monitoring.register_event_time_span_listener(listen)
    jaxrt.calibrate(loaded(graph), random_records(graph, 8))
    jax.monitoring.unregister_event_time_span_listener(listen)
    if not spans:
        raise RuntimeError("JAX reported no compilation: have its monitoring events been renamed?")
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):  # they nest
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
