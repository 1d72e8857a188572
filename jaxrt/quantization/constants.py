"""Quantize constants as finely as each convention allows, with every bias in range."""

import numpy as np

from ..graph import Quantization, TensorType
from ..graph.edit.draft import Op, Range, Value, computed, new_constant
from ..graph.kinds import TABLE_POSITION, kinds
from .embeddings import embedding_of
from .forms import new_operator
from .rules import COMPARISONS, FILTERED
from .scales import INT8, INT16, TOP, UINT4, UINT8, along, ends_of, fine_table, steps_by_table, without_range
from .schemes import FILTER_LIMITS, FilterGrid, fitting_bias, grid_along
from .settings import Precision
from .weights import (
    channel_axis,
    finite_values,
    float_constants,
    float_filter,
    is_gain,
    one_value_per_channel,
    quantize_bias,
)

_LEAST_MULTIPLIER = 2**-30  # kernels take one below 2 ** -31 for zero, and the bias is lost with the sum
_WITH_INT32_OPERANDS = kinds("PAD PADV2 MIRROR_PAD MEAN SUM REDUCE_MAX REDUCE_MIN TRANSPOSE RESHAPE")


def quantize_operands(op: Op, precision: Precision) -> None:
    """Every float constant but a filter and a bias."""
    layout, in_circle = FILTERED.get(op.kind), precision.target == "circle"
    for position, constant in float_constants(op):
        if layout and position != layout.data:
            continue
        values, type = finite_values(constant), precision.type
        if not in_circle and type is INT16 and embedding_of(op) and _is_a_filter_too(constant):
            _look_up_in_bytes(op)
            continue
        if in_circle and precision.per_channel and is_gain(op, position, values):
            table, steps = one_value_per_channel(values, type)
        elif _has_table_of_rows(op, precision):
            type, grid = UINT8, grid_along(values, UINT8, 0)
            table, steps = grid.table(0), grid.steps(values)
        else:
            values = _bounded_factors(op, position, values) if op.kind == "MUL" else values
            bounds = float(values.min(initial=0)), float(values.max(initial=0))
            table = _compared_table(op, position, bounds) or fine_table(bounds, type)
            steps = steps_by_table(values, table, type)
        op.inputs[position] = constant.storing(steps, type, without_range(table))


def _has_table_of_rows(op: Op, precision: Precision) -> bool:
    """TICO's embedding between int16 activations: uint8, with a scale for each row."""
    is_narrow = precision.type is INT16 and precision.weights in (UINT8, UINT4)
    return is_narrow and op.kind == "GATHER" and embedding_of(op) is not None


def _is_a_filter_too(table: Value) -> bool:
    return any(reader.kind == "FULLY_CONNECTED" for reader in table.readers)


def _look_up_in_bytes(op: Op) -> None:
    """LiteRT's lookups keep their type. So take the head's int8 steps, and multiply by each row's scale."""
    position, result = TABLE_POSITION[op.kind], op.outputs[0]
    table = op.sources[position]
    grid = grid_along(table.tensor.data, INT8, 0)

    def looked_up(role: str, values: np.ndarray, type: TensorType, scale: float) -> Value:
        inputs, scaled = list(op.inputs), Quantization((float(np.float32(scale)),), (0,))
        inputs[position] = stored = table.storing(values, type, scaled)
        stored.update(name=f"{table.name}/{role}")
        shape, signature = (
            (*s[:-1], values.shape[1]) for s in (result.tensor.shape, result.tensor.signature)
        )
        rows = result.copy(name=f"{result.name}/{role}", type=type, quantization=scaled, shape=shape)
        rows.update(shape_signature=signature if -1 in signature else None)
        return computed(rows, op.operator, inputs)

    unit = grid.scale.max() / TOP[INT16]
    steps = looked_up("steps", grid.steps(table.tensor.data), INT8, 1)
    scales = looked_up("scales", np.rint(grid.scale / unit), INT16, unit)
    op.become(new_operator("MUL"), [steps.converted("_Quantize", INT16, steps.table), scales])


def _compared_table(op: Op, position: int, bounds: Range) -> Quantization | None:
    """That of a comparison's other side, if it holds the constant: equal values then stay equal."""
    if op.kind not in COMPARISONS or not (other := op.sources[1 - position]).is_quantized:
        return None
    (low, high), half_step = ends_of(other.table, other.type), other.table.scale[0] / 2
    return other.table if low - half_step <= bounds[0] and bounds[1] <= high + half_step else None


def _bounded_factors(op: Op, position: int, values: np.ndarray) -> np.ndarray:
    """A factor that saturates the output with one step of the input need be no greater."""
    other, output = op.sources[1 - position], op.outputs[0]
    if other.is_constant or op.activation == "TANH":
        return values
    limit = TOP[INT16 if output.type is INT16 else UINT8] * output.table.scale[0] / other.table.scale[0]
    return values.astype(np.float64).clip(-limit, limit)


def quantize_layer(op: Op, precision: Precision) -> None:
    """The filter and the bias, once the input's and the output's scales are final."""
    layout = FILTERED[op.kind]
    if (filter := float_filter(op)) is None:
        return
    values, axis = finite_values(filter), channel_axis(op, precision)
    grid = _carried_grid(filter, precision, axis) or grid_along(values, precision.weights, axis)
    input_scale = op.sources[layout.data].table.scale[0]
    grid = fitting_bias(grid, op, precision, input_scale)
    least = np.float32(_LEAST_MULTIPLIER * op.outputs[0].table.scale[0] / input_scale)
    grid = grid._replace(scale=np.maximum(grid.scale, least))
    table = without_range(grid.table(axis))
    op.inputs[layout.filter] = filter.storing(grid.steps(values), precision.weights, table)
    if op.input(layout.bias) is None and precision.type is INT16 and precision.target == "tflite":
        # LiteRT sums in the bias's type, and without one in 32 bits.
        zeros = np.zeros(values.shape[layout.axis], np.float32)
        op.inputs = [*op.inputs[: layout.bias], new_constant(f"{op.outputs[0].name}_bias", zeros)]
    quantize_bias(op)


def _carried_grid(filter: Value, precision: Precision, axis: int | None) -> FilterGrid | None:
    """None if the filter was rounded for another type or granularity, or has left its grid since."""
    table: Quantization = filter.table
    values, (low, high) = filter.tensor.data, FILTER_LIMITS[precision.weights]
    columns = table.scale, table.zero_point, table.min, table.max
    if set(map(len, columns)) != {1 if axis is None else values.shape[axis]}:
        return None
    scale, zero_point, least, most = (along(column, axis, values.ndim) for column in columns)
    ends = (
        abs(end - (stored - zero_point) * scale) < scale / 2 for end, stored in ((least, low), (most, high))
    )
    holds_values = (values >= least - scale / 2).all() and (values <= most + scale / 2).all()
    fits_type = all(end.all() for end in ends) and not (low and zero_point.any())
    return FilterGrid(scale, zero_point, low, high) if holds_values and fits_type else None


def narrow_indices(op: Op) -> None:
    """ONE's verifier takes paddings, axes, permutations and shapes only as int32."""
    operand = op.input(1) if op.kind in _WITH_INT32_OPERANDS else None
    if operand and operand.is_constant and operand.tensor.dtype == np.int64:
        op.inputs[1] = new_constant(operand.name, operand.tensor.data.astype(np.int32))
