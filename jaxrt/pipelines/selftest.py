"""Hold a device's results to the CPU's and NumPy's, and time calibration on it."""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ..backends.devices import core_count, describe_device, find_devices
from ..calibration.checkpoint import saving
from ..calibration.checkpoint.file_format import read_checkpoint
from ..errors import JaxrtError, JaxrtWarning
from ..ranges.ranges import Ranges
from ..runtime.model import Model
from ..runtime.runner import RunOptions, output_runner
from .calibrate import calibrate
from .quantize import quantize
from .records import open_records
from .selftest_network import resnet, root_over, torch_recorder

_REFERENCE: dict[str, Any] = {"device": "cpu", "plain": True}
_TOLERANCE = 1e-4  # of a tensor's largest magnitude. TF32 would be off by more
_TORCH_BATCH = 256


def selftest(device: str | None, quick: bool, announce: Callable[[str], None]) -> dict[str, Any]:
    """The report. Under "faults", each check has None or what went wrong."""
    found = find_devices(device)[0]
    kind, faults = found.platform, dict[str, str | None]()
    small = resnet(small=True)
    model = small if quick else resnet(small=False)
    report = {"device": describe_device(found), "cores": core_count(), "faults": faults}
    report |= {"python": platform.python_version(), "jax": jax.__version__, "quick": quick}
    steps: dict[str, Callable[[], None]] = {
        "floats": partial(_floats, model, kind),
        "division and root": partial(_rounding, kind),
        **{f"exact {dtype}": partial(_integers, small, dtype, kind) for dtype in ("uint8", "int8", "int16")},
        "ranges with NaN": partial(_unusual_values, kind),
        "kill and resume": partial(_resuming, small, kind),
        "speed": partial(_speed, model, 4096 if kind == "gpu" and not quick else 64, kind, report),
    }
    for name, step in steps.items():
        try:
            step()
            faults[name] = None
        except (AssertionError, JaxrtError, RuntimeError) as error:
            faults[name] = f"{type(error).__name__}: {str(error).strip()}"
        announce(f"{name}: {'FAILED' if faults[name] else 'passed'}")
    return report


def _records(model: Model, count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, *model.inputs[0].shape[1:]), np.float32)


def _outputs(model: Model, records: np.ndarray, **settings: Any) -> np.ndarray:
    runner = output_runner(model, RunOptions(batch_size=4, **settings))
    batches = open_records(records, model, None).batches(runner.batch_size)
    return np.concatenate([output for _, (output,) in runner.stream(batches)])


def _bounds(ranges: Ranges) -> np.ndarray:
    return np.stack([ranges.minima, ranges.maxima])


def _assert_close(found: np.ndarray, expected: np.ndarray) -> None:
    """Each position along the last axis is a tensor."""
    largest = abs(expected).max(tuple(range(expected.ndim - 1)))
    assert_allclose(found / largest, expected / largest, rtol=0, atol=_TOLERANCE, equal_nan=False)


def _floats(model: Model, device: str) -> None:
    records = _records(model, 6)  # in fours, so that a batch is short
    _assert_close(*(_outputs(model, records, **how)[..., None] for how in ({"device": device}, _REFERENCE)))
    measure = partial(calibrate, model, records, batch_size=4)
    _assert_close(_bounds(measure(device=device)), _bounds(measure(**_REFERENCE)))


def _rounding(device: str) -> None:
    values = np.exp(np.random.default_rng(2).uniform(-20, 20, (5, 1 << 16))).astype(np.float32)
    found = _outputs(root_over(values[:1]), values[1:], device=device)
    assert_array_equal(found[:, 0], np.sqrt(values[1:]) / values[0])


def _integers(model: Model, dtype: str, device: str) -> None:
    records = _records(model, 8)
    quantized = quantize(
        model, calibrate(model, records, **_REFERENCE), dtype=dtype, effort="none", force=True
    )
    assert_array_equal(
        _outputs(quantized, records, device=device), _outputs(quantized, records, **_REFERENCE)
    )


def _unusual_values(device: str) -> None:
    """The first batch is ordinary, and each later one has one kind of value to leave out."""
    values = np.random.default_rng(3).uniform(1, 2, (9, 100_000)).astype(np.float32)
    divisors, records = values[:1], values[1:]
    records[[3, 5, 7], [0, -1, 100]] = np.nan, np.inf, -1
    with warnings.catch_warnings(action="ignore", category=JaxrtWarning), np.errstate(invalid="ignore"):
        ranges = calibrate(root_over(divisors), records, device=device, batch_size=2)
        tensors = np.stack([records, np.sqrt(records), np.sqrt(records) / divisors], axis=-1)
    kept = np.where(np.isfinite(tensors), tensors, np.nan)
    assert_array_equal(_bounds(ranges), [np.nanmin(kept, 1), np.nanmax(kept, 1)])


def _resuming(model: Model, device: str) -> None:
    records = _records(model, 64)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint")
        code = f"import sys, {__name__} as selftest; selftest._die_calibrating(*sys.argv[1:])"
        child = subprocess.run([sys.executable, "-c", code, path, device], capture_output=True, text=True)
        if not (path.exists() and 0 < read_checkpoint(path).parts[-1].stop < len(records)):
            raise AssertionError(f"the run to kill left no partial checkpoint. {child.stderr[-500:]}")
        resumed = calibrate(model, iter(records[:, None]), device=device, batch_size=4, checkpoint=path)
    _assert_close(_bounds(resumed), _bounds(calibrate(model, records, device=device, batch_size=4)))


def _die_calibrating(path: str, device: str) -> None:
    """In a process of its own, which is killed as soon as it has saved something."""
    saving.INTERVAL_SECONDS = 0
    model = resnet(small=True)

    def records() -> Iterator[np.ndarray]:
        for record in _records(model, 64):
            if os.path.exists(path):
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            yield record[None]

    calibrate(model, records(), device=device, batch_size=4, checkpoint=path)


def _speed(model: Model, count: int, device: str, report: dict[str, Any]) -> None:
    """Records start in the host's memory, and every range is back there when the clock stops."""
    records, rates = _records(model, count), report.setdefault("records_a_second", {})

    def timed(name: str, work: Callable[[], np.ndarray]) -> np.ndarray:
        seconds = []
        for _ in range(3):
            started, result = time.perf_counter(), work()
            seconds.append(time.perf_counter() - started)
        rates[name] = round(count / min(seconds), 1)
        return result

    ours = timed("jaxrt", lambda: _bounds(calibrate(model, records, device=device)))
    if find_spec("torch"):
        import torch

        if device == "cpu" or torch.cuda.is_available():
            record = torch_recorder(model, "cuda" if device == "gpu" else "cpu")
            batches = np.array_split(records, -(-count // _TORCH_BATCH))
            _assert_close(ours, timed("torch", lambda: np.concatenate([*map(record, batches)], axis=1)))
