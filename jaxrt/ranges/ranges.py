"""The ranges of a model's tensors: a table with a row for each run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from ..errors import DataError, quoted
from ..graph import Graph
from ..graph.fingerprint import fingerprint
from ..io.files import PathLike
from .channels import Channels
from .histograms import Histogram

_Detail = TypeVar("_Detail")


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
class Ranges:
    """`minima` and `maxima` are float32 [runs, columns], with NaN where a run has no entry."""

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
    data_checksum: int | None = field(default=None, repr=False)  # of a sharded iterator's first record
    allows_missing: bool = field(default=False, repr=False)  # whether shards were left out on purpose

    def __post_init__(self) -> None:
        shape = (len(self.records), len(self.columns))
        if not self.minima.shape == self.maxima.shape == shape or self.left_out.shape != (shape[1], 3):
            raise DataError(f"the tables do not fit {shape[0]} runs of {shape[1]} tensors")

    def __repr__(self) -> str:
        return f"<Ranges of {len(self.columns)} tensors in {len(self.records)} runs>"

    def _repr_html_(self) -> str:
        from .display import ranges_html

        return ranges_html(self)

    def series(
        self,
        name: str | None = None,
        *,
        op: int | None = None,
        input: int | None = None,
        output: int | None = None,
        subgraph: int | None = None,
        model: int = 0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The minima and the maxima, in order, of the runs that have them.

        Give a tensor's `name`, or the position of an `op` or an `input` in its `subgraph` (by default
        the first). An operator's outputs count together unless `output` picks one.
        """
        found = self._find(name, op, input, output, subgraph, model)
        minima = np.fmin.reduce(self.minima[:, found], axis=1)
        present = ~np.isnan(minima)
        return minima[present], np.fmax.reduce(self.maxima[:, found], axis=1)[present]

    def histogram(self, name: str) -> Histogram:
        """The `counts` of a float tensor's values, in bins whose `edges()` are the same for every tensor."""
        return self._detail(self.histograms, name, "histograms")

    def channels(self, name: str) -> Channels:
        """Along a float tensor's last axis: `minima`, `maxima`, `min_records` and `max_records`."""
        return self._detail(self.channel_extremes, name, "channels")

    def _detail(self, details: tuple[_Detail | None, ...] | None, name: str, option: str) -> _Detail:
        if details is None:
            raise DataError(f"these ranges have no {option}. Calibrate with --{option} ({option}=True).")
        if (detail := details[self._find(name, None, None, None, None, 0)[0]]) is None:
            raise DataError(
                f"tensor {quoted(name)} has no {option}: it is not float, has no values, or changes its shape"
            )
        return detail

    def _find(
        self,
        name: str | None,
        op: int | None,
        input: int | None,
        output: int | None,
        subgraph: int | None,
        model: int,
    ) -> list[int]:
        if [name, op, input].count(None) != 2:
            raise DataError("give exactly one of a tensor's name, `op` and `input`")
        if name is not None:
            wanted = f"tensor {quoted(name)}"
            found = [
                i
                for i, column in enumerate(self.columns)
                if (column.name, column.model) == (name, model) and subgraph in (None, column.subgraph)
            ]
            if len(found) > 1:
                places = ", ".join(str(self.columns[i].entry) for i in found)
                raise DataError(f"several tensors are named {quoted(name)} ({places}); ask by position")
        else:
            entry = Entry(model, subgraph or 0, "input" if op is None else "op", op or input or 0)
            wanted = str(entry) if output is None else f"output {output} of {entry}"
            found = [i for i, c in enumerate(self.columns) if c.entry == entry and output in (None, c.output)]
        if not found:
            raise DataError(f"these ranges have no {wanted}; `columns` lists what they have")
        return found

    def save(self, path: PathLike, *, runs: bool = True) -> None:
        """Write onert's raw dump if the name ends in .bin, and the min/max HDF5 file otherwise.

        `runs=False` writes jaxrt's own table alone, without the groups that ONE's tools read: a
        twentieth of the size or less. Loading it and saving again adds them.
        """
        from .formats import minmax_bin, minmax_h5

        if Path(path).suffix.lower() != ".bin":
            minmax_h5.write(self, path, runs)
        elif runs:
            minmax_bin.write(self, path)
        else:
            raise DataError(f"{quoted(path)}: a raw dump has no table to write alone; choose a .h5 name")

    @classmethod
    def load(cls, path: PathLike) -> "Ranges":
        """Read a min/max HDF5 file or onert's raw dump, whoever wrote it and whatever its name."""
        from .formats import minmax_bin, minmax_h5

        if not isinstance(path, str | os.PathLike):
            raise DataError(f"expected ranges or the path of their file, not {type(path).__name__}")
        try:
            return minmax_bin.read(path) if minmax_bin.is_dump(path) else minmax_h5.read(path)
        except OSError as error:
            raise DataError(f"cannot read the ranges {quoted(path)}: {error.strerror or error}") from error
        except DataError as error:
            raise DataError(f"{quoted(path)}: {error}") from error.__cause__

    @classmethod
    def merge(
        cls,
        *parts: "Ranges | PathLike",
        renumber: bool = False,
        allow_missing: bool = False,
        allow_repeats: bool = False,
    ) -> "Ranges":
        """Join ranges of one model that were measured on different records, in record order.

        A record that two parts hold is refused, and so is one that none holds, unless `allow_missing`.
        With `renumber`, the parts are separate data sets: their records follow one another in the order
        given, and runs that an earlier part holds are not added again, unless `allow_repeats`.
        """
        from .merging import merge

        return merge(parts, renumber, allow_missing, allow_repeats)


def ranges_of(
    graph: Graph,
    minima: np.ndarray,
    maxima: np.ndarray,
    records: np.ndarray,
    left_out: np.ndarray,
    digest: str | None = None,
) -> Ranges:
    """Tables whose columns are `columns_of(graph)`, with all that a file must know of the graph.

    `digest` is its fingerprint, where that is known: finding it takes a pass over the weights.
    """
    counts = tuple(len(subgraph.operators) for subgraph in graph.subgraphs)
    columns = tuple(columns_of(graph).values())
    return Ranges(columns, minima, maxima, records, left_out, digest or fingerprint(graph), counts)


def measured_columns(ranges: Ranges) -> list[Column]:
    """The columns that some run has a range for."""
    return list(compress(ranges.columns, ~np.isnan(ranges.minima).all(axis=0)))


def as_ranges(ranges: Ranges | PathLike) -> Ranges:
    return ranges if isinstance(ranges, Ranges) else Ranges.load(ranges)
