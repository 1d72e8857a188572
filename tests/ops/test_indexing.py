"""Slices, gathers, scatters and searches."""

import jax
import numpy as np
import pytest
from builder import Builder
from random_cases import ANY_TYPE, NUMBERS, Case, Fed, check, family, int32, run

import jaxrt
from jaxrt.graph import TensorType


def box(draw, traced):
    x, dtype = draw.fed(draw.shape(), ANY_TYPE), draw.dtype("int32 int64")
    size = np.array([draw.integer(1, n) for n in x.shape], dtype)
    begin = draw.fed(size.shape, dtype, 0, x.shape - size)
    if traced:
        return Case("SLICE", [x, begin, size])
    size[draw.rng.random(size.shape) < 0.3] = -1
    return Case("SLICE", [x, begin.records[0], size])


def strided(draw):
    x = draw.fed(draw.shape(), ANY_TYPE)
    sizes, entries = list(x.shape), []
    if draw.flag():
        start = draw.integer(0, len(sizes) - 1)
        sizes[start : draw.integer(start + 1, len(sizes))] = ["ellipsis"]
    if draw.flag():
        sizes.insert(draw.integer(0, len(sizes)), "new_axis")
    for size in sizes:
        if isinstance(size, str):
            entries.append((0, 0, 1, [size]))
        elif draw.integer(0, 3) == 0:
            entries.append(((index := draw.axis(size)), index + 1, 1, ["shrink_axis"]))
        else:
            step = draw.choice([-2, -1, 1, 1, 2, 3])
            first = draw.integer(0, size - 1)  # never empty, since LiteRT hands back no empty output
            ends = first, draw.integer(first + 1, size + 1) if step > 0 else draw.integer(-2, first - 1)
            begin, end = (n - size if n < 0 or (n < size and draw.flag()) else n for n in ends)
            entries.append((begin, end, step, [mask for mask in ("begin", "end") if draw.integer(0, 2) == 0]))
    *vectors, marks = zip(*entries, strict=True)
    masks = {f"{m}_mask": sum(1 << n for n, on in enumerate(marks) if m in on) for ms in marks for m in ms}
    return Case("STRIDED_SLICE", [x, *map(int32, vectors)], "StridedSliceOptions", masks)


@family
def test_slices(draw):
    x = draw.fed(draw.shape(2), "float32 int8 int32 int64 bool")
    row = draw.fed([1], "int32", -x.shape[0], x.shape[0] - 1)
    update = draw.fed([draw.integer(1, n) for n in x.shape], x.dtype)
    starts = [draw.integer(0, n - 1) for n in x.shape]
    lengths = [draw.integer(1, n - start) for n, start in zip(x.shape, starts, strict=True)]
    ones = int32([1] * len(starts))
    check(
        draw,
        [
            box(draw, traced=False),
            box(draw, traced=True),
            *(strided(draw) for _ in range(6)),
            Case(
                "STRIDED_SLICE",
                [x, int32(starts), int32(lengths), ones],
                "StridedSliceOptions",
                {"offset": True},
            ),
            Case(
                "STRIDED_SLICE",
                [x, row, Fed(row.records + 1), int32([1])],
                "StridedSliceOptions",
                {"shrink_axis_mask": 1},
            ),
            Case("DYNAMIC_UPDATE_SLICE", [x, update, draw.fed([len(x.shape)], "int32 int64", -1, 4)]),
        ],
    )


def gather(draw):
    x = draw.fed(draw.shape(), ANY_TYPE)
    axis = draw.axis(len(x.shape))
    shared, own = draw.integer(0, axis % len(x.shape)), draw.shape(0, 2)
    indices = draw.fed([*x.shape[:shared], *own], "int16 int32 int64", 0, x.shape[axis] - 1)
    batch_dims = -len(own) if own and draw.flag() else shared
    return Case("GATHER", [x, indices], "GatherOptions", {"axis": axis, "batch_dims": batch_dims})


