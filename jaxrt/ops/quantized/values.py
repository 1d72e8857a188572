"""Quantize and dequantize by a tensor's quantization table: its scales and zero points."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import ModelError, UnsupportedError
from ...graph import Tensor, TensorType
from ..core.rounding import exact_quotient

_PACKED_LIMITS = {TensorType.INT4: (-8, 7), TensorType.UINT4: (0, 15)}


def limits(tensor: Tensor) -> tuple[int, int]:
    """The least and greatest integer that the tensor can store."""
    bounds = np.iinfo(tensor.dtype)
    return _PACKED_LIMITS.get(tensor.type, (int(bounds.min), int(bounds.max)))


def table(tensor: Tensor, rank: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Float32 scales and int64 zero points, shaped to broadcast against `rank` axes of values."""
    stored = tensor.quantization
    if stored is None or not stored.scale:
        raise ModelError(f"tensor {tensor.describe()} has no scale")
    scale = np.array(stored.scale, np.float32)
    zero_point = np.array(stored.zero_point or (0,), np.int64)
    if not (np.isfinite(scale) & (scale >= 0)).all():
        raise ModelError(f"tensor {tensor.describe()} has a scale that is negative or not finite")
    if zero_point.size not in (1, scale.size):
        counts = f"{scale.size} scales, but {zero_point.size} zero points"
        raise ModelError(f"tensor {tensor.describe()} has {counts}")
    if scale.size == 1:
        return scale.reshape(()), zero_point.reshape(())
    axis = channel_axis(tensor) if rank > 1 else 0
    shape = [-1 if a == axis else 1 for a in range(max(rank, 1))]
    return scale.reshape(shape), np.broadcast_to(zero_point, scale.shape).reshape(shape)


def channel_axis(tensor: Tensor) -> int:
    """The axis that several scales run along. Converters leave a filter's axis on its rank-1 bias."""
    assert tensor.quantization is not None
    axis = tensor.quantization.axis if len(tensor.shape) > 1 else 0
    count = len(tensor.quantization.scale)
    if axis < 0 or tensor.shape[axis : axis + 1] != (count,):
        raise ModelError(f"tensor {tensor.describe()} has {count} scales along axis {axis}")
    return axis


def real_values(tensor: Tensor, siblings: Sequence[Tensor] = ()) -> np.ndarray:
    """A constant's values, as float32 if it is quantized or a 16-bit float.

    `siblings` are the tensors of its subgraph, among which blockwise weights keep their scales.
    """
    if tensor.is_quantized and tensor.quantization:
        if tensor.quantization.details_type:
            return _blockwise_values(tensor, siblings)
        return np.asarray(dequantize(tensor.data, tensor))
    return (
        tensor.data.astype(np.float32) if tensor.type.is_float and tensor.dtype.itemsize < 4 else tensor.data
    )


def _blockwise_values(tensor: Tensor, siblings: Sequence[Tensor]) -> np.ndarray:
    assert tensor.quantization is not None
    form, details = tensor.quantization.details_type, tensor.quantization.details
    if form != "BlockwiseQuantization":
        raise UnsupportedError(f"on tensors with {form}")
    size, scales, zero_points = details["block_size"], details["scales"], details["zero_points"]
    if size <= 0 or not tensor.shape or tensor.shape[-1] % size:
        raise ModelError(f"tensor {tensor.describe()} does not divide into blocks of {size}")
    blocks = tensor.data.reshape(-1, size).astype(np.float32)

    def per_block(index: int, what: str) -> np.ndarray:
        if not 0 <= index < len(siblings) or siblings[index].size != len(blocks):
            raise ModelError(f"tensor {tensor.describe()} needs {len(blocks)} {what} in tensor {index}")
        return siblings[index].data.astype(np.float32).reshape(-1, 1)

    if zero_points >= 0:
        blocks -= per_block(zero_points, "zero points")
    return (blocks * per_block(scales, "scales")).reshape(tensor.shape)


def dequantize(values: Any, tensor: Tensor) -> Any:
    """scale * (values - zero_point) as float32. NumPy in, NumPy out."""
    scale, zero_point = table(tensor, values.ndim)
    if isinstance(values, np.ndarray | np.generic) and values.dtype.itemsize > 2:
        return np.asarray((values - zero_point) * scale.astype(np.float64), np.float32)
    return (values.astype(np.float32) - zero_point.astype(np.float32)) * scale


def quantize(values: Any, tensor: Tensor) -> Any:
    """round(values / scale) + zero_point in the tensor's type. NumPy in, NumPy out.

    The quotient is float32's, ties go away from zero, the result saturates, and NaN counts as zero.
    """
    scale, zero_point = table(tensor, values.ndim)
    low, high = limits(tensor)
    if isinstance(values, np.ndarray | np.generic):
        with np.errstate(all="ignore"):
            steps = np.asarray(values.astype(np.float32, copy=False) / scale)
            steps += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), steps)  # and cut: C's roundf()
            steps[np.isnan(np.trunc(steps, out=steps))] = 0
        if tensor.dtype.itemsize <= 2:  # float32 holds these, and is several times quicker
            return np.asarray(np.clip(steps + zero_point.astype(np.float32), low, high)).astype(tensor.dtype)
        top = min(high, 2**63 - 1024)  # the greatest double that fits an int64
        return np.asarray(np.clip(steps + zero_point, low, top)).astype(tensor.dtype)
    rounded = lax.round(jnp.nan_to_num(exact_quotient(values.astype(np.float32), scale)))
    return jnp.clip(rounded + zero_point.astype(np.float32), float(low), float(high)).astype(tensor.dtype)


def round_away(values: Any) -> np.ndarray:
    """C's round(), on the host, as float64."""
    fraction, whole = np.modf(np.asarray(values, np.float64))
    return whole + np.trunc(2 * fraction)
