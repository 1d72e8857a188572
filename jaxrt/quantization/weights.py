"""Constants: filters, biases, gains, and those that are plain data."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..errors import ModelError, quoted
from ..graph import Quantization, TensorType
from ..graph.edit.draft import Op, Value, new_constant
from ..ops.quantized.values import round_away
from .rules import FILTERED
from .scales import (
    FLOAT32,
    INT8,
    INT16,
    TOP,
    UINT8,
    activation_table,
    along,
    grid_of,
    reciprocal,
    steps_by_table,
    steps_on_grid,
    without_range,
)
from .settings import Precision

_GAINS = {"PRELU": (1,), "INSTANCE_NORM": (1, 2), "RMS_NORM": (1, 2)}


def float_constants(op: Op) -> Iterator[tuple[int, Value]]:
    return ((p, value) for p, value in enumerate(op.inputs) if value and value.is_constant and value.is_float)


def float_filter(op: Op) -> Value | None:
    return dict(float_constants(op)).get(FILTERED[op.kind].filter) if op.kind in FILTERED else None


def finite_values(constant: Value) -> np.ndarray:
    values = constant.tensor.data
    if not np.isfinite(values).all():
        raise ModelError(
            f"constant {constant.tensor.describe()} holds {np.count_nonzero(~np.isfinite(values))} NaN or "
            "infinite values, which no scale can represent. Check the training or the export."
        )
    return values


def channel_axis(op: Op, precision: Precision) -> int | None:
    filter, axis = op.sources[1].tensor, FILTERED[op.kind].axis
    if len(filter.shape) <= axis:
        raise ModelError(f"the filter {filter.describe()} has too few dimensions for {op.kind}")
    return axis if precision.per_channel else None


def round_filter(op: Op, precision: Precision) -> None:
    """Move the filter's values onto their grid. It stays float, and keeps the grid as its table."""
    if (filter := float_filter(op)) is None:
        return
    values, axis = finite_values(filter), channel_axis(op, precision)
    table = grid_of(values, precision.type, axis)
    rounded = steps_on_grid(values, table, precision.type, axis) * along(table.scale, axis, values.ndim)
    if precision.type is UINT8:
        rounded += along(table.min, axis, values.ndim)
    op.inputs[FILTERED[op.kind].filter] = filter.storing(rounded, FLOAT32, table)


def quantize_filter(op: Op, precision: Precision) -> None:
    if (filter := float_filter(op)) is None:
        return
    values, axis = finite_values(filter), channel_axis(op, precision)
    reuse = _is_grid_for(filter.table, values, precision.type, axis)
    table = filter.table if reuse else grid_of(values, precision.type, axis)
    steps = steps_on_grid(values, table, precision.type, axis)
    table = replace(table if reuse else without_range(table), axis=axis or 0)
    op.inputs[FILTERED[op.kind].filter] = filter.storing(steps, precision.type, table)


def _is_grid_for(table: Quantization, values: np.ndarray, type: TensorType, axis: int | None) -> bool:
    """False if the weights were rounded for another type or granularity, or have moved since."""
    count = 1 if axis is None else values.shape[axis]
    if {len(table.scale), len(table.zero_point), len(table.min), len(table.max)} != {count}:
        return False
    scale, low, high = (along(column, axis, values.ndim) for column in (table.scale, table.min, table.max))
    steps = TOP[type] * (1 if type is UINT8 else 2)
    spans_type = (abs(high - low - steps * scale) < scale / 2).all()
    return bool(spans_type and (values >= low - scale / 2).all() and (values <= high + scale / 2).all())


def quantize_bias(op: Op) -> Value | None:
    """Returns the float bias if it had to be saturated."""
    layout = FILTERED[op.kind]
    data, filter, bias = op.sources[layout.data], op.sources[layout.filter], op.input(layout.bias)
    if bias is None and op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        # Neither ONE's back ends nor LiteRT take an integer convolution without one.
        zeros = np.zeros(filter.tensor.shape[layout.axis], np.float32)
        bias = new_constant(f"{op.outputs[0].name}_bias", zeros)
    if bias is None or not bias.is_float:
        return None
    scale = np.float32(data.table.scale[0]) * np.array(filter.table.scale, np.float32)
    values = finite_values(bias)
    if scale.size > 1:
        if values.size not in (1, scale.size):
            raise ModelError(
                f"the bias {bias.tensor.describe()} does not fit the {scale.size} channels of "
                f"{quoted(filter.name)}"
            )
        values = values if values.shape[-1:] == scale.shape else np.resize(values, scale.size)
    type = TensorType.INT64 if data.type is INT16 else TensorType.INT32
    limit = float(min(np.iinfo(type.dtype).max, 2**63 - 1024))  # the greatest double that fits
    with np.errstate(over="ignore"):
        exact = (values * reciprocal(scale)).reshape(values.shape).astype(np.float64)
    steps = round_away(np.clip(exact, -limit - 1, limit))
    axis = values.ndim - 1 if scale.size > 1 else 0
    table = Quantization(tuple(scale.tolist()), (0,) * scale.size, axis=axis)
    op.inputs = [*op.inputs[: layout.bias], bias.storing(steps, type, table)]
    return bias if (abs(exact) > limit + 1).any() else None


def quantize_data_constants(op: Op, precision: Precision) -> None:
    """Every float constant but a filter and a bias, each by its own values."""
    layout = FILTERED.get(op.kind)
    for position, constant in float_constants(op):
        if layout and position != layout.data:
            continue
        values, type = finite_values(constant), precision.type
        if type is INT8:
            bounds = float(values.min(initial=0)), float(values.max(initial=0))
            table = activation_table(bounds, type)
            steps = steps_by_table(values, table, type)
        elif is_gain(op, position, values) and precision.per_channel:
            table, steps = one_value_per_channel(values, type)
        else:
            table = grid_of(values, type)
            steps = steps_on_grid(values, table, type)
        op.inputs[position] = constant.storing(steps, type, without_range(table))


def is_gain(op: Op, position: int, values: np.ndarray) -> bool:
    return position in _GAINS.get(op.kind, ()) and values.shape[-1:] == (values.size,)


def one_value_per_channel(values: np.ndarray, type: TensorType) -> tuple[Quantization, np.ndarray]:
    """Exact: the scale is the magnitude, and the integer the sign."""
    negative = values < 0
    zero_point = negative.astype(int) * (type is UINT8)
    scale = np.where(negative, -values, values)
    table = Quantization(
        tuple(scale.ravel().tolist()), tuple(zero_point.ravel().tolist()), axis=values.ndim - 1
    )
    return table, np.where(negative, -1, 1) + zero_point


def quantize_joined_constants(op: Op) -> None:
    """Constants that become part of the output, by the output's table. Infinities saturate."""
    output = op.outputs[0]
    for position, constant in float_constants(op):
        if np.isnan(values := constant.tensor.data).any():
            finite_values(constant)
        steps = steps_by_table(values, output.table, output.type)
        op.inputs[position] = constant.storing(steps, output.type, output.table)
