"""What LiteRT and onert do on the clock, on one thread. These functions run in a worker."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import zoo
from workloads import Work, model_of

import jaxrt
from jaxrt.circle import serialize_graph

TOLERANCE = 1e-3  # of a tensor's largest magnitude, or of 1: enough to tell that both do the same job


def _interpreter(folder: Path, **options: Any) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    content = serialize_graph(model_of(folder).graph, tflite=True)
    with warnings.catch_warnings(action="ignore"):  # that keeping every tensor is meant for debugging
        interpreter = Interpreter(model_content=content, num_threads=1, **options)
    interpreter.allocate_tensors()
    return interpreter


def _each_record(interpreter: Any, folder: Path, count: int, collect: Work) -> Work:
    inputs, records = [tensor.index for tensor in model_of(folder).inputs], zoo.records(folder, count)

    def run(record: zoo.Record) -> Any:
        for index, array in zip(inputs, record, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return collect()

    return lambda: [run(record) for record in records]


def litert_inference(folder: Path, count: int) -> Work:
    """XNNPACK. The outputs are not even copied out."""
    return _each_record(_interpreter(folder), folder, count, lambda: None)


def litert_calibration(folder: Path, count: int) -> Work:
    """Keeps every tensor, and takes NumPy's extremes of each operator output, in place."""
    interpreter = _interpreter(folder, experimental_preserve_all_tensors=True)
    views = [interpreter.tensor(index) for op in model_of(folder).graph.operators for index in op.outputs]

    def extremes() -> list[tuple[Any, Any]]:
        return [(values.min(), values.max()) for values in (view() for view in views)]

    return _each_record(interpreter, folder, count, extremes)


def check_same_ranges(folder: Path, count: int) -> None:
    """A speed counts only if the result is right. jaxrt leaves infinities out, so those are passed over."""
    ranges = jaxrt.calibrate(model_of(folder), iter(zoo.records(folder, count)))  # the program of a long job
    operators = [i for i, column in enumerate(ranges.columns) if column.kind == "op"]
    ours = np.stack([ranges.minima, ranges.maxima], axis=-1)[:, operators]
    theirs = np.float32(litert_calibration(folder, count)())
    finite = np.isfinite(theirs)
    slack = TOLERANCE * np.abs(theirs).max(axis=(0, 2), where=finite, initial=1, keepdims=True)
    for record, column, _ in np.argwhere(finite & ~(np.abs(ours - theirs) <= slack)):
        raise RuntimeError(
            f"{folder.name}, record {record}, {ranges.columns[operators[column]].entry}: "
            f"jaxrt's range is {ours[record, column]}, but LiteRT's is {theirs[record, column]}"
        )


def onert_inference(folder: Path, count: int) -> Work:
    """Its cpu backend. The Python wheel cannot record ranges."""
    os.environ.update(NUM_THREADS="1", RUY_THREADS="1", XNNPACK_THREADS="1")
    from onert import infer

    session, records = infer.session(str(folder / "model.circle"), "cpu"), zoo.records(folder, count)

    def run() -> None:
        for record in records:
            session.infer(list(record))

    return run


def onert_refusal(folder: Path) -> str | None:
    try:
        onert_inference(folder, 1)()
    except Exception as error:  # its own classes differ from release to release
        return f"{type(error).__name__}: {error}"
    return None
