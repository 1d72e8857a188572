"""Reductions, rankings, running sums and segments."""

import jax
import numpy as np
import pytest
from agreement import assert_agrees, assert_same
from builder import Builder
from flatbuffers import flexbuffers
from random_cases import NUMBERS, Case, check, family, int32, run

import jaxrt
from jaxrt.graph import TensorType


def reduction(draw, kind, types, bound=8):
    x = draw.fed(draw.shape(), types, -bound, bound)
    axes = int32([draw.axis(len(x.shape)) for _ in range(draw.integer(1, 3))])
    return Case(kind, [x, axes], "ReducerOptions", {"keep_dims": draw.flag()})


def search(draw, kind, table):
    x, out = draw.fed(draw.shape(), "float32 int8 uint8 int32 bool", -2, 2), draw.dtype("int32 int64")
    return Case(
        kind, [x, draw.indices([draw.axis(len(x.shape))])], table, {"output_type": TensorType.of(out)}, [out]
    )


def running_sum(draw, **options):
    x = draw.fed(draw.shape(), NUMBERS)
    return Case("CUMSUM", [x, int32(draw.axis(len(x.shape)))], "CumsumOptions", options)


@family
def test_reductions(draw):
    ranked = draw.fed(draw.shape(), "float32 int8 uint8 int16 int32 int64", -2, 2)
    check(
        draw,
        [
            reduction(draw, "SUM", NUMBERS),
            reduction(draw, "MEAN", "float32"),
            reduction(draw, "MEAN", "int32 int64"),
            reduction(draw, "REDUCE_PROD", NUMBERS, bound=2),
            reduction(draw, "REDUCE_MAX", NUMBERS),
            reduction(draw, "REDUCE_MIN", NUMBERS),
            reduction(draw, "REDUCE_ANY", "bool"),
            reduction(draw, "REDUCE_ALL", "bool"),
            Case(
                "CUSTOM:All",
                [draw.fed([3, 2], "bool"), int32(-1)],
                options={"custom_options": bytes(flexbuffers.Dumps({"keep_dims": True}))},
                definition=lambda x, _: x.all(-1, keepdims=True),
            ),
            search(draw, "ARG_MAX", "ArgMaxOptions"),
            search(draw, "ARG_MIN", "ArgMinOptions"),
            Case("TOPK_V2", [ranked, int32(draw.integer(1, ranked.shape[-1]))], out=[ranked.dtype, np.int32]),
            running_sum(draw, exclusive=True, reverse=draw.wide),
            running_sum(draw, exclusive=False, reverse=draw.wide),
        ],
        tolerance=5e-5,
    )


@family
def test_segments(draw):
    x, count = draw.fed(draw.shape(), "float32 int32", -2, 2), draw.integer(1, 4)
    ids = draw.fed(x.shape[: draw.integer(1, len(x.shape))], "int32", -1, count - 1)
    sorted_ids = int32(np.cumsum([0, *(draw.flag() for _ in range(x.shape[0] - 1))]))
    check(
        draw,
        [
            Case("SEGMENT_SUM", [x, sorted_ids]),
            *(
                Case(f"UNSORTED_SEGMENT_{how}", [x, ids, int32(count)])
                for how in ("SUM", "PROD", "MAX", "MIN")
            ),
        ],
    )


@pytest.mark.parametrize("length", [100, 20_000])
def test_extremes_pass_over_nan_wherever_it_is(length):
    builder = Builder()
    x = builder.input([4, length])
    outputs = [
        builder.op(kind, [x, int32(axes)], "ReducerOptions")
        for kind in ("REDUCE_MAX", "REDUCE_MIN")
        for axes in ([1], [0, 1])
    ]
    outputs += [
        builder.op(k, [x, int32(1)], out=builder.tensor((), np.int32)) for k in ("ARG_MAX", "ARG_MIN")
    ]
    values = np.random.default_rng(0).normal(size=(4, length)).astype(np.float32)
    values[[0, 1, 2], [0, length // 2, -1]] = np.nan
    expected = [function(values, axis) for function in (np.nanmax, np.nanmin) for axis in (1, None)]
    expected += [int32(function(values, 1)) for function in (np.nanargmax, np.nanargmin)]
    for found, wanted in zip(builder.model(*outputs)(values), expected, strict=True):
        assert_same(found, wanted, tolerance=0)


def test_top_k_ranks_nan_last_and_zeros_by_position():
    builder = Builder()
    outputs = [builder.tensor(), builder.tensor((), np.int32)]
    builder.op("TOPK_V2", [builder.input([6]), int32(6)], out=outputs)
    assert_agrees(builder.graph(*outputs), [(np.float32([1, np.nan, 3, -0.0, 0, -0.0]),)], batched=False)


def test_an_integer_mean_survives_a_sum_past_32_bits():
    x = int32([[2**31 - 1, 2**31 - 1, 5], [-(2**31), -(2**31), -6]])
    assert run("MEAN", x, int32([1]))[0].tolist() == [(2**32 + 3) // 3, -((2**32 + 6) // 3)]


def test_no_axes_reduce_nothing():
    assert run("SUM", np.float32([1, 2]), int32([]))[0].tolist() == [1, 2]


def test_a_segment_product_has_the_other_factors_as_gradient():
    builder = Builder()
    model = builder.model(
        builder.op("UNSORTED_SEGMENT_PROD", [builder.input([4]), int32([0, 1, 0, 0]), int32(2)])
    )
    assert jax.grad(lambda x: model(x)[0].sum())(np.float32([2, 9, 0, 5])).tolist() == [0, 1, 10, 0]


@pytest.mark.parametrize(
    ("kind", "others", "message"),
    [
        ("SUM", [[1]], "axis 1 is out of bounds"),
        ("TOPK_V2", [4], "k argument"),
        ("SEGMENT_SUM", [[1, 0, 1]], "not sorted"),
        ("UNSORTED_SEGMENT_SUM", [[0, 2, 1], 2], "not below the number of segments, 2"),
    ],
)
def test_operands_that_do_not_fit_are_refused(kind, others, message):
    with pytest.raises(jaxrt.JaxrtError, match=f"operator 0 .{kind}.*{message}"):
        run(kind, np.float32([1, 2, 3]), *map(int32, others))