@family
def test_gathers_and_scatters(draw):
    x, table = draw.fed(draw.shape(), NUMBERS), draw.fed(draw.shape(2))
    depth, outer, last = draw.integer(1, len(x.shape)), draw.shape(1, 2), np.subtract(x.shape, 1)
    updates = draw.fed([*outer, *x.shape[depth:]], "float32 int8 int32 int64 bool")
    points = draw.fed([3, len(x.shape)], "int32 int64", 0, last)
    values = [draw.fed(draw.choice([[3], []]), x.dtype), draw.fed([], x.dtype)]
    hot = [draw.fed(outer, "int32 int64", -1, 4), int32(4), *(draw.fed([], x.dtype) for _ in range(2))]
    edges = tuple(sorted(float(draw.integer(-8, 8)) for _ in range(draw.integer(1, 5))))
    check(
        draw,
        [
            gather(draw),
            gather(draw),
            Case(
                "EMBEDDING_LOOKUP", [draw.fed([3], "int32", 0, table.shape[0] - 1), table], out=[np.float32]
            ),
            Case("GATHER_ND", [x, draw.fed([*outer, depth], "int16 int32 int64", 0, last[:depth])]),
            Case(
                "SCATTER_ND",
                [draw.fed([*outer, depth], "int32", 0, last[:depth]), updates, int32(x.shape)],
                out=[updates.dtype],
            ),
            Case(
                "SPARSE_TO_DENSE",
                [points, np.array(x.shape, points.dtype), *values],
                "SparseToDenseOptions",
                out=[x.dtype],
            ),
            Case("ONE_HOT", hot, "OneHotOptions", {"axis": draw.integer(-1, len(outer))}, [x.dtype]),
            Case("BUCKETIZE", [x], "BucketizeOptions", {"boundaries": edges}, [np.int32]),
        ],
    )


@family
def test_shapes_that_depend_on_values(draw):
    x, out = draw.fed([draw.integer(1, 9)], "int8 uint8 int16 int32 int64", 0, 4), draw.dtype("int32 int64")
    bounds = [draw.fed([1], "int32", *limits) for limits in ((-9, -len(x.records[0])), (1, 9))]
    condition = draw.fed(draw.shape(), "bool int32 int64", 0, 1)
    condition.records.reshape(len(condition.records), -1)[:, -1] = 1
    check(
        draw,
        [
            Case("UNIQUE", [x], "UniqueOptions", {"idx_out_type": TensorType.of(out)}, [x.dtype, out]),
            Case("WHERE", [condition], out=[np.int64]),
            Case("STRIDED_SLICE", [x, *bounds, int32([1])], "StridedSliceOptions"),
            Case("SLICE", [x, draw.fed([1], "int32", 0, x.shape[0] - 1), int32([-1])]),
        ],
        batched=False,
    )


def test_results_may_be_empty():
    assert run("WHERE", np.zeros((2, 3), bool), out=[np.int64])[0].shape == (0, 2)
    assert run("STRIDED_SLICE", np.ones((4, 2), np.float32), *int32([[3], [1], [1]]))[0].shape == (0, 2)
    assert run("GATHER", np.ones((4, 2), np.float32), int32([]))[0].shape == (0, 2)


def test_an_offset_slice_of_fixed_length_runs_from_a_traced_start():
    builder = Builder()
    inputs = [builder.input([6]), builder.input([1], np.int32), int32([3]), int32([2])]
    model = builder.model(builder.op("STRIDED_SLICE", inputs, "StridedSliceOptions", offset=True))
    x = np.arange(6, dtype=np.float32)
    assert jax.vmap(model, (None, 0))(x, int32([[0], [3], [-4]]))[0].tolist() == [[0, 2], [3, 5], [2, 4]]
    with pytest.raises(jaxrt.JaxrtError, match="leaves"):
        model(x, int32([4]))


@pytest.mark.parametrize("index", [-1, 3])
def test_indices_out_of_range_are_refused(index):
    x, one = np.float32([1, 2, 3]), np.float32([1])
    for kind, inputs in {
        "GATHER": [x, int32([0, index])],
        "GATHER_ND": [x, int32([[index]])],
        "EMBEDDING_LOOKUP": [int32([index]), x[:, None]],
        "SCATTER_ND": [int32([[index]]), one, int32([3])],
        "SPARSE_TO_DENSE": [int32([index]), int32([3]), one, one],
    }.items():
        with pytest.raises(jaxrt.JaxrtError, match=f"operator 0 .{kind}.*outside the range 0 to 2"):
            run(kind, *inputs, out=[np.float32])


def test_a_traced_start_is_not_clamped():
    builder = Builder()
    x, start = builder.input([4]), builder.input([1], np.int32)
    part = builder.op("SLICE", [x, start, int32([2])])
    one = builder.op(
        "STRIDED_SLICE", [x, start, start, int32([1])], "StridedSliceOptions", shrink_axis_mask=1
    )
    values = np.float32([1, 2, 3, 4])
    with pytest.raises(jaxrt.JaxrtError, match=r"size \[2\] leaves the shape \[4\]"):
        builder.model(part)(values, int32([3]))
    builder.operators.pop(0)
    with pytest.raises(jaxrt.JaxrtError, match="leaves an axis of size 4"):
        builder.model(one)(values, int32([-5]))


def test_under_a_callers_jit_an_index_out_of_range_gathers_nan():
    builder = Builder()
    model = builder.model(builder.op("GATHER", [np.float32([1, 2, 3]), builder.input([3], np.int32)]))
    np.testing.assert_array_equal(jax.jit(model)(int32([-1, 1, 3]))[0], [np.nan] * 3)
