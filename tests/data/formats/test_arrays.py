"""Data from Python, conversions between types, and the stream of batches."""

import itertools
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt import DataError
from jaxrt.data.conversion import for_input
from jaxrt.graph import Quantization, Signature, Tensor, TensorType
from jaxrt.pipelines.records import open_records

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("jaxrt-")]


@pytest.mark.parametrize(
    ("declared", "given", "count", "record"),
    [
        ([1, 4], (5, 4), 5, (1, 4)),
        ([-1, 4], (5, 4), 5, (1, 4)),
        ([-1, 4], (5, 2, 4), 5, (2, 4)),
        ([1, 4], (4,), 1, (1, 4)),
        ([2, 4], (2, 4), 1, (2, 4)),
        ([2, 4], (5, 2, 4), 5, (2, 4)),
        ([1, -1, 3], (5, 7, 3), 5, (1, 7, 3)),
        ([1, 0], (5, 0), 5, (1, 0)),
        ([], (5,), 5, ()),
        ([], (), 1, ()),
    ],
)
def test_what_counts_as_a_record(model_of, read, declared, given, count, record):
    values = np.arange(np.prod(given), dtype="f").reshape(given)
    expected = values.reshape(count, 1, *record).tolist()
    np.save("x.npy", values)
    for data in (values, jnp.asarray(values), [values], iter([values]), "x.npy"):
        assert read(data, model_of(declared)) == expected


def test_an_item_that_is_no_batch_stays_whole(model_of, read):
    assert read([np.ones(3, "f")], model_of([-1])) == [[[1, 1, 1]]]
    item = (np.zeros((1, 1), "f"), np.ones((2, 1), "f"))
    assert read([item], model_of([1, 1], [-1, 1])) == [[[[0]], [[1], [1]]]]


def test_python_numbers_and_models_without_inputs(model_of, read):
    assert read([[1, 2], [[3, 4.5]]], model_of([1, 2])) == [[[[1, 2]]], [[[3, 4.5]]]]
    mixed = model_of(([], np.int64), ([], np.bool_))
    assert read([[2**53 + 1, True], (4, 0)], mixed) == [[2**53 + 1, True], [4, False]]
    assert read((), model_of()) == [[]] and read([()] * 4, model_of()) == [[]] * 4


def test_signatures_name_inputs_and_choose_records(read):
    b, other = Builder(), Builder()
    b.input((1, 1), name="serving_default_x:0")
    signatures = (Signature("main", 0, (("x", 0),), ()), Signature("other", 1, (), ()))
    model = b.model(0, others=[other.subgraph()], signatures=signatures)
    with pytest.warns(jaxrt.JaxrtWarning, match="'other' are left out"):
        assert read([("other", {}), ("main", {"x": [[2.0]]})], model) == [[[[2]]]]
    with pytest.raises(DataError, match="signature 'typo'"):
        read([("typo", {})], model)
    with pytest.warns(jaxrt.JaxrtWarning, match="'weight': left out"):
        assert read({"weight": [1], "label": [1], "x": [[2.0]]}, model) == [[[[2]]]]


@pytest.mark.parametrize(
    ("inputs", "data", "message"),
    [
        ([[1, 4, 4, 3]], np.zeros((2, 3, 4, 4), "f"), r"channels first \(NCHW\).*moveaxis\(x, -3, -1\)"),
        ([[1, 3, 4, 4]], np.zeros((2, 4, 4, 3), "f"), r"channels last \(NHWC\).*moveaxis\(x, -1, -3\)"),
        ([[1, 2, 3]], np.zeros((4, 6), "f"), r"'a' float32\[1, 2, 3\] got shape \[4, 6\]"),
        ([[1, 2]], np.zeros((4, 2), "u1"), "uint8 pixels.*--scale 1/255"),
        ([[1, 2]], np.zeros((4, 2), "c8"), "complex"),
        ([[1, 1]], np.array([[0], [0], [0], [0], [1e39]]), r"record 4: .*1e\+39, which is too large"),
        ([([1], np.int32)], np.array([0, 2**31]), "record 1: .*2147483648, outside its range"),
        ([([1], np.int32)], np.array([0.5]), "0.5, which is not a whole number"),
        ([([1], np.bool_)], np.array([2]), "outside its range"),
        ([([1], np.int8, 0.1, 0)], np.zeros(1, "u1"), "may be pixels or stored values"),
        ([([1], np.int8, 0.1, 0)], np.float32([np.nan]), "NaN"),
        ([[1, 2], [1, 2]], (np.zeros((3, 2)), np.zeros((4, 2))), "3 for 'a'.*4 for 'b'"),
        ([[1, 2], [1, 2]], [np.zeros((3, 2)), np.zeros((3, 2))], "item 0: .*tuple or dict holds"),
        ([[1, 2], [1, 2]], {"a": np.zeros(2), "c": np.zeros(2)}, "keys are 'a', 'c'.*--bind"),
        ([[1, 2]], [(np.zeros((3, 2)), np.zeros((3, 2)))], "other targets"),
        ([[1, 2]], [np.zeros(2), np.zeros(3)], r"item 1: .*got shape \[3\]"),
        ([[1, 2]], [[[1], [2, 3]]], "no array"),
        ([[1, 2]], ["a.npy"], "does not hold numbers"),
        ([[1, 2]], np.zeros((0, 2)), "no records"),
        ([[1, 2]], iter([]), "no records"),
        ([[1, 2]], 7, "of type int"),
    ],
)
def test_refusals_name_the_cause(model_of, read, inputs, data, message):
    with pytest.raises(DataError, match=message):
        read(data, model_of(*inputs))


