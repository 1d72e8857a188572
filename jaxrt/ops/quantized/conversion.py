"""Operators that change how values are stored.

On real numbers each is the identity: reading and writing quantized tensors does the work.
"""

from typing import Any

import numpy as np
from jax import Array

from ..node import Node
from ..registry import operator
from .values import dequantize, quantize


@operator("DEQUANTIZE", "QUANTIZE")
def convert(x: Array, *, node: Node) -> Any:
    source, target = node.inputs[0], node.outputs[0]
    assert source is not None
    # Only 32- and 64-bit integers are still stored ones here.
    real = dequantize(x, source) if source.type.is_integer else x.astype(np.float32)
    return quantize(real, target) if target.type.is_integer else real


@operator("DENSIFY", raw_types=True)
def densify(x: Array) -> Array:
    """A sparse constant is dense from the moment it is read."""
    return x
