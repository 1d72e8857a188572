"""Give each activation its type and grid, with a conversion wherever a reader needs another."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..graph import Quantization, TensorType
from ..graph.edit.draft import Draft, Op, Range, Value, floats
from .propagation import joins
from .rules import WHOLE_NUMBERS, Rules
from .scales import FLOAT32, INT8, INT16, UINT8, ends_of, fine_table, same_scale, with_scale
from .seams import FloatPart, share_grids
from .settings import Precision

_EXACT_WIDENING = 128  # 255 steps of this many still fit in int16


class Conversions:
    """Makes each conversion once, however many read it."""

    def __init__(self, rules: Rules, narrow_ranges: Mapping[str, Range]) -> None:
        self._rules, self._narrow_ranges = rules, narrow_ranges
        self._made: dict[Value, dict[object, Value]] = {}

    def to_type(self, value: Value, type: TensorType) -> Value:
        if value.type is type or not value.range:
            return value
        if self._rules.strict and {value.type, type} == {UINT8, INT16}:
            value = self.to_type(value, INT8)  # LiteRT converts int16 to no other
        bounds = value.range if type is INT16 else self._narrow_ranges.get(value.name, value.range)
        assert bounds is not None
        return self._once(value, type, type, fine_table(bounds, type) if type.is_integer else None)

    def to_grid(self, value: Value, table: Quantization) -> Value:
        if same_scale(value.table, table):
            return value
        return self._once(value, (table.scale, table.zero_point), value.type, table)

    def _once(self, value: Value, key: object, type: TensorType, table: Quantization | None) -> Value:
        made = self._made.setdefault(value, {})
        if key not in made:
            earlier = sum(other.type.is_integer for other in made.values())
            suffix = "_Dequantize" if type.is_float else f"_Quantize{earlier or ''}"
            made[key] = value.converted(suffix, type, table)
        return made[key]


def set_types(
    draft: Draft, layers: Mapping[Op, Precision], part: FloatPart, conversions: Conversions
) -> None:
    """Each tensor gets its writer's type, and the grid of its own range."""
    real = set(floats(draft.activations()))
    given = dict(zip(draft.inputs, part.input_types, strict=True))
    for value in real:
        type = layers[value.producer].type if value.producer else given[value]
        if value.range and type.is_integer:
            value.update(type=type, quantization=fine_table(value.range, type))
    for op, precision in layers.items():
        op.inputs = [conversions.to_type(v, precision.type) if v and v in real else v for v in op.inputs]
    draft.outputs = [
        conversions.to_type(value, type) if value in real else value
        for value, type in zip(draft.outputs, part.output_types, strict=True)
    ]
    share_grids(part.exits)
    entering = ((op, neighbour) for value, neighbour in part.entries.items() for op in value.readers)
    share_grids({op.outputs[0]: neighbour for op, neighbour in entering if op.kind == "QUANTIZE"})


def impose_joined_grids(draft: Draft, rules: Rules) -> set[Value]:
    """What only a join reads is written on the join's grid, and so is rounded once. Returns those tensors."""
    imposed: set[Value] = set()
    for op in reversed(draft.operators()):
        hands_on = op.kind in rules.forwarding and len(op.outputs) == 1 and op.outputs[0] in imposed
        if hands_on or (op.outputs and joins(op, rules)):
            for value in _varying(op):
                if len(value.readers) == 1:
                    _take_grid(value, op.outputs[0].table)
                    imposed.add(value)
    return imposed


def settle_outputs(op: Op, rules: Rules, imposed: set[Value]) -> None:
    """Apply the grid that the operator's inputs or its kind decide, once the inputs' own are final."""
    kind = "TANH" if op.activation == "TANH" else op.kind
    sources = [value for value in op.sources if value.is_quantized]
    for output in (value for value in op.outputs if value.is_quantized):
        if kind in rules.fixed:
            output.update(quantization=with_scale(output.table, *rules.fixed[kind][output.type]))
        elif kind in WHOLE_NUMBERS:
            output.update(quantization=with_scale(output.table, math.ceil(output.table.scale[0])))
        elif not sources:
            continue
        elif kind in rules.forwarding and sources[0].type is output.type:
            _take_grid(output, sources[0].table)
        elif output in imposed:
            continue
        elif kind == "QUANTIZE" and output.type is INT16 and sources[0].type is not INT16:
            output.update(quantization=with_scale(output.table, sources[0].table.scale[0] / _EXACT_WIDENING))
        elif joins(op, rules) and _holds_result(sources, output):
            _take_grid(output, sources[0].table)


def rescale_joined_inputs(op: Op, rules: Rules, conversions: Conversions) -> None:
    if rules.strict or op.kind != "CONCATENATION":  # ONE's rescales by itself
        varying, table = _varying(op), op.outputs[0].table
        op.inputs = [conversions.to_grid(v, table) if v and v in varying else v for v in op.inputs]


def drop_ranges(draft: Draft, keep_on_integers: bool) -> None:
    for value in {*draft.inputs, *(value for op in draft.operators() for value in op.operands)}:
        if value.type is FLOAT32 or not value.table.scale:
            value.update(quantization=None)
        elif not keep_on_integers:
            value.update(quantization=replace(value.table, min=(), max=()))


def _varying(op: Op) -> list[Value]:
    return [value for value in op.sources if value.is_quantized and not value.is_constant]


def _take_grid(value: Value, table: Quantization) -> None:
    value.update(quantization=with_scale(value.table, table.scale[0], table.zero_point[0]))


def _holds_result(sources: list[Value], output: Value) -> bool:
    """Whether the inputs have one grid, which reaches to within a step of the output's range."""
    table = sources[0].table
    (low, high), step = ends_of(table, output.type), table.scale[0]
    is_shared = all(same_scale(value.table, table) for value in sources)
    return is_shared and low - step <= output.table.min[0] and output.table.max[0] <= high + step
