"""The rounding, reductions and batch sizes that only a GPU gets, run on the CPU against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import loaded
from on_device import bounds
from sketch import Sketch

import jaxrt
from jaxrt.calibration.statistics import extremes
from jaxrt.graph.batch import Batch
from jaxrt.ops.core.rounding import in_double
from jaxrt.runtime.runner import RunOptions, output_runner


def test_quotients_and_roots_in_double_have_the_bits_of_ieee_float32():
    a, b = np.exp(np.random.default_rng(0).uniform(-40, 40, (2, 100_000))).astype(np.float32)
    a[:4], b[:4] = (0, 1, np.inf, np.nan), (0, 0, 2, 1)
    found = jax.jit(lambda a, b: (in_double(jnp.divide, a, b), in_double(jnp.sqrt, a)))(a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(found, [a / b, np.sqrt(a)])


def test_ranges_by_rows_are_those_of_whole_tensors(gpu_programs, monkeypatch):
    rows, by_rows = [], extremes._by_rows
    monkeypatch.setattr(extremes, "_by_rows", lambda *a: rows.append((r := by_rows(*a)).low.size) or r)
    s = Sketch()
    x = s.random(4, 6, 50, 70, spread=1)
    x[3, 5, 49, 69] = np.nan
    doubled = s.binary("MUL", s.transpose(s.input((1, 6, 50, 70)), (0, 2, 3, 1)), np.float32(2))
    corner = s.op("SLICE", [doubled, np.int32([0] * 4), np.int32([1, 2, 2, 6])], (1, 2, 2, 6))
    model = loaded(s.graph(s.pad(s.op("RELU6", [corner], s.shape(corner)), 1, 7)))
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN"):
        ranges = jaxrt.calibrate(model, x, batch_size=2, histograms=True)
    assert rows == [6, 6, 24]  # the product is reduced in the order of its memory, the corner not at all
    part = 2 * x[:, :, :2, :2]
    flat = [t.reshape(4, -1) for t in (x, x, 2 * x, part, part.clip(0, 6))]
    expected = [[np.nanmin(t, 1), np.nanmax(t, 1)] for t in flat] + [[flat[-1].min(1), np.full(4, 7)]]
    np.testing.assert_array_equal(bounds(ranges), np.transpose(expected, (2, 0, 1)))
    assert ranges.left_out[:, 0].tolist() == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(("memory", "size"), [(1 << 30, 256), (1 << 24, 64)])
def test_a_batch_is_as_large_as_the_compiled_program_allows(memory, size, gpu_programs, monkeypatch):
    """A record and its 20 results take 84 KB, and two batches are under way. No one tensor tells that."""
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"bytes_limit": memory})
    s = Sketch()
    x, records = s.input((1, 1024)), s.random(300, 1, 1024)
    model = loaded(s.graph(*(s.binary("MUL", x, np.float32(n)) for n in range(20))))
    runner = output_runner(model, RunOptions())
    assert runner.batch_size(((1, 1024),)) == 256
    [(_, outputs)] = runner.stream([Batch(0, 300, (records,))])
    assert runner.batch_size(((1, 1024),)) == size
    np.testing.assert_array_equal(outputs, [records * np.float32(n) for n in range(20)])
