"""The quantizer's steps, each from a graph to a graph."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import DataError, UnsupportedError, warn
from ..graph import Graph, TensorType
from ..graph.edit.draft import Draft, Op, Value, floats
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.ends import entry_points
from . import litert
from .boundaries import set_input_types, set_output_types, types_for
from .constants import narrow_indices, quantize_layer, quantize_operands
from .counterparts import counterpart_operators, with_counterparts
from .grids import (
    Conversions,
    drop_ranges,
    impose_joined_grids,
    rescale_joined_inputs,
    set_types,
    settle_outputs,
)
from .guards import guard
from .hazards import Hazards
from .loops import loop_controls
from .masks import bound_infinities, check_ranges, narrow_masks
from .narrowing import inherit_ranges, narrow_ranges
from .preparation import (
    FLOAT,
    clear_tables,
    fold_weights,
    open_float_drafts,
    precision_of,
    requested_precision,
)
from .propagation import (
    convert_joined_inputs,
    converted_to,
    joins,
    propagate_backward,
    propagate_forward,
    remove_redundant_conversions,
)
from .rules import FILTERED, LITERT, Rules, rules_for
from .scales import FLOAT32, TOP, activation_table, without_range
from .seams import FloatPart, float_part, share_grids
from .settings import Precision, Settings
from .shared_masks import share_mask_grids
from .ties import share_ranges, tie_grids
from .weights import (
    float_filter,
    quantize_bias,
    quantize_data_constants,
    quantize_filter,
    quantize_joined_constants,
    round_filter,
)
from .widths import apply_forms, follow_neighbours


def round_weights(graph: Graph, settings: Settings) -> Graph:
    """A float model whose filters have the values that they will have as integers. Ranges are cleared."""
    drafts = open_float_drafts(graph)
    clear_tables(drafts)
    for op in (op for draft in drafts for op in draft.operators()):
        if (precision := precision_of(op, settings)).type.is_integer:
            round_filter(op, precision)
    return close_drafts(graph, drafts)


def quantize_weights(graph: Graph, type: TensorType) -> Graph:
    """As ONE does: integer filters, by channel, but for TRANSPOSE_CONV's and those that have a table."""
    drafts = open_drafts(graph)
    for draft in drafts:
        fold_weights(draft)
    filters = {op: float_filter(op) for draft in drafts for op in draft.operators()}
    ops = [
        op
        for op, filter in filters.items()
        if filter and not filter.table.scale and op.kind != "TRANSPOSE_CONV"
    ]
    if not ops:
        warn("no convolution or FULLY_CONNECTED has a plain float filter, so no weight was quantized")
    for op in ops:
        quantize_filter(op, Precision(type))
    return close_drafts(graph, drafts)


def check_boundaries(
    graph: Graph, settings: Settings, entry: int
) -> tuple[list[TensorType], list[TensorType]]:
    subgraph, default = graph.subgraphs[entry], settings.default.type
    return (
        types_for(subgraph.input_tensors, settings.input_types, default, "input"),
        types_for(subgraph.output_tensors, settings.output_types, default, "output"),
    )


def quantize_graph(graph: Graph, settings: Settings, entry: int = 0) -> Graph:
    """The integer model for a float one that has ranges recorded on its tensors."""
    drafts = open_float_drafts(graph)
    if not any(floats(draft.activations()) for draft in drafts):
        raise UnsupportedError("the model computes nothing in float32, so there is nothing to quantize")
    if not any(value.range for draft in drafts for value in floats(draft.activations())):
        raise DataError(
            "the model has no recorded ranges. Give calibration data or saved ranges, or record them first."
        )
    types = [_end_types(graph, settings, entry, draft.index) for draft in drafts]
    if settings.ties or not settings.is_faithful:
        settings = replace(settings, layers=with_counterparts(settings.layers, graph, entry))
    if settings.ties:
        settings = share_ranges(drafts, settings, types)
    hazards, controls = Hazards(), loop_controls(drafts)
    for draft in drafts:
        with float_part(draft, *types[draft.index], mixes_int8=rules_for(settings) is LITERT) as part:
            if not settings.is_faithful:
                inherit_ranges(draft)
            layers = _choose_precisions(draft, settings, controls, hazards)
            quantize = _quantize_faithfully if settings.is_faithful else _quantize_finely
            quantize(draft, layers, settings, part, hazards)
    if settings.ties:
        share_mask_grids(counterpart_operators(graph, drafts, entry))
        tie_grids(drafts, settings)
    hazards.report()
    return close_drafts(graph, drafts)


def _end_types(
    graph: Graph, settings: Settings, entry: int, index: int
) -> tuple[list[TensorType], list[TensorType]]:
    subgraph = graph.subgraphs[index]
    if index not in entry_points(graph):
        # Nothing rescales a tensor on its way into or out of a branch or loop, so it travels as float.
        return [t.type for t in subgraph.input_tensors], [t.type for t in subgraph.output_tensors]
    if index != entry:
        # A list is for the entry's own ends, and so is the type of a lone input of token ids.
        inputs, outputs = (
            given if len(given) == 1 and (given[0].is_float or given[0] in TOP) else ()
            for given in (settings.input_types, settings.output_types)
        )
        settings = replace(settings, input_types=inputs, output_types=outputs)
    return check_boundaries(graph, settings, index)


