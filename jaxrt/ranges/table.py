"""The table of ranges: a row for each run, and a column for each tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ..errors import DataError
from ..graph import Graph
from .channels import Channels
from .histograms import Histogram
from .summaries import Summaries

PUBLIC_SUMMARIES = ("histograms", "channel_extremes")  # the statistics that have a field of their own


class Entry(NamedTuple):
    """An input or an operator: what ONE's files hold one range for."""

    model: int
    subgraph: int
    kind: Literal["input", "op"]
    position: int

    @property
    def group(self) -> str:
        return f"model_{self.model}/subg_{self.subgraph}"

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.position}"

    def __str__(self) -> str:
        return f"{self.group}/{self.name}"


@dataclass(frozen=True)
class Column:
    """One tensor. `index` is a position in its subgraph's list of inputs or operators."""

    subgraph: int
    kind: Literal["input", "op"]
    index: int
    output: int | None = 0  # which of the operator's outputs; None for all of them together
    name: str | None = None
    model: int = 0

    @property
    def entry(self) -> Entry:
        return Entry(self.model, self.subgraph, self.kind, self.index)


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
class RangeTable:
    """The fields of Ranges, without the methods that need files."""

    columns: tuple[Column, ...]
    minima: np.ndarray = field(repr=False)
    maxima: np.ndarray = field(repr=False)
    records: np.ndarray = field(repr=False)  # int64 [runs]: each run's record number in the data set
    left_out: np.ndarray = field(repr=False)  # int64 [columns, 3]: NaN, infinities, lowest floats
    fingerprint: str | None = None  # of the model; None for a file from another writer
    operator_counts: tuple[int, ...] = ()  # by subgraph: an operator with no output has no column
    # Over all runs, by column. None as a whole if not recorded, and for a column that has none.
    histograms: tuple[Histogram | None, ...] | None = field(default=None, repr=False)
    channel_extremes: tuple[Channels | None, ...] | None = field(default=None, repr=False)
    total_records: int | None = None  # of the data set, if these ranges were measured as shards of it
    skipped: Mapping[int, str] = field(default_factory=dict, repr=False)  # why each bad record was left out
    shard_count: int | None = field(default=None, repr=False)  # how many shards the data set was split into
    data_checksum: int | None = field(default=None, repr=False)  # tells which records were sharded
    allows_missing: bool = field(default=False, repr=False)  # whether shards were left out on purpose
    _other_summaries: Summaries = field(default_factory=dict, repr=False)  # see `summaries_of`

    def __post_init__(self) -> None:
        shape = (len(self.records), len(self.columns))
        if not self.minima.shape == self.maxima.shape == shape or self.left_out.shape != (shape[1], 3):
            raise DataError(f"the tables do not fit {shape[0]} runs of {shape[1]} tensors")


Table = TypeVar("Table", bound=RangeTable)


def operator_counts(graph: Graph) -> tuple[int, ...]:
    return tuple(len(subgraph.operators) for subgraph in graph.subgraphs)


def measured_columns(table: RangeTable) -> list[Column]:
    """The columns that some run has a range for."""
    return list(compress(table.columns, ~np.isnan(table.minima).all(axis=0)))


def summaries_of(table: RangeTable) -> Summaries:
    """Every statistic but the extremes."""
    public = {name: items for name in PUBLIC_SUMMARIES if (items := getattr(table, name)) is not None}
    by_column = {name: {i: item for i, item in enumerate(items) if item} for name, items in public.items()}
    return {**by_column, **table._other_summaries}


def with_summaries(table: Table, summaries: Summaries) -> Table:
    """In place of those that it has. One whose arrays are all empty is left out."""
    others = {
        name: {i: item for i, item in items.items() if any(map(np.size, vars(item).values()))}
        for name, items in summaries.items()
    }
    public: dict[str, Any] = dict.fromkeys(PUBLIC_SUMMARIES)
    for name in public.keys() & others:
        public[name] = tuple(map(others.pop(name).get, range(len(table.columns))))
    return replace(table, **public, _other_summaries=others)


def with_columns(table: Table, columns: Sequence[Column]) -> Table:
    """Spread over `columns`, which include the table's own, under any names. New ones are empty."""
    position = {(column.entry, column.output): i for i, column in enumerate(columns)}
    moved = [position[column.entry, column.output] for column in table.columns]
    if moved == list(range(len(columns))):
        return replace(table, columns=tuple(columns))
    minima, maxima = np.full((2, len(table.records), len(columns)), np.nan, np.float32)
    left_out = np.zeros((len(columns), 3), np.int64)
    minima[:, moved], maxima[:, moved], left_out[moved] = table.minima, table.maxima, table.left_out
    summaries = {name: {moved[i]: items[i] for i in items} for name, items in summaries_of(table).items()}
    wider = replace(table, columns=tuple(columns), minima=minima, maxima=maxima, left_out=left_out)
    return with_summaries(wider, summaries)
