"""Find records that were measured twice, which would count twice in every percentile.

Files do not keep their records, so two runs are taken for one record when all their ranges agree.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..errors import DataError, warn

_ROUNDING = 1e-4  # of a range's larger bound: another machine may round differently
_PROBES = 4  # entries that are compared before all are


def parts_to_keep(pairs: np.ndarray, lengths: Sequence[int], labels: Sequence[str]) -> list[int]:
    """The parts that hold every record once. `pairs` is [runs, entries, 2], one part after the other."""
    kept: list[int] = []
    held: Counter[int] = Counter()
    for i, kinds in enumerate(np.split(_first_alike(pairs), np.cumsum(lengths[:-1], dtype=int))):
        new = Counter(kinds.tolist())
        shared = held & new
        earlier = labels[kept[0]] if len(kept) == 1 else "the earlier parts"
        if shared and shared == new:
            warn(f"the {new.total():,} runs of {labels[i]} are already in {earlier}, and are not added again")
        elif shared and shared == held:
            warn(f"the {held.total():,} runs of {earlier} are also in {labels[i]}, and are kept once")
            kept, held = [i], new
        elif len(shared) > 1:  # one kind of record, such as a blank one, may well be in two data sets
            raise DataError(
                f"{shared.total():,} of the {new.total():,} runs of {labels[i]} are already in {earlier}, "
                "and would count twice. Leave those records out, calibrate all of them afresh, or keep them "
                "with --allow-repeats (allow_repeats=True)."
            )
        else:
            kept, held = [*kept, i], held + new
    return kept


def _first_alike(pairs: np.ndarray) -> np.ndarray:
    """For each run, a number that it shares with the runs that are like it."""
    kinds = np.arange(len(pairs))
    if pairs.size == 0:
        return kinds
    # Sorted by the bound that varies most, a run need only be compared with its neighbours.
    sample = np.nan_to_num(pairs[:: -(-len(pairs) // 1000)], posinf=0, neginf=0).astype(np.float64)
    variation = sample.std(axis=0) / (abs(sample).max(axis=(0, 2))[:, None] + 1e-300)
    probes = np.argsort(-variation.max(axis=1))[:_PROBES]
    varying = np.nan_to_num(pairs[:, probes[0]]).astype(np.float64)
    keys = varying[:, variation[probes[0]].argmax()]
    order = np.argsort(keys)
    ends = np.searchsorted(keys[order], (keys + _ROUNDING * abs(varying).max(axis=1))[order], side="right")
    probed = pairs[:, probes]
    for position in np.flatnonzero(ends > np.arange(len(ends)) + 1):
        if kinds[run := order[position]] == run:
            near = order[position + 1 : ends[position]]
            near = near[_alike(probed[near], probed[run])]
            kinds[near[_alike(pairs[near], pairs[run])]] = run
    return kinds


def _alike(runs: np.ndarray, run: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        is_close = abs(runs - run) <= _ROUNDING * abs(run).max(axis=1, keepdims=True)
    return np.all(is_close | (runs == run) | (np.isnan(runs) & np.isnan(run)), axis=(1, 2))
