"""Equivalent forms for operators that have no integer kernel, or an inaccurate one.

Each works on the float graph, keeps the operator's output, and derives a range for every tensor it adds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph import Operator, TensorType
from ..graph.edit.draft import Op, Range, Value, computed, new_constant
from .masks import bounds_of
from .rules import has_computed_filter
from .scales import INT16, TOP
from .settings import Precision
from .weights import is_gain

Form = Callable[[Op], None]
_GELU_BEND = 5  # further from zero, GELU is RELU to within 2e-6
_MOST_GELU_REACH = 32
_MOST_LOG_RATIO = 16
_FUSING = {"ADD": "AddOptions", "SUB": "SubOptions", "MUL": "MulOptions", "DIV": "DivOptions"}


def equivalent_form(op: Op, precision: Precision) -> Form | None:
    """The rewrite that `op` needs to run well in `precision`, if there is one."""
    if not (op.sources and op.sources[0].is_float) or op.activation in ("TANH", "SIGN_BIT"):
        return None
    match op.kind:
        case "POW" if _scalar(op.sources[1]) in _POWERS and _has_shape_of(op, op.sources[0]):
            return _POWERS[_scalar(op.sources[1])]
        case "DIV" if op.sources[1].is_constant and (abs(op.sources[1].tensor.data) > 1e-30).all():
            return _times_reciprocal
        case "CAST" if op.outputs[0].type is TensorType.BOOL:
            return _differs_from_zero
        case "FULLY_CONNECTED" if has_computed_filter(op) and _is_plain_product(op):
            return _matrix_product
        case "MEAN" | "SUM" if _adds_squares_of_rows(op):
            return _rows_times_themselves
        case "PRELU" if precision.target == "circle" and not _has_slopes_by_channel(op):
            return _prelu
        case "ADD_N" if len(op.sources) > 1 and precision.target == "tflite":
            return _chain_of_additions
    if precision.target == "circle":
        return None
    if precision.type is INT16 and not _suits_lookup_table(op):
        return _gelu_near_zero if op.kind == "GELU" else _log_of_root
    return (_LITERT_INT16 if precision.type is INT16 else _LITERT).get(op.kind)


def new_operator(kind: str, activation: str = "NONE") -> Operator:
    if kind not in _FUSING:
        return Operator(kind, (), ())
    general_scales = {"pot_scale_int16": False} if kind in ("ADD", "SUB") else {}
    return Operator(kind, (), (), _FUSING[kind], {"fused_activation_function": activation} | general_scales)


def _step(
    op: Op, role: str, operator: Operator | str, inputs: Sequence[Value], bounds: Range, **fields: Any
) -> Value:
    """A tensor on the way to the output of `op`, and by default of its shape."""
    result = op.outputs[0].copy(name=f"{op.outputs[0].name}_{role}", **fields)
    result.set_range(bounds)
    return computed(result, new_operator(operator) if isinstance(operator, str) else operator, inputs)


def _constant(op: Op, role: str, values: Any, dtype: Any = np.float32) -> Value:
    return new_constant(f"{op.outputs[0].name}_{role}", np.array(values, dtype))


def _scalar(value: Value) -> float:
    return value.tensor.scalar if value.is_constant and value.tensor.size == 1 else math.nan


def _has_shape_of(op: Op, value: Value) -> bool:
    return op.outputs[0].tensor.signature == value.tensor.signature


def _reach(value: Value) -> float:
    return max(map(abs, bounds_of(value)))


def _square(op: Op) -> None:
    op.become(new_operator("MUL"), [op.sources[0]] * 2)


def _cube(op: Op) -> None:
    x = op.sources[0]
    op.become(new_operator("MUL"), [_step(op, "square", "MUL", [x, x], (0, _reach(x) ** 2)), x])


def _negative(op: Op) -> None:
    op.become(new_operator("MUL"), [op.sources[0], _constant(op, "sign", -1)])


def _times_reciprocal(op: Op) -> None:
    """A small divisor would round to zero."""
    x, divisor = op.sources
    op.become(new_operator("MUL", op.activation), [x, _constant(op, "factor", 1 / divisor.tensor.data)])


def _differs_from_zero(op: Op) -> None:
    op.become(new_operator("NOT_EQUAL"), [op.sources[0], _constant(op, "zero", 0)])


def _chain_of_additions(op: Op) -> None:
    total, *middle, last = op.sources
    for count, term in enumerate(middle):
        low, high = np.add(bounds_of(total), bounds_of(term))
        total = _step(op, f"sum{count}", "ADD", [total, term], (low, high))
    op.become(new_operator("ADD"), [total, last])


def _squared_difference(op: Op) -> None:
    reach = math.sqrt(_reach(op.outputs[0]))
    op.become(new_operator("MUL"), [_step(op, "difference", "SUB", op.sources, (-reach, reach))] * 2)


def _hard_swish(op: Op) -> None:
    x = op.sources[0]
    shifted = _step(op, "shifted", new_operator("ADD", "RELU6"), [x, _constant(op, "three", 3)], (0, 6))
    gate = _step(op, "gate", "MUL", [shifted, _constant(op, "sixth", 1 / 6)], (0, 1))
    op.become(new_operator("MUL"), [x, gate])


def _clamp_to_one(op: Op) -> None:
    low = 0 if op.kind == "RELU_0_TO_1" else -1
    raised = _step(op, "raised", "MAXIMUM", [op.sources[0], _constant(op, "low", low)], (low, 1))
    op.become(new_operator("MINIMUM"), [raised, _constant(op, "high", 1)])


def _has_slopes_by_channel(op: Op) -> bool:
    """ONE quantizes no others."""
    slopes = op.sources[1]
    return slopes.is_constant and is_gain(op, 1, slopes.tensor.data)


def _prelu(op: Op) -> None:
    x, slopes = op.sources
    (low, high), reach = bounds_of(x), _reach(op.outputs[0])
    above = _step(op, "above", "RELU", [x], (0, max(high, 0)))
    below = _step(op, "below", "MINIMUM", [x, _constant(op, "zero", 0)], (min(low, 0), 0))
    op.become(new_operator("ADD"), [above, _step(op, "sloped", "MUL", [below, slopes], (-reach, reach))])


def _one_over_root(op: Op) -> None:
    """LiteRT's int16 RSQRT joins 256 points by lines, so it is far off below a hundredth of its range."""
    high = _reach(op.sources[0]) or 1
    least = high / TOP[INT16]
    positive = _step(op, "positive", "MAXIMUM", [op.sources[0], _constant(op, "least", least)], (least, high))
    root = _step(op, "root", "SQRT", [positive], (math.sqrt(least), math.sqrt(high)))
    op.outputs[0].set_range((0, min(_reach(op.outputs[0]), least**-0.5)))
    op.become(new_operator("DIV"), [_constant(op, "one", 1), root])