def _quantize_finely(
    draft: Draft, layers: Mapping[Op, Precision], settings: Settings, part: FloatPart, hazards: Hazards
) -> None:
    """The best model for these precisions and ranges."""
    rules = rules_for(settings)
    narrow_masks({op: precision.type for op, precision in layers.items()}, as_one=False, derive_tops=True)
    narrow_ranges(draft)
    check_ranges(draft)
    hazards.inspect_ranges(draft)
    layers = apply_forms(draft, layers)
    follow_neighbours(draft, layers, settings, part)

    conversions = Conversions(rules, settings.narrow_ranges)
    set_types(draft, layers, part, conversions)
    imposed = impose_joined_grids(draft, rules)
    for op in draft.operators():
        if (precision := layers.get(op, FLOAT)).type.is_float:
            settle_outputs(op, rules, imposed)
            continue
        narrow_indices(op)
        if joins(op, rules):
            settle_outputs(op, rules, imposed)
            hazards.inspect_join(op)
            rescale_joined_inputs(op, rules, conversions)
            quantize_joined_constants(op)
            continue
        bound_infinities(op)
        hazards.inspect_factors(op, precision.type)
        quantize_operands(op, precision)
        settle_outputs(op, rules, imposed)
        if op.kind in FILTERED:
            quantize_layer(op, precision)
        elif op.kind == "CAST":
            op.set_options(in_data_type=op.sources[0].type, out_data_type=op.outputs[0].type)
        if rules.strict:
            guard(op, conversions)

    for op in draft.operators() if rules.strict else ():
        if not litert.accepts_scales(op):
            hazards.left_float(op)
            _compute_in_float(draft, op)
    for op in draft.operators() if rules.strict else ():
        litert.raise_version(op)
    drop_ranges(draft, keep_on_integers=settings.save_min_max)


def _quantize_faithfully(
    draft: Draft, layers: Mapping[Op, Precision], settings: Settings, part: FloatPart, hazards: Hazards
) -> None:
    rules = rules_for(settings)
    check_ranges(draft)
    integer = {op: precision for op, precision in layers.items() if precision.type.is_integer}
    narrow_masks({op: precision.type for op, precision in layers.items()}, settings.as_one)
    hazards.inspect_ranges(draft)

    _quantize_activations(draft, layers, settings.default.type, rules)
    remove_redundant_conversions(draft)
    share_grids(part.exits)
    propagate_backward(draft, rules)
    share_grids(part.entries)
    for op, precision in integer.items():
        if not joins(op, rules):
            bound_infinities(op)
            hazards.inspect_factors(op, precision.type)
            quantize_data_constants(op, precision)
    propagate_forward(draft, rules)

    for op, precision in integer.items():
        if joins(op, rules):
            hazards.inspect_join(op)
            quantize_joined_constants(op)
            if rules.strict:
                convert_joined_inputs(op)
        elif op.kind in FILTERED:
            quantize_filter(op, precision)
            hazards.saturated(quantize_bias(op))
        elif op.kind == "CAST":
            op.set_options(in_data_type=op.sources[0].type, out_data_type=op.outputs[0].type)
        if rules.strict and not litert.accepts_scales(op):
            hazards.left_float(op)
            _compute_in_float(draft, op)

    set_input_types(draft, part.input_types, rules)
    set_output_types(draft, part.output_types, rules)
    remove_redundant_conversions(draft)
    for op in draft.operators() if rules.strict else ():
        litert.raise_version(op)
    if not settings.save_min_max:
        for value in {*draft.inputs, *(value for op in draft.operators() for value in op.operands)}:
            value.update(quantization=without_range(value.table) if value.table.scale else None)


def _choose_precisions(
    draft: Draft, settings: Settings, controls: set[Op], hazards: Hazards
) -> dict[Op, Precision]:
    """For each operator that has a float operand."""
    layers = {}
    for op in draft.operators():
        if not (operands := floats(op.operands)):
            continue
        layers[op] = FLOAT if op in controls else precision_of(op, settings)
        if requested_precision(op, settings).type.is_float:
            continue
        if layers[op].type.is_float:
            hazards.left_float(op)
        elif missing := [value for value in operands if not (value.is_constant or value.range)]:
            hazards.unrecorded(missing[0])
            layers[op] = FLOAT
    return layers


def _quantize_activations(
    draft: Draft, layers: Mapping[Op, Precision], default: TensorType, rules: Rules
) -> None:
    """Give each its operator's type. An operator of another type than the model's gets conversions."""
    for value in floats(draft.activations()):
        type = layers[value.producer].type if value.producer else default
        if value.range and type.is_integer:
            value.update(type=type, quantization=activation_table(value.range, type))

    exceptions = {op: precision.type for op, precision in layers.items() if precision.type is not default}
    outputs = [value for op in exceptions for value in op.outputs if value.range]
    draft.redirect({v: converted_to(v, default, rules) for v in outputs if v.is_float or v.is_quantized})
    as_float: dict[Value, Value] = {}
    for op, type in exceptions.items():
        converted = as_float if type.is_float else {}  # as in ONE, each integer reader has its own
        for position, source in enumerate(op.inputs):
            if source and source.is_quantized and not source.is_constant:
                op.inputs[position] = converted.setdefault(source, converted_to(source, type, rules))


def _compute_in_float(draft: Draft, op: Op) -> None:
    """For an operator whose scales, now final, turn out to be more than its integer kernel takes."""
    op.inputs = [v.converted("_Dequantize", FLOAT32) if v and v.is_quantized else v for v in op.inputs]
    for output in (value for value in op.outputs if value.is_quantized):
        draft.redirect({output: output.converted("_Quantize", output.type, output.table)})
        output.update(type=FLOAT32, quantization=None)
