"""Arithmetic, activations, logic and casts."""

import math

import jax
import numpy as np
import pytest
from agreement import assert_agrees, assert_same
from builder import Builder
from random_cases import NUMBERS, Case, Fed, check, family, int32, run

import jaxrt


def pair(draw, types, first=(-8, 8), second=(-8, 8)):
    shape, dtype = draw.shape(0, 4), draw.dtype(types)
    shapes = [shape, draw.broadcasting_to(shape)][:: draw.choice([1, -1])]
    return [draw.fed(shapes[0], dtype, *first), draw.fed(shapes[1], dtype, *second)]


def division(draw, types):
    a, b = pair(draw, types, (-99, 99), (1, 8))
    return [a, Fed(b.records * draw.rng.choice([-1, 1], b.records.shape).astype(b.dtype))]


@family
def test_arithmetic(draw):
    def fused():
        return {"fused_activation_function": draw.choice(["NONE", "RELU", "RELU6", "RELU_N1_TO_1"])}

    shape, dtype = draw.shape(), draw.dtype("float32 int32")
    bits = draw.dtype("int8 uint8 int16 uint16 int32 uint32")
    check(
        draw,
        [
            Case("ADD", pair(draw, NUMBERS), "AddOptions", fused()),
            Case("SUB", pair(draw, NUMBERS), "SubOptions", fused()),
            Case("MUL", pair(draw, NUMBERS), "MulOptions", fused()),
            Case("MUL", pair(draw, "complex64 uint32 int16"), "MulOptions"),
            Case("DIV", division(draw, "float32"), "DivOptions", fused()),
            Case("DIV", division(draw, "int32"), "DivOptions", fused()),
            Case("FLOOR_DIV", division(draw, "float32 int8 int16 int32")),
            Case("FLOOR_MOD", division(draw, "float32 int8 int16 int32 int64")),
            Case("POW", pair(draw, "float32", (0.1, 3), (-2, 2))),
            Case("POW", pair(draw, "int32", (-4, 4), (0, 9))),
            Case("SQUARED_DIFFERENCE", pair(draw, "float32 int32")),
            Case("MAXIMUM", pair(draw, NUMBERS)),
            Case("MINIMUM", pair(draw, NUMBERS)),
            Case("ATAN2", [draw.fed(shape), draw.fed(shape)]),
            Case("ADD_N", [draw.fed(shape, dtype) for _ in range(draw.integer(2, 4))]),
            Case("BITWISE_XOR", pair(draw, bits.name, (-127, 127), (-127, 127))),
            Case("RIGHT_SHIFT", pair(draw, bits.name, (-127, 127), (-2, 9))),
            Case("CUSTOM:AddV2", pair(draw, NUMBERS), definition=np.add),
        ],
    )


@family
def test_logic(draw):
    comparisons = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
    shape = [*draw.shape(1, 3), 2]  # for a single value, LiteRT keeps the declared shape
    dtype = draw.dtype("float32 int8 int32 int64 bool")
    choices = [draw.fed(sizes, dtype) for sizes in (draw.broadcasting_to(shape), shape)]
    rows = [draw.fed(shape, dtype) for _ in range(2)]
    condition = draw.broadcasting_to(shape)
    check(
        draw,
        [
            *(Case(kind, pair(draw, NUMBERS, (-1, 1), (-1, 1)), out=[bool]) for kind in comparisons),
            Case("LOGICAL_AND", pair(draw, "bool")),
            Case("LOGICAL_OR", pair(draw, "bool")),
            Case("LOGICAL_NOT", [draw.fed(shape, "bool")]),
            Case("SELECT", [draw.fed(shape, "bool"), *rows], out=[dtype]),
            Case("SELECT", [draw.fed(shape[:1], "bool"), *rows], out=[dtype]),
            Case("SELECT_V2", [draw.fed(condition, "bool"), *choices], out=[dtype]),
        ],
    )


