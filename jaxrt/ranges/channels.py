"""The extremes of each channel of a tensor, which is each position along its last axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .summaries import Summary


@dataclass(frozen=True, eq=False)
class Channels(Summary):
    """Over all records. A channel with no finite value has NaN, from record -1."""

    minima: np.ndarray
    maxima: np.ndarray
    min_records: np.ndarray
    max_records: np.ndarray

    @classmethod
    def of(cls, minima: np.ndarray, maxima: np.ndarray, *records: np.ndarray) -> Self:
        """From the four fields as [candidates, channels]. Of equal extremes, the lowest record's is kept."""
        (lows, low_records), (highs, high_records) = map(_lowest, (minima, -maxima), records)
        return cls(lows, -highs, low_records, high_records)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """A last axis that changes its length holds no channels, so the result is then empty."""
        kept = slice(None if len({len(part.minima) for part in parts}) == 1 else 0)
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls.of(*(np.stack([array[kept] for array in arrays]) for arrays in fields))

    def renumbered(self, new_numbers: Callable[[np.ndarray], np.ndarray]) -> Self:
        lows, highs = (np.where(n < 0, n, new_numbers(n)) for n in (self.min_records, self.max_records))
        return replace(self, min_records=lows, max_records=highs)


def _lowest(values: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lowest = np.fmin.reduce(np.where(np.isfinite(values), values, np.float32(np.nan)), axis=0)
    holders = np.where(values == lowest, records, np.iinfo(np.int64).max).min(axis=0)
    return lowest, np.where(np.isnan(lowest), -1, holders)
