"""Counts of a tensor's values, on bins that are the same for every tensor, record and shard.

A value's bin is the exponent of its float32 and the first six bits of the mantissa, with its sign: 64 bins
to each doubling. Bin 0 holds zero, and what is too small to tell from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .summaries import Summary

MANTISSA_BITS = 6
SHIFT = 23 - MANTISSA_BITS
BIN_LIMIT = 255 << MANTISSA_BITS  # the bin of infinity; no count is kept from here on


@dataclass(frozen=True, eq=False)
class Histogram(Summary):
    """The bins that hold something, ascending."""

    bins: np.ndarray
    counts: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence[Self], combine: np.ufunc = np.add) -> Self:
        bins, slots = np.unique(np.concatenate([part.bins for part in parts]), return_inverse=True)
        counts = np.zeros(len(bins), np.int64)
        combine.at(counts, slots, np.concatenate([part.counts for part in parts]))
        return cls(bins, counts)

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper end of each bin, as float64."""
        magnitudes = np.abs(self.bins).astype(np.int32)
        inner, outer = (
            np.where(magnitudes, (m << SHIFT).view(np.float32), 0).astype(np.float64)
            for m in (magnitudes, magnitudes + 1)
        )
        outer = np.minimum(outer, np.finfo(np.float32).max)
        return np.where(self.bins < 0, -outer, inner), np.where(self.bins < 0, -inner, outer)

    def below(self, bounds: np.ndarray) -> np.ndarray:
        """How many values are below each bound, if each bin's are spread evenly over it."""
        edges = np.transpose(self.edges()).ravel()
        ends = np.cumsum(self.counts, dtype=np.float64)
        return np.interp(bounds, edges, np.c_[ends - self.counts, ends].ravel(), left=0)


def bins_of(values: np.ndarray) -> np.ndarray:
    bits = np.ascontiguousarray(values, np.float32).view(np.int32)
    magnitudes = (bits & 0x7FFFFFFF) >> SHIFT
    return np.where(bits < 0, -magnitudes, magnitudes)
