"""Operators that change how values are stored."""

from typing import Any

import numpy as np
from jax import Array

from ..core.binding import Call
from ..core.node import Node
from ..core.registry import KERNELS, operator
from .fixed_point import multiplier, rescale
from .grid import grid
from .registry import exact, integer_call
from .values import dequantize, quantize
from .via_float import is_real, via_float


@operator("DEQUANTIZE", "QUANTIZE")
def convert(x: Array, *, node: Node) -> Any:
    """On real numbers both are the identity: reading and writing quantized tensors does the work."""
    source, target = node.inputs[0], node.outputs[0]
    assert source is not None
    # Only 32- and 64-bit integers are still stored ones here.
    real = dequantize(x, source) if source.type.is_integer else x.astype(np.float32)
    return quantize(real, target) if target.type.is_integer else real


@operator("DENSIFY", raw_types=True)
def densify(x: Array) -> Array:
    """A sparse constant is dense from the moment it is read."""
    return x


@exact("DEQUANTIZE", "QUANTIZE")
def requantize(node: Node) -> Call:
    if not (is_real(node.inputs[0]) and is_real(node.outputs[0])):
        return via_float(KERNELS[node.operator.label], node)  # one side is float by definition
    source, output = grid(node.inputs[0]), grid(node.outputs[0])
    factor = multiplier(float(source.scale) / float(output.scale))
    return integer_call(node, lambda x: output.store(rescale(source.centred(x), factor)))
