"""A histogram of each tensor's values."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from ...graph import Graph
from ...graph.kinds import REARRANGING
from ...graph.names import Place
from . import binning
from .statistic import Statistic

SAMPLE = 1 << 14  # a larger tensor's histogram is of so many evenly spaced values


@dataclass(frozen=True)
class Histograms(Statistic):
    name: str = "histograms"

    def bind(self, graph: Graph, entry: int) -> Self:
        """A tensor that holds another's values in another order shares its histogram."""
        bound = super().bind(graph, entry)
        source = {place: place for place in bound.columns}
        for op in (op for op in graph.subgraphs[entry].operators if op.kind in REARRANGING):
            if (entry, op.inputs[0]) in source:
                source[entry, op.outputs[0]] = source[entry, op.inputs[0]]
        return replace(bound, sources=tuple(place and source[place] for place in bound.sources))

    def record_bytes(self, graph: Graph) -> int:
        return len(self.columns) * binning.COUNTS_BYTES

    def observe(self, values: Any, place: Place, extremes: Any) -> binning.BinCounts:
        largest = None
        if extremes.low is not None:
            largest = jnp.maximum(jnp.maximum(-extremes.low, extremes.high), 0).astype(np.float32)
            largest = largest.max() if largest.ndim else largest
        return binning.count(values, binning.spacing(values.size, SAMPLE), largest)

    def treatment(self, place: Place) -> None:
        return None

    def combine(self, first: Any, second: Any) -> binning.BinCounts:
        return binning.merge(first, second)

    def pack(self, notes: dict[Place, Any]) -> Any:
        """In two arrays, since each one costs a transfer."""
        return {tuple(notes): tuple(map(jnp.stack, zip(*notes.values(), strict=True)))}

    def init(self) -> dict[Place, binning.Totals]:
        return defaultdict(binning.Totals)

    def update(self, state: Any, packed: Any, records: np.ndarray) -> None:
        [(places, stacked)] = packed.items()
        for row, place in enumerate(places):
            state[place].add(binning.BinCounts(*(array[:, row] for array in stacked)))

    def result(self, state: Any) -> Any:
        return super().result({place: totals.histogram() for place, totals in state.items()})
