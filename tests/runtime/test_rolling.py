"""Repeated blocks are traced once, and still give each tensor, note and fault of the file."""

from dataclasses import dataclass

import numpy as np
import pytest
from agreement import assert_same
from builder import Builder, litert

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.pipelines.records import open_records
from jaxrt.runtime import evaluation, repeats
from jaxrt.runtime.frame import Freedom, Hook
from jaxrt.runtime.runner import Runner, RunOptions

WIDTH = 136  # a square weight is too large to be stacked


@dataclass(frozen=True)
class Peaks(Hook):
    doubled: int = -1
    freedom = Freedom.BYPASS

    def treatment(self, place):
        return place[1] == self.doubled

    def visit(self, place, value, extras):
        return value, value.max() * (2 if place[1] == self.doubled else 1)


def outputs_and_notes(result):
    return result.outputs, result.notes


@pytest.fixture
def rolled(monkeypatch):
    """The period and count of each run that became a loop."""
    runs, run_rolled = [], evaluation.run_rolled

    def spy(frame, values, steps, run, *rest):
        run_rolled(frame, values, steps, run, *rest)
        runs.append((run.period, run.count))

    monkeypatch.setattr(evaluation, "run_rolled", spy)
    monkeypatch.setattr(repeats, "_LEAST_SAVING", 4)
    return runs


def run(model, records, hook=None):
    runner = Runner(model, hook or Hook(), outputs_and_notes, RunOptions("cpu", batch_size=2))
    ((_, found),) = runner.stream(open_records(records, model).batches(runner.batch_size))
    return found


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def layers(count):
    """With two carried tensors, one that all blocks share, and large, small and inline weights."""
    b, written = Builder(), []
    x = skip = b.input((2, WIDTH))
    shared = b.op("TANH", [x])
    for n in range(count):
        weights = [normal(n, WIDTH, WIDTH) / 12, normal(n, WIDTH)]
        y = b.op("FULLY_CONNECTED", [x, *weights], "FullyConnectedOptions")
        scaled = b.op("MUL", [y, np.float32([1 - n / 9])], "MulOptions")
        x = b.op("ADD", [scaled, shared], "AddOptions")
        skip = b.op("SUB", [x, skip], "SubOptions")
        written += [y, scaled, x, skip]
    return b, written


def test_outputs_and_notes_of_every_block(rolled):
    b, written = layers(6)
    records, outputs = [normal(9, 2, WIDTH), normal(10, 2, WIDTH)], [5, 10, 20, 22, 23]
    found, notes = run(b.model(*(written[n] for n in outputs)), records, Peaks(doubled=written[0]))
    assert rolled == [(4, 5)]  # the hook tells the first block from the others
    for row, record in enumerate(records):
        expected = litert(b.graph(*written), record)
        for n, values in zip(outputs, found, strict=True):
            assert_same(values[row], expected[n], 1e-4)
        peaks = np.float32([values.max() for values in expected]) * np.float32([2] + [1] * 23)
        assert_same(np.array([notes[0, index][row] for index in written]), peaks, 1e-4)


def test_a_hook_that_says_nothing_sees_each_place(rolled):
    class Shifting(Hook):
        def visit(self, place, value, extras):
            return value + place[1], None

    b = Builder()
    x = b.input((1, 2))
    for _ in range(8):
        x = b.op("ABS", [x])
    (found,), _ = run(b.model(x), [np.zeros((1, 2), np.float32)], Shifting())
    assert found.tolist() == [[[36, 36]]] and not rolled


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_fault_names_its_own_operator(rolled, size):
    b = Builder()
    x = b.input((3,), np.int32)
    for n in range(6):
        table = np.arange(1, size + 1, dtype=np.int32) + (n == 2)
        x = b.op("GATHER", [table, x], "GatherOptions", out=b.tensor((3,), np.int32))
    model = b.model(x)
    assert run(model, [np.int32([0, 1, 2])])[0][0].tolist() == [[7, 8, 9]]
    with pytest.raises(jaxrt.DataError, match=r"record 1: operator 4 \(GATHER"):
        run(model, [np.int32([0, 1, 2]), np.int32([0, size - 5, 2])])
    assert rolled == [(1, 6)]


def other_option(b, x, n):
    return b.op("LEAKY_RELU", [x], "LeakyReluOptions", alpha=0.5 + n / 4)


def other_axes(b, x, n):
    return b.op("REVERSE_V2", [x, np.int32([n == 3])])


def growing(b, x, n):
    return b.op("CONCATENATION", [x, x], "ConcatenationOptions", axis=0)


def other_source(b, x, n):
    return b.op("ADD", [x, x // 2], "AddOptions")


def other_scale(b, x, n):
    table = {"dtype": np.int8, "quantization": Quantization((0.02 * (n + 1),), (0,))}
    return b.op("DEQUANTIZE", [b.op("QUANTIZE", [x], out=b.tensor(**table))], out=b.tensor())


@pytest.mark.parametrize("block", [other_option, other_axes, growing, other_source, other_scale])
def test_blocks_that_only_look_alike(rolled, block):
    b, record = Builder(), normal(0, 2, 3)
    x = b.input((2, 3))
    for n in range(6):
        x = block(b, x, n)
    assert_same(run(b.model(x), [record])[0][0][0], litert(b.graph(x), record)[0])
    assert not rolled
