"""Operands that do not fit, sizes past the limits, indices out of range and loops that never end."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from builder import Builder, litert
from runtime.flows import LOOP, looping

import jaxrt
from jaxrt import limits
from jaxrt.graph import Quantization
from jaxrt.pipelines.record_minmax import record_executions
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.model import executable_of

HUGE, IMAGE = 2**31 - 1, np.ones((1, 4, 4, 2), np.float32)
STRIDES = {"stride_h": 1, "stride_w": 1}


def ones(*shape):
    return np.ones(shape, np.float32)


def single(kind, inputs, table=None, outputs=1, **options):
    b = Builder()
    results = [b.tensor(name="y" * (n + 1)) for n in range(outputs)]
    return b.model(*b.op(kind, inputs, table, out=results, **options))


@pytest.mark.parametrize(
    ("kind", "inputs", "table", "options", "message"),
    [
        ("ADD", [ones(2)], None, {}, "1 inputs, expected 2"),
        ("RELU", [ones(2)] * 2, None, {}, "2 inputs, expected 1"),
        ("CONCATENATION", [], None, {}, "0 inputs, expected at least 1"),
        ("MUL", [ones(2), None], None, {}, "input 1 is omitted"),
        ("ADD", [ones(2), np.int32([1, 2])], None, {}, r"'t1' float32\[2\], 't2' int32\[2\] must be of one"),
        ("ADD_N", [ones(2, 2), ones(2)], None, {}, "one shape"),
        ("SELECT", [np.ones((2, 2), bool), ones(2, 2), ones(2)], None, {}, "does not broadcast"),
        ("SELECT", [np.ones((1, 2), bool), ones(2, 2), ones(2, 2)], None, {}, "does not broadcast"),
        ("FULLY_CONNECTED", [ones(1, 2), ones(3, 2), ones(1)], None, {}, r"bias has shape \[1\]"),
        ("RNN", [ones(1, 2), ones(3, 2), ones(1, 3), ones(3), ones(1, 3)], None, {}, "recurrent weights"),
        ("SPLIT", [np.int32(0), ones(0)], "SplitOptions", {"num_splits": HUGE}, "lists 1 outputs"),
        ("VAR_HANDLE", [], "VarHandleOptions", {"outputs": 2}, "lists 2 outputs, but computes 1"),
    ],
)
def test_operands_of_the_wrong_count_shape_or_type(kind, inputs, table, options, message):
    with pytest.raises(jaxrt.ModelError, match=rf"operator 0 \({kind}, output 'y'\).*{message}"):
        single(kind, inputs, table, **options)()


@pytest.mark.parametrize(
    ("kind", "inputs", "table", "options"),
    [
        ("FILL", [np.int32([HUGE, 99]), np.float32(1)], None, {}),
        ("FILL", [np.int32([0, HUGE, HUGE, HUGE]), np.float32(1)], None, {}),
        ("FILL", [np.ones(99, np.int32), np.float32(1)], None, {}),
        ("TILE", [ones(2, 2), np.int32([HUGE, 99])], None, {}),
        ("BROADCAST_TO", [ones(1), np.int32([HUGE, 99])], None, {}),
        ("RANGE", [np.float32(0), np.float32(1e12), np.float32(1)], None, {}),
        ("PAD", [ones(2, 2), np.int32([[HUGE, 0], [0, 99]])], None, {}),
        ("ONE_HOT", [np.zeros(99, np.int32), np.int32(HUGE), np.float32(1), np.float32(0)], None, {}),
        ("RESIZE_BILINEAR", [IMAGE, np.int32([HUGE, 99])], None, {}),
        ("RESIZE_NEAREST_NEIGHBOR", [IMAGE, np.int32([99, HUGE])], None, {}),
        ("MAX_POOL_2D", [IMAGE], "Pool2DOptions", {"filter_height": HUGE, "filter_width": 99, **STRIDES}),
        ("CONV_2D", [IMAGE, ones(2, 3, 3, 2)], "Conv2DOptions", {"dilation_h_factor": HUGE, **STRIDES}),
    ],
)
def test_a_computed_size_past_the_limit_is_refused(kind, inputs, table, options):
    with pytest.raises(jaxrt.UnsupportedError, match=rf"operator 0 \({kind}.*limit"):
        single(kind, inputs, table, **options)()


def test_so_is_one_that_would_be_computed_on_the_host():
    b = Builder()
    shape = b.op("TILE", [np.ones((1, 1), np.int32), np.int32([HUGE, 99])], out=b.tensor((), np.int32))
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(TILE.*limit"):
        b.model(b.op("RESHAPE", [b.input((1,)), shape]))(ones(1))


def test_a_window_far_wider_than_the_image_sees_all_of_it():
    x, b = np.random.default_rng(0).normal(size=(1, 5, 4, 2)).astype(np.float32), Builder()
    image, window = (
        b.input(x.shape),
        {"filter_height": 20_001, "filter_width": 14, "stride_h": 2, "stride_w": 1},
    )
    model = b.model(
        *(b.op(f"{kind}_POOL_2D", [image], "Pool2DOptions", **window) for kind in ("MAX", "AVERAGE"))
    )
    for found, expected in zip(model(x), litert(model.graph, x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("result", [np.int8, np.float32], ids=["integer", "hybrid"])
def test_an_index_outside_a_quantized_table_is_refused(kind, result):
    b, grid = Builder(), Quantization((0.5,), (0,))
    table, ids = b.constant(np.ones((3, 2), np.int8), quantization=grid), b.input((1,), np.int32)
    operands = [ids, table] if kind == "EMBEDDING_LOOKUP" else [table, ids]
    y = b.op(kind, operands, out=b.tensor((1, 2), result, quantization=grid))
    model = b.model(y)
    for wrong in (3, -1):
        with pytest.raises(jaxrt.DataError, match=rf"operator 0 \({kind}.*outside the range 0 to 2"):
            model(np.int32([wrong]))


@pytest.mark.filterwarnings("error")
def test_scales_whose_ratio_overflows_run_via_float():
    b = Builder()
    x = b.input((3,), np.uint8, quantization=Quantization((1e30,), (5,)))
    y = b.tensor((3,), np.uint8, quantization=Quantization((1e-30,), (9,)))
    model = b.model(b.op("CONCATENATION", [x], "ConcatenationOptions", out=y))
    assert model(np.uint8([4, 5, 6]))[0].tolist() == [0, 9, 255]


ENDLESS = [(np.float32([1, 4]),), (np.float32([0, 0]),)]


@pytest.mark.slow
def test_an_endless_loop_on_the_host_stops_sooner():
    model = looping()
    with pytest.raises(jaxrt.DataError, match=r"record 1: .* 10,000 iterations on the host"):
        record_executions(model, open_records(ENDLESS, model), print)


def test_an_endless_loop_stops_at_the_default_limit():
    with pytest.raises(jaxrt.DataError, match=r"record 1: operator 0 \(WHILE.*not ended.*loop_iterations"):
        jaxrt.calibrate(looping(), ENDLESS)


def test_the_loop_limit_is_exact_and_can_be_raised_on_the_same_model():
    model, twice = looping(), ENDLESS[0][0]
    with limits.overridden({"loop_iterations": 1}):
        with pytest.raises(jaxrt.DataError, match="not ended after 1 iterations"):
            model(twice)
        (spoiled,) = jax.vmap(model)(np.float32([twice, [5, 5]]))
        np.testing.assert_array_equal(spoiled, [[np.nan, np.nan], [10, 10]])
    with limits.overridden({"loop_iterations": 2}):
        assert model(twice)[0].tolist() == [4, 16]
        with pytest.raises(jaxrt.DataError, match=r"record 1: operator 0 \(WHILE.*after 2 iterations"):
            record_executions(model, open_records(ENDLESS, model), print)


def test_endless_loops_that_nest_stop_together():
    inner, *others = looping().graph.subgraphs
    b = Builder()
    y = b.op("WHILE", [b.input((2,))], "WhileOptions", **LOOP | {"body_subgraph_index": 3})
    with pytest.raises(jaxrt.DataError, match=r"operator 0 of subgraph 3 \(WHILE"):
        b.model(y, others=[*others, inner])(*ENDLESS[1])


def test_threads_that_come_first_together_share_one_program():
    model, barrier = looping(), threading.Barrier(4)

    def first_use(x):
        barrier.wait()
        return executable_of(model).optimized, model(np.float32([x, 0]))[0][0].item()

    with ThreadPoolExecutor(4) as pool:
        evaluators, results = zip(*pool.map(first_use, [1, 3, 5, 7]), strict=True)
    assert len(set(evaluators)) == 1
    assert results == (32, 24, 20, 28)
