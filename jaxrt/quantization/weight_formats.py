"""How a filter's integers and scales are stored: by channel, or in groups as Circle and TFLite hold them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..graph import Quantization, TensorType
from ..graph.edit.draft import Op, Value, new_constant
from ..graph.types import GGML_BLOCK
from .preparation import precision_of
from .scales import INT4, INT8
from .schemes import FILTER_LIMITS, FilterGrid, grid_along
from .settings import Settings, WeightsOnly

_GGML = {INT4: TensorType.GGML_Q4_0, INT8: TensorType.GGML_Q8_0}
_HALF = np.finfo(np.float16)


@dataclass(frozen=True)
class WeightFormat:
    """A group is so many neighbours in a row, with a float16 scale. In GGML's blocks it may be negative."""

    type: TensorType
    per_channel: bool = True
    group_size: int | None = None
    is_ggml: bool = False

    @property
    def steps(self) -> int:
        low, high = FILTER_LIMITS[self.type]
        return high - low

    def slices(self, matrices: np.ndarray) -> np.ndarray:
        """Weights whose last axis has a channel's terms, with a row for each scale."""
        return matrices.reshape(
            -1, self.group_size or (matrices.shape[-1] if self.per_channel else matrices.size)
        )

    def grid(self, least: np.ndarray, most: np.ndarray) -> FilterGrid:
        """The finest one for each slice, from its extremes."""
        grid = grid_along(np.stack([least, most], axis=1), self.type, 0)
        if not self.group_size:
            return grid
        scale = grid.scale
        if self.is_ggml and self.type is INT4:  # the extra step goes to the side that reaches further
            mirrored = grid_along(np.stack([-most, -least], axis=1), self.type, 0).scale
            scale = np.where(mirrored < scale, -mirrored, scale)
        if abs(scale).max() > _HALF.max:
            raise ModelError(
                "a weight is too large for the float16 scale of a group. Leave out the group size."
            )
        scale = np.copysign(np.maximum(abs(scale), _HALF.smallest_subnormal), scale)
        return grid._replace(scale=scale.astype(np.float16).astype(np.float32))


class Rounded(NamedTuple):
    """The `steps` are [slices, weights in each], and `scale` and `zero_point` are [slices, 1]."""

    steps: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    @classmethod
    def nearest(cls, slices: np.ndarray, format: WeightFormat, grid: FilterGrid | None = None) -> "Rounded":
        grid = grid or format.grid(slices.min(axis=1), slices.max(axis=1))
        steps = np.clip(np.rint(slices / grid.scale) + grid.zero_point, grid.low, grid.high)
        return cls(steps.astype(format.type.dtype), grid.scale, grid.zero_point)

    def values(self) -> np.ndarray:
        return (self.steps - self.zero_point) * self.scale


def format_for(type: TensorType, types: WeightsOnly, constant: Value) -> WeightFormat:
    """By channel, where the target's runtime has no groups of this type, or the rows do not divide."""
    size, shape = types.group_size, constant.tensor.shape
    has_groups = type is INT4 or (type is INT8 and types.target == "circle")
    if not (size and has_groups and len(shape) == 2 and shape[1] % size == 0):
        return WeightFormat(type)
    return WeightFormat(type, True, size, types.target == "circle" and size == GGML_BLOCK)


def layer_format(op: Op, types: Settings | WeightsOnly) -> WeightFormat | None:
    """None for a layer that stays float."""
    if isinstance(types, Settings):
        precision = precision_of(op, types)
        return WeightFormat(precision.weights, precision.per_channel) if precision.type.is_integer else None
    type = types.layers.get(op.outputs[0].name, types.type)
    has_kernel = op.kind != "TRANSPOSE_CONV"  # no runtime has that one with float activations
    return format_for(type, types, op.sources[1]) if type.is_integer and has_kernel else None


def stored(
    constant: Value, steps: np.ndarray, scale: np.ndarray, format: WeightFormat, axis: int = 0
) -> Value:
    """An integer constant in place of a float one. `steps` have its shape, and are signed."""
    if format.is_ggml:
        codes = steps.reshape(-1, GGML_BLOCK)
        if format.type is INT4:
            low, high = np.split(codes + 8, 2, axis=1)
            codes = low.view(np.uint8) | high.view(np.uint8) << 4
        blocks = np.concatenate([scale.astype("<f2").view(np.uint8), codes.view(np.uint8)], axis=1)
        result = constant.storing(blocks, TensorType.UINT8)
        result.update(type=_GGML[format.type], shape=steps.shape)
        return result
    if format.group_size:
        details = {"scales": -1, "zero_points": -1, "block_size": format.group_size}
        table = Quantization(details_type="BlockwiseQuantization", details=details)
        scales = new_constant(f"{constant.name}/scales", scale.astype(np.float16).reshape(len(steps), -1))
        return replace(constant.storing(steps, format.type, table), block_tables={"scales": scales})
    table = Quantization(tuple(scale.ravel().tolist()), (0,) * scale.size, axis=axis)
    return constant.storing(steps, format.type, table)
