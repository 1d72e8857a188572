"""The types that each scheme means in Circle and in TFLite, and the grids that filters are rounded to."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..circle.dialects import TARGETS
from ..errors import UnsupportedError
from ..graph import Quantization, TensorType
from ..graph.edit.draft import Op, Value
from ..ops.quantized.values import round_away
from . import litert
from .forms import equivalent_form
from .rules import FILTERED, has_computed_filter, has_integer_form
from .scales import FINEST, FLOAT32, INT4, INT8, INT16, UINT4, UINT8
from .settings import Precision, choice
from .weights import channel_axis, finite_values

SCHEMES = ("w8a8", "w8a16", "w4a8", "w4a16", "w16a16")
_DEFAULTS = {
    "circle": {
        "w8a8": Precision(UINT8),
        "w8a16": Precision(INT16, weights=UINT8),
        "w4a8": Precision(UINT8, weights=UINT4),
        "w4a16": Precision(INT16, weights=UINT4),
        "w16a16": Precision(INT16),
    },
    "tflite": {
        "w8a8": Precision(INT8),
        "w8a16": Precision(INT16, weights=INT8),
        "w4a8": Precision(INT8, weights=INT4),
        "w4a16": Precision(INT16, weights=INT4),
    },
}
NARROW = {target: schemes["w8a8"] for target, schemes in _DEFAULTS.items()}
WIDE = {"circle": _DEFAULTS["circle"]["w16a16"], "tflite": _DEFAULTS["tflite"]["w8a16"]}
FILTER_LIMITS = {UINT4: (0, 15), INT4: (-8, 7), UINT8: (0, 255), INT8: (-127, 127), INT16: (-32767, 32767)}


def precisions(scheme: str, target: str) -> tuple[Precision, Precision]:
    """That of most operators, and that of the few which need more."""
    scheme, target = choice(scheme, SCHEMES, "scheme"), choice(target, TARGETS, "target")
    if scheme not in _DEFAULTS[target]:
        raise UnsupportedError(
            f"a .tflite model cannot be {scheme}, since LiteRT's convolutions take no int16 weights. "
            "Use w8a16, or write a .circle file."
        )
    return _DEFAULTS[target][scheme], WIDE[target]


def has_kernel(op: Op, precision: Precision, target: str) -> bool:
    """Whether the float operator can have this precision, as it is or in an equivalent form."""
    if precision.type.is_float or equivalent_form(op, precision):
        return True
    if not has_integer_form(op) or has_computed_filter(op):
        return False
    return target == "circle" or litert.has_kernel(op, precision)


def nearest_precision(op: Op, asked: Precision) -> Precision:
    """`asked` if it has a kernel; else 8-bit weights, the other width, or float."""
    target = asked.target
    others = [NARROW[target], WIDE[target]] if asked.type is not INT16 else [NARROW[target]]
    possible = (p for p in (asked, *others) if has_kernel(op, p, target))
    found = next(possible, Precision(FLOAT32))
    return replace(found, per_channel=asked.per_channel or found.type is INT16)


class FilterGrid(NamedTuple):
    """real = scale * (stored - zero_point), with low <= stored <= high. The arrays have the filter's rank."""

    scale: np.ndarray
    zero_point: np.ndarray
    low: int
    high: int

    def steps(self, values: np.ndarray) -> np.ndarray:
        return np.clip(round_away(values / self.scale) + self.zero_point, self.low, self.high)

    def table(self, axis: int | None) -> Quantization:
        """Its min and max are the ends of the grid."""
        scale, zero_point = self.scale.ravel(), self.zero_point.ravel()
        least, most = (tuple((scale * (end - zero_point)).tolist()) for end in (self.low, self.high))
        return Quantization(tuple(scale.tolist()), tuple(map(int, zero_point)), least, most, axis or 0)


def grid_along(values: np.ndarray, type: TensorType, axis: int | None) -> FilterGrid:
    """The finest grid that holds each slice along `axis`, or all of `values`. Signed ones are symmetric."""
    others = tuple(a for a in range(values.ndim) if a != axis)
    least = values.min(others, initial=0, keepdims=True).astype(np.float64)
    most = values.max(others, initial=0, keepdims=True).astype(np.float64)
    low, high = FILTER_LIMITS[type]
    scale = np.maximum(least / low, most / high) if low else (most - least) / high
    scale = np.maximum(scale, FINEST).astype(np.float32)
    zero_point = np.zeros_like(scale) if low else round_away(-least / scale)
    return FilterGrid(scale, zero_point.astype(np.float32), low, high)


def filter_grid(
    op: Op, precision: Precision, values: np.ndarray, input_scale: float | None = None
) -> FilterGrid:
    """The grid for `values` as the operator's filter.

    Given an estimate of the input's scale, it is wide enough for the bias to fit even at half that scale.
    """
    grid = grid_along(values, precision.weights, channel_axis(op, precision))
    return grid if input_scale is None else fitting_bias(grid, op, precision, input_scale / 2)


def fitting_bias(grid: FilterGrid, op: Op, precision: Precision, input_scale: float) -> FilterGrid:
    """A bias may fill half of the sum's range: 32 bits, or the 48 that 16-bit kernels keep."""
    bias = op.input(FILTERED[op.kind].bias)
    if bias is None or not (bias.is_constant and bias.is_float):
        return grid
    sizes = abs(finite_values(bias).astype(np.float64))
    sizes = sizes.reshape(grid.scale.shape) if sizes.size == grid.scale.size else sizes.max(initial=0)
    least = sizes / input_scale / (2**46 if precision.type is INT16 else 2**30)
    return grid._replace(scale=np.maximum(grid.scale, least).astype(np.float32))


def with_grid(op: Op, precision: Precision, rounded: np.ndarray, grid: FilterGrid) -> Value:
    """Make `rounded`, real values on `grid`, the operator's float filter. It is quantized to those steps."""
    position, table = FILTERED[op.kind].filter, grid.table(channel_axis(op, precision))
    op.inputs[position] = filter = op.sources[position].storing(rounded, FLOAT32, table)
    return filter
