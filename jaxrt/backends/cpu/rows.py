"""Elementwise work on an image of few channels, done on whole rows of it.

XLA's CPU backend makes the last axis the innermost loop. Where that is short and its body small, LLVM
unrolls it completely and then cannot vectorize it. Seen as [..., height, width * channels], the same
memory gives a long loop. The barriers keep XLA from fusing the loop back into the image's shape,
so this is only for inference, which is compiled with the option that keeps them.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...ops.core.binding import with_options
from ...ops.core.fused import CLAMPS
from ...ops.core.registry import ELEMENTWISE, KERNELS, Require
from ...ops.core.windows import Pads, Window, pad_image
from ...ops.padding import pad
from ..registry import Context, fast_kernel

_FEW_CHANNELS = 64
_FEW_TO_COPY = 112  # a smaller loop body is unrolled further
_MANY_VALUES = 4096  # fewer do not repay the kernel that repeats a row of constants, and its compiling


def _keeps_barriers(node: Context) -> bool:
    return node.inference and not node.folds


@fast_kernel(*ELEMENTWISE, platform="cpu", when=_keeps_barriers)
def elementwise(
    *inputs: Array, node: Context, require: Require, fused_activation_function: str = "NONE"
) -> Array:
    reference = with_options(KERNELS[node.operator.label], node)  # which applies the fused activation
    # A clamp that is only padded goes straight into the padded copy.
    readers = {node.graph.subgraphs[node.subgraph].operators[p].kind for p in node.outputs[0].used_by}
    fuses = node.operator.kind in CLAMPS and readers <= {"DEPTHWISE_CONV_2D", "MAX_POOL_2D", "PAD", "PADV2"}
    return by_rows(lambda *rows: reference(*rows, require=require)[0], *inputs, barrier=not fuses)


@fast_kernel("PAD", "PADV2", platform="cpu", when=_keeps_barriers)
def image_padding(x: Array, paddings: np.ndarray, value: Array | None = None) -> Array:
    y = pad(x, paddings, value)  # which checks the operands
    if x.ndim != 4 or paddings.shape != (4, 2) or paddings[::3].any():
        return y
    return pad_by_rows(x, paddings[1:3].tolist(), 0 if value is None else value.reshape(()))


def _is_thin(shape: tuple[int, ...], channels: int) -> bool:
    return len(shape) >= 3 and 0 < shape[-1] <= channels and math.prod(shape) >= _MANY_VALUES


def by_rows(function: Callable[..., Array], *operands: Array, barrier: bool = True) -> Array:
    """An elementwise `function`. Without `barrier`, a reader that works on rows too may fuse it."""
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
    return (lax.optimization_barrier(rows) if barrier else rows).reshape(shape)


def taps(node: Context, window: Window, x: Array, border: float = 0) -> list[Array]:
    return window.taps((pad_by_rows if node.inference else pad_image)(x, window.pads(x.shape), border))


def pad_by_rows(x: Array, margins: Pads, border: Any = 0) -> Array:
    vertical, (left, right) = margins
    if not (_is_thin(x.shape, _FEW_TO_COPY) and min(left, right) >= 0 and np.any(margins)):
        return pad_image(x, margins, border)
    batch, height, width, depth = x.shape
    around = [(0, 0, 0), (*vertical, 0), (left * depth, right * depth, 0)]
    rows = lax.pad(x.reshape(batch, height, width * depth), jnp.asarray(border, x.dtype), around)
    # This barrier also keeps the last axis's padding out of the fusions that ops/padding.py warns of.
    return lax.optimization_barrier(rows).reshape(*rows.shape[:2], left + width + right, depth)
