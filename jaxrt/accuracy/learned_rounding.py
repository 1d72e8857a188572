"""Learn whether each weight rounds up or down, as suits the whole model (AdaRound; Nagel et al., 2020).

While it is fitted, a weight lies `up` of the way from the integer below it to the next. A penalty that
grows with time drives each `up` to 0 or 1, while the undecided ones make up for the others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..quantization.rules import FILTERED
from .twin.shared_scales import ScaleGroup
from .twin.twin_graph import TwinGraph

_SHRINKING = np.linspace(1, 0.4, 13, dtype=np.float32)
_WIDE = 576  # weights in one sum: 3 x 3 x 64
_UNDECIDED, _DECIDED = 0.1, 0.85  # shares of the steps: the penalty starts, and every weight is rounded
_FIRST_PULL, _LAST_PULL = 0.01, 0.3  # beside the step that Adam takes for a gradient without noise


class Start(NamedTuple):
    log_scale: np.ndarray
    below: np.ndarray  # in steps from real zero
    up: np.ndarray


def rounding_starts(
    twin: TwinGraph, float_weights: Mapping[str, np.ndarray], subgraphs: list[int]
) -> dict[str, Start]:
    """Where the fitting starts, for each weight of those subgraphs whose rounding is worth learning."""
    found = {}
    for name, values in float_weights.items():
        place = twin.weight_places[name]
        group = twin.group_of.get(place)
        # A gain with a scale for each value is exact already.
        if group and place[0] in subgraphs and not group.is_fine and group.scale.size < values.size:
            low, high = (np.float32(end) - group.zero_point for end in (group.low, group.high))
            steps = values / np.where(group.scale > 0, group.scale, np.float32(np.inf))
            factor = _best_shrinking(steps, low, high) if has_own_scale(group) else np.ones_like(group.scale)
            steps = np.clip(steps / factor, low, high)
            below = np.minimum(np.floor(steps), high - 1)
            found[name] = Start(np.log(factor).reshape(-1 if factor.ndim else ()), below, steps - below)
    return found


def has_own_scale(group: ScaleGroup) -> bool:
    return len(group.places) == 1 and not group.is_fixed


def step_share(twin: TwinGraph, name: str) -> float:
    """The share of Adam's step that these weights take.

    Adam moves all weights alike, and after a ReLU all the same way, so a long sum would overshoot.
    """
    place = twin.weight_places[name]
    tensor, operators = twin.tensor(place), twin.graph.subgraphs[place[0]].operators
    terms = [_WIDE]
    for op in (operators[position] for position in tensor.used_by):
        if op.kind in FILTERED and op.inputs[1] == tensor.index:
            terms.append(tensor.size // tensor.shape[FILTERED[op.kind].axis])
        elif op.kind == "BATCH_MATMUL":
            terms += tensor.shape[-2:]
    return _WIDE / max(terms)


def _best_shrinking(steps: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """For each scale, the factor that gives the least squared error: a few weights clip, the rest gain."""
    others = tuple(axis for axis in range(steps.ndim) if not low.ndim or low.shape[axis] == 1)
    errors = [
        np.square(np.clip(np.rint(steps / factor), low, high) * factor - steps).sum(others)
        for factor in _SHRINKING
    ]
    return np.reshape(_SHRINKING[np.argmin(errors, axis=0)], low.shape)


def next_up(up: Array, descent: Array, rate: float, progress: Array) -> Array:
    """One step along Adam's direction, and one down the penalty -(2 up - 1)^2.

    The penalty goes round the optimizer, as weight decay does in AdamW. Its strength then needs no fitting
    to the size of the loss, which differs by orders of magnitude between layers, models and bit widths.
    """
    through = (progress - _UNDECIDED) / (_DECIDED - _UNDECIDED)
    pull = jnp.where(through < 0, 0, _FIRST_PULL * (_LAST_PULL / _FIRST_PULL) ** through)
    moved = jnp.clip(up + rate * (descent + pull * (2 * up - 1)), 0, 1)
    return jnp.where(through < 1, moved, jnp.round(up))
