import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.runtime.batching import Batched

X = np.arange(22, dtype=np.float32).reshape(11, 2)


def negating():
    b = Builder()
    return b.model(b.op("NEG", [b.input((1, 2))]))


def test_batches_are_halved_until_they_fit(monkeypatch):
    call, room = Batched.__call__, 2

    def short_of_memory(self, shared, batch, tiling):
        if tiling.size > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")
        return call(self, shared, batch, tiling)

    monkeypatch.setattr(Batched, "__call__", short_of_memory)
    with pytest.warns(jaxrt.JaxrtWarning, match="batches of [42]"):
        ranges = jaxrt.calibrate(negating(), X, batch_size=8)
    np.testing.assert_array_equal(ranges.minima, np.stack([X[:, 0], -X[:, 1]], axis=1))
    room = 0
    with pytest.raises(jaxrt.JaxrtError, match="one record needs more memory"):
        jaxrt.calibrate(negating(), X, batch_size=1)


SEVERAL_DEVICES = """
import numpy as np, jaxrt
from jaxrt.runtime.runner import RunOptions, output_runner
from runtime.test_control_flow import PAIRS, looping
from runtime.test_runner import X, negating

assert output_runner(negating(), RunOptions(batch_size=4)).batch_size(((1, 2),)) == 3 * 2
for size in (None, 4, 51):
    ranges = jaxrt.calibrate(negating(), X, batch_size=size)
    np.testing.assert_array_equal(ranges.minima, np.stack([X[:, 0], -X[:, 1]], axis=1))
for model, records in (looping(), [(pair,) for pair in PAIRS]), (looping(grow=True), PAIRS):
    assert jaxrt.calibrate(model, records, batch_size=3).series("sum")[1].tolist() == [20, 21, 26]
"""


def test_several_devices_share_the_records():
    settings = {
        "JAX_NUM_CPU_DEVICES": "3",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], env=os.environ | settings, check=True)
