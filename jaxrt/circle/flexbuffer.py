"""Decode a custom operator's options, with the bounds that the FlexBuffers library does not check."""

import struct
from typing import Any

from flatbuffers import flexbuffers

from .. import limits
from ..errors import ModelError
from ..graph import Operator

# What the library raises on bytes that make no sense.
_DAMAGE = (struct.error, LookupError, ValueError, TypeError, OverflowError, AssertionError)


def custom_options(operator: Operator) -> dict[str, Any]:
    """A custom operator's FlexBuffer map."""
    if not operator.custom_options:
        return {}
    try:
        root = flexbuffers.GetRoot(operator.custom_options)
        if root.IsMap:
            return dict(_Decoder(len(operator.custom_options)).value(root, 1))
    except _DAMAGE:
        pass
    raise ModelError("its custom options are not a FlexBuffer map")


class _Decoder:
    """Stops where shared or circular offsets would give more values than the bytes could hold."""

    def __init__(self, size: int) -> None:
        self.left = 2 * size + 1024
        self.key_cost = 1 + size // 4096  # to find a key's end, the library copies all that follows it

    def value(self, item: Any, depth: int) -> Any:
        if item.IsVector:  # a map is one too
            if depth > limits.current().nesting:
                raise ValueError("nested too deep")
            self._spend(len(item.AsVector))
            values = [self.value(element, depth + 1) for element in item.AsVector]
            return dict(zip(self._keys(item.AsMap.Keys), values, strict=True)) if item.IsMap else values
        if item.IsTypedVector:
            if item.AsTypedVector.ElementType is flexbuffers.Type.KEY:
                return self._keys(item.AsTypedVector)
            self._spend(len(item.AsTypedVector))
        value = item.Value
        if isinstance(value, str | bytes):
            self._spend(len(value) // 16 + self.key_cost * item.IsKey)
        return value

    def _keys(self, keys: Any) -> list[str]:
        self._spend(len(keys))
        return [self.value(key, 0) for key in keys]

    def _spend(self, values: int) -> None:
        self.left -= values
        if self.left < 0:
            raise ValueError("more values than bytes")
