"""Add to a model's ranges those of other subgraphs, which ran on records derived from the same ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .ranges import Ranges
from .table import summaries_of, with_summaries


def with_derived(ranges: Ranges, derived: Ranges, numbers: Sequence[int]) -> Ranges:
    """Each run of `derived` counts as a part of the record that `numbers` names for it."""
    rows = np.searchsorted(ranges.records, numbers)
    minima, maxima = ranges.minima.copy(), ranges.maxima.copy()
    np.fmin.at(minima, rows, derived.minima)
    np.fmax.at(maxima, rows, derived.maxima)
    own, others = summaries_of(ranges), summaries_of(derived)
    joined = replace(ranges, minima=minima, maxima=maxima, left_out=ranges.left_out + derived.left_out)
    return with_summaries(joined, {name: {**others[name], **items} for name, items in own.items()})
