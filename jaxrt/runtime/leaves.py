"""Whether what a Model's tree holds can stand for the weights of its graph."""

from typing import Any

import numpy as np

from ..errors import DataError, quoted
from ..graph import Tensor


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


def as_stored(param: Any, tensor: Tensor) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = np.asarray(param).astype(tensor.dtype)
    if values.itemsize < 4 and (np.isinf(values) & np.isfinite(param)).any():
        raise DataError(f"parameter {tensor.describe()} has values too large for its type")
    return values
