"""Activation scales: which operators fix them, and how they travel between neighbours."""

from dataclasses import replace

import numpy as np

from ..graph import Quantization, TensorType
from ..graph.edit.draft import Draft, Op, Value
from ..graph.kinds import kinds
from ..ops.quantized.values import round_away
from .masks import pads_with_lowest
from .rules import ONE, WHOLE_NUMBERS, Rules
from .scales import activation_table, same_scale

_MULTIPLE_OUTPUTS = kinds("SPLIT SPLIT_V UNPACK TOPK_V2 UNIQUE")


def _kind(op: Op) -> str:
    return "TANH" if op.activation == "TANH" else op.kind


def _data_input(op: Op) -> Value:
    return op.sources[1 if op.kind == "SPLIT" else 0]


def _deciding_kind(value: Value) -> str:
    """The operator that computed the numbers, looking back through those that only move them."""
    while value.producer and (value.producer.kind in ONE.forwarding or value.producer.kind == "QUANTIZE"):
        value = _data_input(value.producer)
    return _kind(value.producer) if value.producer else ""


def _constrained(table: Quantization, type: TensorType, kind: str, rules: Rules) -> Quantization:
    if kind in rules.fixed:
        scale, zero_point = rules.fixed[kind][type]
        return replace(table, scale=(float(np.float32(scale)),), zero_point=(zero_point,))
    if kind in WHOLE_NUMBERS:
        return replace(table, scale=(max(1.0, float(round_away(table.scale[0]))),))
    return table


def converted_to(value: Value, type: TensorType, rules: Rules) -> Value:
    """A new conversion of `value`. Its scale comes from the recorded range, not from the scale before."""
    if type.is_float:
        return value.converted("_Dequantize", type)
    assert value.range is not None
    table = _constrained(activation_table(value.range, type), type, _deciding_kind(value), rules)
    return value.converted("_Quantize", type, table)


def remove_redundant_conversions(draft: Draft) -> None:
    replacements: dict[Value, Value] = {}
    for op in draft.operators():
        if op.kind not in ("QUANTIZE", "DEQUANTIZE"):
            continue
        source, result = replacements.get(op.sources[0], op.sources[0]), op.outputs[0]
        earlier = (
            source.producer.sources[0] if source.producer and source.producer.kind == "QUANTIZE" else None
        )
        if earlier and op.kind == "QUANTIZE":
            source = earlier
        op.inputs[0] = source
        if source.type is result.type and same_scale(source.table, result.table):
            replacements[result] = source
        elif (
            earlier
            and earlier.is_float
            and result.is_float
            and not _is_passed_through(earlier, result, draft)
        ):
            replacements[result] = earlier
    draft.redirect(replacements)


def _is_passed_through(source: Value, result: Value, draft: Draft) -> bool:
    """ONE rounds a model's input that is also its output."""
    return draft.index == 0 and source in draft.inputs and result.is_output


def joins(op: Op, rules: Rules) -> bool:
    return op.kind in rules.joining and op.activation == "NONE" and op.outputs[0].is_quantized


def propagate_backward(draft: Draft, rules: Rules) -> None:
    """An input that nothing else reads takes the output's whole table."""
    for op in reversed(draft.operators()):
        if not (op.outputs and op.outputs[0].is_quantized):
            continue
        inputs = [value for value in op.sources if value.is_quantized]
        if pads_with_lowest(op):
            op.outputs[0].update(quantization=inputs[0].table)
            continue
        if op.kind in ("RESHAPE", "TRANSPOSE"):
            inputs = [v for v in inputs if not (v.producer and v.producer.kind in _MULTIPLE_OUTPUTS)]
        elif not joins(op, rules):
            continue
        for value in inputs:
            if len(value.readers) == 1:
                value.update(quantization=op.outputs[0].table)


def propagate_forward(draft: Draft, rules: Rules) -> None:
    """Fixed scales, and those that an input hands on. Both override what came backward."""
    for op in draft.operators():
        for output in (value for value in op.outputs if value.is_quantized):
            source, table = _data_input(op), output.table
            if op.kind in rules.forwarding or (rules.strict and pads_with_lowest(op)):
                table = replace(table, scale=source.table.scale, zero_point=source.table.zero_point)
            elif op.kind != "QUANTIZE":
                table = _constrained(table, output.type, _kind(op), rules)
            elif source.is_quantized and source.type is not output.type:
                table = _constrained(table, output.type, _deciding_kind(source), rules)
            output.update(quantization=table)


def convert_joined_inputs(op: Op) -> None:
    """Rescale each input that could not take the output's scale."""
    output = op.outputs[0]
    for position, value in enumerate(op.inputs):
        if value and value.is_quantized and not same_scale(value.table, output.table):
            op.inputs[position] = value.converted("_Quantize", output.type, output.table)
