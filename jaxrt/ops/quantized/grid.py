"""A quantized activation's scale, zero point and integer range, as the integer kernels use them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import ModelError
from ...graph import Tensor, TensorType
from ..core.fused import CLAMPS
from ..core.node import Node
from .fixed_point import as_integers, wide
from .registry import INT16, TYPES, NoIntegerForm
from .reuse import reused
from .values import limits, round_away, table

_plus, _times = reused(lambda x, term: x + term), reused(lambda x, factor: x * factor)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _saturated(x: jax.Array, low: int, high: int, dtype: np.dtype) -> jax.Array:
    return as_integers(lax.clamp(x.dtype.type(low), x, x.dtype.type(high)), dtype)


@reused
def _nearest_steps(real: jax.Array, inverse: jax.Array) -> jax.Array:
    """No quotient of two float32 lies near enough to a rounding boundary for a double's error to tell."""
    quotient = (real.astype(np.float64) * inverse).astype(np.float32)
    return lax.round(jnp.where(jnp.isnan(quotient), 0, quotient))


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
        values = stored.astype(np.int32)
        return _plus(values, np.int32(-self.zero_point)) if self.zero_point else values

    def store(self, steps: Any) -> Any:
        """The inverse of `centred`, saturating."""
        if not isinstance(steps, jax.Array):
            bounded = steps.clip(self.low - self.zero_point, self.high - self.zero_point)
            return (bounded + self.zero_point).astype(self.type.dtype)
        steps = steps if jnp.issubdtype(steps.dtype, jnp.floating) else wide(steps)
        if self.zero_point:
            steps = _plus(steps, steps.dtype.type(self.zero_point))
        return _saturated(steps, self.low, self.high, self.type.dtype)

    def dequantize(self, stored: jax.Array) -> jax.Array:
        """As in values.py, in a form that operators share."""
        return _times(self.centred(stored).astype(np.float32), self.scale)

    def quantize(self, real: jax.Array) -> jax.Array:
        return self.store(_nearest_steps(real.astype(np.float32), 1 / np.float64(self.scale)))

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
