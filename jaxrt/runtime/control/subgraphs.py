"""Helpers for running a subgraph as a branch or a loop body."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...errors import ModelError
from ..frame import Frame, Result

Run = Callable[[Frame, int, Sequence[Any]], tuple[Any, ...]]
"""Runs a subgraph on inputs."""


def truth_of(condition: Any) -> Any:
    if condition.size != 1:
        raise ModelError(f"its condition has shape {list(condition.shape)}, expected one element")
    return condition.reshape(()).astype(bool)


def layout(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def with_variables(frame: Frame) -> dict[str, Any]:
    """Variable tensors enter the state when first written, but branches and loops must agree on keys."""
    return {**frame.program.fresh_state, **frame.state}


def blanks(frame: Frame, like: Result) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The notes and faults of a subgraph that did not run."""
    notes = {place: frame.hook.blank(note) for place, note in like.notes.items()}
    return notes, dict.fromkeys(like.faults, jnp.zeros((), bool))
