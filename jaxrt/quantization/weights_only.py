"""Store filters and embedding tables as integers, in a model whose activations stay float."""

from collections.abc import Sequence

import numpy as np

from ..errors import UnsupportedError, quoted, warn
from ..graph import Graph, Operator, TensorType
from ..graph.edit.draft import Draft, Op, Value, computed, new_constant
from ..graph.edit.opening import close_drafts
from ..graph.kinds import TABLE_POSITION
from .embeddings import embedding_of, tie_heads
from .preparation import clear_tables, open_float_drafts
from .scales import INT4, INT8
from .settings import Precision, WeightsOnly
from .weight_formats import Rounded, WeightFormat, format_for, layer_format, stored
from .weights import finite_values, float_filter, quantize_filter

_LOOKUP_VERSIONS = {INT8: 3, INT4: 4}
_LEAST_COLUMNS = 16  # shorter rows, such as anchor boxes, need their bits and would save little


def quantize_weights_only(graph: Graph, types: WeightsOnly) -> Graph:
    drafts = open_float_drafts(graph)
    clear_tables(drafts)
    store_weights(drafts, types)
    return close_drafts(graph, drafts)


def store_weights(drafts: Sequence[Draft], types: WeightsOnly) -> None:
    """Round every filter and table that is still float to the nearest steps."""
    for draft in drafts:
        if types.has_tables:
            tie_heads(draft)
        tables = {op: table for op in draft.operators() if types.has_tables and (table := embedding_of(op))}
        filters: dict[Value, Value] = {}
        for op in draft.operators():
            if (filter := float_filter(op)) and (format := layer_format(op, types)):
                if format.group_size:
                    op.inputs[1] = _nearest(filter, format)
                else:
                    quantize_filter(op, Precision(format.type))
                filters[filter] = op.sources[1]
        for op, table in tables.items():
            own = types.layers.get(op.outputs[0].name)
            if own is None and table in filters:
                _look_up(op, filters[table])
            elif own.is_integer if own else table.tensor.shape[1] >= _LEAST_COLUMNS:
                type = own or (INT8 if types.type is INT4 else types.type)
                _look_up(op, _nearest(table, format_for(type, types, table)))
    _report(drafts, types)


def _nearest(constant: Value, format: WeightFormat) -> Value:
    values = finite_values(constant)
    rounded = Rounded.nearest(format.slices(values), format)
    return stored(constant, rounded.steps.reshape(values.shape), rounded.scale, format)


def _look_up(op: Op, table: Value) -> None:
    """ONE's GATHER decodes GGML's blocks. Any other table takes an EMBEDDING_LOOKUP, of a list of int32."""
    if table.type.is_integer and op.kind == "GATHER":
        indices, result = op.sources[1], op.outputs[0]
        if indices.type is not TensorType.INT32:
            options = {"in_data_type": indices.type, "out_data_type": TensorType.INT32}
            narrow = indices.copy(name=f"{result.name}/indices", type=TensorType.INT32, quantization=None)
            indices = computed(narrow, Operator("CAST", (), (), "CastOptions", options), [indices])
        count = -1 if -1 in indices.tensor.signature else indices.tensor.size
        flat = _shaped(indices, f"{result.name}/list", indices.tensor.size, count)
        rows = _shaped(result, f"{result.name}/rows", indices.tensor.size, count, table.tensor.shape[1])
        lookup = Operator("EMBEDDING_LOOKUP", (), (), version=_LOOKUP_VERSIONS.get(table.type, 1))
        rows = computed(rows, lookup, [computed(flat, *_reshape(indices, flat)), table])
        if result.tensor.signature.count(-1) > 1:  # which no constant can say
            op.become(Operator("RESHAPE", (), ()), [rows, _shape_of_rows(indices, result)])
        else:
            op.become(*_reshape(rows, result))
    else:
        op.inputs[TABLE_POSITION[op.kind]] = table


def _shape_of_rows(indices: Value, result: Value) -> Value:
    """The shape of `result` as the model runs: that of the indices, and then a row's length."""
    rank = len(result.tensor.shape)
    measure = Operator("SHAPE", (), (), "ShapeOptions", {"out_type": TensorType.INT32})
    leading = computed(_shaped(indices, f"{result.name}/counts", rank - 1, rank - 1), measure, [indices])
    length = new_constant(f"{result.name}/length", np.array(result.tensor.shape[-1:], np.int32))
    join = Operator("CONCATENATION", (), (), "ConcatenationOptions", {"axis": 0})
    return computed(_shaped(indices, f"{result.name}/shape", rank, rank), join, [leading, length])


def _shaped(like: Value, name: str, declared: int, count: int, *rest: int) -> Value:
    return like.copy(name=name, shape=(declared, *rest), shape_signature=(-1, *rest) if count < 0 else None)


def _reshape(source: Value, result: Value) -> tuple[Operator, list[Value]]:
    shape = result.tensor.signature
    operator = Operator("RESHAPE", (), (), "ReshapeOptions", {"new_shape": shape})
    return operator, [source, new_constant(f"{result.name}/shape", np.array(shape, np.int32))]


def _report(drafts: Sequence[Draft], types: WeightsOnly) -> None:
    constants = [v for draft in drafts for op in draft.operators() for v in op.sources if v.is_constant]
    grouped = [v for v in constants if v.block_tables or v.type.name.startswith("GGML")]
    by_channel = [
        v for v in constants if v.tensor.is_quantized and not v.block_tables and v.type is types.type
    ]
    if types.group_size and not grouped:
        raise UnsupportedError(
            f"no weights can have groups of {types.group_size}: that takes a FULLY_CONNECTED or an embedding "
            "table whose rows are a multiple of it long. Choose another group size, or none."
        )
    if types.group_size and by_channel:
        warn(
            f"{len(by_channel)} of the filters, such as {quoted(by_channel[0].name)}, have a scale for each "
            f"channel, since they are no matrices with a multiple of {types.group_size} columns"
        )
    if not grouped and not any(value.tensor.is_quantized for value in constants):
        warn("no convolution or FULLY_CONNECTED has a plain float filter, so no weight was quantized")
