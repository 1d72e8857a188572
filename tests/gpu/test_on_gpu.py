"""A GPU gives the CPU's results, and NumPy's."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from networks import NETWORKS, loaded, random_records
from on_device import assert_close, bounds, outputs_of, ranges_of
from sketch import Sketch

import jaxrt
from jaxrt.backends.devices import find_devices
from jaxrt.graph import Quantization
from jaxrt.runtime.runner import RunOptions

CPU = RunOptions("cpu")
UNIT = Quantization((1.0,), (0,))
ONE_WINDOW = {"padding": "VALID", "stride_h": 1, "stride_w": 1}


def extremes(*tensors):
    """[records, tensors, 2] of the finite values; each tensor is stacked over the records."""
    rows = [np.where(np.isfinite(t), t, np.nan).reshape(len(t), -1) for t in tensors]
    return np.float32([[np.nanmin(r, axis=1), np.nanmax(r, axis=1)] for r in rows]).transpose(2, 0, 1)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_has_the_outputs_and_ranges_that_it_has_on_the_cpu(name, device):
    graph = NETWORKS[name](small=device.device == "cpu")
    model, records = loaded(graph), random_records(graph, 6)
    in_fours = replace(device, batch_size=4)  # so that one batch is short

    (expected,) = outputs_of(model, records, CPU)
    assert np.ptp(expected, axis=0).max() > 1e-2  # the output does depend on the record
    assert_close(*outputs_of(model, records, in_fours), expected)

    found, expected = ranges_of(model, records, in_fours), ranges_of(model, records, CPU)
    assert found.columns == expected.columns
    np.testing.assert_array_equal(found.left_out, expected.left_out)
    for i, column in enumerate(expected.columns):
        assert_close(bounds(found)[:, i], bounds(expected)[:, i], column.name)


def test_the_public_functions_run_there(device):
    s = Sketch()
    weights, x = s.random(4, 8), s.random(3, 8)
    model = loaded(s.graph(s.op("FULLY_CONNECTED", [s.input((1, 8)), weights], (1, 4))))
    with jax.default_device(find_devices(device.device)[0]):
        (y,) = model(x[:1])
        slopes = jax.grad(lambda record: model(record)[0].sum())(x[:1])
    assert {each.platform for each in y.devices()} == {device.device}
    assert_close(np.asarray(y), x[:1] @ weights.T, tolerance=1e-6)
    assert_close(np.asarray(slopes), weights.sum(0, keepdims=True), tolerance=1e-6)
    ranges = jaxrt.calibrate(model, x, device=device.device)
    assert_close(bounds(ranges), extremes(x, x @ weights.T), tolerance=1e-6)


def test_float_products_keep_all_their_bits(device):
    """TF32 keeps ten bits of each factor, which would be off by about 3e-4 here."""
    s = Sketch()
    weights, records = s.random(64, 3, 3, 64), s.random(32, 3, 3, 64, spread=1)
    x, rows = s.input((1, 3, 3, 64)), weights.reshape(64, -1)
    flat = s.reshape(x, (1, 576))
    products = [
        s.op("CONV_2D", [x, weights, np.zeros(64, np.float32)], (1, 1, 1, 64), "Conv2DOptions", **ONE_WINDOW),
        s.op("FULLY_CONNECTED", [flat, rows], (1, 64)),
        s.matmul(flat, s.constant(rows.T)),
    ]
    expected = np.float32(np.float64(records).reshape(32, -1) @ np.float64(rows).T)
    for found in outputs_of(loaded(s.graph(*products)), records, device):
        assert_close(found.reshape(32, 64), expected, tolerance=2e-5)


@pytest.mark.parametrize(
    ("dtype", "channels", "past"), [(np.int8, 64, 2**22), (np.int8, 512, 2**25), (np.int16, 512, 2**33)]
)
def test_integer_sums_are_exact(dtype, channels, past, device):
    """The bias takes away all but the last bits of each sum, which scales of 1 let through."""
    rng, top, shape = np.random.default_rng(0), np.iinfo(dtype).max, (3, 3, channels)
    weights = rng.integers(100, 128, (16, 9 * channels))
    centre = rng.integers(top - top // 8, top, 9 * channels)
    records = np.tile(centre, (8, 1))
    for record in records:
        record[rng.choice(record.size, 2, replace=False)] += (1, -1)
    sums, offsets = records @ weights.T, -(weights @ centre)
    assert sums.min() > past

    s = Sketch()
    x, out = s.input((1, *shape), dtype, UNIT), {"dtype": dtype, "table": UNIT}
    bias = s.constant(offsets.astype(np.int32 if dtype is np.int8 else np.int64), UNIT)
    filters, rows = (s.constant(np.int8(w), UNIT) for w in (weights.reshape(16, *shape), weights))
    graph = s.graph(
        s.op("CONV_2D", [x, filters, bias], (1, 1, 1, 16), "Conv2DOptions", **out, **ONE_WINDOW),
        s.op("FULLY_CONNECTED", [x, rows, bias], (1, 16), "FullyConnectedOptions", **out),
    )
    for found in outputs_of(loaded(graph), records.astype(dtype).reshape(8, *shape), device):
        assert_close(found.reshape(8, 16), (sums + offsets).astype(dtype))


@pytest.mark.parametrize("size", [100, 300_000])
def test_nan_and_infinity_are_left_out_of_ranges_and_pass_a_maximum_as_on_the_cpu(size, device):
    s = Sketch()
    relu = s.op("RELU", [s.input((1, size))], (1, size))
    negated = s.op("NEG", [relu], (1, size))
    x = s.random(6, size, spread=1)
    x[[1, 2, 3, 4], [0, size // 2, -1, 7]] = np.nan, np.nan, np.nan, np.inf
    model = loaded(s.graph(negated))
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN"):
        ranges = ranges_of(model, x, replace(device, batch_size=4))
    np.testing.assert_array_equal(bounds(ranges), extremes(x, np.maximum(x, 0), -np.maximum(x, 0)))
    assert ranges.left_out.tolist() == [[3, 1, 0]] * 3

    s = Sketch()
    highest = s.op("REDUCE_MAX", [s.input((1, size)), np.int32([1])], (1,), "ReducerOptions")
    (found,) = outputs_of(loaded(s.graph(highest)), x, replace(device, batch_size=4))
    (on_cpu,) = outputs_of(loaded(s.graph(highest)), x, CPU)
    np.testing.assert_array_equal(found, on_cpu)
    np.testing.assert_array_equal(found[[0, 4, 5], 0], x[[0, 4, 5]].max(axis=1))


def one_operator(kind):
    s = Sketch()
    return s.subgraph(s.op(kind, [s.input((1, 2))], (1, 2)))


def sum_is_below(s, x, limit):
    total = s.op("SUM", [x, np.int32([0, 1])], (), "ReducerOptions")
    return s.op("LESS", [total, np.float32(limit)], (), dtype=bool)


def test_records_of_a_batch_take_their_own_branches(device):
    s = Sketch()
    x, branches = s.input((1, 2)), {"then_subgraph_index": 1, "else_subgraph_index": 2}
    y = s.op("IF", [sum_is_below(s, x, 0), x], (1, 2), "IfOptions", **branches)
    model = loaded(s.graph(y, callees=(one_operator("NEG"), one_operator("SQRT"))))
    records = np.float32([[1, 4], [-9, 3], [16, 9]])
    assert_close(*outputs_of(model, records, device), np.float32([[[1, 2]], [[9, -3]], [[4, 3]]]))
    ranges = ranges_of(model, records, device)
    assert_close(np.array(ranges.series(op=0, subgraph=1)), np.float32([[-3], [9]]))
    assert_close(np.array(ranges.series(op=0, subgraph=2)), np.float32([[1, 3], [2, 4]]))
    assert not ranges.left_out.any()  # the root of -9 is on a branch not taken


def test_records_of_a_batch_loop_as_long_as_each_needs(device):
    test, body, s = Sketch(), Sketch(), Sketch()
    callees = (
        test.subgraph(sum_is_below(test, test.input((1, 2)), 50)),
        body.subgraph(body.binary("MUL", body.input((1, 2)), np.float32(3))),
    )
    y = s.op("WHILE", [s.input((1, 2))], (1, 2), "WhileOptions", cond_subgraph_index=1, body_subgraph_index=2)
    model, records = loaded(s.graph(y, callees=callees)), np.float32([[1, 2], [60, 1], [10, 20]])
    assert outputs_of(model, records, device)[0][:, 0].tolist() == [[27, 54], [60, 1], [30, 60]]
    lows, highs = ranges_of(model, records, device).series(op=0, subgraph=2)
    assert (lows.tolist(), highs.tolist()) == ([3, 30], [54, 60])


def test_an_index_out_of_range_names_its_record(device):
    s = Sketch()
    model = loaded(s.graph(s.op("GATHER", [s.random(100, 4), s.input((1,), np.int32)], (1, 4))))
    with pytest.raises(jaxrt.DataError, match="record 2"):
        ranges_of(model, np.int32([0, 99, 100, 5]), device)
