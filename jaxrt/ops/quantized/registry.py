"""The table of integer kernels.

An entry prepares one operator on the host: it takes the `Node` and returns its `Call`. For types or
options with no integer definition it raises `NoIntegerForm`, and the operator runs via float.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ...graph import TensorType
from ..core.binding import Call
from ..core.node import Node
from ..core.registry import KERNELS, Require

INT8, UINT8, INT16 = TensorType.INT8, TensorType.UINT8, TensorType.INT16
TYPES = (INT8, UINT8, INT16)
BYTES = (INT8, UINT8)

Prepare = TypeVar("Prepare", bound=Callable[[Node], Call])

EXACT: dict[tuple[str, TensorType], Callable[[Node], Call]] = {}
"""By `Operator.label` and the type of the operator's activations."""


class NoIntegerForm(Exception):
    """No reference defines this mix of types, tables and options in integers."""


def exact(*labels: str, types: tuple[TensorType, ...] = TYPES) -> Callable[[Prepare], Prepare]:
    def register(prepare: Prepare) -> Prepare:
        EXACT.update({(label, type): prepare for label in labels for type in types})
        return prepare

    return register


def integer_call(
    node: Node, function: Callable[..., Any], constants: Mapping[int, np.ndarray] | None = None
) -> Call:
    """`function` takes the stored integers where the float kernel takes reals, and may declare `require`."""
    checks = "require" in inspect.signature(function).parameters

    def call(*inputs: Any, require: Require) -> tuple[Any, ...]:
        result = function(*inputs, require=require) if checks else function(*inputs)
        return result if isinstance(result, tuple) else (result,)

    return Call(call, KERNELS[node.operator.label], constants or {})
