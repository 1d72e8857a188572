"""Every integer operator, compiled whole against run one primitive at a time.

XLA's faults show in what it fuses, and only at some sizes: it drops an axis of 1, and vectorizes a long one.
"""

import math
from itertools import groupby

import jax
import numpy as np
import pytest
from agreement import SWEEP, assert_same
from builder import Builder
from flatbuffers import flexbuffers
from quantized_cases import Cases, add_lstm, add_weights, ints, table

from jaxrt.graph import TensorType
from jaxrt.ops.core.node import Node
from jaxrt.ops.quantized.registry import EXACT, TYPES

RECIPES = {}
"""By label: `recipe(c, label, x, shape)` adds that operator to `c`, given an image `x`."""


def recipe(labels):
    return lambda function: RECIPES.update(dict.fromkeys(labels.split(), function))


def lowest(c):
    return int(np.iinfo(c.dtype).min)


def alike(c, x, shape=None):
    return c.x(c.tensors[x].shape if shape is None else shape, c.table_of(x))


def window(c):
    return {"padding": "SAME", "stride_h": c.size(1, 2), "stride_w": 1}


@recipe("ADD SUB MUL DIV SQUARED_DIFFERENCE PRELU")
def two_inputs(c, label, x, shape):
    c.case(label, [x, c.x(c.pick(shape, shape[-1:], (1,)))], c.table(16))


@recipe("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL")
def comparison(c, label, x, shape):
    c.case(label, [x, c.x(shape)], None, dtype=bool)


@recipe("ABS ELU EXP GELU HARD_SWISH LOG LOGISTIC QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 TANH")
def one_input(c, label, x, shape):
    c.case(label, [x], c.table())


@recipe("LEAKY_RELU")
def leaky_relu(c, label, x, shape):
    c.case(label, [x], c.table(), "LeakyReluOptions", alpha=0.2)


@recipe("SQRT RSQRT")
def root(c, label, x, shape):
    c.case(label, [c.x(shape, c.table(zero_point=lowest(c)))], c.table(5, lowest(c)))


@recipe("BITCAST CAST DEQUANTIZE RANK SHAPE")
def other_type(c, label, x, shape):
    c.case(
        label, [x], None, dtype={"DEQUANTIZE": np.float32, "BITCAST": f"u{c.dtype.itemsize}"}.get(label, "i4")
    )


@recipe("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION")
def along_rows(c, label, x, shape):
    if label == "SOFTMAX":
        output = table(2**-15) if c.dtype == np.int16 else table(1 / 256, lowest(c))
        c.case(label, [x], output, "SoftmaxOptions", beta=1.0)
    else:
        scale, zero_point = (1 / 16, 255) if label == "LOG_SOFTMAX" else (1 / 128, 128)
        c.case(label, [x], table(scale, lowest(c) + zero_point))


@recipe("MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN")
def reduction(c, label, x, shape):
    out = c.table_of(x) if label in ("REDUCE_MAX", "REDUCE_MIN") else c.table(4 if label == "MEAN" else 60)
    axes = c.pick(ints(1, 2), ints(3), ints(0))
    c.case(label, [x, axes], out, "ReducerOptions", keep_dims=c.pick(False, True))


@recipe("ARG_MAX ARG_MIN")
def position(c, label, x, shape):
    c.case(label, [x, ints(c.size(2, 3))], None, dtype=np.int32)


@recipe("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV")
def convolution(c, label, x, shape):
    size, depth, count = (c.pick(1, 3), c.pick(1, 2)), shape[3], c.pick(1, 32, shape[3])
    per_channel = c.pick(False, True)
    if label == "DEPTHWISE_CONV_2D":
        *operands, out = add_weights(c, x, (1, *size, depth), 3, per_channel)
        c.case(label, [x, *operands], out, "DepthwiseConv2DOptions", depth_multiplier=1, **window(c))
        return
    weights, bias, out = add_weights(c, x, (count, *size, depth), 0, per_channel)
    if label == "CONV_2D":
        c.case(label, [x, weights, bias], out, "Conv2DOptions", **window(c))
    else:
        operands = [ints(shape[0], 2 * shape[1], shape[2], count), weights, x, bias]
        c.case(label, operands, out, "TransposeConvOptions", stride_h=2, stride_w=1)


@recipe("FULLY_CONNECTED")
def fully_connected(c, label, x, shape):
    *operands, out = add_weights(c, x, (c.pick(1, 32, 67), shape[3]), 0, c.pick(False, True))
    c.case(label, [x, *operands], out, "FullyConnectedOptions", keep_num_dims=c.pick(False, True))


@recipe("BATCH_MATMUL")
def matrix_product(c, label, x, shape):
    c.case(label, [x, c.x((shape[3], c.pick(1, 32, 67)))], c.table(40 * shape[3] ** 0.5))


