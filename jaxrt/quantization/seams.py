"""A partly quantized subgraph: set its integer operators aside, and join them to the rest again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..graph import Quantization, TensorType
from ..graph.edit.draft import Draft, Op, Value, floats
from .scales import INT8, INT16, UINT8, same_scale

_MIDDLE = {UINT8: 128, INT8: 0, INT16: 0}


def is_integer_already(op: Op) -> bool:
    """So are the QUANTIZE and DEQUANTIZE at the edges of the integer part."""
    return any(value.is_quantized and not value.is_constant for value in op.operands)


@dataclass(frozen=True)
class FloatPart:
    """`entries` and `exits` pair a float tensor with the integer one that it comes from, or becomes."""

    input_types: list[TensorType]
    output_types: list[TensorType]
    entries: dict[Value, Value]
    exits: dict[Value, Value]


@contextmanager
def float_part(
    draft: Draft, input_types: Sequence[TensorType], output_types: Sequence[TensorType], mixes_int8: bool
) -> Iterator[FloatPart]:
    """Within it, `draft` is a float model. What crosses to or from the integer part is an output or input.

    `mixes_int8` lets one QUANTIZE join int8 and int16, which LiteRT can do and ONE cannot.
    """
    kept = dict.fromkeys(filter(is_integer_already, draft.operators()))
    inputs, outputs = draft.inputs, list(draft.outputs)
    exits = {
        op.sources[0]: op.outputs[0]
        for op in kept
        if op.kind == "QUANTIZE" and op.sources[0].is_float and len(op.sources[0].readers) == 1
    }
    stand_ins = {value: Value(value.tensor) for op in kept for value in op.outputs if not value.is_quantized}
    rest = [op for op in draft.operators() if op not in kept]
    for op in rest:
        op.inputs = [stand_ins.get(value, value) if value else None for value in op.inputs]
    sources = {value: type for value, type in zip(inputs, input_types, strict=True) if not value.is_quantized}

    # Each result is a place in a list of operands, and the type that is wanted there.
    results: list[tuple[Any, int, TensorType]] = [
        (outputs, position, type)
        for position, (value, type) in enumerate(zip(outputs, output_types, strict=True))
        if type is not value.type or not (value.is_quantized or value in stand_ins)
    ]
    results += [
        (op.inputs, position, value.type)
        for op in kept
        for position, value in enumerate(op.inputs)
        if value
        and (
            (value.producer and value.producer not in kept)
            or sources.get(value, value.type) is not value.type
        )
    ]
    sources |= {value: value.type for value in stand_ins.values()}
    draft.inputs = list(sources)
    draft.outputs = [stand_ins.get(values[i], values[i]) for values, i, _ in results]
    for op in kept:
        op.pin(False)
    entries = {stand_ins[op.outputs[0]]: op.sources[0] for op in kept if op.kind == "DEQUANTIZE"}
    yield FloatPart(list(sources.values()), [type for *_, type in results], entries, exits)
    draft.redirect({stand_in: value for value, stand_in in stand_ins.items()})
    for (values, position, _), value in zip(results, draft.outputs, strict=True):
        values[position] = value
    for op in kept:
        op.pin(op.has_effects)
    draft.inputs, draft.outputs = inputs, outputs
    for value in floats(stand_ins):
        value.update(quantization=None)
    _bypass_floats(draft, set(kept), mixes_int8)


def share_grids(pairs: dict[Value, Value]) -> None:
    """Give each newly quantized tensor the grid of its integer neighbour, so that a seam rounds nothing."""
    for value, neighbour in pairs.items():
        same_width = value.tensor.dtype.itemsize == neighbour.tensor.dtype.itemsize
        if value.is_quantized and _has_one_scale(neighbour) and same_width:
            zero_point = sum(neighbour.table.zero_point) + _MIDDLE[value.type] - _MIDDLE[neighbour.type]
            own = value.table
            value.update(quantization=Quantization(neighbour.table.scale, (zero_point,), own.min, own.max))


def _has_one_scale(value: Value) -> bool:
    return value.type in _MIDDLE and len(value.table.scale) == 1


def _bypass_floats(draft: Draft, kept: set[Op], mixes_int8: bool) -> None:
    """A DEQUANTIZE and a QUANTIZE, of which one is new, become one QUANTIZE, or nothing."""
    same: dict[Value, Value] = {}
    for op in (op for op in draft.operators() if op.kind == "QUANTIZE"):
        before, result = op.sources[0].producer, op.outputs[0]
        if not before or before.kind != "DEQUANTIZE" or (before in kept) == (op in kept):
            continue
        source = same.get(before.sources[0], before.sources[0])
        can_convert = mixes_int8 or {source.type, result.type} != {INT8, INT16}
        if _has_one_scale(source) and _has_one_scale(result) and can_convert:
            op.inputs[0] = source
            is_named = op in kept and result.is_output
            if source.type is result.type and same_scale(source.table, result.table) and not is_named:
                same[result] = source
    draft.redirect(same)
