"""Give arithmetic with constants one form, MUL and ADD, and merge what follows its like."""

import math

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import MASK_LEVEL, REARRANGING, kinds
from ..building import elementwise, folded, operator
from ..matching import data, is_constant, private_source, reduced_axes, rule, scalar, with_constant
from ..shapes import dims, fits_into

_STEPS = kinds(
    "FLOOR CEIL ROUND CAST FLOOR_DIV FLOOR_MOD EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
)


def _feeds_step(value: Value, depth: int = 3) -> bool:
    """Whether a change in its last bit could soon flip a rounding or a comparison."""
    passing = REARRANGING | {"ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM"}
    return any(
        op.kind in _STEPS or (depth > 0 and op.kind in passing and _feeds_step(op.outputs[0], depth - 1))
        for op in value.readers
    )


def _is_normal(values: np.ndarray) -> bool:
    """Neither overflowed nor so small that a processor takes it for zero."""
    return bool((np.isfinite(values) & (np.abs(values) >= np.finfo(np.float32).tiny)).all())


@rule("DIV")
def div_to_mul(op: Op, draft: Draft) -> bool:
    x, divisor = op.sources
    if not (x.is_float and is_constant(divisor)) or _feeds_step(op.outputs[0]):
        return False
    with np.errstate(all="ignore"):
        factor = 1 / data(divisor)
    if not _is_normal(factor):
        return False
    op.become(operator("MUL", fused_activation_function=op.activation), [x, folded(divisor, factor)])
    return True


@rule("SUB")
def sub_to_add(op: Op, draft: Draft) -> bool:
    x, offset = op.sources
    if not (x.is_float and is_constant(offset)):
        return False
    op.become(operator("ADD", fused_activation_function=op.activation), [x, folded(offset, -data(offset))])
    return True


@rule("POW")
def pow_to_mul(op: Op, draft: Draft) -> bool:
    """A square."""
    x, exponent = op.sources
    if scalar(exponent) != 2 or not fits_into(exponent.tensor.shape, x):
        return False
    op.become(operator("MUL"), [x, x])
    return True


@rule("ADD", "MUL")
def merge_constant_arithmetic(op: Op, draft: Draft) -> bool:
    """(x + a) + b, or (x * a) * b."""
    for middle, second in with_constant(op):
        for x, first in with_constant(private_source(middle, op.kind)):
            a, b = data(first), data(second)
            if not x.is_float or math.prod(np.broadcast_shapes(a.shape, b.shape)) > max(a.size, b.size):
                return False
            with np.errstate(all="ignore"):
                both = a + b if op.kind == "ADD" else a * b
            # A huge term is there to swamp x, which it would no longer do if it cancelled first.
            is_safe = (
                (np.abs(a) < -MASK_LEVEL).all() if op.kind == "ADD" else _is_normal(both[(a != 0) & (b != 0)])
            )
            if is_safe and not _feeds_step(op.outputs[0]):
                op.inputs = [x, folded(second, both)]
                return True
    return False


@rule("MUL")
def sum_to_mean(op: Op, draft: Draft) -> bool:
    for total, factor in with_constant(op):
        reduction = private_source(total, "SUM")
        if not (
            reduction and total.is_float and op.activation == "NONE" and (axes := reduced_axes(reduction))
        ):
            continue
        sizes = [(dims(reduction.sources[0]) or ())[axis] for axis in axes]
        is_mean = -1 not in sizes and math.isclose((scalar(factor) or 0) * math.prod(sizes), 1, rel_tol=1e-6)
        if is_mean and fits_into(factor.tensor.shape, total):
            op.become(operator("MEAN", **reduction.options), reduction.inputs)
            return True
    return False


@rule("MEAN")
def merge_means(op: Op, draft: Draft) -> bool:
    first = private_source(op.input(0), "MEAN")
    earlier, later = reduced_axes(first) if first else None, reduced_axes(op)
    if not (first and earlier and later and op.outputs[0].is_float):
        return False
    if bool(first.options.get("keep_dims")) != bool(op.options.get("keep_dims")):
        return False
    x = first.sources[0]
    left = [a for a in range(len(x.tensor.shape)) if first.options.get("keep_dims") or a not in earlier]
    op.inputs = [x, folded(op.sources[1], np.array(sorted({*earlier, *(left[axis] for axis in later)})))]
    return True


@rule("DIV")
def sqrt_div_to_rsqrt_mul(op: Op, draft: Draft) -> bool:
    root = private_source(op.input(1), "SQRT")
    if not root or dims(root.sources[0]) is None:
        return False
    factor = elementwise("RSQRT", root.sources, root.outputs[0], "/reciprocal")
    op.become(operator("MUL", fused_activation_function=op.activation), [op.sources[0], factor])
    return True
