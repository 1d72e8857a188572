"""Hold and merge the results of statistics, for batches, workers, checkpoints, shards and files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np

from ..errors import DataError, quoted, warn


class Summary:
    """A statistic's result over some records. Its attributes are NumPy arrays, which files keep by name."""

    types: ClassVar[dict[str, type["Summary"]]] = {}

    def __init_subclass__(cls) -> None:
        Summary.types[cls.__name__] = cls

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The result over the records of all `parts`."""
        raise NotImplementedError

    def renumbered(self, new_numbers: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Override this if the result holds record numbers."""
        return self


Summaries = Mapping[str, Mapping[int, Any]]
"""By the name of a statistic, the Summary of each column that has one."""


@dataclass(frozen=True, eq=False)
class RecordRanges(Summary):
    """The extremes of every tensor in each record. The fields are those of Ranges."""

    minima: np.ndarray
    maxima: np.ndarray
    records: np.ndarray
    left_out: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Self:
        records = np.concatenate([part.records for part in parts])
        order = np.argsort(records, kind="stable") if (np.diff(records) < 0).any() else slice(None)
        minima = np.concatenate([part.minima for part in parts])[order]
        maxima = np.concatenate([part.maxima for part in parts])[order]
        return cls(minima, maxima, records[order], reduce(np.add, (part.left_out for part in parts)))


class Sums(Summary, SimpleNamespace):
    """Arrays that add up over records."""

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        shapes = [{name: array.shape for name, array in vars(part).items()} for part in parts]
        for other in (other for other in shapes if other != shapes[0]):
            raise DataError(f"cannot add up a statistic whose shapes change from {shapes[0]} to {other}")
        return cls(**{name: sum(getattr(part, name) for part in parts) for name in shapes[0]})


def merge_summaries(parts: Sequence[Summaries]) -> dict[str, dict[int, Any]]:
    merged: dict[str, dict[int, Any]] = {name: {} for part in parts for name in part}
    for name, by_column in merged.items():
        tables = [part.get(name, {}) for part in parts]
        for column in sorted(set[int]().union(*tables)):
            found = [table[column] for table in tables if column in table]
            by_column[column] = type(found[0]).merge(found)
    return merged


def to_json(summaries: Summaries, store: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """An index for a file. `store` keeps an array, and returns what `from_json` needs to fetch it."""
    return {
        name: [
            [column, type(item).__name__, {key: store(np.asarray(a)) for key, a in vars(item).items()}]
            for column, item in by_column.items()
        ]
        for name, by_column in summaries.items()
    }


def from_json(index: Mapping[str, Any], fetch: Callable[[Any], np.ndarray], columns: int) -> Summaries:
    """Raises ValueError or TypeError for an index that cannot be right."""
    summaries = {}
    for name, rows in dict(index).items():
        found = [(c, kind, {key: fetch(a) for key, a in dict(arrays).items()}) for c, kind, arrays in rows]
        if not all(column in range(columns) for column, _, _ in found):
            raise ValueError(f"the statistic {name} has a column that the ranges lack")
        if unknown := {str(kind) for _, kind, _ in found} - set(Summary.types):
            warn(f"passed over the statistic {quoted(name)}: its type {quoted(min(unknown))} is not imported")
        else:
            summaries[name] = {int(c): Summary.types[kind](**arrays) for c, kind, arrays in found}
    return summaries