def test_floats_are_quantized_as_litert_does(model_of, read):
    values = np.float32([-1e6, -0.75, -0.25, 0.25, 0.75, 0.2499, 1e6, *np.linspace(-70, 70, 93)])[None]
    for scale in (0.5, 0.37):
        b = Builder()
        out = b.tensor(values.shape, np.int8, quantization=Quantization((scale,), (3,)))
        (expected,) = litert(b.graph(b.op("QUANTIZE", [b.input(values.shape)], out=out)), values)
        model = model_of(([1, 100], np.int8, scale, 3))
        assert read(values, model) == read(expected, model) == [[expected.tolist()]]


def test_among_several_inputs_only_pixels_are_scaled(model_of, read):
    with pytest.warns(jaxrt.JaxrtWarning, match="'b' float32.1. is not scaled"):
        assert read((np.uint8([10]), np.float32([10])), model_of([1], [1]), scale=0.5) == [[[5], [10]]]


def test_records_pass_from_one_input_to_its_twin():
    def quantized(type, *table, **fields):
        return Tensor("x", (1, 2), type, quantization=Quantization(*table, **fields))

    real, narrow = Tensor("x", (1, 2)), quantized(TensorType.UINT8, (0.5,), (10,))
    stored = np.uint8([[[0, 13]], [[255, 10]]])
    assert for_input(stored, narrow, narrow) is stored
    floats = for_input(stored, narrow, real)
    assert floats.dtype == np.float32 and floats.tolist() == [[[-5, 1.5]], [[122.5, 0]]]
    assert for_input(floats, real, narrow).tolist() == stored.tolist()
    by_channel = quantized(TensorType.INT16, (0.25, 1.0), (0, 0), axis=1)
    assert for_input(stored, narrow, by_channel).tolist() == [[[-20, 2]], [[490, 0]]]
    with pytest.raises(DataError, match="shape"):
        for_input(floats, real, Tensor("x", (1, 3)))


def test_arrays_are_sliced_and_gathered_batches_are_aligned(model_of):
    model, values = model_of([1, 3]), np.zeros((10, 3), "f")
    sliced = list(open_records(values, model).batches(lambda _: 4))
    assert [batch.count for batch in sliced] == [4, 4, 2]
    assert all(np.shares_memory(batch.inputs[0], values) for batch in sliced)
    gathered = list(open_records(iter(values), model).batches(lambda _: 1))
    assert {batch.inputs[0].ctypes.data % 64 for batch in gathered} == {0}


def test_a_change_of_shape_ends_a_batch(model_of):
    data = [np.zeros((1, n), "f") for n in (2, 2, 2, 3, 2)]
    batches = open_records(data, model_of([1, -1])).batches(lambda shapes: shapes[0][1])
    assert [(b.start, b.count, b.shapes[0][1]) for b in batches] == [
        (0, 2, 2),
        (2, 1, 2),
        (3, 1, 3),
        (4, 1, 2),
    ]


def test_a_generator_may_reuse_its_buffer(model_of, read):
    def counting(buffer):
        for buffer[0] in range(5):
            yield buffer

    assert read(counting(np.zeros(1, "f")), model_of([1])) == [[[n]] for n in range(5)]


def test_an_error_comes_after_the_records_before_it(model_of):
    def failing():
        yield from np.zeros((5, 1), "f")
        raise ZeroDivisionError

    counts = []
    with pytest.raises(ZeroDivisionError):
        for batch in open_records(failing(), model_of([1])).batches(lambda _: 2):
            counts.append(batch.count)
    assert counts == [2, 2, 1]


def test_reading_stays_near_the_consumer_and_ends_with_it(model_of, read):
    numbers, before = itertools.count(), readers()
    endless = (np.float32([n]) for n in numbers)
    batches = open_records(endless, model_of([1])).batches(lambda _: 2)
    next(batches)
    batches.close()
    assert readers() == before and next(numbers) <= 8
    numbers = itertools.count()
    assert len(read((np.float32([n]) for n in numbers), model_of([1]), limit=4)) == next(numbers) == 4


def test_an_iterator_is_replayed_from_disk(model_of):
    given = [(np.full((1, n), n, "f"), np.bool_(n % 2)) for n in (1, 1, 0, 3)]
    records = open_records(iter(given), model_of([1, -1], ([], np.bool_)))
    assert records.count is None
    with records.replayable() as again:
        assert again.count == 4
        for expected, first, second in zip(given, again, again, strict=True):
            np.testing.assert_equal(first, expected)
            np.testing.assert_equal(second, expected)
