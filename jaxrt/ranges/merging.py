"""Join ranges that were measured apart."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..errors import DataError, quoted, warn
from ..io.files import PathLike, checkpoint_of
from . import channels, histograms
from .entries import entry_pairs
from .ranges import Column, Entry, Ranges, as_ranges
from .repeats import parts_to_keep
from .skipping import require_a_record

_SHOWN = 8


def merge(
    sources: Sequence[Ranges | PathLike], renumber: bool, allow_missing: bool, allow_repeats: bool
) -> Ranges:
    if not sources:
        raise DataError("there is nothing to merge")
    parts = [as_ranges(source) for source in sources]
    labels = [f"part {i}" if isinstance(s, Ranges) else quoted(s) for i, s in enumerate(sources)]
    for part, label in zip(parts[1:], labels[1:], strict=True):
        _check_same_model(parts[0], part, f"{labels[0]} and {label}")
    for source in sources:
        if not isinstance(source, Ranges) and os.path.exists(checkpoint := checkpoint_of(source)):
            raise DataError(
                f"{quoted(source)} may be out of date: {quoted(checkpoint)} shows a run that has yet to "
                "write it. Let that run finish, repeat its command with --resume, or delete the checkpoint."
            )
    skipped = {record: reason for part in parts for record, reason in part.skipped.items()}
    require_a_record(skipped, sum(len(part.records) for part in parts))
    if renumber:
        for total in {part.total_records for part in parts if part.total_records and not allow_missing}:
            _refuse_gaps([part for part in parts if part.total_records == total and not part.allows_missing])
        return one_after_another(parts, labels, allow_repeats)
    _check_same_data(parts, labels)
    _refuse_overlaps(parts, labels)
    if not allow_missing:
        _refuse_gaps(parts)
    return replace(
        stack(parts),
        total_records=_known(parts, "total_records"),
        shard_count=_known(parts, "shard_count"),
        data_checksum=_known(parts, "data_checksum"),
        allows_missing=allow_missing,
    )


def one_after_another(parts: Sequence[Ranges], labels: Sequence[str], allow_repeats: bool) -> Ranges:
    """Join separate data sets. Runs that an earlier part holds are not added again."""
    whole = stack(_renumbered(parts))
    if not allow_repeats and len(whole.records):
        pairs = np.concatenate(list(entry_pairs(whole)))  # by entry, which is all that some files keep
        kept = parts_to_keep(pairs, [len(part.records) for part in parts], labels)
        if len(kept) < len(parts):
            whole = stack(_renumbered([parts[i] for i in kept]))
    named = next((part for part in parts if part.fingerprint), whole)
    whole = replace(whole, fingerprint=named.fingerprint, operator_counts=named.operator_counts)
    return replace(whole, total_records=None, shard_count=None, data_checksum=None, allows_missing=False)


def require_all_shards(ranges: Ranges) -> None:
    held, total = len(record_numbers(ranges)), ranges.total_records
    if total and held < total and not ranges.allows_missing:
        raise DataError(
            f"these ranges hold only {held} of the data set's {total} records. Join all shards with "
            "`jaxrt merge` (Ranges.merge) first, or pass these through `jaxrt merge --allow-missing`."
        )


def _refuse_gaps(parts: Sequence[Ranges]) -> None:
    total, shards = _known(parts, "total_records"), _known(parts, "shard_count")
    bounds = np.concatenate([np.unique(np.concatenate([[-1], *map(record_numbers, parts)])), [total or 0]])
    if not len(before := np.flatnonzero(np.diff(bounds) > 1)):
        return
    firsts, lasts = bounds[before] + 1, bounds[before + 1] - 1
    cause = "Is a shard missing?"
    if total and shards:
        first, last = (np.array([int(n) * shards // total for n in ends]) for ends in (firsts, lasts))
        cause = f"Shard {_describe(first, last)} of {shards} is missing."
    raise DataError(
        f"no part holds record {_describe(firsts, lasts)}. {cause} "
        "To go on without those records, use --allow-missing (allow_missing=True)."
    )


def _known(parts: Sequence[Ranges], fact: str) -> int | None:
    """What the parts that know it agree on."""
    values = {getattr(part, fact) for part in parts} - {None}
    return values.pop() if len(values) == 1 else None


def append_runs(ranges: Ranges, appended: Ranges) -> Ranges:
    """`ranges`, then another writer's runs."""
    records = record_numbers(ranges).max(initial=-1) + 1 + np.arange(len(appended.records))
    return stack([ranges, replace(with_columns_of(ranges, appended), records=records)])


def with_columns_of(own: Ranges, other: Ranges) -> Ranges:
    """Another writer's pair for an operator with one output is that tensor's."""
    outputs = Counter(column.entry for column in own.columns)
    known = {c.entry: c for c in own.columns if outputs[c.entry] == 1}
    return replace(other, columns=tuple(known.get(column.entry, column) for column in other.columns))


def record_numbers(ranges: Ranges) -> np.ndarray:
    """Ascending, of the records that are accounted for. A loop may give one several runs, and a skip none."""
    return np.union1d(ranges.records, np.array(list(ranges.skipped), np.int64))


def spans(numbers: np.ndarray) -> str:
    """Ascending numbers, briefly: 0 to 3, 7."""
    breaks = np.flatnonzero(np.diff(numbers) > 1)
    return _describe(numbers[np.r_[0, breaks + 1]], numbers[np.r_[breaks, -1]])


