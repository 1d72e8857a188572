"""Carry a cache from prefill to decode, and from one step to the next. It stays in the model's own type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..data.conversion import to_type
from ..graph import Graph, Tensor
from ..graph.ends import Tie
from ..ops.quantized.values import dequantize
from ..runtime.model import Model
from .naming import holds_reals
from .roles import Role, Step
from .slots import ANY, Slot, dims

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Convention:
    """How two subgraphs fit together. It holds for every model made from them, float or integer.

    stream  the input of prefill that counts the tokens, and along which axis
    tokens  the input of prefill that holds token ids, if one does
    roles   of decode's other inputs than the cache, by position
    """

    prefill: int
    decode: int
    stream: tuple[int, int]
    tokens: int | None
    slots: Sequence[Slot]
    roles: Mapping[int, Role]

    @property
    def ties(self) -> list[Tie]:
        return [(slot.filled, slot.past, slot.new) for slot in self.slots]

    def length(self, record: Arrays) -> int:
        return record[self.stream[0]].shape[self.stream[1]]

    def limit(self, graph: Graph) -> float:
        """The first position for which decode has no room."""
        limits = [role.limit for role in self.roles.values()]
        for slot in self.slots:
            past, new = (dims(end.tensor(graph))[slot.axis] for end in (slot.past, slot.new))
            limits += [] if past == ANY else [past + (new != past)]
        return min(limits, default=np.inf)

    def step_in(self, record: Arrays, position: int) -> Step:
        token = None if self.tokens is None else int(record[self.tokens].flat[position])
        return Step(position, token, record)

    def cache_before(self, graph: Graph, filled: Mapping[int, np.ndarray], position: int) -> list[np.ndarray]:
        """Decode's cache, with the first entries of prefill's outputs, which `filled` has by position."""
        cache = []
        for slot in self.slots:
            tensor, entries = slot.past.tensor(graph), filled[slot.filled.position]
            shape = [position if size == ANY else size for size in dims(tensor)]
            cache.append(stored(np.zeros(shape), tensor))
            cache[-1][_along(slot.axis, 0, position)] = entries[_along(slot.axis, 0, position)]
        return cache

    def decode_inputs(self, graph: Graph, cache: Arrays, step: Step) -> tuple[np.ndarray, ...]:
        given = {slot.past.position: values for slot, values in zip(self.slots, cache, strict=True)}
        for position, role in self.roles.items():
            tensor, values = graph.subgraphs[self.decode].input_tensors[position], role.values(step)
            shape = np.broadcast_shapes(tuple(map(abs, dims(tensor))), values.shape)
            given[position] = stored(np.broadcast_to(values, shape), tensor)
        return tuple(given[position] for position in range(len(given)))

    def new_entries(self, cache: Arrays, outputs: Arrays, position: int) -> list[np.ndarray]:
        """What decode, given `cache`, has made for the token at `position`."""
        entries = []
        for slot, past in zip(self.slots, cache, strict=True):
            new = outputs[slot.new.position]
            length = new.shape[slot.axis]
            place = position if length == past.shape[slot.axis] > position else length - 1
            entries.append(new[_along(slot.axis, place, place + 1)])
        return entries

    def cache_after(self, graph: Graph, cache: Arrays, outputs: Arrays, position: int) -> list[np.ndarray]:
        after = []
        for slot, past, entry in zip(
            self.slots, cache, self.new_entries(cache, outputs, position), strict=True
        ):
            if dims(slot.past.tensor(graph))[slot.axis] == ANY:
                after.append(np.concatenate([past, entry], slot.axis))
            else:
                after.append(past.copy())
                after[-1][_along(slot.axis, position, position + 1)] = entry  # nothing, once it is full
        return after


def run(model: Model, inputs: Arrays) -> list[np.ndarray]:
    return [np.asarray(output) for output in model(*inputs)]


def run_on_real(model: Model, record: Arrays) -> list[np.ndarray]:
    return run(model, list(map(stored, record, model.inputs)))


def stored(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Real values as the input takes them."""
    return to_type(values.astype(np.float32) if holds_reals(tensor) else values, tensor)


def real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return np.asarray(dequantize(values, tensor)) if tensor.is_quantized else values


def at_position(many: np.ndarray, one: np.ndarray, position: int, length: int) -> np.ndarray | None:
    """Of prefill's output `many` for `length` tokens, the part that decode's output `one` should equal."""
    if many.size == one.size:
        return many.reshape(one.shape) if position == length - 1 else None
    for axis in (axis for axis, size in enumerate(many.shape) if size == length):
        if (part := np.take(many, position, axis)).squeeze().shape == one.squeeze().shape:
            return part.reshape(one.shape)
    return None


def _along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))
