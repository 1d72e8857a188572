"""A quantized activation's scale, zero point and integer range, as the integer kernels use them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph import Tensor, TensorType
from ..core.fused import CLAMPS
from ..core.node import Node
from .registry import INT16, TYPES, NoIntegerForm
from .values import limits, round_away, table


@dataclass(frozen=True)
class Grid:
    """`scale` is a NumPy float32, so that an expression of scales rounds as it does in C."""

    type: TensorType
    scale: np.float32
    zero_point: int
    low: int
    high: int

    def centred(self, stored: Any) -> Any:
        """Steps away from real zero, as int32."""
        return stored.astype(np.int32) - self.zero_point

    def store(self, steps: Any) -> Any:
        """The inverse of `centred`, saturating."""
        bounded = steps.clip(self.low - self.zero_point, self.high - self.zero_point)
        return (bounded + self.zero_point).astype(self.type.dtype)

    def between(self, low: float | None, high: float | None) -> "Grid":
        """Narrowed to the integers nearest to two real bounds."""

        def nearest(bound: float | None, otherwise: int) -> int:
            if bound is None:
                return otherwise
            stored = self.zero_point + round_away(np.float32(bound) / self.scale)
            return int(np.clip(stored, self.low, self.high))

        return replace(self, low=nearest(low, self.low), high=nearest(high, self.high))

    def matches(self, scale: float | np.float32, zero_point: int, tolerance: float = 1e-6) -> bool:
        return self.zero_point == zero_point and math.isclose(self.scale, scale, rel_tol=tolerance)

    @property
    def reach(self) -> int:
        """The greatest magnitude of a centred value."""
        return max(self.high - self.zero_point, self.zero_point - self.low)


def grid(tensor: Tensor | None) -> Grid:
    stored = tensor.quantization if tensor else None
    if not (tensor and stored and tensor.type in TYPES and len(stored.scale) == 1) or stored.details_type:
        raise NoIntegerForm
    scale, zero_point = table(tensor)
    low, high = limits(tensor)
    if scale == 0 or not low <= zero_point <= high:
        raise NoIntegerForm
    return Grid(tensor.type, np.float32(scale), int(zero_point), low, high)


def grids(node: Node, *positions: int) -> list[Grid]:
    """Those of the inputs at `positions`, then the output's. All have one type."""
    if len(node.inputs) <= max(positions) or len(node.outputs) != 1:
        raise ModelError(f"it has {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    found = [*(grid(node.inputs[p]) for p in positions), grid(node.outputs[0])]
    if len({each.type for each in found}) > 1:
        raise NoIntegerForm
    return found


def shared_grid(found: Iterable[Grid]) -> Grid:
    """The one grid of an operator that never rescales.

    Given several, the reference kernels either refuse or pass the integers on with another meaning.
    """
    first, *others = found
    if not all(other.type is first.type and other.matches(first.scale, first.zero_point) for other in others):
        raise NoIntegerForm
    return first


def symmetric(output: Grid) -> Grid:
    """ONE leaves the lowest int16 unused."""
    return replace(output, low=-output.high) if output.type is INT16 else output


def activated(node: Node, output: Grid) -> Grid:
    """Narrowed by the fused activation. The references skip one that is no clamp; via float it is applied."""
    name = node.operator.options.get("fused_activation_function", "NONE")
    if name != "NONE" and name not in CLAMPS:
        raise NoIntegerForm
    return output.between(*CLAMPS.get(name, (None, None)))
