"""Step a recurrent cell through time, in one direction or in both."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...errors import ModelError

Cell = Callable[[Any, Array], tuple[Any, Array]]
"""(state, one step's input) to (new state, that step's output)."""


def unroll(cell: Cell, state: Any, x: Array, time_major: bool, reverse: bool = False) -> tuple[Array, Any]:
    """Every step's output, in the layout and order of `x`, and the last state."""
    if x.ndim != 3:
        raise ModelError(f"its input has rank {x.ndim}, expected 3")
    state, y = lax.scan(cell, state, x if time_major else x.swapaxes(0, 1), reverse=reverse)
    return (y if time_major else y.swapaxes(0, 1)), state


def state_rows(state: Array, batch: int, width: int) -> Array:
    """The state as [batch, width]. One row serves any batch, since that is all a file holds for batch -1."""
    if state.size not in (width, batch * width):
        raise ModelError(f"its state has shape {list(state.shape)}, expected [{batch}, {width}]")
    return jnp.broadcast_to(state.reshape(-1, width), (batch, width))


def stored_like(rows: Array, state: Array) -> Array:
    """New state in the shape that the old one had."""
    return rows.reshape(state.shape) if rows.size == state.size else rows


def backward_inputs(x: Array, aux: Array | None, has_aux_weights: bool) -> tuple[Array, Array | None]:
    """(the backward direction's input, the auxiliary input of both directions).

    Without weights of its own, the auxiliary input is the backward output of the layer before.
    """
    return (aux, None) if aux is not None and not has_aux_weights else (x, aux)


def both_directions(forward: Array, backward: Array, merge: bool) -> tuple[Array, ...]:
    return (jnp.concatenate([forward, backward], -1),) if merge else (forward, backward)
