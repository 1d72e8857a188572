"""Tell the user of the bad records that were left out."""

from collections.abc import Mapping
from itertools import islice

from ..errors import DataError, warn

_LISTED = 20


def require_a_record(skipped: Mapping[int, str], kept: int) -> None:
    if skipped and not kept:
        raise DataError(
            f"all {len(skipped):,} record(s) are bad, so nothing is left. The first: {skipped[min(skipped)]}"
        )


def report_skipped(skipped: Mapping[int, str], kept: int, is_all: bool) -> None:
    """A shard may be left with nothing, since the others need not be."""
    if is_all:
        require_a_record(skipped, kept)
    if skipped:
        lines = [f"  {record}: {reason}" for record, reason in islice(skipped.items(), _LISTED)]
        if len(skipped) > _LISTED:
            lines.append(f"  and {len(skipped) - _LISTED:,} more, which the ranges' `skipped` lists")
        warn("\n".join([f"skipped {len(skipped):,} of {len(skipped) + kept:,} records:", *lines]))
