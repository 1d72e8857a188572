"""Operators that reshape, reorder, join, split and pad."""

import math

import numpy as np
import pytest
from agreement import assert_agrees, assert_same
from builder import Builder, litert
from random_cases import ANY_TYPE, NUMBERS, Case, check, family, int32, run

import jaxrt
from jaxrt.graph import TensorType

BYTES_TOO = "float32 int8 uint8 int32 int64"


@family
def test_shapes(draw):
    x, out = draw.fed(draw.shape(), ANY_TYPE), draw.dtype("int32 int64")
    rank, target = len(x.shape), draw.rng.permutation([*x.shape, 1]).tolist()
    target[draw.axis(len(target))] = -1
    ones = tuple(axis - rank * draw.flag() for axis, size in enumerate(x.shape) if size == 1 and draw.flag())
    small, value = draw.fed(draw.broadcasting_to(x.shape), x.dtype), draw.fed([], "float32 int32 int64 bool")
    start, step = draw.rng.uniform(-9, 9), draw.rng.uniform(1, 3) * draw.choice([-1, 1])
    bounds = np.array([start, start + step * draw.integer(1, 6), step], draw.dtype(NUMBERS))
    check(
        draw,
        [
            Case("SHAPE", [x], "ShapeOptions", {"out_type": TensorType.of(out)}, [out]),
            Case("RANK", [x], out=[np.int32]),
            Case("RESHAPE", [x, int32(target)]),
            Case("RESHAPE", [x], "ReshapeOptions", {"new_shape": tuple(target)}),
            Case("SQUEEZE", [x], "SqueezeOptions", {"squeeze_dims": ones}),
            Case("EXPAND_DIMS", [x, draw.indices(draw.axis(rank + 1))]),
            Case("BROADCAST_TO", [small, draw.indices(x.shape)], options={"version": 2}),
            Case("CUSTOM:BroadcastTo", [small, int32(x.shape)], definition=np.broadcast_to),
            Case(
                "BROADCAST_ARGS", [np.array(s, out) for s in (draw.broadcasting_to(x.shape) or [1], x.shape)]
            ),
            Case("FILL", [draw.indices(x.shape), value], out=[value.dtype]),
            Case("RANGE", [np.asarray(bound) for bound in bounds]),
        ],
    )


@family
def test_joins_and_splits(draw):
    x = draw.fed(draw.shape(), "float32 uint8 int16 int32 int64")
    rank, count = len(x.shape), draw.integer(1, 3)
    axis = draw.axis(rank)

    def resized(size):
        return draw.fed([size if a == axis % rank else n for a, n in enumerate(x.shape)], x.dtype)

    lengths = [draw.integer(1, 3) for _ in range(count)]
    whole, cuts = resized(sum(lengths) + 1), np.cumsum(lengths)
    splits = [whole, draw.indices([*lengths, draw.choice([1, -1])]), int32(axis)]
    parts, unpacked = [x.dtype] * (count + 1), draw.fed(x.shape, "float32 int32 bool")
    check(
        draw,
        [
            Case("CONCATENATION", [resized(n + 1) for n in lengths], "ConcatenationOptions", {"axis": axis}),
            Case(
                "PACK",
                [draw.fed(x.shape, x.dtype) for _ in range(count)],
                "PackOptions",
                {"axis": draw.axis(rank + 1), "values_count": count},
            ),
            Case(
                "UNPACK",
                [unpacked],
                "UnpackOptions",
                {"axis": axis, "num": x.shape[axis]},
                [unpacked.dtype] * x.shape[axis],
            ),
            Case(
                "SPLIT", [int32(axis), resized(2 * count)], "SplitOptions", {"num_splits": count}, parts[1:]
            ),
            Case("SPLIT_V", splits, "SplitVOptions", {"num_splits": count + 1}, parts),
            Case("CUSTOM:SplitV", splits, out=parts, definition=lambda x, *_: np.split(x, cuts, axis)),
        ],
    )


