"""Bytes with no header, as an input's values."""

import math

import numpy as np

from ..errors import DataError
from ..graph import Tensor, TensorType
from ..graph.storage import decode
from .inputs import Inputs, Record
from .shapes import Shape


def from_bytes(raw: np.ndarray, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    """One record of one input. A quantized input takes its own type, or float32 to be quantized."""
    type, shape = _meaning(raw.size, tensor, inputs)
    if type is TensorType.BOOL:
        type = TensorType.UINT8  # So that a byte other than 0 and 1 is noticed.
    return inputs.convert_one(decode(raw, type, shape, None), tensor)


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


def _byte_size(type: TensorType, shape: Shape) -> int:
    return type.byte_size(math.prod(map(abs, shape))) or 0


def _meaning(size: int, tensor: Tensor, inputs: Inputs) -> tuple[TensorType, Shape]:
    signature, declared = tensor.signature, tuple(map(abs, tensor.shape))
    expected = _byte_size(tensor.type, declared)
    if size == expected:
        return tensor.type, declared
    unknown = [axis for axis, length in enumerate(signature) if length == -1]
    inner = [axis for axis in unknown if axis or len(signature) == 1]
    found = f"input {tensor.describe()} got {size} bytes"
    if tensor.is_quantized and not inner and size == _byte_size(TensorType.FLOAT32, declared):
        if unknown:
            inputs.warn_once(f"{found}, which are read as float32 values and not as a larger batch")
        return TensorType.FLOAT32, declared
    if len(inner) > 1:
        raise DataError(f"{found}, which cannot tell its unknown dimensions apart: use .npy or typed HDF5")
    if unknown:
        axis = (inner or unknown)[0]
        shape = [abs(length) for length in signature]
        step = _byte_size(tensor.type, tuple(shape))
        if not size or not step or size % step:
            raise DataError(f"{found}, expected a multiple of {step}")
        shape[axis] = size // step
        if not inner:
            message = f"{found}, which are read as a batch of {shape[0]}: check that they are {tensor.type}"
            inputs.warn_once(message, topic=f"batch of {tensor.index}")
        return tensor.type, tuple(shape)
    raise DataError(f"{found}, expected {expected}{_guess(size, tensor)}")


def _guess(size: int, tensor: Tensor) -> str:
    width, rest = divmod(size, tensor.size or 1)
    kinds = {1: "uint8 pixels", 2: "float16 or int16", 4: "float32 or int32", 8: "float64 or int64"}
    if rest or width not in kinds:
        return ""
    return f". That is {width} byte(s) a value, as for {kinds[width]}: save the values as {tensor.type}"
