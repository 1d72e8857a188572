"""The ranges of a model's tensors: a table with a row for each run."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..graph import Graph


@dataclass(frozen=True)
class Column:
    """One tensor. `index` is a position in its subgraph's list of inputs or operators."""

    subgraph: int
    kind: Literal["input", "op"]
    index: int
    output: int | None = 0  # which of the operator's outputs; None for all of them together
    name: str | None = None
    model: int = 0


def columns_of(graph: Graph) -> dict[tuple[int, int], Column]:
    """A column for every input and operator output of every subgraph, by (subgraph, tensor index)."""
    columns = {}
    for s, subgraph in enumerate(graph.subgraphs):
        for position, index in enumerate(subgraph.inputs):
            columns[s, index] = Column(s, "input", position, 0, subgraph.tensors[index].name)
        for position, operator in enumerate(subgraph.operators):
            for output, index in enumerate(operator.outputs):
                if index >= 0:
                    columns[s, index] = Column(s, "op", position, output, subgraph.tensors[index].name)
    return columns


@dataclass(frozen=True, eq=False)
class Ranges:
    """`minima` and `maxima` are float32 [runs, columns], with NaN where a run has no entry."""

    columns: tuple[Column, ...]
    minima: np.ndarray = field(repr=False)
    maxima: np.ndarray = field(repr=False)
    records: np.ndarray = field(repr=False)  # int64 [runs]: each run's record number in the data set
    left_out: np.ndarray = field(repr=False)  # int64 [columns, 3]: NaN, infinities, lowest floats
    fingerprint: str | None = None  # of the model; None for a file from another writer
