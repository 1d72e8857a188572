"""Activation functions as operators of their own."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from .core.fused import activate, clamp
from .core.node import Node
from .core.registry import operator


@operator("RELU", "RELU6", "RELU_N1_TO_1", "TANH")
def fusable(x: Array, *, node: Node) -> Array:
    return activate(x, node.operator.kind)


@operator("RELU_0_TO_1")
def relu_0_to_1(x: Array) -> Array:
    return clamp(x, 0, 1)


@operator("LEAKY_RELU")
def leaky_relu(x: Array, *, alpha: float = 0.0) -> Array:
    return jnp.where(x > 0, x, x * alpha)


@operator("PRELU", weights=(1,))
def prelu(x: Array, alpha: Array) -> Array:
    return jnp.where(x >= 0, x, x * alpha)


@operator("ELU")
def elu(x: Array) -> Array:
    return jax.nn.elu(x)


@operator("LOGISTIC")
def logistic(x: Array) -> Array:
    return jax.nn.sigmoid(x)


@operator("HARD_SWISH")
def hard_swish(x: Array) -> Array:
    return x * (clamp(x + 3, 0, 6) / 6)


@operator("GELU")
def gelu(x: Array, *, approximate: bool = False) -> Array:
    if approximate:
        return jax.nn.gelu(x, approximate=True)
    # jax.nn.gelu goes through erfc, which XLA expands into several times as many instructions.
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@operator("SOFTMAX")
def softmax(x: Array, *, beta: float = 0.0) -> Array:
    shifted = _below_peak(x)
    powers = jnp.exp(shifted if beta == 1 else shifted * beta)
    return powers / powers.sum(-1, keepdims=True)


@operator("LOG_SOFTMAX")
def log_softmax(x: Array) -> Array:
    shifted = _below_peak(x)
    return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))


def _below_peak(x: Array) -> Array:
    """XLA's maximum of a long row with a NaN is arbitrary, but the sum that follows makes that row NaN."""
    peak = lax.stop_gradient(x).max(-1, keepdims=True, initial=-math.inf)
    # A row that is masked whole gives NaN, which PyTorch's attention then discards; so must its gradient be.
    return jnp.where(peak == -math.inf, lax.stop_gradient(x), x) - peak
