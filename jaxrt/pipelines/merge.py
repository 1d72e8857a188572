"""Join files of ranges that were measured apart."""

from collections.abc import Sequence

from ..io.files import PathLike, check_output
from ..ranges.ranges import Ranges


def merge_files(parts: Sequence[PathLike], output: PathLike, table_only: bool, **options: bool) -> int:
    """`options` are those of Ranges.merge. Returns the number of runs."""
    check_output(output, parts)
    merged = Ranges.merge(*parts, **options)
    merged.save(output, runs=not table_only)
    return len(merged.records)
