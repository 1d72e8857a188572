"""The activation functions that an operator can have fused into it."""

import jax.numpy as jnp
from jax import Array

from ...errors import UnsupportedError

CLAMPS: dict[str, tuple[int, int | None]] = {"RELU": (0, None), "RELU_N1_TO_1": (-1, 1), "RELU6": (0, 6)}


def clamp(x: Array, low: int, high: int | None) -> Array:
    """Keeps a NaN, like `jnp.clip`, in fewer instructions."""
    x = jnp.where(x <= low, jnp.asarray(low, x.dtype), x)
    return x if high is None else jnp.where(x >= high, jnp.asarray(high, x.dtype), x)


def activate(x: Array, name: str) -> Array:
    if name == "NONE":
        return x
    if name in CLAMPS:
        return clamp(x, *CLAMPS[name])
    if name == "TANH":
        return jnp.tanh(x)
    if name == "SIGN_BIT":
        return jnp.signbit(x).astype(x.dtype)
    raise UnsupportedError(f"fused activation {name} is not in the schema")
