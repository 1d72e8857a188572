"""Element types, and the room that they take."""

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

GGML_BLOCK = 32


class TensorType(Enum):
    """The values are Circle's codes."""

    MXINT8 = -7
    MXFP4 = -6
    GGML_Q8_1 = -5
    GGML_Q8_0 = -4
    GGML_Q4_1 = -3
    GGML_Q4_0 = -2
    UINT4 = -1
    FLOAT32 = 0
    FLOAT16 = 1
    INT32 = 2
    UINT8 = 3
    INT64 = 4
    STRING = 5
    BOOL = 6
    INT16 = 7
    COMPLEX64 = 8
    INT8 = 9
    FLOAT64 = 10
    COMPLEX128 = 11
    UINT64 = 12
    RESOURCE = 13
    VARIANT = 14
    UINT32 = 15
    UINT16 = 16
    INT4 = 17
    BFLOAT16 = 18

    def __str__(self) -> str:
        return self.name.lower()

    @classmethod
    def of(cls, dtype: DTypeLike) -> "TensorType":
        return cls[np.dtype(dtype).name.upper()]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The type of the decoded values: 4-bit integers widen, and what is no number is `object`."""
        if self is TensorType.BFLOAT16:
            import ml_dtypes  # can take most of a second, which `--help` should not wait for

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(_DECODED_AS.get(self.name, str(self)))

    @cached_property
    def is_float(self) -> bool:
        return "FLOAT" in self.name

    @cached_property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @cached_property
    def is_numeric(self) -> bool:
        """Whether jaxrt can read the values as numbers (booleans count)."""
        return self.dtype != object

    def byte_size(self, count: int) -> int | None:
        """Bytes for `count` dense elements, or None where the count does not settle it."""
        if self in (TensorType.INT4, TensorType.UINT4):
            return (count + 1) // 2
        if self.name in _GGML_BLOCK_BYTES:
            return -(-count // GGML_BLOCK) * _GGML_BLOCK_BYTES[self.name]
        return count * self.dtype.itemsize if self.is_numeric else None


_GGML_BLOCK_BYTES = {"GGML_Q4_0": 18, "GGML_Q8_0": 34}
_DECODED_AS: dict[str, Any] = {
    "INT4": np.int8,
    "UINT4": np.uint8,
    **dict.fromkeys(_GGML_BLOCK_BYTES, np.float32),
    **dict.fromkeys(["STRING", "RESOURCE", "VARIANT", "MXINT8", "MXFP4", "GGML_Q4_1", "GGML_Q8_1"], object),
}
