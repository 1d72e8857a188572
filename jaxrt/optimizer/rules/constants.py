"""Compute now what does not depend on the model's inputs."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import JaxrtError
from ...graph import Graph, Subgraph, TensorType
from ...graph.edit import driver
from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import RESHAPING
from ...ops.core.node import Node
from ...ops.core.registry import KERNELS
from ...ops.dispatch import bind
from ..building import become_reshape, indices, stored, substitute
from ..matching import DECODERS, data, is_constant, rule, source
from ..shapes import can_reshape_to, dims, static_shape

_MOST_ADDED = 1 << 22  # elements by which a fold may grow the file: an attention mask for 2048 tokens
# The commonest folds, which then need no compiler.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "NEG": np.negative,
    "TRANSPOSE": np.transpose,
}


@rule()
def fold_constants(op: Op, draft: Draft) -> bool:
    if op.kind in DECODERS or not all(map(is_constant, op.sources)):
        return False
    return _fold(op, _MOST_ADDED)


@driver.rule(*DECODERS)
def decode_weights(op: Op, draft: Draft) -> bool:
    """Store float16, sparse and quantized weights as the plain values that an operator makes of them."""
    return op.sources[0].is_constant and _fold(op, 0)


@rule("SHAPE", "RANK")
def fold_shape(op: Op, draft: Draft) -> bool:
    shape = static_shape(op.sources[0])
    return shape is not None and _store(op.outputs[0], shape if op.kind == "SHAPE" else len(shape))


@rule("STRIDED_SLICE", "SLICE", "GATHER")
def fold_known_sizes(op: Op, draft: Draft) -> bool:
    """Sizes that are read from a shape of which only other sizes vary."""
    shape = source(op.input(0), "SHAPE")
    sizes = dims(shape.sources[0]) if shape else None
    if sizes is None or not all(map(is_constant, op.sources[1:])):
        return False
    results = _computed(op, [stored("", sizes, op.sources[0].tensor.dtype), *op.inputs[1:]])
    return bool(results and (results[0] >= 0).all()) and _store(op.outputs[0], results[0])


@rule("RESHAPE")
def fold_reshape_shape(op: Op, draft: Draft) -> bool:
    """A computed shape becomes a constant, with -1 for the one size that varies."""
    shape = op.input(1)
    if (shape and is_constant(shape)) or not can_reshape_to(dims(op.outputs[0])):
        return False
    return bool(shape) and become_reshape(op, op.sources[0])


@rule()
def narrow_index_constants(op: Op, draft: Draft) -> bool:
    """ONE's tools take paddings, axes, permutations and shapes only as int32."""
    kernel = KERNELS[op.kind]
    wide = {p: v for p in kernel.host + kernel.known if (v := op.input(p)) and v.type is TensorType.INT64}
    # RANGE's output has its operands' type, and the others must all change together.
    if op.kind in ("RANGE", "BROADCAST_ARGS") or not wide or not all(map(is_constant, wide.values())):
        return False
    if any((data(value) != data(value).astype(np.int32)).any() for value in wide.values()):
        return False
    for position, value in wide.items():
        op.inputs[position] = indices(value, "int32", data(value))
    return True


def _fold(op: Op, most_added: int) -> bool:
    room = sum(value.tensor.size for value in op.sources) + most_added
    # Runtimes expect an operator to write each output of the model.
    if any(value.is_output or value.tensor.size > room for value in op.outputs):
        return False
    results = _computed(op, list(op.inputs))
    if not results or sum(result.size for result in results) > room:
        return False
    return any([_store(value, result) for value, result in zip(op.outputs, results, strict=True)])  # noqa: C419


def _store(value: Value, values: Any) -> bool:
    constant = stored(value.name, values, value.tensor.dtype)
    constant.update(index=value.tensor.index)
    return substitute(value, constant)


def _computed(op: Op, inputs: list[Value | None]) -> list[np.ndarray]:
    """Nothing if the operator fails: it then fails when the model runs, with a message that names it."""
    arrays: list[Any] = [value and data(value) for value in inputs]
    shape = static_shape(op.outputs[0])
    with suppress(JaxrtError, ValueError, TypeError, IndexError), np.errstate(all="ignore"):
        if op.kind in RESHAPING and shape is not None and math.prod(shape) == arrays[0].size:
            return [arrays[0].reshape(shape)]
        if op.kind in _IN_NUMPY and op.activation == "NONE":
            return [np.asarray(_IN_NUMPY[op.kind](*arrays))]
        if op.kind in DECODERS and is_constant(op.outputs[0]):
            return [data(op.outputs[0])]
        call = bind(_alone(op))
        arrays += [None] * (max(call.constants, default=0) + 1 - len(arrays))
        arrays = [call.constants.get(position, array) for position, array in enumerate(arrays)]
        with jax.enable_x64(), jax.default_matmul_precision("highest"), jax.ensure_compile_time_eval():
            on_host = call.kernel.host + call.kernel.known
            arrays = [a if a is None or p in on_host else jnp.asarray(a) for p, a in enumerate(arrays)]
            return [np.asarray(result) for result in call.function(*arrays, require=_require)]
    return []


def _alone(op: Op) -> Node:
    number = {value: index for index, value in enumerate(dict.fromkeys(op.operands))}
    inputs, outputs = (tuple(number[v] if v else -1 for v in side) for side in (op.inputs, op.outputs))
    operator = replace(op.operator, inputs=inputs, outputs=outputs)
    return Node(Graph((Subgraph(tuple(value.tensor for value in number), (operator,), (), outputs),)), 0, 0)


def _require(holds: Any, message: str) -> None:
    if not np.all(holds):
        raise ValueError(message)
