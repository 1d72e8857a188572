"""The interface of every statistic: observe a tensor on the device, then init, update and merge."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import DataError, quoted
from ...graph import Graph
from ...graph.names import Place, unique_names
from ...ranges.summaries import Summary, Sums
from ...ranges.table import columns_of


@dataclass(frozen=True)
class Statistic:
    """A sum over records needs `observe` alone. Settings must be fields: compiled code is found by them.

    The result is a Summary for each tensor, whose `merge` joins those of different records.
    """

    name: str
    tensors: tuple[str, ...] | None = None  # as `Model.activations` names them; None for every float tensor
    sources: tuple[Place | None, ...] = field(default=(), compare=False, repr=False, kw_only=True)

    def bind(self, graph: Graph, entry: int) -> Self:
        """With `sources` set: for each column of the ranges, the tensor to observe, if any."""
        places = list(columns_of(graph))
        if self.tensors is None:
            return replace(self, sources=tuple(places))
        names, wanted = unique_names(graph), set(self.tensors)
        floats = {names[s, i] for s, i in places if graph.subgraphs[s].tensors[i].type.is_float}
        for name in sorted(wanted - floats):
            raise DataError(f"{self.name} is asked of {quoted(name)}, which is no float input or activation")
        sources = tuple(place if names[place] in wanted else None for place in places)
        return replace(self, tensors=tuple(sorted(wanted)), sources=sources)

    @cached_property
    def columns(self) -> dict[Place, int]:
        """Of the tensors to observe."""
        return {place: column for column, place in enumerate(self.sources) if place}

    def record_bytes(self, graph: Graph) -> int:
        """How much leaves the device for one record, which limits the batch size."""
        tensors = {(s, i): graph.subgraphs[s].tensors[i] for s, i in self.columns}
        floats = {p: jax.ShapeDtypeStruct(t.shape, np.float32) for p, t in tensors.items() if t.type.is_float}
        notes = jax.eval_shape(lambda values: [self.observe(x, p, None) for p, x in values.items()], floats)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(notes))

    # On the device, for one record.

    def observe(self, values: Any, place: Place, extremes: Any) -> Any:
        """A note on one tensor's float32 `values`: by default, a dict of arrays to add up."""
        raise NotImplementedError

    def treatment(self, place: Place) -> Hashable:
        """Equal for tensors that `observe` treats alike, which lets a repeated block be compiled once."""
        return place

    def combine(self, first: Any, second: Any) -> Any:
        """One note for two executions of a tensor, as in a loop."""
        return vars(Sums.merge([Sums(**first), Sums(**second)]))

    def blank(self, like: Any) -> Any:
        """The note on a tensor that was not computed: combining it changes nothing."""
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)

    def pack(self, notes: dict[Place, Any]) -> Any:
        """What leaves the device."""
        return notes

    # On the host, for a batch: `packed` and `note` hold NumPy arrays with a row for each of `records`.

    def init(self) -> Any:
        return {}

    def update(self, state: Any, packed: Any, records: np.ndarray) -> None:
        for place, note in packed.items():
            new = self.summarize(note, records)
            state[place] = new.merge([state[place], new]) if place in state else new

    def summarize(self, note: Any, records: np.ndarray) -> Summary:
        return Sums(**{name: rows.sum(axis=0, dtype=np.float64) for name, rows in note.items()})

    def result(self, state: Any) -> Any:
        """The Summary of each column that has one."""
        return {column: state[place] for column, place in enumerate(self.sources) if place in state}