def _suits_lookup_table(op: Op) -> bool:
    """LiteRT's int16 GELU and LOG are such lines too, which miss a bend that is small beside the range."""
    low, high = op.sources[0].range or (0, 0)
    if op.kind == "GELU":
        return max(-low, high) <= _MOST_GELU_REACH
    return op.kind != "LOG" or high <= max(low, 0) * _MOST_LOG_RATIO


def _gelu_near_zero(op: Op) -> None:
    x, bend = op.sources[0], (-_GELU_BEND, _GELU_BEND)
    near = _step(op, "near", "MUL", [x, _constant(op, "one", 1)], bend)  # it saturates at the bend's ends
    inputs = [x, _constant(op, "bend", _GELU_BEND)]
    beyond = _step(op, "beyond", new_operator("SUB", "RELU"), inputs, (0, _reach(x)))
    op.become(new_operator("ADD"), [_step(op, "bent", op.operator, [near], bend), beyond])


def _log_of_root(op: Op) -> None:
    """The fourth roots of int16's least and greatest steps are within `_MOST_LOG_RATIO`."""
    x, (low, high) = op.sources[0], bounds_of(op.outputs[0])
    bounds = np.array([1 / TOP[INT16], 1]) * _reach(x)
    for role in ("root", "fourth_root"):
        bounds = np.sqrt(bounds)
        x = _step(op, role, "SQRT", [x], (bounds[0], bounds[1]))
    room = 0.1  # for the table's points just outside the range, which must not saturate
    quarter = _step(op, "quarter", "LOG", [x], (low / 4 - room, high / 4 + room))
    op.become(new_operator("MUL"), [quarter, _constant(op, "four", 4)])


