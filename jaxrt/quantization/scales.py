"""From a range to a scale, and from real values to integers, with ONE's roundings.

Which steps are float32 and which are double is deliberate throughout: results equal ONE's bit for bit.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ..graph import Quantization, TensorType
from ..graph.edit.draft import Range
from ..ops.quantized.values import round_away

UINT8, INT4, INT8, INT16 = TensorType.UINT8, TensorType.INT4, TensorType.INT8, TensorType.INT16
FLOAT32, UINT4 = TensorType.FLOAT32, TensorType.UINT4
FINEST = 1e-12  # a bias's scale is the product of two, and must still be a normal float32
TOP = {UINT8: 255, INT4: 7, INT8: 127, INT16: 32767}
_LEAST_SCALE = {UINT8: 1e-5, INT4: 1e-5, INT8: 1e-5, INT16: 1e-8}
_LEAST_STORED = {UINT8: 0, INT8: -128, INT16: -32767}


def grid(minima: ArrayLike, maxima: ArrayLike, type: TensorType) -> Quantization:
    """Asymmetric for uint8, else symmetric. The table's min and max are the ends of the grid."""
    low = np.minimum(np.ravel(minima), 0, dtype=np.float64)
    high = np.maximum(np.ravel(maxima), 0, dtype=np.float64)
    top = TOP[type]
    if type is UINT8:
        scale = np.maximum((high - low) / top, _LEAST_SCALE[type])
        zero_point = round_away(-low / scale)
        low, high = (0 - zero_point) * scale, (top - zero_point) * scale
    else:
        scale = np.maximum(np.maximum(-low, high) / top, _LEAST_SCALE[type])
        scale = scale.astype(np.float32).astype(np.float64)
        zero_point, low, high = np.zeros_like(scale), -top * scale, top * scale
    return Quantization(_singles(scale), tuple(map(int, zero_point)), _singles(low), _singles(high))


def _singles(values: np.ndarray) -> tuple[float, ...]:
    largest = float(np.finfo(np.float32).max)
    return tuple(np.clip(values, -largest, largest).astype(np.float32).tolist())


def grid_of(values: np.ndarray, type: TensorType, axis: int | None = None) -> Quantization:
    """The grid over the whole of `values`, or over each slice along `axis`."""
    others = tuple(a for a in range(values.ndim) if a != axis)
    return grid(values.min(others, initial=0), values.max(others, initial=0), type)


def activation_table(bounds: Range, type: TensorType) -> Quantization:
    """int8 activations have uint8's grid, shifted. The table keeps `bounds` as its min and max."""
    table = grid(*bounds, UINT8 if type is INT8 else type)
    zero_point = table.zero_point[0] - (128 if type is INT8 else 0)
    return Quantization(table.scale, (zero_point,), (bounds[0],), (bounds[1],))


def fine_table(bounds: Range, type: TensorType) -> Quantization:
    """As `activation_table`, without ONE's least scales. What was always zero gets the grid up to one."""
    low, high = min(bounds[0], 0), max(bounds[1], 0) if any(bounds) else 1
    scale = max(-low, high) / TOP[INT16] if type is INT16 else (high - low) / TOP[UINT8]
    scale = float(np.float32(max(scale, FINEST)))
    zero_point = 0 if type is INT16 else int(round_away(-low / scale)) + _LEAST_STORED[type]
    return Quantization((scale,), (zero_point,), (bounds[0],), (bounds[1],))


def with_scale(table: Quantization, scale: float, zero_point: int | None = None) -> Quantization:
    zero_points = table.zero_point if zero_point is None else (zero_point,)
    return replace(table, scale=(float(np.float32(scale)),), zero_point=zero_points)


def ends_of(table: Quantization, type: TensorType) -> Range:
    """The least and the greatest real value of an activation's grid."""
    scale, zero_point = table.scale[0], table.zero_point[0]
    return (_LEAST_STORED[type] - zero_point) * scale, (TOP[type] - zero_point) * scale


def along(entries: tuple[float, ...], axis: int | None, rank: int) -> np.ndarray:
    """A table's column as float32, shaped to broadcast along `axis`."""
    return np.array(entries, np.float32).reshape([-1 if a == axis else 1 for a in range(rank)])


def reciprocal(scale: np.ndarray) -> np.ndarray:
    """ONE multiplies by this instead of dividing. That of 0 is 0."""
    return np.divide(np.float32(1), scale, out=np.zeros_like(scale), where=scale != 0)


@np.errstate(over="ignore")
def steps_on_grid(
    values: np.ndarray, table: Quantization, type: TensorType, axis: int | None = None
) -> np.ndarray:
    """The integers for a table from `grid`. uint8 counts from the grid's end, not from its zero point."""
    if type is UINT8:
        values = values - along(table.min, axis, values.ndim)
    steps = values * reciprocal(along(table.scale, axis, values.ndim))
    return round_away(np.clip(steps, 0 if type is UINT8 else -TOP[type], TOP[type])).astype(type.dtype)


def steps_by_table(values: np.ndarray, table: Quantization, type: TensorType) -> np.ndarray:
    """The integers for an activation's table."""
    steps = values.astype(np.float64) * reciprocal(np.array(table.scale[0], np.float32))
    steps = round_away(np.clip(steps, -(2**31), 2**31)) + table.zero_point[0]
    return np.asarray(np.clip(steps, _LEAST_STORED[type], TOP[type])).astype(type.dtype)


def without_range(table: Quantization) -> Quantization:
    return replace(table, min=(), max=())


def same_scale(a: Quantization, b: Quantization) -> bool:
    return (a.scale, a.zero_point) == (b.scale, b.zero_point)
