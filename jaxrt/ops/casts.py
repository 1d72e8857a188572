"""Changes of type and of precision."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .core.node import Node
from .core.registry import operator
from .core.rounding import exact_quotient


@operator("CAST")
def cast(x: Array, *, node: Node) -> Array:
    """To the output tensor's type: converters often leave the options empty."""
    dtype = node.outputs[0].dtype
    if jnp.iscomplexobj(x) and dtype.kind != "c":
        x = x.real
    return x.astype(dtype)


@operator("BITCAST", raw_types=True)
def bitcast(x: Array, *, node: Node) -> Array:
    return lax.bitcast_convert_type(x, node.outputs[0].dtype)


@operator("FAKE_QUANT")
def fake_quant(
    x: Array, *, min: float = 0.0, max: float = 0.0, num_bits: int = 0, narrow_range: bool = False
) -> Array:
    """Round to a grid over [min, max], moved so that it holds zero. Gradients pass the rounding."""
    if not (min < max and 2 <= num_bits <= 16):
        raise ValueError(f"it has range {min} to {max} and {num_bits} bits, expected min < max and 2 to 16")
    first, last = np.float32(narrow_range), np.float32(2**num_bits - 1)
    scale = (np.float32(max) - np.float32(min)) / (last - first)
    zero = np.float32(np.floor(float(np.clip(first - np.float32(min) / scale, first, last)) + 0.5))
    low, high = (first - zero) * scale, (last - zero) * scale
    clamped = jnp.clip(x, low, high)
    rounded = lax.round(exact_quotient(clamped - low, float(scale))) * scale + low
    return rounded + (clamped - lax.stop_gradient(clamped))
