"""Read bytes that have no header as an input's values."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...errors import DataError
from ...graph import Tensor, TensorType
from ...graph.storage import decode
from ..inputs import Inputs, Record
from ..shapes import Shape


def from_bytes(raw: np.ndarray, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    """One record of one input. A quantized input takes its own type, or float32 to be quantized."""
    type, shape = raw_type_and_shape(raw.size, tensor, inputs)
    if type is TensorType.BOOL:
        type = TensorType.UINT8  # So that a byte other than 0 and 1 is noticed.
    values = decode(raw, type, shape, None)
    # Where the size alone does not prove the type, the values do: other bytes make absurd floats.
    is_inferred = -1 in tensor.signature and (type, shape) != (tensor.type, tensor.shape)
    if is_inferred and type is TensorType.FLOAT32 and (absurd := values[_is_absurd(values)]).size:
        raise DataError(
            f"input {tensor.describe()} got {raw.size} bytes that hold {absurd[0]:g} if they are float32, "
            "so they seem to be of another type. Save the values as .npy, which tells the type and shape"
        )
    return inputs.convert_one(values, tensor)


def _is_absurd(values: np.ndarray) -> np.ndarray:
    """Infinities and hugely negative numbers are not: masks hold them."""
    return (values > 1e12) & (values < np.finfo(np.float32).max)


def from_joined_bytes(raw: np.ndarray, inputs: Inputs) -> Record:
    """One record with all its inputs one after another."""
    tensors = inputs.tensors
    if len(tensors) == 1:
        return (from_bytes(raw, tensors[0], inputs),)
    stored = [_byte_size(t.type, t.shape) for t in tensors]
    real = [_byte_size(TensorType.FLOAT32 if t.is_quantized else t.type, t.shape) for t in tensors]
    for sizes in (stored, real):
        if sum(sizes) == raw.size:
            parts = np.split(raw, np.cumsum(sizes)[:-1]) if sizes else []
            return tuple(from_bytes(part, t, inputs) for part, t in zip(parts, tensors, strict=True))
    needs = " + ".join(f"{size} for {t.describe()}" for size, t in zip(stored, tensors, strict=True))
    raise DataError(f"it has {raw.size} bytes, but all inputs in one file need {sum(stored)}: {needs}")


def shape_for_count(count: int, tensor: Tensor) -> Shape:
    """The shape of a record of which only the number of values is known."""
    return _shape_for_size(count, "values", math.prod, tensor)


def _byte_size(type: TensorType, shape: Shape) -> int:
    return type.byte_size(math.prod(map(abs, shape))) or 0


def raw_type_and_shape(size: int, tensor: Tensor, inputs: Inputs) -> tuple[TensorType, Shape]:
    """The type and shape of a record of so many bytes."""
    declared = tuple(map(abs, tensor.shape))
    may_be_pixels = inputs.options.scale is not None and (tensor.type.is_float or len(inputs.tensors) == 1)
    if may_be_pixels and size == math.prod(declared):
        return TensorType.UINT8, declared
    is_float = tensor.is_quantized and tensor.dtype.itemsize < 4 and not _unknown_inner_axes(tensor)
    if is_float and size == _byte_size(TensorType.FLOAT32, declared):
        return TensorType.FLOAT32, declared
    try:
        return tensor.type, _shape_for_size(size, "bytes", partial(_byte_size, tensor.type), tensor)
    except DataError as error:
        raise DataError(f"{error}{_type_hint(size, tensor)}") from None


def _shape_for_size(size: int, unit: str, measure: Callable[[Shape], int], tensor: Tensor) -> Shape:
    declared = tuple(map(abs, tensor.shape))
    if size == measure(declared):
        return declared
    found, inner = f"input {tensor.describe()} got {size} {unit}", _unknown_inner_axes(tensor)
    if not inner:
        # A larger batch has the size of wider values, or of a table with an index column.
        advice = " (a larger batch needs .npy or typed HDF5)" if -1 in tensor.signature else ""
        raise DataError(f"{found}, expected {measure(declared)}{advice}")
    if len(inner) > 1:
        raise DataError(f"{found}, which cannot tell its unknown dimensions apart: use .npy or typed HDF5")
    shape = [abs(length) for length in tensor.signature]
    step = measure(tuple(shape))
    if not size or not step or size % step:
        raise DataError(f"{found}, expected {step} or a multiple of it")
    shape[inner[0]] = size // step
    return tuple(shape)


def _unknown_inner_axes(tensor: Tensor) -> list[int]:
    """The unknown dimensions other than a batch axis."""
    signature = tensor.signature
    return [axis for axis, length in enumerate(signature) if length == -1 and (axis or len(signature) == 1)]


def _type_hint(size: int, tensor: Tensor) -> str:
    width, rest = divmod(size, tensor.size or 1)
    kinds = {1: "uint8 pixels", 2: "float16 or int16", 4: "float32 or int32", 8: "float64 or int64"}
    if rest or width not in kinds or _unknown_inner_axes(tensor):
        return ""
    return f". That is {width} byte(s) a value, as for {kinds[width]}: save the values as {tensor.type}"
