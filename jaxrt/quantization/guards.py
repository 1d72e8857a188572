"""Keep integer operators within what LiteRT's kernels compute rightly. Their inputs' scales are final."""

import numpy as np

from ..graph import Quantization
from ..graph.edit.draft import Op, Value, computed, new_constant
from .forms import new_operator
from .grids import Conversions
from .scales import INT16, TOP, with_scale, without_range

# ADD and SUB shift their inputs up by 15 or 20 bits, and abort unless the way back is a shift down.
_MOST_SCALE_RATIO = {2: 2**13, 1: 2**18}
# DIV shifts by more than 31 bits, with any result, where a quotient is under half a step but not zero.
_LEAST_QUOTIENT = 0.51


def guard(op: Op, conversions: Conversions) -> None:
    output = op.outputs[0]
    if op.kind in ("ADD", "SUB"):
        op.set_options(pot_scale_int16=False)
        least = max(v.table.scale[0] for v in op.sources) / _MOST_SCALE_RATIO[output.tensor.dtype.itemsize]
        output.update(quantization=with_scale(output.table, max(output.table.scale[0], least)))
    elif op.kind in ("SQRT", "RSQRT"):
        op.inputs[0] = _at_least(op.sources[0], 0, output.name)  # a negative value stops the model
    elif op.kind == "DIV":
        _guard_division(op, conversions)
    elif op.kind == "CAST":
        _cast_to_whole_numbers(op)


def _guard_division(op: Op, conversions: Conversions) -> None:
    (dividend, divisor), output = op.sources, op.outputs[0]
    if divisor.range and divisor.range[0] < 0:
        op.inputs[1] = _bounded(divisor, "MINIMUM", -1, output.name)
    else:
        op.inputs[1] = _at_least(divisor, 1, output.name)
    steps = abs(dividend.tensor.data.astype(int)) if dividend.is_constant else np.array(1)
    fewest = steps[steps > 0].min(initial=TOP[INT16])
    least = _LEAST_QUOTIENT * output.table.scale[0] * divisor.table.scale[0] * 2**15
    if dividend.table.scale[0] * fewest < least:
        op.inputs[0] = conversions.to_grid(dividend, with_scale(dividend.table, least))


def _least_step(value: Value) -> int:
    """How far above zero the tensor is sure to be."""
    op, zero_point = value.producer, value.table.zero_point[0]
    if op and op.kind == "MAXIMUM" and op.sources[1].is_constant:
        return int(op.sources[1].tensor.data.min()) - zero_point
    if op and op.kind == "SQRT":
        least = max(_least_step(op.sources[0]), 0) * op.sources[0].table.scale[0]
        return int(least**0.5 / value.table.scale[0] / 2)
    return int(np.iinfo(value.tensor.dtype).min) - zero_point


def _at_least(value: Value, steps: int, reader: str) -> Value:
    return value if _least_step(value) >= steps else _bounded(value, "MAXIMUM", steps, reader)


def _bounded(value: Value, kind: str, steps: int, reader: str) -> Value:
    bound = new_constant(f"{reader}_bound", np.array(value.table.zero_point[0] + steps, value.tensor.dtype))
    bound.update(quantization=without_range(value.table))
    return computed(value.copy(name=f"{reader}_bounded"), new_operator(kind), [value, bound])


def _cast_to_whole_numbers(op: Op) -> None:
    """CAST ignores scales, so it writes int16 with a scale of 1, and a QUANTIZE follows."""
    output = op.outputs[0]
    whole = output.copy(name=f"{output.name}_whole", type=INT16, quantization=Quantization((1.0,), (0,)))
    op.set_options(out_data_type=INT16)
    op.become(new_operator("QUANTIZE"), [computed(whole, op.operator, op.sources)])