@family
def test_casts(draw):
    types = "float32 float16 float64 int8 uint8 int16 uint16 int32 uint32 int64 bool complex64"
    shape, complex_values = draw.shape(), draw.fed(draw.shape(), "complex64 complex128")
    grid = {"min": draw.rng.uniform(-6, 1), "max": draw.rng.uniform(2, 6), "num_bits": draw.integer(2, 8)}
    check(
        draw,
        [
            *(Case("CAST", [draw.fed(shape, types, -100, 100)], out=[draw.dtype(types)]) for _ in range(5)),
            Case("BITCAST", [draw.fed(shape)], out=[draw.dtype("int32 uint32 uint8 int16")]),
            Case("BITCAST", [draw.fed([*shape, 2], "int16 uint16")], out=[np.uint32]),
            Case("FAKE_QUANT", [draw.fed(shape)], "FakeQuantOptions", grid),
            *(
                Case(kind, [complex_values], out=[complex_values.records.real.dtype])
                for kind in ("REAL", "IMAG", "COMPLEX_ABS")
            ),
        ],
    )


@family
def test_functions_of_one_operand(draw):
    x, positive = draw.fed(draw.shape()), draw.fed(draw.shape(), low=0.01)
    halves = Fed(np.round(x.records * 2) / 2)
    alpha = draw.fed(draw.broadcasting_to(x.shape))
    cases = [
        *(Case(kind, [x]) for kind in ("COS", "SIN", "EXP", "SQUARE", "ELU", "HARD_SWISH", "LOG_SOFTMAX")),
        *(Case(kind, [x]) for kind in ("LOGISTIC", "TANH", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")),
        *(Case(kind, [positive]) for kind in ("LOG", "SQRT", "RSQRT")),
        *(Case(kind, [halves]) for kind in ("CEIL", "FLOOR", "ROUND")),
        *(Case(kind, [draw.fed(x.shape, "float32 int32")]) for kind in ("ABS", "SIGN")),
        *(Case(kind, [draw.fed(x.shape, NUMBERS)]) for kind in ("NEG", "ZEROS_LIKE")),
        *(Case("GELU", [x], "GeluOptions", {"approximate": flag}) for flag in (False, True)),
        Case("LEAKY_RELU", [x], "LeakyReluOptions", {"alpha": draw.rng.uniform(-1, 2)}),
        Case("PRELU", [x, alpha]),
        *(Case("SOFTMAX", [x], "SoftmaxOptions", {"beta": beta}) for beta in (1.0, draw.rng.uniform(0, 3))),
        Case("CUSTOM:Erf", [x], definition=np.vectorize(math.erf, [np.float32])),
    ]
    check(draw, cases)


def test_division_by_a_constant_or_a_broadcast_is_correctly_rounded():
    builder = Builder()
    x, row = builder.input([50, 40]), builder.input([40])
    quotients = [builder.op("DIV", [x, divisor]) for divisor in (np.float32(0.3), row)]
    model = builder.model(*quotients)
    a, b = np.random.default_rng(0).uniform(1, 9, (2, 50, 40)).astype(np.float32)
    for outputs in model(a, b[0]), [y[0] for y in jax.vmap(model, (0, None))(np.stack([a, a]), b[0])]:
        assert_same(outputs[0], a / np.float32(0.3), tolerance=0)
        assert_same(outputs[1], a / b[0], tolerance=0)


def test_floor_division_near_whole_quotients_and_infinities():
    builder = Builder()
    quotient = builder.op("FLOOR_DIV", [builder.input([6]), builder.input([6])])
    a, b = np.float32([[1, 0.3, np.inf, 1, -1, 7], [0.1, 0.1, 1, -np.inf, np.inf, -2]])
    assert_agrees(builder.graph(quotient), [(a, b)], tolerance=0, batched=False)


def test_select_has_the_shape_of_its_choices():
    assert run("SELECT", np.array([False]), int32(1), int32(2), out=[np.int32])[0].tolist() == 2


def test_int64_arithmetic_keeps_all_its_bits():
    big = np.array([2**62 + 1, -(2**40) - 3], np.int64)
    assert np.asarray(run("ADD", big, np.int64(2))[0]).tolist() == [2**62 + 3, -(2**40) - 1]


def test_a_cast_to_half_precision_and_back_loses_the_bits():
    builder = Builder()
    x = builder.input([4])
    halves = [
        builder.op("CAST", [x], out=builder.tensor((), dtype)) for dtype in (np.float16, jax.numpy.bfloat16)
    ]
    outputs = [builder.op("CAST", [half], out=builder.tensor()) for half in halves]
    values = np.float32([1.0001, 3.14159, 1e-6, 7e4])
    found = builder.model(*outputs)(values)
    with np.errstate(over="ignore"):
        assert_same(found[0], values.astype(np.float16).astype(np.float32), tolerance=0)
    assert_same(found[1], values.astype(jax.numpy.bfloat16).astype(np.float32), tolerance=0)


def test_fake_quant_with_a_narrow_range_has_a_level_less_and_passes_gradients():
    builder = Builder()
    options = {"min": -1.0, "max": 1.0, "num_bits": 2, "narrow_range": True}
    model = builder.model(builder.op("FAKE_QUANT", [builder.input([5])], "FakeQuantOptions", **options))
    x = np.float32([-3, -0.6, -0.4, 0.5, 2])
    assert_same(model(x)[0], np.float32([-1, -1, 0, 1, 1]))
    assert_same(jax.grad(lambda x: model(x)[0].sum())(x), np.float32([0, 1, 1, 1, 0]))


def test_activations_have_finite_gradients_far_from_zero():
    builder = Builder()
    x = builder.input([7])
    kinds = ["RELU", "RELU6", "ELU", "LOGISTIC", "TANH", "HARD_SWISH", "GELU", "LOG_SOFTMAX"]
    outputs = [builder.op(kind, [x]) for kind in kinds]
    outputs.append(builder.op("GELU", [x], "GeluOptions", approximate=True))
    outputs.append(builder.op("SOFTMAX", [x], "SoftmaxOptions", beta=1.0))
    outputs.append(builder.op("DIV", [x, np.float32(4)]))
    slopes = jax.jit(jax.jacrev(builder.model(*outputs)))(np.float32([-1e9, -200, -3, 0, 3, 200, 1e9]))
    assert np.isfinite(slopes).all()
    assert_same(np.diag(slopes[3])[[0, 3, 6]], np.float32([0, 0.25, 0]))
    assert_same(np.diag(slopes[6])[[0, 3, 6]], np.float32([0, 0.5, 1]))
    assert_same(np.diag(slopes[-1]), np.full(7, 0.25, np.float32))


def test_nan_spoils_only_its_own_row_of_a_long_softmax():
    builder = Builder()
    softmax = builder.op("SOFTMAX", [builder.input([4, 5000])], "SoftmaxOptions", beta=1.0)
    x = np.random.default_rng(0).normal(0, 40, (4, 5000)).astype(np.float32)
    x[[0, 1, 3], [0, 2500, 4999]] = np.nan
    assert_agrees(builder.graph(softmax), [(x,)], batched=False)


@pytest.mark.parametrize(
    ("kind", "second", "message"),
    [
        ("DIV", 0, "division by zero"),
        ("FLOOR_DIV", 0, "division by zero"),
        ("FLOOR_MOD", 0, "division by zero"),
        ("POW", -1, "negative power"),
    ],
)
def test_integer_operands_without_an_answer_are_refused(kind, second, message):
    with pytest.raises(jaxrt.JaxrtError, match=f"operator 0 .{kind}.*{message}"):
        run(kind, int32([4, 5]), int32([2, second]))


def test_scales_slopes_and_tables_are_learnable():
    builder = Builder()
    ids = builder.input([2], np.int32)
    x = builder.op("GATHER", [builder.constant(np.ones((5, 3), np.float32), name="table"), ids])
    for kind in "ADD", "SUB", "MUL", "DIV", "PRELU", "MAXIMUM":
        x = builder.op(kind, [x, builder.constant(np.float32([1, 2, 3]), name=kind)])
    assert set(builder.model(x).params) == {"table", "ADD", "SUB", "MUL", "DIV", "PRELU"}
