"""Operators that scale values by statistics of their neighbours."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..errors import ModelError
from .core.node import Node
from .core.registry import operator

_SMALLEST_NORM = 1e-6


@operator("L2_NORMALIZATION")
def l2_normalization(x: Array) -> Array:
    return x * lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), _SMALLEST_NORM**2))


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    x: Array, *, radius: int = 0, bias: float = 0.0, alpha: float = 0.0, beta: float = 0.0
) -> Array:
    if radius < 0:
        raise ModelError(f"its radius is {radius}, expected 0 or more")
    reach, others = min(radius, x.shape[-1]), x.ndim - 1
    window, margins = (1,) * others + (2 * reach + 1,), ((0, 0),) * others + ((reach, reach),)
    squares = lax.reduce_window(x * x, np.zeros((), x.dtype), lax.add, window, None, margins)
    return x * (bias + alpha * squares) ** -beta


@operator("INSTANCE_NORM", weights=(1, 2))
def instance_norm(x: Array, gamma: Array, beta: Array, *, epsilon: float = 0.0) -> Array:
    """Rank 4 is [N, H, W, C], but rank 3 is [N, C, L]."""
    if x.ndim not in (3, 4):
        raise ModelError(f"its input has shape {list(x.shape)}, expected rank 3 or 4")
    channels, axes = (3, (1, 2)) if x.ndim == 4 else (1, (2,))
    _, centred, variance = moments(x, axes)
    return centred * (_along(x, channels, gamma) * lax.rsqrt(variance + epsilon)) + _along(x, channels, beta)


@operator("RMS_NORM", weights=(1, 2))
def rms_norm(x: Array, gamma: Array, beta: Array | None = None, *, epsilon: float = 0.0) -> Array:
    """Only files from the operator's first draft have a `beta`."""
    y = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon) * _along(x, -1, gamma)
    return y if beta is None else y + _along(x, -1, beta)


@operator("CUSTOM:FusedBatchNormV3", weights=(1, 2))
def fused_batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    node: Node,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Array, ...]:
    """TensorFlow's outputs, as many as the file lists: y, the running statistics, those used, and scratch."""
    channels = 1 if data_format.startswith("NC") else x.ndim - 1
    if is_training:
        used_mean, centred, used_variance = moments(x, tuple(a for a in range(x.ndim) if a != channels))
        count, factor = x.size // x.shape[channels], exponential_avg_factor
        unbiased = used_variance * (count / max(count - 1, 1))
        mean, variance = (
            new.ravel() if factor == 1 else (1 - factor) * old + factor * new.ravel()
            for old, new in ((mean, used_mean), (variance, unbiased))
        )
    else:
        used_mean, used_variance = _along(x, channels, mean), _along(x, channels, variance)
        centred = x - used_mean
    y = centred * (_along(x, channels, scale) * lax.rsqrt(used_variance + epsilon)) + _along(
        x, channels, offset
    )
    outputs = y, mean, variance, used_mean.ravel(), used_variance.ravel(), jnp.zeros((), x.dtype)
    return outputs[: len(node.outputs)]


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """Mean, deviations and variance. In float32, E[x^2] - E[x]^2 would cancel to nothing."""
    rough = jnp.mean(x, axes, keepdims=True)
    correction = jnp.mean(x - rough, axes, keepdims=True)
    centred = x - rough - correction
    return rough + correction, centred, jnp.mean(centred * centred, axes, keepdims=True)


def _along(x: Array, axis: int, values: Array) -> Array:
    """One value per channel, or one for all, shaped to broadcast against `x`."""
    if values.size not in (1, x.shape[axis]):
        raise ModelError(f"it has {values.size} weights for {x.shape[axis]} channels")
    return values.reshape([-1 if a == axis % x.ndim else 1 for a in range(x.ndim)])
