"""Rounding that gradients pass through, and the hook that applies it to activations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...graph.names import Place
from ...ops.arithmetic import exact_quotient
from ...runtime.frame import Freedom, Hook


class Steps(NamedTuple):
    """A grid as the size of a step, and how many steps its ends lie from real zero."""

    scale: Any
    low: Any
    high: Any


def _in_steps(x: Array, scale: Array) -> Array:
    return exact_quotient(x, jnp.where(scale > 0, scale, 1))


@jax.custom_jvp
def fake_quantize(x: Array, steps: Steps) -> Array:
    """The nearest value on the grid. Derivatives take the rounding for the identity (Bengio et al., 2013).

    So `x` has a slope of 1 within the grid and 0 beyond it. The scale's slope is the rounding error in
    steps within it, and the end's distance beyond (Esser et al., 2020).
    """
    return jnp.clip(lax.round(_in_steps(x, steps.scale)), steps.low, steps.high) * steps.scale


@fake_quantize.defjvp
def _straight_through(primals: tuple[Array, Steps], tangents: tuple[Array, Steps]) -> tuple[Array, Array]:
    (x, steps), (dx, moved) = primals, tangents
    exact = lax.stop_gradient(_in_steps(x, steps.scale))
    nearest = lax.round(exact)
    held = jnp.clip(nearest, steps.low, steps.high)
    inside = held == nearest
    # Both ends move together, with the zero point. Selecting first keeps an infinite mask out of the sums.
    slope = (
        jnp.where(inside, dx, steps.scale * moved.low) + (held - jnp.where(inside, exact, 0)) * moved.scale
    )
    return fake_quantize(x, steps), slope  # so that a second derivative passes straight through too


@dataclass(frozen=True, eq=False)
class Rounding(Hook):
    """Rounds the `rounded` tensors to the `Steps` that the extras give for them, and notes the `noted`."""

    rounded: frozenset[Place] = frozenset()
    noted: frozenset[Place] = frozenset()

    @property
    def freedom(self) -> Freedom:
        return Freedom.NONE if self.rounded else Freedom.BYPASS

    def visit(self, place: Place, value: Any, extras: Mapping[Place, Steps]) -> tuple[Any, Any]:
        if place in self.rounded:
            value = fake_quantize(jnp.asarray(value), extras[place])
        return value, value if place in self.noted else None
