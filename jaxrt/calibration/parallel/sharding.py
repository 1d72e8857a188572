"""Give one of several jobs its share of a data set."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from ...data.records import Records
from ...errors import JaxrtError
from ..pieces import checksums_of

Shard = tuple[int, int]
"""Which one, from 0, and of how many."""


def check_shard(shard: Any) -> None:
    is_pair = isinstance(shard, tuple | list) and len(shard) == 2
    if not (is_pair and all(isinstance(n, Integral) for n in shard) and 0 <= shard[0] < shard[1]):
        raise JaxrtError(f"the shard is {shard!r}, expected (i, n) with i from 0 to n - 1")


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
        checksum = None
        if not records.source.repeatable:  # a loader that shuffles gives each shard another order
            for batch in list(whole.window(0, 1).batches(lambda _: 1, lambda *_: None)):
                checksum = int(checksums_of(batch)[0])
        facts = {"total_records": total, "shard_count": shards, "data_checksum": checksum}
        yield whole.window(start, stop), facts