def _times_transposed() -> Operator:
    return Operator("BATCH_MATMUL", (), (), "BatchMatMulOptions", {"adjoint_lhs": False, "adjoint_rhs": True})


def _is_plain_product(op: Op) -> bool:
    x, bias, result = op.sources[0].tensor, op.input(2), op.outputs[0].tensor
    has_bias = bias is not None and (not bias.is_constant or bias.tensor.data.any())
    return not has_bias and op.activation == "NONE" and len(x.shape) > 1 and x.shape[:-1] == result.shape[:-1]


def _matrix_product(op: Op) -> None:
    """A FULLY_CONNECTED's integer weights must be constant."""
    op.become(_times_transposed(), op.sources[:2])


def _adds_squares_of_rows(op: Op) -> bool:
    squares, axes = op.sources
    square, shape = squares.producer, squares.tensor.signature
    if not square or square.kind != "MUL" or square.activation != "NONE" or len(squares.uses) > 1:
        return False
    is_sized = bool(shape) and shape[-1] > 0 and 0 not in shape and shape.count(-1) <= 1
    return is_sized and square.sources[0] is square.sources[1] and _scalar(axes) in (-1, len(shape) - 1)


def _rows_times_themselves(op: Op) -> None:
    """A variance as a matrix product. No square is rounded, so one outlier cannot erase all the others."""
    assert op.sources[0].producer is not None
    x = op.sources[0].producer.sources[0]
    *outer, length = x.tensor.signature
    count, stored_count = max(math.prod(outer), -1), math.prod(x.tensor.shape[:-1])

    def shaped(last: int) -> dict[str, Any]:
        return {"shape": (stored_count, 1, last), "shape_signature": (-1, 1, last) if count < 0 else None}

    def reshaped(value: Value, role: str, shape: Sequence[int]) -> tuple[Operator, list[Value]]:
        operator = Operator("RESHAPE", (), (), "ReshapeOptions", {"new_shape": tuple(shape)})
        return operator, [value, _constant(op, f"{role}_shape", shape, np.int32)]

    bounds = (0, _reach(op.outputs[0]) * (length if op.kind == "MEAN" else 1))
    rows = _step(op, "rows", *reshaped(x, "rows", (count, 1, length)), bounds_of(x), **shaped(length))
    products = _step(op, "products", _times_transposed(), [rows, rows], bounds, **shaped(1))
    to_output = reshaped(products, "sums", (*outer, 1) if op.options.get("keep_dims") else outer)
    if op.kind == "SUM":
        op.become(*to_output)
    else:
        sums = _step(op, "sums", *to_output, bounds)
        op.become(new_operator("MUL"), [sums, _constant(op, "share", 1 / length)])


_POWERS: dict[float, Form] = {
    2: _square,
    3: _cube,
    0.5: lambda op: op.become(new_operator("SQRT"), op.sources[:1]),
    -0.5: lambda op: op.become(new_operator("RSQRT"), op.sources[:1]),
}
# LiteRT's NEG ignores zero points, and its int16 PRELU gives wrong values.
_LITERT: dict[str, Form] = {"NEG": _negative, "SQUARE": _square}
_LITERT_INT16: dict[str, Form] = _LITERT | {
    "HARD_SWISH": _hard_swish,
    "PRELU": _prelu,
    "RELU_0_TO_1": _clamp_to_one,
    "RELU_N1_TO_1": _clamp_to_one,
    "RSQRT": _one_over_root,
    "SQUARED_DIFFERENCE": _squared_difference,
}
