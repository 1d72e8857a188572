"""Bind a kernel to one operator's options and output types."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...circle import custom_options
from ...errors import ModelError
from ...graph import Tensor
from .fused import activate
from .node import Node
from .registry import Kernel, Require


@dataclass(frozen=True, eq=False)
class Call:
    """`function(*inputs, require=...)` returns a tuple: the outputs, then the mutated inputs.

    `constants` holds values to pass, by position, in place of the operator's own inputs or after them:
    weights that were decoded or rearranged once, on the host.
    """

    function: Callable[..., tuple[Any, ...]]
    kernel: Kernel
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)


def with_options(kernel: Kernel, node: Node) -> Callable[..., tuple[Any, ...]]:
    """The kernel as a `Call.function`, with its options and fused activation but no change of types."""
    parameters = inspect.signature(kernel.function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    declared = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    declared |= {p.name for p in positional[len(node.inputs) :]}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)

    options = dict(node.operator.options)
    if node.operator.kind == "CUSTOM" and (takes_any or declared - {"node", "require"}):
        options = custom_options(node.operator)
    keywords = {name: value for name, value in options.items() if takes_any or name in declared}
    if "node" in declared:
        keywords["node"] = node
    activation = "NONE"
    if "fused_activation_function" not in keywords:
        activation = node.operator.options.get("fused_activation_function", "NONE")

    def function(*inputs: Any, require: Require) -> tuple[Any, ...]:
        result = kernel.function(
            *inputs, **keywords, **({"require": require} if "require" in declared else {})
        )
        first, *rest = result if isinstance(result, tuple | list) else (result,)
        return (activate(first, activation), *rest)

    return function


def plain_call(kernel: Kernel, node: Node) -> Call:
    """For an operator on unquantized values. 16-bit floats are computed in float32."""
    bound = with_options(kernel, node)

    def function(*inputs: Any, require: Require) -> tuple[Any, ...]:
        results = bound(*(inputs if kernel.raw_types else map(_widened, inputs)), require=require)
        count = len(node.outputs)
        if len(results) != count + len(kernel.mutates):
            raise ModelError(f"it lists {count} outputs, but computes {len(results) - len(kernel.mutates)}")
        return (*map(_as_declared, results[:count], node.outputs), *results[count:])

    return Call(function, kernel)


def _widened(value: Any) -> Any:
    narrow = value is not None and value.dtype in (jnp.float16, jnp.bfloat16)
    return value.astype(np.float32) if narrow else value


def _as_declared(value: Any, tensor: Tensor) -> Any:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if value.dtype == tensor.dtype:
        return value
    both_float = tensor.type.is_float and jnp.issubdtype(value.dtype, jnp.floating)
    both_integer = tensor.type.is_integer and jnp.issubdtype(value.dtype, jnp.integer)
    if not (both_float or both_integer):
        raise ModelError(f"it computes {value.dtype}, but its output is {tensor.describe()}")
    return value.astype(tensor.dtype)