@family
def test_reorderings(draw):
    x, rows = draw.fed(draw.shape(1, 5), ANY_TYPE), draw.fed(draw.shape(2), "float32 uint8 int16 int32 int64")
    rank = len(x.shape)
    batch_dim, seq_dim = draw.rng.permutation(len(rows.shape))[:2].tolist()
    lengths = draw.fed([rows.shape[batch_dim]], "int32 int64", 0, rows.shape[seq_dim])
    first = draw.integer(0, rank - 1)
    matrices = draw.fed(draw.shape(2), BYTES_TOO)
    diagonal = draw.fed([*matrices.shape[:-2], min(matrices.shape[-2:])], matrices.dtype)

    def band(x, lower, upper):
        x = np.triu(x, -lower) if lower >= 0 else x
        return np.tril(x, upper) if upper >= 0 else x

    check(
        draw,
        [
            Case("TRANSPOSE", [x, int32([axis - rank * draw.flag() for axis in draw.rng.permutation(rank)])]),
            Case("TILE", [rows, draw.indices([draw.integer(1, 2) for _ in rows.shape])], definition=np.tile),
            Case("REVERSE_V2", [x, int32(range(first, draw.integer(first + 1, rank)))]),
            Case(
                "REVERSE_SEQUENCE",
                [rows, lengths],
                "ReverseSequenceOptions",
                {"seq_dim": seq_dim, "batch_dim": batch_dim},
            ),
            Case("MATRIX_DIAG", [diagonal]),
            Case("MATRIX_SET_DIAG", [matrices, diagonal]),
            Case(
                "CUSTOM:MatrixBandPart",
                [matrices, *(draw.fed([], "int32 int64", -1, 2) for _ in range(2))],
                definition=band,
            ),
            Case(
                "RFFT2D",
                [draw.fed(draw.shape(2), low=-1, high=1), int32([2 ** draw.integer(1, 3) for _ in range(2)])],
                out=[np.complex64],
            ),
        ],
    )


@family
def test_borders_and_blocks(draw):
    x = draw.fed(draw.shape(), BYTES_TOO)

    def paddings(skipped=0):
        return draw.indices([[draw.integer(0, size - skipped) for _ in range(2)] for size in x.shape])

    side, block = draw.integer(1, 3), [draw.integer(1, 3) for _ in range(draw.integer(1, 2))]
    batch, height, width, channels = draw.shape(4, 4)
    space = [draw.integer(2, 5) for _ in block]
    margins = [[(n := draw.integer(0, 2)), -(size + n) % b] for size, b in zip(space, block, strict=True)]
    crops = [[draw.integer(0, 1), draw.integer(0, b - 1)] for b in block]
    check(
        draw,
        [
            Case("PAD", [x, paddings()]),
            Case("PADV2", [x, paddings(), draw.fed([1], x.dtype)]),
            Case("MIRROR_PAD", [x, paddings(1)], "MirrorPadOptions", {"mode": "REFLECT"}),
            Case("MIRROR_PAD", [x, paddings()], "MirrorPadOptions", {"mode": "SYMMETRIC"}),
            Case(
                "SPACE_TO_DEPTH",
                [draw.fed([batch, height * side, width * side, channels], BYTES_TOO)],
                "SpaceToDepthOptions",
                {"block_size": side},
            ),
            Case(
                "DEPTH_TO_SPACE",
                [draw.fed([batch, height, width, channels * side**2], BYTES_TOO)],
                "DepthToSpaceOptions",
                {"block_size": side},
            ),
            Case(
                "SPACE_TO_BATCH_ND",
                [draw.fed([batch, *space, channels], NUMBERS), int32(block), int32(margins)],
            ),
            Case(
                "BATCH_TO_SPACE_ND",
                [
                    draw.fed([batch * math.prod(block), *space, channels], BYTES_TOO),
                    int32(block),
                    int32(crops),
                ],
            ),
        ],
    )