@recipe("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(c, label, x, shape):
    parts = c.pick("", "peephole", "coupled projection clip")
    add_lstm(c, shape[0], min(shape[1], 3), 8, shape[3], parts)


@recipe("AVERAGE_POOL_2D MAX_POOL_2D")
def pool(c, label, x, shape):
    sizes = {"filter_height": c.size(1, 3), "filter_width": c.size(1, 3)}
    c.case(label, [x], c.table_of(x), "Pool2DOptions", **sizes, **window(c))


@recipe("SPACE_TO_DEPTH DEPTH_TO_SPACE")
def blocks(c, label, x, shape):
    x = alike(c, x, np.multiply(shape, (1, 2, 2, 1) if label == "SPACE_TO_DEPTH" else (1, 1, 1, 4)).tolist())
    c.case(label, [x], c.table_of(x), label.title().replace("_", "") + "Options", block_size=2)


@recipe("TOPK_V2 UNIQUE")
def with_indices(c, label, x, shape):
    operands = [alike(c, x, shape[-1:])] if label == "UNIQUE" else [x, np.int32(min(shape[3], 3))]
    out = [c.tensor((), c.dtype, quantization=c.table_of(x)), c.tensor((), np.int32)]
    c.outputs += c.op(label, operands, out=out)


@recipe("DENSIFY")
def densify(c, label, x, shape):
    c.case(label, [c.constant(c.integers(shape), quantization=c.table_of(x))], c.table_of(x))


MARGINS = ints([0, 0], [1, 0], [0, 2], [1, 1])
MOVES = {
    "BATCH_TO_SPACE_ND": lambda c, x, s: [x, ints(s[0], 1), ints([0, 0], [0, 0])],
    "BROADCAST_TO CUSTOM:BroadcastTo": lambda c, x, s: [x, ints(2, *s)],
    "CONCATENATION MAXIMUM MINIMUM PACK": lambda c, x, s: [x, alike(c, x)],
    "DYNAMIC_UPDATE_SLICE": lambda c, x, s: [x, alike(c, x, (1, 1, 1, s[3])), ints(0, 1, 1, 0)],
    "EMBEDDING_LOOKUP": lambda c, x, s: [ints(s[0] - 1, 0), x],
    "EXPAND_DIMS REVERSE_V2": lambda c, x, s: [x, ints(3)],
    "FILL": lambda c, x, s: [ints(*s), alike(c, x, ())],
    "GATHER GATHER_ND": lambda c, x, s: [x, ints([s[0] - 1], [0])],
    "MATRIX_DIAG SQUEEZE": lambda c, x, s: [x],
    "MATRIX_SET_DIAG": lambda c, x, s: [x, alike(c, x, (*s[:2], min(s[2:])))],
    "MIRROR_PAD": lambda c, x, s: [x, np.minimum(MARGINS, ints(*s)[:, None] - 1)],
    "ONE_HOT": lambda c, x, s: [ints(0, s[3] - 1), np.int32(s[3]), alike(c, x, ()), alike(c, x, ())],
    "PAD": lambda c, x, s: [x, MARGINS],
    "PADV2": lambda c, x, s: [x, MARGINS, alike(c, x, ())],
    "RESHAPE": lambda c, x, s: [x, ints(math.prod(s))],
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda c, x, s: [x, ints(c.pick(1, 3), c.pick(1, 5))],
    "SELECT SELECT_V2": lambda c, x, s: [c.rng.random(s) < 0.5, x, alike(c, x)],
    "SLICE": lambda c, x, s: [x, ints(0, 0, 0, s[3] // 4), ints(1, -1, -1, -1)],
    "SPACE_TO_BATCH_ND": lambda c, x, s: [x, ints(2, 1), ints([s[1] % 2, 0], [1, 0])],
    "STRIDED_SLICE": lambda c, x, s: [x, ints(0, 0, 0, 0), ints(*s), ints(1, 2, 1, c.size(1, 2))],
    "TILE": lambda c, x, s: [x, ints(1, 2, 1, 2)],
    "TRANSPOSE": lambda c, x, s: [x, c.rng.permutation(4).astype(np.int32)],
}
for _labels, _operands in MOVES.items():
    recipe(_labels)(
        lambda c, label, x, s, operands=_operands: c.case(label, operands(c, x, s), c.table_of(x))
    )


@recipe("REVERSE_SEQUENCE")
def reverse_sequence(c, label, x, shape):
    lengths = c.rng.integers(1, shape[3] + 1, shape[0], np.int32)
    c.case(label, [x, lengths], c.table_of(x), "ReverseSequenceOptions", seq_dim=3)


@recipe("SPLIT SPLIT_V CUSTOM:SplitV UNPACK")
def parts(c, label, x, shape):
    count, axis = shape[0], np.int32(0)
    operands = {"SPLIT": [axis, x], "UNPACK": [x]}.get(label, [x, np.ones(count, np.int32), axis])
    out = [c.tensor((), c.dtype, quantization=c.table_of(x)) for _ in range(count)]
    options = {"table": "SplitOptions", "num_splits": count} if label == "SPLIT" else {}
    c.outputs += c.op(label, operands, out=out, **options)


def assert_compiles_right(c, batched=True):
    graph, model = c.graph(*c.outputs), c.model(*c.outputs)
    for position, op in enumerate(graph.operators):  # raises if the case would run via float
        EXACT[op.label, TensorType.of(c.dtype)](Node(graph, 0, position))
    with jax.disable_jit():
        expected = [model(*record) for record in zip(*c.records, strict=True)]
    runs = {"jitted": (model(*c.first()), expected[0])}
    if batched:
        runs["batched"] = jax.jit(jax.vmap(model))(*c.records), map(np.stack, zip(*expected, strict=True))
    for how, (found, wanted) in runs.items():
        for index, *pair in zip(c.outputs, found, wanted, strict=True):
            label = graph.operators[graph.tensors[index].defined_by].label
            assert_same(*pair, tolerance=0, label=f"{how}: {label}")


def check_operators(labels, type, shape, seed, batched):
    """UNIQUE goes apart, since a model whose shapes depend on values is compiled in parts."""
    for group in (list(group) for _, group in groupby(sorted(labels), lambda label: label == "UNIQUE")):
        c = Cases(type.dtype, np.random.default_rng(seed))
        x = c.x(shape)
        for label in group:
            RECIPES[label](c, label, x, shape)
        assert [op.label for op in c.operators] == group
        assert_compiles_right(c, batched and "UNIQUE" not in group)


def test_every_integer_operator_has_a_recipe():
    assert set(RECIPES) == {label for label, _ in EXACT}


def test_the_commonest_operators_on_one_long_row():
    labels = ["ADD", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MAX_POOL_2D", "MEAN", "MUL"]
    check_operators(labels, TensorType.INT8, (1, 1, 1, 32), seed=0, batched=False)


@pytest.mark.slow
@pytest.mark.parametrize("type", TYPES, ids=str)
@pytest.mark.parametrize("seed", range(SWEEP))
def test_operators_on_seeded_shapes(type, seed):
    """One axis is past the widest vector, with or without a remainder. Half of the others are 1."""
    rng = np.random.default_rng(seed)  # the types share a shape, and so most of their compiled primitives
    shape = rng.choice([1, 1, 2, 3], 4)
    shape[rng.choice([1, 2, 3, 3, 3])] = rng.choice([32, 64, 67])
    labels = [label for label, each in EXACT if each is type]
    check_operators(labels, type, tuple(shape.tolist()), seed, batched=True)


EINSUM = bytes(flexbuffers.Dumps({"equation": "ijk,ijk->ijk"}))
PRODUCTS = {
    "MUL": lambda g, a, b: g.op("MUL", [a, b]),
    "MUL by a constant": lambda g, a, b: g.op("MUL", [a, np.int64(1234)]),
    "REDUCE_PROD": lambda g, a, b: g.op("REDUCE_PROD", [g.op("PACK", [a, b]), ints(0)]),
    "BATCH_MATMUL": lambda g, a, b: g.op("BATCH_MATMUL", [a, b]),
    "Einsum": lambda g, a, b: g.op("CUSTOM:Einsum", [a, b], custom_options=EINSUM),
    "POW": lambda g, a, b: g.op("POW", [a, np.int64(3)]),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_narrowed_product_of_widened_integers_keeps_its_sign(kind):
    dtype = np.int8 if kind == "POW" else np.int16
    g, (a, b) = Builder(), Cases(dtype).integers((2, 64, 1, 1))

    def cast(x, dtype):
        return g.op("CAST", [x], out=g.tensor((), dtype))

    def product():
        return PRODUCTS[kind](g, *(cast(g.input(a.shape, dtype), np.int64) for _ in range(2)))

    shifted = g.op("RIGHT_SHIFT", [product(), np.int64(40)])
    negative = g.op("LESS", [product(), np.int64(0)], out=g.tensor((), bool))
    found = g.model(cast(shifted, np.int16), cast(negative, np.int16))(a, b, a, b)
    exact = a.astype(np.int64) * {"POW": a.astype(np.int64) ** 2, "MUL by a constant": 1234}.get(kind, b)
    for output, expected in zip(found, (exact >> 40, exact < 0), strict=True):
        assert_same(output, expected.astype(np.int16))
