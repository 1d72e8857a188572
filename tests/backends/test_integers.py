"""The CPU's integer kernels give the bits of the functions in ops/, which other tests hold to LiteRT."""

import re
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from agreement import assert_same
from quantized_cases import Cases, table

from jaxrt.backends.cpu import integers
from jaxrt.graph import TensorType
from jaxrt.graph.batch import Batch
from jaxrt.runtime.evaluation import evaluate
from jaxrt.runtime.evaluator import numerics
from jaxrt.runtime.frame import Hook
from jaxrt.runtime.model import executable_of
from jaxrt.runtime.passes.speed import optimize
from jaxrt.runtime.runner import RunOptions, output_runner


def add_layer(c, kind, image, filters, stride=1, type=None, **options):
    """uint8 weights have a zero point for each channel, as ONE gives them."""
    x, axis = c.x(image), 3 if kind == "DEPTHWISE_CONV_2D" else 0
    count, levels = filters[axis], 16 if type else 256**c.dtype.itemsize
    stored = c.integers(filters) >> (4 if type else 0)
    zero_points = c.rng.integers(0.4 * levels, 0.6 * levels, count) * (c.dtype == np.uint8)
    weights = c.constant(
        stored, type, quantization=table(c.rng.uniform(1, 2, count) / levels, zero_points, axis)
    )
    bias = c.rng.integers(-3000, 3000, count).astype(np.int64 if c.dtype == np.int16 else np.int32)
    if kind != "FULLY_CONNECTED":
        options = {"padding": "SAME", "stride_h": stride, "stride_w": 1} | options
    name = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D"}.get(kind, "FullyConnected")
    terms = stored.size / count
    out = c.table(8 * terms**0.5 + terms / 2 * (c.dtype == np.uint8), 128 if c.dtype == np.uint8 else 0)
    out = c.case(kind, [x, weights, bias], out, f"{name}Options", **options)
    c.tensors[out] = replace(c.tensors[out], shape=(*image[:-1], count))  # which the choice of kernel reads


def outputs(c, **settings):
    runner = output_runner(c.model(*c.outputs), RunOptions(batch_size=2, **settings))
    ((_, values),) = runner.stream([Batch(0, 2, tuple(c.records))])
    return values


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [
        (np.uint8, {"_in_bytes": 3, "_depthwise": 1, "_unrolled": 1}),
        (np.int8, {"_in_bytes": 2}),
        (np.int16, {"_direct": 1, "_pointwise": 1, "_projected": 1, "_widened": 1}),
    ],
)
def test_fast_layers_run_and_change_no_bit(dtype, wanted, monkeypatch):
    c = Cases(dtype)
    add_layer(c, "CONV_2D", (1, 7, 6, 32), (33, 3, 3, 32), stride=2)
    if dtype == np.int16:
        add_layer(c, "CONV_2D", (1, 5, 4, 6), (7, 1, 1, 6), stride=2)
        add_layer(c, "CONV_2D", (2, 5, 4, 6), (7, 3, 2, 6), padding="VALID")
        add_layer(c, "FULLY_CONNECTED", (1, 1, 40), (9, 40))
    else:
        add_layer(c, "FULLY_CONNECTED", (2, 9, 300), (40, 300), keep_num_dims=dtype == np.int8)
    if dtype == np.uint8:
        add_layer(c, "FULLY_CONNECTED", (16, 256), (32, 256), type=TensorType.UINT4)
        add_layer(c, "DEPTHWISE_CONV_2D", (2, 19, 17, 8), (1, 3, 2, 8), 2, dilation_w_factor=2)
        add_layer(c, "CONV_2D", (1, 13, 10, 3), (8, 2, 2, 3), stride=2)
    spies = {name: Mock(wraps=getattr(integers, name)) for name in wanted}
    for name, spy in spies.items():
        monkeypatch.setattr(integers, name, spy)
    found = outputs(c)
    assert all(spies[name].call_count >= count for name, count in wanted.items())
    for fast, reference in zip(found, outputs(c, plain=True), strict=True):
        assert len(np.unique(reference)) > 10
        assert_same(fast, reference, tolerance=0)


