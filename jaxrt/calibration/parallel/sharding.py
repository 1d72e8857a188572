"""Give one of several jobs its share of a data set."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any, cast

from ...data.records import Records
from ...data.sources import Source
from ...errors import JaxrtError, UnsupportedError
from ..results import checksum_at

Shard = tuple[int, int]
"""Which one, from 0, and of how many."""


def check_splitting(shard: Any, has_workers: bool, appends: bool, carry_state: bool) -> None:
    is_pair = isinstance(shard, tuple | list) and [isinstance(n, Integral) for n in shard] == [True, True]
    if shard is not None and not (is_pair and 0 <= shard[0] < shard[1]):
        raise JaxrtError(f"the shard is {shard!r}, expected (i, n) with i from 0 to n - 1")
    if shard and appends:
        raise UnsupportedError(
            "a shard keeps its records' numbers, so it cannot be appended. "
            "Merge the shards, and join the result to the earlier file with `jaxrt merge --renumber`."
        )
    if carry_state and (shard or has_workers):
        raise UnsupportedError(
            "with --carry-state (carry_state=True) each record depends on the one before, so the records "
            "cannot be split over shards or workers. Calibrate them in one run."
        )


@contextmanager
def share_of(records: Records, shard: Shard | None) -> Iterator[tuple[Records, dict[str, Any]]]:
    """The shard's consecutive records, which may be none, and what Ranges must know of the split."""
    if shard is None:
        yield records, {}
        return
    index, shards = map(int, shard)
    with records.counted() as whole:
        total = whole.count or 0
        # Rounding up leaves shard 0 a record, however few there are.
        start, stop = (-(-total * bound // shards) for bound in (index, index + 1))
        # A loader that shuffles gives each shard another order.
        checksum = None if records.source.repeatable else checksum_at(whole, 0)
        if (catalog := cast(Source, records.source).catalog) and catalog.chosen is not None:
            checksum = zlib.crc32(catalog.chosen.astype("<i8").tobytes())
        facts = {"total_records": total, "shard_count": shards, "data_checksum": checksum}
        yield whole.window(start, stop), facts
