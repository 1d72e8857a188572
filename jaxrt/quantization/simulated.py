"""Simulate quantization in a float run: one rounding function, and the hook that applies it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph import Tensor
from ..graph.names import Place
from ..ops.arithmetic import exact_quotient
from ..ops.quantized.values import limits, table
from ..runtime.frame import Freedom, Hook
from .scales import reciprocal


class Levels(NamedTuple):
    """A quantized tensor holds `scale` times the integers from `low` to `high`, the zero point taken off."""

    scale: Any
    low: Any
    high: Any
    inverse: Any = None  # if given, values are multiplied by it, as in ONE, instead of divided by the scale

    @classmethod
    def of(cls, tensor: Tensor) -> "Levels":
        (scale, zero_point), (low, high) = table(tensor), limits(tensor)
        with np.errstate(over="ignore"):
            return cls(scale, float(low) - zero_point, float(high) - zero_point, reciprocal(scale))

    def unrounded(self, x: Array) -> Array:
        if self.inverse is not None:
            return x * self.inverse
        return exact_quotient(x, jnp.where(self.scale > 0, self.scale, 1))

    def nearest(self, x: Array) -> Array:
        return jnp.clip(lax.round(self.unrounded(x)), self.low, self.high)


@jax.custom_jvp
def simulate_rounding(x: Array, levels: Levels) -> Array:
    """Quantize and dequantize. Derivatives take the rounding for the identity (Bengio et al., 2013).

    So `x` has a slope of 1 within the range and 0 beyond it. The scale's slope is the rounding error in
    steps within it, and the end's distance beyond (Esser et al., 2020).
    """
    return levels.nearest(x) * levels.scale


@simulate_rounding.defjvp
def _straight_through(primals: tuple[Array, Levels], tangents: tuple[Array, Levels]) -> tuple[Array, Array]:
    (x, levels), (dx, moved) = primals, tangents
    exact = lax.stop_gradient(levels.unrounded(x))
    nearest = lax.round(exact)
    held = jnp.clip(nearest, levels.low, levels.high)
    inside = held == nearest
    # Both ends move together, with the zero point. Selecting first keeps an infinite mask out of the sums.
    slope = (
        jnp.where(inside, dx, levels.scale * moved.low) + (held - jnp.where(inside, exact, 0)) * moved.scale
    )
    return simulate_rounding(x, levels), slope  # so that a second derivative passes straight through too


@dataclass(frozen=True)
class Rounding(Hook):
    """Rounds the `rounded` tensors to the `Levels` that the extras give for them, and notes the `noted`.

    The `stored` among them pass through int16, so NaN becomes 0 as in the real model. They have no slope.
    """

    rounded: frozenset[Place] = frozenset()
    noted: frozenset[Place] = frozenset()
    stored: frozenset[Place] = frozenset()

    @property
    def freedom(self) -> Freedom:
        return Freedom.NONE if self.rounded else Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, Any]:
        if place in self.stored:
            levels = Levels(*extras[place])
            value = _computed_once(levels.nearest(value).astype(np.int16)) * levels.scale
        elif place in self.rounded:
            value = simulate_rounding(jnp.asarray(value), Levels(*extras[place]))
        return value, value if place in self.noted else None


@dataclass(frozen=True)
class Fence(Hook):
    """Makes a CPU compute each quantized tensor of an integer model once."""

    @property
    def freedom(self) -> Freedom:
        return Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, None]:
        is_quantized = not isinstance(value, np.ndarray) and value.dtype in (np.int8, np.uint8, np.int16)
        return _computed_once(value) if is_quantized else value, None


def _computed_once(value: Array) -> Array:
    """On a CPU, XLA would copy the arithmetic behind it into each of its readers, and compile for minutes."""
    return lax.platform_dependent(value, cpu=lax.optimization_barrier, default=lambda same: same)
