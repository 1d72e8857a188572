"""Check that new parameter values have the right type and shape, and keep the graph in step with them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DataError, quoted
from ...graph import Graph, Tensor


def check_leaf(name: str, leaf: Any, shape: tuple[int, ...]) -> None:
    if leaf is None or isinstance(leaf, str | bool):
        raise DataError(
            f"parameter {quoted(name)} is {leaf!r}, so this tree cannot be run or saved. optax calls "
            "a tree of labels if it can: give it `lambda model: jax.tree.map(..., model)` instead."
        )
    if np.shape(leaf) != shape:
        raise DataError(
            f"parameter {quoted(name)} has shape {list(np.shape(leaf))}, expected {list(shape)}. "
            "Run a stack of models under `jax.vmap`, or pick one with `jax.tree.map(lambda w: w[0], stack)`."
        )


def refreshed(copies: Mapping[str, np.ndarray], leaves: Mapping[str, Any]) -> Mapping[str, np.ndarray]:
    """Read-only copies of the NumPy leaves: `copies` itself, unless one has been edited since."""
    arrays = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
    if all(name in copies and _same_bits(leaf, copies[name]) for name, leaf in arrays.items()):
        return copies
    fresh = {name: leaf.copy() for name, leaf in arrays.items()}
    for copy in fresh.values():
        copy.flags.writeable = False
    return fresh


def _same_bits(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def without_ranges(graph: Graph, entry: int) -> Graph:
    """Recorded ranges hold only for the weights that the model had then."""
    changed = {}
    for s in graph.reachable(entry):
        for tensor in graph.subgraphs[s].tensors:
            if tensor.type.is_float and (table := tensor.quantization) and table.min:
                rest = replace(table, min=(), max=()) if table.scale else None
                changed[s, tensor.index] = replace(tensor, quantization=rest)
    return graph.with_tensors(changed) if changed else graph


def as_stored(param: Any, tensor: Tensor) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.asarray(param).astype(tensor.dtype)
    if values.itemsize < 4 and (np.isinf(values) & np.isfinite(param)).any():
        raise DataError(f"parameter {tensor.describe()} has values too large for its type")
    return values