def _describe(firsts: np.ndarray, lasts: np.ndarray) -> str:
    shown = [str(a) if a == b else f"{a} to {b}" for a, b in zip(firsts[:_SHOWN], lasts, strict=False)]
    more = int((lasts - firsts + 1)[_SHOWN:].sum())
    return ", ".join(shown) + (f" and {more} more" if more else "")


def _check_same_model(first: Ranges, second: Ranges, both: str) -> None:
    if (first.fingerprint is None) != (second.fingerprint is None):
        raise DataError(
            f"of {both}, only one says which model it belongs to, so they cannot be checked against each "
            "other. Merge files that the same tool wrote."
        )
    same = first.fingerprint == second.fingerprint
    if first.fingerprint is None:  # a subgraph that ran in both must have left the same entries
        ours, theirs = ({column.entry for column in part.columns} for part in (first, second))
        shared = {entry.group for entry in ours} & {entry.group for entry in theirs}
        same = not any(entry.group in shared for entry in ours ^ theirs)
    if not same:
        raise DataError(f"{both} hold the ranges of different models. Calibrate every part on the same file.")


def _check_same_data(parts: Sequence[Ranges], labels: Sequence[str]) -> None:
    totals = {
        part.total_records: label for part, label in zip(parts, labels, strict=True) if part.total_records
    }
    if len(totals) > 1:
        found = " and ".join(f"{label} is a shard of {total} records" for total, label in totals.items())
        raise DataError(
            f"{found}. Give every shard the same data and --limit; "
            "to join separate data sets, use --renumber (renumber=True)."
        )
    starts = {p.data_checksum: label for p, label in zip(parts, labels, strict=True) if p.data_checksum}
    if len(starts) > 1:
        raise DataError(
            f"{' and '.join(list(starts.values())[:2])} are shards of data that begins with different "
            "records, so they may overlap. Turn off the loader's shuffling and random transforms."
        )


def _refuse_overlaps(parts: Sequence[Ranges], labels: Sequence[str]) -> None:
    held = list(map(record_numbers, parts))
    numbers, counts = np.unique(np.concatenate(held), return_counts=True)
    if len(repeated := numbers[counts > 1]):
        first, second = [i for i, records in enumerate(held) if repeated[0] in records][:2]
        raise DataError(
            f"{labels[first]} and {labels[second]} both hold record "
            f"{spans(np.intersect1d(held[first], held[second]))}. Leave out a shard that is given twice; "
            "to join separate data sets, use --renumber (renumber=True)."
        )


def numbered_from(ranges: Ranges, first: int) -> Ranges:
    """The same runs, their records numbered from `first` on, with gaps for the skipped ones alone."""
    numbers = record_numbers(ranges)
    by_channel = ranges.channel_extremes and tuple(
        item and channels.renumbered(item, numbers, first) for item in ranges.channel_extremes
    )
    return replace(
        ranges,
        records=first + np.searchsorted(numbers, ranges.records).astype(np.int64),
        channel_extremes=by_channel,
        skipped={first + int(np.searchsorted(numbers, n)): reason for n, reason in ranges.skipped.items()},
    )


def _renumbered(parts: Sequence[Ranges]) -> list[Ranges]:
    firsts = np.cumsum([0, *(len(record_numbers(part)) for part in parts)])
    return list(map(numbered_from, parts, firsts.tolist()))


def stack(parts: Sequence[Ranges]) -> Ranges:
    """All runs by record, under all columns. Names may differ between parts; the first's are kept."""
    columns: dict[tuple[Entry, int | None], Column] = {}
    for part in parts:
        for column in part.columns:
            columns.setdefault((column.entry, column.output), column)
    position = {key: i for i, key in enumerate(columns)}
    records = np.concatenate([part.records for part in parts])
    order = np.argsort(records, kind="stable")
    rows_of = np.split(np.argsort(order), np.cumsum([len(part.records) for part in parts[:-1]], dtype=int))
    minima, maxima = np.full((2, len(records), len(columns)), np.nan, np.float32)
    left_out = np.zeros((len(columns), 3), np.int64)
    places_of = [np.array([position[c.entry, c.output] for c in part.columns], np.intp) for part in parts]
    for part, rows, places in zip(parts, rows_of, places_of, strict=True):
        minima[np.ix_(rows, places)], maxima[np.ix_(rows, places)] = part.minima, part.maxima
        left_out[places] += part.left_out
    return replace(
        parts[0],
        columns=tuple(columns.values()),
        minima=minima,
        maxima=maxima,
        records=records[order],
        left_out=left_out,
        skipped=dict(sorted(item for part in parts for item in part.skipped.items())),
        histograms=_details(parts, "histograms", places_of, len(columns), histograms.joined),
        channel_extremes=_details(parts, "channel_extremes", places_of, len(columns), channels.joined),
    )


def _details(
    parts: Sequence[Ranges],
    name: str,
    places_of: list[np.ndarray],
    count: int,
    join: Callable[[Any, Any], Any],
) -> tuple[Any, ...] | None:
    """Kept only if every part has them, since they would otherwise stand for some of the records alone."""
    tables = [getattr(part, name) for part in parts]
    if None in tables:
        if any(table is not None for table in tables):
            warn(f"only some of the runs come with {name.replace('_', ' ')}, so the result has none")
        return None
    by_column: list[list[Any]] = [[] for _ in range(count)]
    for part, table, places in zip(parts, tables, places_of, strict=True):
        for place, item, is_absent in zip(places, table, np.isnan(part.minima).all(axis=0), strict=True):
            if item is not None or not is_absent:
                by_column[place].append(item)
    return tuple(reduce(lambda a, b: a and b and join(a, b), items) if items else None for items in by_column)
