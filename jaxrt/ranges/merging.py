"""Join ranges that were measured apart, after checking that they fit together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import DataError, warn
from .entries import entry_pairs
from .repeats import parts_to_keep
from .summaries import RecordRanges, merge_summaries
from .table import RangeTable, Table, summaries_of, with_columns, with_summaries

_SHOWN = 8


def merge(
    parts: Sequence[Table], labels: Sequence[str], renumber: bool, allow_missing: bool, allow_repeats: bool
) -> Table:
    """See Ranges.merge. `labels` name the parts in messages."""
    if not parts:
        raise DataError("there is nothing to merge")
    for part, label in zip(parts[1:], labels[1:], strict=True):
        _check_same_model(parts[0], part, f"{labels[0]} and {label}")
    skipped = {record: reason for part in parts for record, reason in part.skipped.items()}
    require_a_record(skipped, sum(len(part.records) for part in parts))
    if renumber:
        for total in {part.total_records for part in parts if part.total_records and not allow_missing}:
            _refuse_gaps([part for part in parts if part.total_records == total and not part.allows_missing])
        return concatenate(parts, labels, allow_repeats)
    _check_same_data(parts, labels)
    _refuse_overlaps(parts, labels)
    if not allow_missing:
        _refuse_gaps(parts)
    facts: dict[str, Any] = {f: _agreed(parts, f) for f in ("total_records", "shard_count", "data_checksum")}
    return replace(_stack(parts), **facts, allows_missing=allow_missing)


def concatenate(parts: Sequence[Table], labels: Sequence[str], allow_repeats: bool) -> Table:
    """Join separate data sets. Runs that an earlier part holds are not added again."""
    whole = _stack(_renumbered(parts))
    if not allow_repeats and len(whole.records):
        pairs = np.concatenate(list(entry_pairs(whole)))  # by entry, which is all that some files keep
        kept = parts_to_keep(pairs, [len(part.records) for part in parts], labels)
        if len(kept) < len(parts):
            whole = _stack(_renumbered([parts[i] for i in kept]))
    named = next((part for part in parts if part.fingerprint), whole)
    whole = replace(whole, fingerprint=named.fingerprint, operator_counts=named.operator_counts)
    return replace(whole, total_records=None, shard_count=None, data_checksum=None, allows_missing=False)


def require_a_record(skipped: Mapping[int, str], kept: int) -> None:
    if skipped and not kept:
        raise DataError(
            f"all {len(skipped):,} record(s) are bad, so nothing is left. The first: {skipped[min(skipped)]}"
        )


def require_all_shards(ranges: RangeTable) -> None:
    held, total = len(record_numbers(ranges)), ranges.total_records
    if total and held < total and not ranges.allows_missing:
        raise DataError(
            f"these ranges hold only {held} of the data set's {total} records. Join all shards with "
            "`jaxrt merge` (Ranges.merge) first, or pass these through `jaxrt merge --allow-missing`."
        )


def _refuse_gaps(parts: Sequence[RangeTable]) -> None:
    total, shards = _agreed(parts, "total_records"), _agreed(parts, "shard_count")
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


def _agreed(parts: Sequence[RangeTable], fact: str) -> int | None:
    """The value of a field in all parts that have one; None if they differ."""
    values = {getattr(part, fact) for part in parts} - {None}
    return values.pop() if len(values) == 1 else None


def append_runs(ranges: Table, appended: Table) -> Table:
    """`ranges`, then another writer's runs."""
    records = record_numbers(ranges).max(initial=-1) + 1 + np.arange(len(appended.records))
    return _stack([ranges, replace(with_columns_of(ranges, appended), records=records)])


def with_columns_of(own: Table, other: Table) -> Table:
    """`other`, with each range of a whole operator put in `own`'s column for its only output."""
    outputs = Counter(column.entry for column in own.columns)
    known = {c.entry: c for c in own.columns if outputs[c.entry] == 1}
    return replace(other, columns=tuple(known.get(column.entry, column) for column in other.columns))


def record_numbers(ranges: RangeTable) -> np.ndarray:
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


def _check_same_model(first: RangeTable, second: RangeTable, both: str) -> None:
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


def _check_same_data(parts: Sequence[RangeTable], labels: Sequence[str]) -> None:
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
            f"{' and '.join(list(starts.values())[:2])} are shards of different records, and may overlap. "
            "Give each the same --part, --sample and --seed, and turn off a loader's shuffling and "
            "random transforms."
        )


def _refuse_overlaps(parts: Sequence[RangeTable], labels: Sequence[str]) -> None:
    held = list(map(record_numbers, parts))
    numbers, counts = np.unique(np.concatenate(held), return_counts=True)
    if len(repeated := numbers[counts > 1]):
        first, second = [i for i, records in enumerate(held) if repeated[0] in records][:2]
        raise DataError(
            f"{labels[first]} and {labels[second]} both hold record "
            f"{spans(np.intersect1d(held[first], held[second]))}. Leave out a shard that is given twice; "
            "to join separate data sets, use --renumber (renumber=True)."
        )


def _numbered_from(table: Table, first: int) -> Table:
    """The same runs, their records numbered from `first` on, with gaps for the skipped ones alone."""
    numbers = record_numbers(table)

    def new_numbers(old: Any) -> np.ndarray:
        return first + np.searchsorted(numbers, old).astype(np.int64)

    summaries = {
        name: {i: item.renumbered(new_numbers) for i, item in items.items()}
        for name, items in summaries_of(table).items()
    }
    skipped = {int(new_numbers(record)): reason for record, reason in table.skipped.items()}
    return with_summaries(replace(table, records=new_numbers(table.records), skipped=skipped), summaries)


def _renumbered(parts: Sequence[Table]) -> list[Table]:
    firsts = np.cumsum([0, *(len(record_numbers(part)) for part in parts)])
    return list(map(_numbered_from, parts, firsts.tolist()))


def _stack(parts: Sequence[Table]) -> Table:
    """All runs by record, under all columns. Names may differ between parts; the first's are kept."""
    columns: dict[Any, Any] = {}
    for column in (column for part in parts for column in part.columns):
        columns.setdefault((column.entry, column.output), column)
    parts = [with_columns(part, list(columns.values())) for part in parts]
    summaries = list(map(summaries_of, parts))
    merged = merge_summaries(summaries)
    # A statistic that some part lacks, for all tensors or for one, would stand for the other records alone.
    for name in list(merged):
        if not all(name in own for own in summaries):
            warn(f"only some of the runs come with {name.replace('_', ' ')}, so the result has none")
            del merged[name]
            continue
        for part, own in zip(parts, summaries, strict=True):
            is_absent = np.isnan(part.minima).all(axis=0)
            merged[name] = {i: item for i, item in merged[name].items() if i in own[name] or is_absent[i]}
    skipped = dict(sorted(item for part in parts for item in part.skipped.items()))
    return with_summaries(replace(parts[0], **vars(RecordRanges.merge(parts)), skipped=skipped), merged)
