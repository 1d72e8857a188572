"""A tensor and its quantization table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from ..errors import ModelError, UnsupportedError, quoted
from .storage import Sparsity, decode, encode
from .types import TensorType


class Usage(Enum):
    INPUT = "input"
    CONSTANT = "constant"
    OUTPUT = "operator output"
    VARIABLE = "variable state"
    UNDEFINED = "undefined"


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point); several scales run along `axis`."""

    scale: tuple[float, ...] = ()
    zero_point: tuple[int, ...] = ()
    min: tuple[float, ...] = ()
    max: tuple[float, ...] = ()
    axis: int = 0
    details_type: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: TensorType = TensorType.FLOAT32
    raw: np.ndarray | None = field(default=None, repr=False)
    quantization: Quantization | None = None
    shape_signature: tuple[int, ...] | None = None
    is_variable: bool = False
    sparsity: Sparsity | None = field(default=None, repr=False)

    # Kept only so that saving loses nothing.
    buffer: int = field(default=0, repr=False)
    has_shape: bool = field(default=True, repr=False)
    has_rank: bool = field(default=False, repr=False)
    compression: int = field(default=0, repr=False)
    variant_tensors: tuple[Mapping[str, Any], ...] = field(default=(), repr=False)

    # Filled in by the subgraph that holds the tensor. Operators are given by position.
    index: int = -1
    usage: Usage = Usage.UNDEFINED
    defined_by: int | None = None
    used_by: tuple[int, ...] = ()

    @property
    def signature(self) -> tuple[int, ...]:
        """The shape with -1 for each unknown dimension."""
        return self.shape_signature or self.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.type.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_size(self) -> int | None:
        """Bytes stored or, without data, needed for `shape`. None for strings and other opaque types."""
        return self.type.byte_size(self.size) if self.raw is None else self.raw.size

    @property
    def is_quantized_activation(self) -> bool:
        return self.is_quantized and self.usage is not Usage.CONSTANT

    @property
    def is_quantized(self) -> bool:
        """Whether the stored integers stand for real numbers. A float tensor's table does not count."""
        table = self.quantization
        return self.type.is_integer and table is not None and bool(table.scale or table.details_type)

    @property
    def data(self) -> np.ndarray:
        """The stored values, dense and in `shape`. For plain types, a read-only view of the file."""
        if self.raw is None:
            if self.size == 0:
                return np.zeros(self.shape, self.dtype)
            raise ModelError(f"tensor {quoted(self.name)} has no data; its usage is: {self.usage.value}")
        if self.compression or not (self.type.is_numeric or self.type is TensorType.STRING):
            storage = "compressed" if self.compression else self.type
            raise UnsupportedError(f"tensor {quoted(self.name)}: {storage} data has no public definition")
        try:
            return decode(self.raw, self.type, self.shape, self.sparsity)
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"tensor {quoted(self.name)}: its data is damaged ({error})") from error

    @property
    def scalar(self) -> Any:
        """The one stored value, as a Python number."""
        if self.size != 1:
            raise ModelError(f"tensor {quoted(self.name)} has shape {list(self.shape)}, so it is no scalar")
        return self.data.item()

    def with_data(self, values: np.ndarray, type: TensorType | None = None) -> "Tensor":
        """A copy that stores `values`, cast to `type` (by default its own)."""
        type = type or self.type
        raw = encode(values, type) if np.size(values) else None
        return replace(self, shape=np.shape(values), type=type, raw=raw, sparsity=None, compression=0)

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Unknown dimensions take any size, and a tensor with no stored shape any rank."""
        if not self.has_shape and not self.has_rank:
            return True
        wanted = self.signature
        return len(shape) == len(wanted) and all(w in (-1, n) for w, n in zip(wanted, shape, strict=True))

    def describe(self) -> str:
        return f"{quoted(self.name)} {self.type}{list(self.signature)}"
