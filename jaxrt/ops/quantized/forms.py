"""The table of integer kernels.

An entry prepares one operator on the host: it takes the `Node`, and by keyword whichever options it
declares. It returns a function of the stored integers, or a `Call` if it has constants to pass, or None
for a form that has no integer definition, which then runs via float.
"""

from collections.abc import Callable
from typing import Any

from ...graph import TensorType
from ..registry import Function

INT8, UINT8, INT16 = TensorType.INT8, TensorType.UINT8, TensorType.INT16
TYPES = (INT8, UINT8, INT16)

EXACT: dict[tuple[str, TensorType], Callable[..., Any]] = {}
"""By `Operator.label` and the type of the operator's activations."""


def exact(*labels: str, types: tuple[TensorType, ...] = TYPES) -> Callable[[Function], Function]:
    def register(prepare: Function) -> Function:
        EXACT.update({(label, type): prepare for label in labels for type in types})
        return prepare

    return register


def quantized_forms(label: str) -> dict[str, str]:
    """For "int8", "uint8" and "int16" activations: whether the operator is "exact" or runs "via float"."""
    return {str(type): "exact" if (label, type) in EXACT else "via float" for type in TYPES}
