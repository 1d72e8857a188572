"""Values to an input's element type. Every function here takes records stacked on a leading axis."""

from typing import Any

import ml_dtypes
import numpy as np

from ..errors import DataError, UnsupportedError
from ..graph import Tensor, TensorType
from .options import DataOptions
from .shapes import channel_axis, shape_error

_NIBBLE_LIMITS = {TensorType.INT4: (-8, 7), TensorType.UINT4: (0, 15)}


def for_input(array: np.ndarray, source_tensor: Tensor, target_tensor: Tensor) -> np.ndarray:
    """Records that were read for one model's input, as the same real values for another model's."""
    if not target_tensor.accepts_shape(array.shape[1:]):
        raise shape_error(array.shape[1:], target_tensor)
    if _encoding(source_tensor) == _encoding(target_tensor):
        return array
    if source_tensor.is_quantized and (target_tensor.is_quantized or target_tensor.type.is_float):
        scale, zero_point = _parameters(source_tensor, array.ndim)
        array = (array - zero_point).astype(np.float32) * scale
    elif target_tensor.type.is_float and array.dtype.kind in "iu":
        array = array.astype(np.float64)
    return to_type(array, target_tensor)


def to_type(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Convert where only one meaning is possible, and refuse otherwise. No copy if the type is right."""
    wanted, found = tensor.dtype, array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else array.dtype
    if found == wanted and tensor.type not in _NIBBLE_LIMITS:
        return array.astype(wanted, copy=False)
    is_float = found.kind == "f" or found == ml_dtypes.bfloat16
    if not is_float and found.kind not in "biuc":
        raise DataError(f"input {tensor.describe()} got values of type {found}, which are not numbers")
    if found.kind == "c" and wanted.kind != "c":
        raise DataError(f"input {tensor.describe()} got complex numbers")
    if tensor.is_quantized and is_float:
        return _quantize(array, tensor)
    if tensor.is_quantized and found != wanted:
        raise DataError(
            f"quantized input {tensor.describe()} got {found}, which may be pixels or stored values. "
            f"Give stored values as {wanted} and real values as floats; for pixels, add --scale 1/255 "
            "(DataOptions(scale=1/255)), or whatever scale the model was trained with"
        )
    if wanted.kind in "biu":
        return _to_whole(array, tensor)
    if found.kind in "iu":
        raise DataError(
            f"input {tensor.describe()} got {found}{' pixels' if found == np.uint8 else ''}, and nothing "
            "says how the model wants them scaled. Convert them to floats, or add --scale 1/255 for [0, 1] "
            "or --scale 1 to keep the values (DataOptions(scale=...) in Python)"
        )
    return _to_float(array, tensor)


def normalize(array: np.ndarray, tensor: Tensor, options: DataOptions) -> np.ndarray:
    """`(value * scale - mean) / std`, in double precision so that the result is rounded only once."""
    if options.scale is None or array.dtype.kind in "cOSUMm" or array.dtype.names:
        return array
    values = array.astype(np.float64)
    values *= options.scale
    if options.mean is not None:
        values -= _per_channel("mean", options.mean, array.shape[1:], tensor, options)
    if options.std is not None:
        values /= _per_channel("std", options.std, array.shape[1:], tensor, options)
    return values


def limits(tensor: Tensor) -> tuple[int, int]:
    """The lowest and highest value of an integer or boolean tensor."""
    if tensor.type is TensorType.BOOL:
        return 0, 1
    info = np.iinfo(tensor.dtype)
    return _NIBBLE_LIMITS.get(tensor.type, (int(info.min), int(info.max)))


def _per_channel(
    name: str, numbers: Any, shape: tuple[int, ...], tensor: Tensor, options: DataOptions
) -> np.ndarray:
    values = np.asarray(numbers, np.float64).reshape(-1)
    if values.size == 1:
        return values
    axis = channel_axis(tensor, options.layout) if len(tensor.shape) in (3, 4) else -1
    channels = shape[axis] if shape else 1
    if values.size != channels:
        raise DataError(
            f"--{name} has {values.size} numbers, but input {tensor.describe()} has {channels} channel(s)"
        )
    return values.reshape((-1,) + (1,) * (-1 - axis))


def _encoding(tensor: Tensor) -> tuple[Any, ...]:
    table = tensor.quantization
    if not tensor.is_quantized or table is None:
        return (tensor.type,)
    return tensor.type, table.scale, table.zero_point, table.axis if len(table.scale) > 1 else 0


def _parameters(tensor: Tensor, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Scales and zero points that broadcast over stacked records of this rank."""
    table = tensor.quantization
    if table is None or not table.scale or not all(0 < scale < np.inf for scale in table.scale):
        raise UnsupportedError(
            f"input {tensor.describe()} has no usable scale, so it takes only {tensor.dtype} values"
        )
    shape = (-1,) + (1,) * (rank - 2 - table.axis) if len(table.scale) > 1 else (-1,)
    scale, zero_point = np.array(table.scale, np.float32), np.array(table.zero_point or (0,), np.int64)
    return scale.reshape(shape), zero_point.reshape(shape)


def _quantize(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if np.isnan(array).any():
        raise DataError(f"quantized input {tensor.describe()} got NaN, which no integer stands for")
    scale, zero_point = _parameters(tensor, array.ndim)
    # The quotient is a float32 one, as in a QUANTIZE operator. Adding a half to it is exact in float64.
    with np.errstate(over="ignore"):
        steps = (array.astype(np.float32, copy=False) / scale).astype(np.float64)
    steps = np.trunc(steps + np.copysign(0.5, steps)) + zero_point
    lowest, highest = limits(tensor)
    ceiling = highest if float(highest) == highest else np.nextafter(float(highest), 0)
    return np.clip(steps, lowest, ceiling).astype(tensor.dtype)


def _to_whole(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if array.dtype.kind not in "biu":
        array = array.astype(np.float64)
        broken = array[(array != np.trunc(array)) | np.isinf(array)]
        if broken.size:
            raise DataError(f"input {tensor.describe()} got {broken[0]}, which is not a whole number")
    lowest, highest = limits(tensor)
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not lowest <= value <= highest:
            raise DataError(f"input {tensor.describe()} got {value}, outside its range [{lowest}, {highest}]")
    return array.astype(tensor.dtype, copy=False)


def _to_float(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(tensor.dtype)
    infinite = np.isinf(converted)
    if infinite.any():
        lost = array[infinite & np.isfinite(array)]
        if lost.size:
            raise DataError(f"input {tensor.describe()} got {lost[0]}, which is too large for its type")
    return converted
