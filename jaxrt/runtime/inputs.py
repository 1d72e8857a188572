"""Match the arguments of a call with a subgraph's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..backends.xla import behind_tracers
from ..errors import DataError, quoted
from ..graph import Graph, Tensor
from ..graph.names import input_positions
from ..ops.gradient_errors import TWIN_ADVICE


def match_inputs(graph: Graph, entry: int, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    tensors = graph.subgraphs[entry].input_tensors
    expected = ", ".join(tensor.describe() for tensor in tensors) or "none"
    given = dict(enumerate(positional))
    positions = input_positions(graph, entry) if named else {}
    for name, value in named.items():
        if name not in positions:
            raise DataError(
                f"the model has no input {quoted(name)}; it has {', '.join(map(quoted, positions))}"
            )
        if positions[name] in given:
            raise DataError(f"input {quoted(name)} is given twice")
        given[positions[name]] = value
    if len(given) != len(tensors):
        raise DataError(f"got {len(given)} inputs, but the model takes {len(tensors)}: {expected}")
    return [_checked(given[position], tensor) for position, tensor in enumerate(tensors)]


def _checked(value: Any, tensor: Tensor) -> Any:
    what = f"input {tensor.describe()}"
    value = as_array(value, tensor, what)
    if not tensor.accepts_shape(value.shape):
        raise DataError(f"{what} got shape {list(value.shape)}")
    return converted(value, tensor, what)


def detached(value: Any) -> Any:
    """`value`, in memory that its owner cannot refill.

    JAX uses a NumPy array's memory in place, and computes after a call has returned.
    """
    if not isinstance(value, jax.Array):
        return np.asarray(value).copy() if hasattr(value, "__array__") else value
    if isinstance(behind_tracers(value), np.ndarray):
        value = jnp.copy(value)
        jax.block_until_ready(behind_tracers(value))
    return value


def as_array(value: Any, tensor: Tensor, what: str) -> Any:
    """The values as they are at this moment; see `detached`."""
    if isinstance(value, jax.Array):
        return detached(value)
    is_literal = not hasattr(value, "dtype")
    try:
        value = np.asarray(value).copy()
    except ValueError as error:
        raise DataError(f"{what} got something that is no array ({error})") from error
    return (
        value.astype(tensor.dtype)
        if is_literal and tensor.type.is_float and value.dtype.kind == "i"
        else value
    )


def converted(value: Any, tensor: Tensor, what: str) -> Any:
    """In the tensor's type, if that changes no meaning."""
    if value.dtype == tensor.dtype:
        return value
    if tensor.type.is_integer and jnp.issubdtype(value.dtype, jnp.integer):
        if not _in_range(value, tensor):
            raise DataError(f"{what} got {value.dtype} values that may not fit its type")
    elif not any(
        jnp.issubdtype(value.dtype, kind) and jnp.issubdtype(tensor.dtype, kind)
        for kind in (jnp.floating, jnp.complexfloating, jnp.bool_)
    ):
        may_want_gradient = tensor.is_quantized and isinstance(value, jax.core.Tracer)
        advice = f". Quantized values have no gradient. {TWIN_ADVICE}" if may_want_gradient else ""
        if tensor.is_quantized and jnp.issubdtype(value.dtype, jnp.floating):
            advice = f", or call `model.float_io()`, which takes real ones{advice}"
        raise DataError(f"{what} got {value.dtype}; convert the values first{advice}")
    return value.astype(tensor.dtype)


def _in_range(value: Any, tensor: Tensor) -> bool:
    if np.can_cast(value.dtype, tensor.dtype) or value.size == 0:
        return True
    if isinstance(value, jax.core.Tracer):
        return False
    limits, known = np.iinfo(tensor.dtype), np.asarray(value)
    return limits.min <= int(known.min()) and int(known.max()) <= limits.max
