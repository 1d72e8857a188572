"""Add new runs to ranges that exist."""

from dataclasses import replace
from itertools import compress

import numpy as np

from ..errors import DataError, quoted, warn
from ..files import PathLike
from ..graph import Graph
from .entries import entries_of, entry_pairs
from .fit import check_fit
from .measuring import Request
from .merging import numbered_from, record_numbers, stack, with_columns_of
from .ranges import Ranges, as_ranges


def earlier_ranges(source: Ranges | PathLike, graph: Graph, request: Request) -> tuple[Ranges, Request]:
    """Checked before the work. The new runs get the details of the earlier ones, lest those be lost."""
    earlier = as_ranges(source)
    name = "these ranges" if isinstance(source, Ranges) else quoted(source)
    has = {"histograms": earlier.histograms is not None, "channels": earlier.channel_extremes is not None}
    try:
        check_fit(graph, earlier)
    except DataError as error:
        raise DataError(f"cannot append to {name}: {error}") from error
    for detail, is_there in has.items():
        if getattr(request, detail) and not is_there:
            raise DataError(
                f"cannot append to {name}: {detail} are asked for, but the earlier runs have none. "
                f"Leave them out, or calibrate all the records with --{detail}."
            )
    if earlier.fingerprint is None:
        warn(f"the runs of {name} fit the model's operators, but nothing shows that they had its weights")
    return earlier, replace(request, histograms=has["histograms"], channels=has["channels"])


def appended(earlier: Ranges, new: Ranges, *, only_once: bool) -> Ranges:
    """`only_once` is for a run that may be the repeat of one that had finished."""
    if only_once and _ends_with(earlier, new):
        warn(f"the earlier ranges already end with these {len(new.records)} runs, which are not added again")
        return earlier
    first = int(record_numbers(earlier).max(initial=-1)) + 1
    return stack([numbered_from(new, first), with_columns_of(new, earlier)])


def _ends_with(earlier: Ranges, new: Ranges) -> bool:
    """By entry, which is all that some files keep."""
    count = len(new.records)
    if count > len(earlier.records):
        return False
    last = slice(-count, None)
    tail = replace(
        earlier, minima=earlier.minima[last], maxima=earlier.maxima[last], records=earlier.records[last]
    )
    (ours, found), (theirs, expected) = map(_measured_pairs, (tail, new))
    return ours == theirs and np.array_equal(found, expected, equal_nan=True)


def _measured_pairs(ranges: Ranges) -> tuple[list[object], np.ndarray]:
    pairs = np.concatenate(list(entry_pairs(ranges)))
    is_measured = ~np.isnan(pairs).all(axis=(0, 2))
    return list(compress(entries_of(ranges), is_measured)), pairs[:, is_measured]
