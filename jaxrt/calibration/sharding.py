"""Give one of several jobs its share of a data set."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from ..data.records import Records
from ..errors import JaxrtError

Shard = tuple[int, int]
"""Which one, from 0, and of how many."""


def check_shard(shard: Any) -> None:
    is_pair = isinstance(shard, tuple | list) and len(shard) == 2
    if not (is_pair and all(isinstance(n, Integral) for n in shard) and 0 <= shard[0] < shard[1]):
        raise JaxrtError(f"the shard is {shard!r}, expected (i, n) with i from 0 to n - 1")


@contextmanager
def share_of(records: Records, shard: Shard) -> Iterator[tuple[Records, int]]:
    """The shard's consecutive records, which may be none, and how many all shards hold together."""
    index, shards = map(int, shard)
    with records.counted() as whole:
        total = whole.count or 0
        # Rounding up leaves shard 0 a record, however few there are.
        start, stop = (-(-total * bound // shards) for bound in (index, index + 1))
        yield whole.window(start, stop), total
