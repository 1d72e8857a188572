"""The table of operators.

A kernel takes the operator's inputs by position (None for an omitted one) and returns an array, or a
sequence of them. It takes by keyword whichever of the operator's options it declares, and may declare:

    node      the `Node`: the operator with its tensors' records
    require   `require(holds, message)`, to refuse values that JAX would silently clamp or wrap

A fused activation is applied for it, unless it takes `fused_activation_function` itself, or `**options`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ...errors import JaxrtError, quoted
from ...graph import Operator
from ...graph.kinds import kinds

Function = TypeVar("Function", bound=Callable[..., Any])
Require = Callable[[Any, str], None]


class NeedsValues(Exception):
    """Tracing cannot go on without values that are known only at run time."""


def on_host(value: Any) -> np.ndarray:
    """For a kernel that finds it needs one of its `known` inputs after all."""
    if not isinstance(value, np.ndarray):
        raise NeedsValues
    return value


@dataclass(frozen=True)
class Kernel:
    """
    host        inputs that must be NumPy arrays: shapes, axes, paddings
    known       inputs that are NumPy arrays when their values are known while tracing, else traced
    weights     inputs that are learnable when they are float constants
    mutates     inputs that the operator updates; their new values follow its outputs
    mutated_by  picks those of `mutates` that hold for one operator, where its options decide
    dynamic     the output's shape depends on values: the kernel is NumPy, and runs between jitted parts
    raw_types   16-bit floats reach the kernel as they are, not widened to float32
    is_users    from `custom_operator`, so nothing says that JAX can differentiate it
    """

    function: Callable[..., Any]
    host: tuple[int, ...] = ()
    known: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    mutates: tuple[int, ...] = ()
    mutated_by: Callable[[Operator], tuple[int, ...]] | None = None
    dynamic: bool = False
    raw_types: bool = False
    is_users: bool = False


KERNELS: dict[str, Kernel] = {}
"""By `Operator.label`: CONV_2D, CUSTOM:Erf."""

ELEMENTWISE = kinds(
    "ADD SUB MUL DIV MAXIMUM MINIMUM PRELU RELU RELU6 LEAKY_RELU LOGISTIC TANH GELU HARD_SWISH ELU"
)
"""The operators that the speed passes may run on their operands in another layout."""


def kernel_of(op: Operator) -> Kernel | None:
    kernel = KERNELS.get(op.label)
    return replace(kernel, mutates=kernel.mutated_by(op)) if kernel and kernel.mutated_by else kernel


def operator(*labels: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a kernel under one or more labels. `traits` are the fields of `Kernel`."""

    def register(function: Function) -> Function:
        KERNELS.update(dict.fromkeys(labels, Kernel(function, **traits)))
        return function

    return register


def custom_operator(
    name: str, *, host: tuple[int, ...] = (), weights: tuple[int, ...] = ()
) -> Callable[[Function], Function]:
    """Register a JAX function as the custom operator `name`, for models that have not yet run.

    The function takes the operator's inputs by position, and by keyword those of its FlexBuffer options
    that it declares. `host` lists the inputs that it needs as NumPy arrays, such as a shape or an axis;
    `weights` lists those that belong in `Model.params`.

        @jaxrt.custom_operator("Swish")
        def swish(x, *, beta=1.0):
            return x * jax.nn.sigmoid(beta * x)
    """
    if not isinstance(name, str):
        raise JaxrtError(
            f"custom_operator needs the operator's name, as in custom_operator({quoted('Swish')})"
        )
    return operator(f"CUSTOM:{name}", host=host, weights=weights, is_users=True)
