"""Turn the results of a whole calibration into Ranges, and warn of what was left out."""

import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

from ..errors import warn
from ..graph import Graph
from ..ranges.merging import require_a_record
from ..ranges.ranges import Ranges
from ..ranges.summaries import RecordRanges
from ..ranges.table import columns_of, operator_counts, with_summaries
from .results import PartialResult
from .statistics.extremes import NAN

_LISTED = 20


def to_ranges(result: PartialResult, graph: Graph, fingerprint: str) -> Ranges:
    ranges = Ranges(
        tuple(columns_of(graph).values()),
        **vars(_dequantized(result.extremes, graph)),
        fingerprint=fingerprint,
        operator_counts=operator_counts(graph),
        skipped=result.skipped,
    )
    return with_summaries(ranges, result.summaries)


def _dequantized(extremes: RecordRanges, graph: Graph) -> RecordRanges:
    """From stored integers to real numbers. With a scale for each channel, the result bounds the extremes."""
    tensors = [graph.subgraphs[s].tensors[index] for s, index in columns_of(graph)]
    tables = {i: t.quantization for i, t in enumerate(tensors) if t.is_quantized and t.quantization}
    if not tables:
        return extremes
    minima, maxima = extremes.minima.copy(), extremes.maxima.copy()
    for column, table in tables.items():
        steps = np.stack([minima[:, column], maxima[:, column]])[..., None] - (table.zero_point or (0,))
        real = steps * (table.scale or (np.nan,))
        minima[:, column], maxima[:, column] = real.min((0, 2)), real.max((0, 2))
    return RecordRanges(minima, maxima, extremes.records, extremes.left_out)


def report(result: PartialResult, is_all: bool = True) -> None:
    """A shard, which is not all of the data, may be left with no record, since the others need not be."""
    relay(result.warnings)
    if result.first_nan:
        total = result.extremes.left_out[:, NAN].sum()
        warn(f"left {total} NaN values out of the ranges; the first is in {result.first_nan}")
    skipped, kept = result.skipped, len(result.extremes.records)
    if is_all:
        require_a_record(skipped, kept)
    if skipped:
        lines = [f"  {record}: {reason}" for record, reason in islice(skipped.items(), _LISTED)]
        if len(skipped) > _LISTED:
            lines.append(f"  and {len(skipped) - _LISTED:,} more, which the ranges' `skipped` lists")
        warn("\n".join([f"skipped {len(skipped):,} of {len(skipped) + kept:,} records:", *lines]))


def relay(messages: Iterable[str]) -> None:
    """Give the workers' warnings. Those that differ only in numbers are given once."""
    kinds: dict[str, list[str]] = {}
    for message in dict.fromkeys(messages):
        kinds.setdefault(re.sub(r"\d+", "", message), []).append(message)
    for first, *others in kinds.values():
        warn(first + (f" (and {len(others)} more like this, from later records)" if others else ""))
