"""The questions from which rules build their patterns. Only plain operators ever match."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..graph import TensorType
from ..graph.edit import driver
from ..graph.edit.draft import Draft, Op, Value
from ..graph.edit.driver import Rule
from ..graph.edit.patterns import either_way, produced_by
from ..graph.kinds import kinds
from ..ops.core.registry import KERNELS
from .shapes import REDUCTIONS, Shape, rank

DECODERS = kinds("DEQUANTIZE DENSIFY")
ELEMENTWISE = kinds(
    """ADD SUB MUL DIV POW MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD PRELU SELECT_V2
    EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT
    RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU ELU LOGISTIC TANH GELU HARD_SWISH
    ABS NEG SQUARE SQRT RSQRT EXP LOG SIN COS FLOOR CEIL ROUND SIGN CAST"""
)
CLAMPS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
"""The activations that can be fused, by their bounds."""

_PLAIN_TYPES = (TensorType.FLOAT32, TensorType.INT32, TensorType.INT64, TensorType.BOOL)
_NOT_FUNCTIONS = kinds("CUSTOM RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL")


def is_plain(op: Op) -> bool:
    """Whether it is a builtin function of its inputs alone, on float32 values, indices or flags."""
    if op.kind not in KERNELS or op.kind in _NOT_FUNCTIONS or op.has_effects or op.activation not in CLAMPS:
        return False
    return all(
        value.type in _PLAIN_TYPES
        and not value.tensor.is_quantized
        and (value.is_constant or 0 not in value.tensor.shape)
        for value in op.operands
    )


def rule(*of_kinds: str) -> Callable[[Callable[[Op, Draft], bool]], Rule]:
    """Like the driver's `rule`, but tried on plain operators only."""

    def make(rewrite: Callable[[Op, Draft], bool]) -> Rule:
        made = driver.rule(*of_kinds)(rewrite)
        return replace(made, rewrite=lambda op, draft: is_plain(op) and rewrite(op, draft))

    return make


def source(value: Value | None, *of_kinds: str, may_be_fused: bool = False) -> Op | None:
    """The plain operator of one of these kinds that writes `value`."""
    op = produced_by(value, *of_kinds, may_be_fused=may_be_fused)
    return op if op and is_plain(op) else None


def private_source(value: Value | None, *of_kinds: str, may_be_fused: bool = False) -> Op | None:
    """Like `source`, if `value` is read only once and is no output of the model."""
    return source(value, *of_kinds, may_be_fused=may_be_fused) if value and len(value.uses) == 1 else None


def is_constant(value: Value | None) -> bool:
    """Float16 and sparse weights count, through the operator that decodes them. Quantized ones do not."""
    while value and value.producer and value.producer.kind in DECODERS:
        value = value.producer.input(0)
    if not (value and value.is_constant) or value.tensor.is_quantized or value.tensor.compression:
        return False
    return value.type in (*_PLAIN_TYPES, TensorType.FLOAT16)


def data(value: Value) -> np.ndarray:
    """The values of what `is_constant`."""
    if value.producer:
        return data(value.producer.sources[0]).astype(value.tensor.dtype, copy=False)
    return value.tensor.data


def scalar(value: Value | None) -> float | None:
    return data(value).item() if value and value.tensor.size == 1 and is_constant(value) else None


def integers(value: Value | None) -> Shape | None:
    return tuple(data(value).ravel().tolist()) if value and is_constant(value) else None


def permutation(op: Op | None) -> Shape | None:
    """Of a TRANSPOSE."""
    order = integers(op.input(1)) if op and op.kind == "TRANSPOSE" and is_plain(op) else None
    return None if order is None else tuple(axis % len(order) for axis in order)


def reduced_axes(op: Op) -> Shape | None:
    axes, count = integers(op.input(1)), rank(op.sources[0])
    return None if axes is None or count < 1 else tuple(sorted({axis % count for axis in axes}))


def with_constant(op: Op | None) -> Iterator[tuple[Value, Value]]:
    """The activation and the constant of a commutative operator, if it has one of each."""
    return ((x, other) for x, other in either_way(op) if is_constant(other) and not is_constant(x))


def is_twin(a: Op, b: Op) -> bool:
    """Whether two plain operators compute the same values from the same tensors."""
    if a.kind != b.kind or len(a.inputs) != len(b.inputs) or len(a.outputs) != len(b.outputs):
        return False
    if a.kind in REDUCTIONS and reduced_axes(a) is not None:
        has_same_inputs = a.input(0) is b.input(0) and reduced_axes(a) == reduced_axes(b)
    else:
        orders = [list(b.inputs), b.inputs[::-1]] if a.kind in ("ADD", "MUL") else [list(b.inputs)]
        has_same_inputs = any(all(map(_is_same, a.inputs, order)) for order in orders)
    return has_same_inputs and _settings(a) == _settings(b)


def _is_same(a: Value | None, b: Value | None) -> bool:
    if a is b or not (a and b and is_constant(a) and is_constant(b)):
        return a is b
    if (a.type, a.tensor.shape) != (b.type, b.tensor.shape):
        return False
    first, second = data(a).ravel(), data(b).ravel()
    # Large weights nearly always differ at their start.
    return first[:16].tobytes() == second[:16].tobytes() and first.tobytes() == second.tobytes()


def _settings(op: Op) -> object:
    """What decides the result besides the inputs. An absent option counts as zero."""
    ignored = ("pot_scale_int16", "quantized_bias_type")
    options = {k: v for k, v in op.options.items() if v and v != "NONE" and k not in ignored}
    return options, [(v.type, v.tensor.shape if op.kind == "RESHAPE" else ()) for v in op.outputs]
