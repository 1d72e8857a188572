"""The public Ranges: a table of ranges that can be queried, saved, loaded and merged."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, quoted
from ..graph.names import Candidate, find
from ..io.files import PathLike, checkpoint_of
from . import merging
from .channels import Channels
from .display import ranges_html
from .formats import minmax_bin, minmax_h5
from .histograms import Histogram
from .table import Entry, RangeTable


class Ranges(RangeTable):
    """`minima` and `maxima` are float32 [runs, columns], with NaN where a run has no entry."""

    def __repr__(self) -> str:
        return f"<Ranges of {len(self.columns)} tensors in {len(self.records)} runs>"

    def _repr_html_(self) -> str:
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

        Give a tensor's `name` or a unique part of it, or the position of an `op` or an `input` in its
        `subgraph` (by default the first). An operator's outputs count together unless `output` picks one.
        """
        found = self._find(name, op, input, output, subgraph, model)
        minima = np.fmin.reduce(self.minima[:, found], axis=1)
        present = ~np.isnan(minima)
        return minima[present], np.fmax.reduce(self.maxima[:, found], axis=1)[present]

    def histogram(self, name: str) -> Histogram:
        """The `counts` of a float tensor's values, in bins whose `edges()` are the same for every tensor."""
        return self._summary(self.histograms, name, "histograms")

    def channels(self, name: str) -> Channels:
        """Along a float tensor's last axis: `minima`, `maxima`, `min_records` and `max_records`."""
        return self._summary(self.channel_extremes, name, "channels")

    def _summary(self, by_column: tuple[Any, ...] | None, name: str, option: str) -> Any:
        if by_column is None:
            raise DataError(f"these ranges have no {option}. Calibrate with --{option} ({option}=True).")
        if (summary := by_column[self._find(name)[0]]) is None:
            raise DataError(
                f"tensor {quoted(name)} has no {option}: it is not float, has no values, or changes its shape"
            )
        return summary

    def _find(
        self,
        name: str | None,
        op: int | None = None,
        input: int | None = None,
        output: int | None = None,
        subgraph: int | None = None,
        model: int = 0,
    ) -> list[int]:
        if [name, op, input].count(None) != 2:
            raise DataError("give exactly one of a tensor's name, `op` and `input`")
        if name is not None:
            return [column_named(self, name, subgraph, model)]
        entry = Entry(model, subgraph or 0, "input" if op is None else "op", op or input or 0)
        found = [i for i, c in enumerate(self.columns) if c.entry == entry and output in (None, c.output)]
        if not found:
            wanted = str(entry) if output is None else f"output {output} of {entry}"
            raise DataError(f"these ranges have no {wanted}; `columns` lists what they have")
        return found

    def save(self, path: PathLike, *, runs: bool = True) -> None:
        """Write onert's raw dump if the name ends in .bin, and the min/max HDF5 file otherwise.

        `runs=False` writes jaxrt's own table alone, without the groups that ONE's tools read: a
        twentieth of the size or less. Loading it and saving again adds them.
        """
        if Path(path).suffix.lower() != ".bin":
            minmax_h5.write(self, path, runs)
        elif runs:
            minmax_bin.write(self, path)
        else:
            raise DataError(f"{quoted(path)}: a raw dump has no table to write alone; choose a .h5 name")

    @classmethod
    def load(cls, path: PathLike) -> "Ranges":
        """Read a min/max HDF5 file or onert's raw dump, whoever wrote it and whatever its name."""
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"expected ranges or the path of their file, not {type(path).__name__}")
        try:
            return cls(**vars(minmax_bin.read(path) if minmax_bin.is_dump(path) else minmax_h5.read(path)))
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
        loaded = [as_ranges(part) for part in parts]
        for part in parts:
            if not isinstance(part, Ranges) and os.path.exists(checkpoint := checkpoint_of(part)):
                raise DataError(
                    f"{quoted(part)} may be out of date: {quoted(checkpoint)} shows a run that has yet to "
                    "write it. Let that run finish, repeat its command with --resume, or delete the "
                    "checkpoint."
                )
        labels = [f"part {i}" if isinstance(part, Ranges) else quoted(part) for i, part in enumerate(parts)]
        return merging.merge(loaded, labels, renumber, allow_missing, allow_repeats)


def column_named(ranges: RangeTable, name: str, subgraph: int | None = None, model: int = 0) -> int:
    """Its place among the `columns`. "op 12" is in `subgraph`, or else in the first that has ranges."""
    pool = {i: c for i, c in enumerate(ranges.columns) if c.model == model and subgraph in (None, c.subgraph)}
    first = min((column.subgraph for column in pool.values()), default=0)
    candidates = [
        Candidate(c.name or "", c.index if (c.kind, c.subgraph) == ("op", first) else None, c.output)
        for c in pool.values()
    ]
    return [*pool][find(name, candidates, "these ranges have no tensor", "`columns` lists what they have")]


def as_ranges(ranges: Ranges | PathLike) -> Ranges:
    return ranges if isinstance(ranges, Ranges) else Ranges.load(ranges)