@pytest.mark.parametrize("border", ["after", "both", "zeros", "sliced", "update"])
def test_padded_channels_beside_a_convolution_survive_fusion(border):
    """A residual block that widens, as in MediaPipe's detectors: jaxlib 0.10 gets its plain form wrong."""
    rng, builder = np.random.default_rng(0), Builder()
    # The fault takes a product with a scalar here, and no RELU, which XLA leaves out of the fusion.
    x = builder.op("MUL", [builder.input([1, 64, 64, 24]), np.float32(2)], "MulOptions")
    if border == "sliced":
        wide = builder.op("PAD", [x, int32([[0, 0]] * 3 + [[4, 4]])])
        padded = builder.op("SLICE", [wide, int32([0, 0, 0, 4]), int32([1, 64, 64, 28])])
    elif border == "update":
        zeros = builder.op("FILL", [int32([1, 64, 64, 28]), np.float32(0)], out=builder.tensor())
        padded = builder.op("DYNAMIC_UPDATE_SLICE", [zeros, x, int32([0] * 4)])
    elif border == "zeros":
        zeros = builder.op("FILL", [int32([1, 64, 64, 4]), np.float32(0)], out=builder.tensor())
        padded = builder.op("CONCATENATION", [x, zeros], "ConcatenationOptions", axis=3)
    else:
        padded = builder.op("PAD", [x, int32([[0, 0]] * 3 + [[0, 4] if border == "after" else [2, 2]])])
    weights = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in ([28, 3, 3, 24], [28])]
    convolved = builder.op("CONV_2D", [x, *weights], "Conv2DOptions", stride_h=1, stride_w=1)
    total = builder.op("ADD", [padded, convolved], "AddOptions")
    mean = builder.op("MEAN", [total, int32([1, 2])], "ReducerOptions")
    image = rng.normal(size=(1, 64, 64, 24)).astype(np.float32)
    assert_same(builder.model(mean)(image)[0], litert(builder.graph(mean), image)[0], tolerance=1e-4)


def test_a_shape_computed_from_another_stays_static_in_a_batch():
    builder = Builder()
    x = builder.input([-1, 2, 3])
    shape = builder.op(
        "SHAPE", [x], "ShapeOptions", out=builder.tensor((), np.int32), out_type=TensorType.INT32
    )
    first = [shape, int32([0]), int32([1]), int32([1])]
    rows = builder.op("STRIDED_SLICE", first, "StridedSliceOptions", shrink_axis_mask=1)
    doubled = builder.op("MUL", [rows, int32(2)], "MulOptions")
    target = builder.op("PACK", [doubled, int32(-1)], "PackOptions", values_count=2)
    records = [(np.arange(30, dtype=np.float32).reshape(5, 2, 3) + n,) for n in range(2)]
    graph = builder.graph(builder.op("RESHAPE", [x, target]))
    assert_agrees(graph, records, lambda x: [x.reshape(10, 3)])


def test_reshape_to_a_scalar_and_of_nothing():
    assert run("RESHAPE", np.float32([7]), table="ReshapeOptions", new_shape=(0,))[0].shape == ()
    assert run("RESHAPE", np.zeros((4, 0, 3), np.float32), int32([2, 0, -1]))[0].shape == (2, 0, 6)


@pytest.mark.parametrize(
    ("kind", "others", "message"),
    [
        ("RESHAPE", [[4]], "cannot reshape"),
        ("RESHAPE", [[-2, 3]], "below -1"),
        ("TRANSPOSE", [[0, 0]], "permutation"),
        ("TILE", [[2]], "1 multiples for 2 axes"),
        ("PAD", [[[0, 0], [-1, 0]]], "must not be negative"),
        ("MIRROR_PAD", [[[2, 0], [0, 0]]], "wider than"),
        ("SPLIT_V", [[4, -1], 1], "do not add up to 3"),
        ("BATCH_TO_SPACE_ND", [[2], [[4, 3]]], "remove more"),
        ("SPACE_TO_BATCH_ND", [[2], [[0, 0]]], "does not divide"),
    ],
)
def test_operands_that_do_not_fit_are_refused(kind, others, message):
    with pytest.raises(jaxrt.JaxrtError, match=f"operator 0 .{kind}.*{message}"):
        run(kind, np.ones((2, 3), np.float32), *map(int32, others))


def test_a_sequence_longer_than_its_axis_is_refused():
    with pytest.raises(jaxrt.JaxrtError, match="a length is outside the range 0 to 3"):
        run(
            "REVERSE_SEQUENCE",
            np.ones((1, 3), np.float32),
            int32([4]),
            table="ReverseSequenceOptions",
            seq_dim=1,
        )
