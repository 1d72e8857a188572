"""Run the hybrid operators of old TFLite files, whose weights are signed bytes marked as uint8."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ...graph import Tensor, TensorType
from ..core.node import Node
from ..core.rounding import exact_quotient

_KINDS = ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP", "SVDF", "RNN", "LSTM")


def as_signed(node: Node, weights: Tensor) -> Tensor:
    """`weights` marked as int8 if they are such bytes; else the same object."""
    table = weights.quantization
    symmetric = table is not None and len(table.scale) == 1 and not any(table.zero_point)
    is_float = all(tensor.type.is_float for tensor in node.outputs)
    if weights.type is TensorType.UINT8 and symmetric and is_float and node.operator.kind.endswith(_KINDS):
        return replace(weights, type=TensorType.INT8)
    return weights


def round_rows(x: Array, width: int) -> Any:
    """LiteRT alone defines such a FULLY_CONNECTED, and rounds each input row to 255 levels first.

    Gradients pass straight through.
    """
    rows = lax.stop_gradient(x).reshape(-1, width)
    peak = abs(rows).max(-1, keepdims=True)
    levels = lax.round(rows * exact_quotient(jnp.full_like(peak, 127), jnp.where(peak > 0, peak, 1)))
    return x + (levels * (peak / 127) - rows).reshape(x.shape)
