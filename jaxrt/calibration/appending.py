"""Add new runs to ranges that exist."""

from dataclasses import replace

import numpy as np

from ..errors import DataError, quoted, warn
from ..files import PathLike
from ..graph import Graph
from .entries import entry_pairs
from .fit import check_fit
from .measuring import Request
from .merging import numbered_from, record_numbers, stack, warn_of_missing_shards, with_columns_of
from .ranges import Ranges, as_ranges

_ROUNDING = 1e-4  # of a range's larger bound
_STEP = 256  # runs that are compared at once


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
    warn_of_missing_shards(earlier)
    if earlier.fingerprint is None:
        warn(f"the runs of {name} fit the model's operators, but nothing shows that they had its weights")
    return earlier, replace(request, histograms=has["histograms"], channels=has["channels"])


def appended(earlier: Ranges, new: Ranges, *, only_once: bool) -> Ranges:
    """`only_once` is for a run that may be the repeat of one that had finished."""
    first = int(record_numbers(earlier).max(initial=-1)) + 1
    whole = stack([numbered_from(new, first), with_columns_of(new, earlier)])
    pairs = np.concatenate(list(entry_pairs(whole)))  # by entry, which is all that some files keep
    repeated = _repeated(*np.split(pairs, [len(earlier.records)]))
    if only_once and repeated == len(new.records):
        warn(f"the earlier ranges already hold these {repeated:,} runs, which are not added again")
        return earlier
    if repeated:
        warn(
            f"the earlier ranges already hold the first {repeated:,} of these {len(new.records):,} runs, "
            "which now count twice. Append new records alone, or calibrate all of them afresh."
        )
    return whole


def _repeated(earlier: np.ndarray, new: np.ndarray) -> int:
    """All the new runs, if they stand in a row among the earlier; else as many as those end with."""
    for start in np.flatnonzero(_alike(earlier, new[:1])).tolist():
        count = min(len(new), len(earlier) - start)
        ours, theirs = earlier[start : start + count], new[:count]
        if all(_alike(ours[i : i + _STEP], theirs[i : i + _STEP]).all() for i in range(0, count, _STEP)):
            return count
    return 0


def _alike(earlier: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each run. A job that is started again may get a machine that rounds differently."""
    with np.errstate(over="ignore"):
        is_close = abs(earlier - new) <= _ROUNDING * abs(new).max(axis=2, keepdims=True)
    return np.all(is_close | (np.isnan(earlier) & np.isnan(new)), axis=(1, 2))