@pytest.mark.parametrize("rows", [1, 20])
def test_int16_times_narrow_weights_runs_in_bytes_and_is_exact(rows, monkeypatch):
    """With the extremes of both, sums past 2 ** 31, and zero points at and beyond the ends of the range."""
    c, depth, expected = Cases(np.int16), 300, []
    records = c.integers((2, rows, depth))
    records[0, 0], records[1, 0, :150] = -32768, 32767
    types = {"UINT4": (0, 15), "UINT8": (0, 255), "INT4": (-8, 7), "INT8": (-128, 127)}
    for name, (low, high) in types.items():
        stored, zero_points = c.rng.integers(low, high + 1, (32, depth)), c.rng.integers(low, high + 1, 32)
        stored[:2], zero_points[:4] = [[high], [low]], [low, high, high + 3, low - 3]
        zero_points *= name.startswith("U")
        bias, shift = c.rng.integers(-9999, 9999, 32) * (name != "UINT8"), c.size(0, 1) * 5
        totals = (records.astype(np.int64) - shift) @ (stored - zero_points[:, None]).T + bias
        scales = 2.0 ** -np.ceil(np.log2(abs(totals).max((0, 1)) / 32767))
        weights = c.constant(stored, TensorType[name], quantization=table(scales, zero_points))
        operands = [c.x((rows, depth), table(1, shift), records), weights, bias if bias.any() else None]
        c.case("FULLY_CONNECTED", operands, table(1), "FullyConnectedOptions")
        expected.append(np.int16(np.sign(totals) * np.floor(abs(totals) * scales + 0.5)))
    monkeypatch.setattr(integers, "_in_bytes", spy := Mock(wraps=integers._in_bytes))
    for found in outputs(c), outputs(c, plain=True):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, tolerance=0)
    assert spy.call_count == len(types)


def test_bytes_whose_sums_pass_int32_are_added_up_in_64_bits(monkeypatch):
    """The bias cancels all but the last few units of each sum, and the multiplier is 1."""
    c, depth, unit = Cases(np.uint8), 40_000, table(1)
    values, stored = c.rng.integers(240, 256, (1, depth)), c.rng.integers(240, 256, (32, depth))
    sums = stored @ values[0]
    assert sums.min() > 2**31
    weights = c.constant(np.uint8(stored), quantization=unit)
    operands = [c.x((1, depth), unit, [values] * 2), weights, np.arange(32) - sums]
    c.case("FULLY_CONNECTED", operands, unit, "FullyConnectedOptions")
    monkeypatch.setattr(integers, "_in_bytes", spy := Mock(wraps=integers._in_bytes))
    assert outputs(c)[0].tolist() == [[list(range(32))]] * 2 and spy.called


def test_layers_that_differ_only_in_their_scales_give_equal_kernels_that_repeat_no_work():
    """XLA compiles equal kernels once. Each sum has two readers, into which it would copy the whole chain."""
    c = Cases(np.uint8)
    x = c.x((4, 64))
    for _ in range(6):
        x = c.case(
            "ADD", [x, c.case("MUL", [x, x], c.table(60, 1 + c.size(0, 99)))], c.table(60, 1 + c.size(0, 99))
        )
    executable = executable_of(c.model(x))
    program = optimize(executable.program, "cpu", inference=True)
    with numerics(program):
        lowered = jax.jit(partial(evaluate, program, Hook())).lower(executable.arguments({}), c.first(), {})
    text = lowered.compile(program.compile_options).as_text()
    assert len(re.findall(r"s64\[4,64\]\S* multiply\(", text)) == 6 * (1 + 3)
    kernels = re.findall(r"^%fused_computation.*?\n(.*?)^}", text, re.DOTALL | re.MULTILINE)
    assert len({re.sub(r"%[\w.-]+|, metadata=.*", "", kernel) for kernel in kernels}) < 6
