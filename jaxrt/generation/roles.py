"""What the inputs beside the cache may mean: tokens, positions and masks, in their usual conventions."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ..graph import Graph, Subgraph, Tensor
from ..graph.kinds import COPYING, kinds
from .naming import holds_reals
from .slots import ANY, dims, token_axis

_HIDDEN = -1e4  # low enough for any score, and known to the quantizer as a mask's
_MASK_VALUES = 3  # seen, hidden, and hidden twice over as padding
_KEEPING_INDICES = COPYING | kinds("CAST ADD SUB MINIMUM MAXIMUM SELECT SELECT_V2 CONCATENATION PACK")
_LOOKUPS = {"GATHER": 1, "GATHER_ND": 1, "EMBEDDING_LOOKUP": 0}  # the position of their indices


class Step(NamedTuple):
    """Decode's turn for the `token` at `position`. `record` holds the real values that prefill was given."""

    position: int
    token: int | None
    record: Sequence[np.ndarray]


class Role(NamedTuple):
    """`values` are real, and broadcast to the input's shape. `limit` is the first position too far."""

    name: str
    values: Callable[[Step], np.ndarray]
    limit: float = np.inf


MASK_CODES = {"additive": (0, _HIDDEN), "keeping": (1, 0), "hiding": (0, 1)}
"""The value for a token that is seen, and for one that is not."""
_MASK_LAYOUTS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "the new token in its place": lambda places, position: places <= position,
    "the new token last": lambda places, position: (places < position) | (places == places[-1]),
    "the past alone": lambda places, position: places < position,
    "the new token alone": lambda places, position: places == position,
}


def table_sizes(subgraph: Subgraph) -> dict[int, tuple[int, int]]:
    """For each input that indexes a table, by position: the size of the largest one, and its rows."""
    found: dict[int, tuple[int, int]] = {}
    for position, tensor in enumerate(subgraph.input_tensors):
        reached = [] if holds_reals(tensor) else [tensor.index]
        for index in reached:
            for op in (subgraph.operators[reader] for reader in subgraph.tensors[index].used_by):
                if op.kind in _LOOKUPS and op.inputs[_LOOKUPS[op.kind]] == index:
                    table = subgraph.tensors[op.inputs[1 - _LOOKUPS[op.kind]]]
                    size = table.size, table.shape[op.options.get("axis", 0)]
                    found[position] = max(found.get(position, size), size)
                elif op.kind in _KEEPING_INDICES:
                    reached += [
                        i for i in op.outputs if i not in reached and not holds_reals(subgraph.tensors[i])
                    ]
    return found


def token_input(graph: Graph, subgraph: int) -> int | None:
    """The position of the input that holds token ids: it indexes the largest table, or is named so."""
    own = graph.subgraphs[subgraph]
    sizes = table_sizes(own)

    def rank(position: int) -> tuple[bool, tuple[int, int]]:
        return "pos" not in own.input_tensors[position].name.lower(), sizes[position]

    return max(sizes, key=rank, default=None)


def decode_roles(
    tensor: Tensor, prefill_inputs: Sequence[Tensor], record: Sequence[np.ndarray], held: Collection[int]
) -> list[Role]:
    """All that its type and shape allow, the likeliest first. `held` are the lengths of decode's cache."""
    *others, width = dims(tensor) or (1,)
    roles, copies, is_signal = [], [], False
    for position, (other, values) in enumerate(zip(prefill_inputs, record, strict=True)):
        if (axis := token_axis(other, tensor)) is not None:
            name = f"part of prefill's input {position}"
            copies.append(Role(name, partial(_part, position, axis), values.shape[axis]))
            is_signal |= holds_reals(other) and len(np.unique(values)) > _MASK_VALUES
        elif dims(other) == dims(tensor):
            copies.append(Role(f"same as prefill's input {position}", partial(_whole, position)))
    if all(size in (1, ANY) for size in (*others, width)) and tensor.dtype != bool:
        roles.append(Role("position", lambda step: np.array(step.position)))
        roles.append(Role("length", lambda step: np.array(step.position + 1)))
    if not is_signal and (width in held or width - 1 in held):
        for code, layout in product(mask_codes(tensor), _MASK_LAYOUTS):
            limit = np.inf if width == ANY else width
            roles.append(Role(f"{code} mask of {layout}", partial(_mask, code, layout, width), limit))
    return roles + copies


TOKEN = Role("token", lambda step: np.array(step.token))


def mask_codes(tensor: Tensor) -> list[str]:
    return [code for code in MASK_CODES if holds_reals(tensor) or code != "additive"]


def _mask(code: str, layout: str, width: int, step: Step) -> np.ndarray:
    places = np.arange(step.position + 1 if width == ANY else width)
    return np.where(_MASK_LAYOUTS[layout](places, step.position), *MASK_CODES[code])


def _part(position: int, axis: int, step: Step) -> np.ndarray:
    return np.take(step.record[position], [step.position], axis)


def _whole(position: int, step: Step) -> np.ndarray:
    return step.record[position]
