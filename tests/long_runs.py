"""Shared by the tests of checkpoints, appending and skipping."""

import signal
import warnings
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
from builder import Builder

from jaxrt import JaxrtWarning
from jaxrt.calibration.checkpoint.saving import Checkpoint

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it

VALUES = np.random.default_rng(0).normal(size=(40, 1, 6)).astype(np.float32)


def scaling(factor=3):
    b = Builder()
    x = b.input((1, 6), name="x")
    return b.model(b.op("MUL", [x, np.float32([factor])], "MulOptions", out=b.tensor((1, 6), name="y")))


def contents(ranges):
    """Everything, to be compared bit for bit."""

    def bits(array):
        return array.dtype, array.shape, array.tobytes()

    details = [
        table and [item and list(map(bits, vars(item).values())) for item in table]
        for table in (ranges.histograms, ranges.channel_extremes)
    ]
    tables = map(bits, (ranges.minima, ranges.maxima, ranges.records, ranges.left_out))
    return ranges.columns, ranges.fingerprint, ranges.total_records, ranges.skipped, *tables, details


def heard(function, *arguments, **named):
    """The result, and the warnings."""
    with warnings.catch_warnings(record=True, action="always", category=JaxrtWarning) as caught:
        return function(*arguments, **named), [str(warning.message) for warning in caught]


@contextmanager
def ctrl_c_after(batches):
    tick, calls = Checkpoint.tick, count()

    def interrupted(self):
        if next(calls) == batches:
            signal.raise_signal(signal.SIGINT)
        return tick(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "tick", interrupted)
        yield


@contextmanager
def saving_every_batch():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxrt.calibration.checkpoint.saving.INTERVAL_SECONDS", 0)
        patch.setattr("jaxrt.calibration.checkpoint.saving.WORK_PER_SAVE", 0)
        yield
