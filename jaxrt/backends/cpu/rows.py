"""Elementwise work on an image of few channels, done on whole rows of it.

XLA's CPU backend makes the last axis the innermost loop. Where that is short and its body small, LLVM
unrolls it completely and then cannot vectorize it. Seen as [..., height, width * channels], the same
memory gives a long loop. The barriers keep XLA from fusing the loop back into the image's shape,
so a program with these forms must be compiled with KEEP_BARRIERS.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.core.windows import Pads

# jaxlib 0.10 would drop barriers before it fuses. Later releases keep them, and ignore the name.
# The other pass makes one kernel of a tiny loop, and fails if that holds a barrier.
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting"}

_FEW_CHANNELS = 64
_FEW_TO_COPY = 112  # a smaller loop body is unrolled further
_MANY_VALUES = 4096  # fewer do not repay the kernel that repeats a row of constants, and its compiling


def _is_thin(shape: tuple[int, ...], channels: int) -> bool:
    return len(shape) >= 3 and 0 < shape[-1] <= channels and math.prod(shape) >= _MANY_VALUES


def by_rows(function: Callable[..., Array], *operands: Array, keep: bool = True) -> Array:
    """An elementwise `function`. Without `keep`, a reader that works on rows too may take it in."""
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    if not _is_thin(shape, _FEW_CHANNELS):
        return function(*operands)

    def as_rows(operand: Array) -> Array:
        leading = operand.shape[:-2]
        if math.prod(operand.shape[-2:]) == 1:
            return operand.reshape(*leading, 1)
        rows = jnp.broadcast_to(operand, (*leading, *shape[-2:])).reshape(*leading, -1)
        return rows if operand.shape[-2:] == shape[-2:] else lax.optimization_barrier(rows)

    rows = function(*map(as_rows, operands))
    return (lax.optimization_barrier(rows) if keep else rows).reshape(shape)


def padded(x: Array, margins: Pads, border: Any = 0, *, on_rows: bool = False) -> Array:
    """An image [batch, height, width, channels] with a border. A negative margin crops."""
    border, (vertical, (left, right)) = jnp.asarray(border, x.dtype), margins
    if not (on_rows and _is_thin(x.shape, _FEW_TO_COPY) and min(left, right) >= 0 and np.any(margins)):
        return lax.pad(x, border, [(0, 0, 0), (*vertical, 0), (left, right, 0), (0, 0, 0)])
    batch, height, width, depth = x.shape
    around = [(0, 0, 0), (*vertical, 0), (left * depth, right * depth, 0)]
    rows = lax.pad(x.reshape(batch, height, width * depth), border, around)
    # This barrier also keeps the last axis's padding out of the fusions that ops/padding.py warns of.
    return lax.optimization_barrier(rows).reshape(*rows.shape[:2], left + width + right, depth)
