"""Convert values to an input's element type. Every function takes records stacked on a leading axis."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ..errors import DataError
from ..graph import Tensor, TensorType
from ..graph.batch import PixelTable
from ..ops.quantized.values import dequantize, limits, quantize
from .options import DataOptions
from .shapes import channel_axis, shape_error


def for_input(array: np.ndarray, source_tensor: Tensor, target_tensor: Tensor) -> np.ndarray:
    """Records that were read for one model's input, as the same real values for another model's."""
    if not target_tensor.accepts_shape(array.shape[1:]):
        raise shape_error(array.shape[1:], target_tensor)
    if _encoding(source_tensor) == _encoding(target_tensor):
        return array
    if source_tensor.is_quantized and (target_tensor.is_quantized or target_tensor.type.is_float):
        array = _by_table(dequantize, array, source_tensor)
    elif target_tensor.type.is_float and array.dtype.kind in "iu":
        array = array.astype(np.float64)
    return to_type(array, target_tensor)


def to_type(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Convert where only one meaning is possible, and refuse otherwise. No copy if the type is right."""
    wanted, found = tensor.dtype, array.dtype.newbyteorder("=") if array.dtype.kind in "iufc" else array.dtype
    if found == wanted and tensor.type not in (TensorType.INT4, TensorType.UINT4):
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
    values: np.ndarray = array.astype(np.float32 if options.preset else np.float64)
    if options.preset:  # torchvision's steps, for its very bits
        values /= np.float32(1 / options.scale)
    else:
        values *= options.scale
    if options.mean is not None:
        values -= _per_channel("mean", options.mean, values, tensor, options)
    if options.std is not None:
        values /= _per_channel("std", options.std, values, tensor, options)
    return values


def pixel_table(tensor: Tensor, options: DataOptions) -> PixelTable:
    """What `normalize` and `to_type` make of every uint8 value, for a float32 input."""
    channels = max(np.size(numbers) for numbers in (options.mean, options.std, 0) if numbers is not None)
    shape = (channels,) + (1,) * (-1 - _channel_axis(tensor, options)) if channels > 1 else ()
    if len(shape) > len(tensor.shape):
        raise DataError(f"input {tensor.describe()} has no channels")
    levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, *shape)
    return PixelTable(to_type(normalize(levels, tensor, options), tensor).T.tobytes(), shape)


def whole_limits(tensor: Tensor) -> tuple[int, int]:
    return (0, 1) if tensor.type is TensorType.BOOL else limits(tensor)


def _channel_axis(tensor: Tensor, options: DataOptions) -> int:
    return channel_axis(tensor, options.layout) if len(tensor.shape) in (3, 4) else -1


def _per_channel(
    name: str, numbers: Any, like: np.ndarray, tensor: Tensor, options: DataOptions
) -> np.ndarray:
    values, shape = np.asarray(numbers, like.dtype).reshape(-1), like.shape[1:]
    if values.size == 1:
        return values
    axis = _channel_axis(tensor, options)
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


def _by_table(function: Callable[[Any, Tensor], Any], array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if tensor.quantization and len(tensor.quantization.scale) > 1:  # Their axis is one of a record's.
        return np.stack([function(record, tensor) for record in array])
    return function(array, tensor)


def _quantize(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if np.isnan(array).any():
        raise DataError(f"quantized input {tensor.describe()} got NaN, which no integer stands for")
    if tensor.quantization and 0 in tensor.quantization.scale:
        raise DataError(f"input {tensor.describe()} has a scale of 0, so it takes only {tensor.dtype} values")
    return _by_table(quantize, array, tensor)


def _to_whole(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    if array.dtype.kind not in "biu":
        with np.errstate(over="ignore", invalid="ignore"):
            array = array.astype(np.float64)
            broken = array[(array != np.trunc(array)) | np.isinf(array)]
        if broken.size:
            raise DataError(f"input {tensor.describe()} got {broken[0]}, which is not a whole number")
    lowest, highest = whole_limits(tensor)
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not lowest <= value <= highest:
            raise DataError(f"input {tensor.describe()} got {value}, outside its range [{lowest}, {highest}]")
    return array.astype(tensor.dtype, copy=False)


def _to_float(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # A signalling NaN is a NaN like any other.
        converted = array.astype(tensor.dtype)
    infinite = np.isinf(converted)
    if infinite.any():
        lost = array[infinite & np.isfinite(array)]
        if lost.size:
            raise DataError(f"input {tensor.describe()} got {lost[0]}, which is too large for its type")
    return converted
