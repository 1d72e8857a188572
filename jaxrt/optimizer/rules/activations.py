"""Turn spelled-out activation functions into one operator, and fuse clamps into the operator before.

Converters spell one function in many ways. So a rule takes the elementwise operators between one tensor
and a result, evaluates them on a grid, and compares that with the function.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import kinds
from ..building import can_fuse_activation, configured, operator, stored
from ..matching import CLAMPS, data, is_constant, is_plain, private_source, rule
from ..shapes import fits_into

_erf = np.vectorize(math.erf, otypes=[float])
_LINEAR: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "NEG": np.negative,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_LINEAR,
    "DIV": np.divide,
    "POW": np.power,
    "SQUARE": np.square,
    "SQRT": np.sqrt,
    "ABS": np.abs,
    "TANH": np.tanh,
    "CUSTOM:Erf": _erf,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "SELECT_V2": np.where,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
}
_MOST_OPERATORS = 12
# Fine where activations bend, and out to where float32 ends, so that a distant clamp is seen too.
_SIZES = np.concatenate([[1], np.arange(0, 8, 0.125), np.logspace(-8, 38, 47)])
_GRID = np.concatenate([-_SIZES, _SIZES])[:, None] + 0.0  # with no negative zero

_FUSING = kinds(
    """CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL DIV AVERAGE_POOL_2D MAX_POOL_2D
    INSTANCE_NORM"""
)


def _spellings(op: Op) -> Iterator[tuple[Value, np.ndarray, tuple[int, ...]]]:
    """Each tensor of which alone `op` is an elementwise function, from the farthest.

    With it come the function's values on the grid, and the shape of the constants, which give the columns.
    """
    for x in _shortest_path(op.outputs[0])[:-1]:  # such a tensor lies on every path
        steps: dict[Op, None] = {}
        if not (x.is_float and _collect(op.outputs[0], x, steps, _MOST_OPERATORS)):
            continue
        if all(step.kind in _LINEAR and step.activation == "NONE" for step in steps):
            continue
        shapes = {c.tensor.shape for step in steps for c in step.sources if is_constant(c)}
        wide = {shape for shape in shapes if math.prod(shape) > 1}
        is_per_channel = len(wide) <= 1 and all(math.prod(shape) == max(shape) <= 8192 for shape in wide)
        if is_per_channel and all(fits_into(shape, x) for shape in shapes):
            yield x, _evaluate(steps, x), next(iter(wide), ())


def _shortest_path(y: Value) -> list[Value]:
    """From the nearest tensor that no elementwise operator writes, or from as far back as rules look."""
    paths, seen = [[y]], {y}
    for path in paths:
        op = path[0].producer
        if not (op and _is_evaluable(op)) or len(path) > _MOST_OPERATORS:
            return path
        paths += [[x, *path] for x in dict.fromkeys(op.sources) if not (x in seen or is_constant(x))]
        seen.update(op.sources)
    return []


def _is_evaluable(op: Op) -> bool:
    is_known = op.operator.label == "CUSTOM:Erf" or (op.kind in _FUNCTIONS and is_plain(op))
    return is_known and not all(map(is_constant, op.sources))


def _collect(value: Value, x: Value, steps: dict[Op, None], depth: int) -> bool:
    """Put the operators from `x` to `value` into `steps`, in order. False if another activation comes in."""
    op = value.producer
    if value is x or op in steps or is_constant(value):
        return True
    if not (op and depth and _is_evaluable(op) and all(_collect(v, x, steps, depth - 1) for v in op.sources)):
        return False
    steps[op] = None
    return True


def _evaluate(steps: dict[Op, None], x: Value) -> np.ndarray:
    known, result = {x: _GRID}, _GRID
    with np.errstate(all="ignore"):
        for op in steps:
            operands = [known[v] if v in known else data(v).ravel().astype(float) for v in op.sources]
            result = _FUNCTIONS[op.operator.label](*operands)
            result = result if op.activation == "NONE" else np.clip(result, *CLAMPS[op.activation])
            known[op.outputs[0]] = result
    return result


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """But for the rounding of the constants to float32. A function that fades out is judged against x."""
    slack = 1e-6 * np.minimum(np.abs(_GRID), 8) * (np.abs(_GRID) <= 8)
    return bool(np.isclose(found, expected, rtol=2e-6, atol=slack, equal_nan=True).all())


def _become_one_of(op: Op, *choices: tuple[str, dict[str, Any], np.ndarray]) -> bool:
    for x, found, _ in _spellings(op):
        for kind, options, expected in choices:
            if _agree(found, expected):
                op.become(operator(kind, **options), [x])
                return True
    return False


_HARD_SWISH = _GRID * np.clip(_GRID + 3, 0, 6) / 6
_GELU = _GRID * (1 + _erf(_GRID / math.sqrt(2))) / 2
_TANH_GELU = _GRID * (1 + np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3))) / 2


@rule("MUL", "DIV")
def fuse_hard_swish(op: Op, draft: Draft) -> bool:
    return _become_one_of(op, ("HARD_SWISH", {}, _HARD_SWISH))


@rule("MUL", "DIV", "ADD")
def fuse_gelu(op: Op, draft: Draft) -> bool:
    return _become_one_of(op, ("GELU", {}, _GELU), ("GELU", {"approximate": True}, _TANH_GELU))


@rule("DIV", "POW")
def fuse_roots(op: Op, draft: Draft) -> bool:
    """1 / sqrt(x), and the powers 0.5 and -0.5."""
    with np.errstate(all="ignore"):
        return _become_one_of(op, ("RSQRT", {}, 1 / np.sqrt(_GRID)), ("SQRT", {}, np.sqrt(_GRID)))


@rule("MAXIMUM", "MINIMUM", "RELU")
def fuse_clamps(op: Op, draft: Draft) -> bool:
    """MAXIMUM and MINIMUM with the bounds of RELU, RELU6 or RELU_N1_TO_1."""
    names = [name for name in CLAMPS if name not in ("NONE", op.kind)]
    return _become_one_of(op, *((name, {}, np.clip(_GRID, *CLAMPS[name])) for name in names))


@rule("ADD", "SUB", "MAXIMUM", "SELECT_V2")
def fuse_prelu(op: Op, draft: Draft) -> bool:
    """LEAKY_RELU if there is one slope for all channels."""
    for x, found, shape in _spellings(op):
        slopes = -found[0]  # the grid starts at -1
        if not _agree(found, np.where(_GRID < 0, _GRID * slopes, _GRID)) or np.isin(slopes, (0, 1)).all():
            continue
        if shape:
            op.become(operator("PRELU"), [x, stored(op.outputs[0].name + "/alpha", slopes.reshape(shape))])
        else:
            op.become(operator("LEAKY_RELU", alpha=float(np.float32(slopes[0]))), [x])
        return True
    return False


@rule("RELU", "RELU6", "RELU_N1_TO_1", "MINIMUM")
def fuse_activation(op: Op, draft: Draft) -> bool:
    """Into the operator before, together with the activation that it has."""
    x, bounds = op.sources[0], CLAMPS.get(op.kind)
    if op.kind == "MINIMUM":
        limit = op.sources[1]
        is_scalar = limit.tensor.size == 1 and is_constant(limit) and fits_into(limit.tensor.shape, x)
        bounds = (-np.inf, data(limit).item()) if is_scalar else None
    before = private_source(x, *_FUSING, may_be_fused=True)
    if not (bounds and before and x.is_float and can_fuse_activation(before)):
        return False
    both = tuple(np.clip(CLAMPS[before.activation], *bounds))
    for name in (name for name, clamp in CLAMPS.items() if clamp == both):
        fused = configured(before.operator, fused_activation_function=name)
        op.become(replace(fused, version=4) if before.kind == "TRANSPOSE_CONV" else fused, before.inputs)
        return True
    return False
