"""Add new runs to ranges that exist."""

from collections.abc import Sequence

from ..errors import DataError, quoted, warn
from ..graph import Graph
from ..io.files import PathLike
from ..ranges.merging import concatenate, require_all_shards, with_columns_of
from ..ranges.model_check import check_same_model
from ..ranges.ranges import Ranges, as_ranges
from ..ranges.table import summaries_of
from .statistics.options import OPTIONS
from .statistics.statistic import Statistic


def earlier_ranges(
    source: Ranges | PathLike, graph: Graph, asked: Sequence[Statistic]
) -> tuple[Ranges, list[Statistic]]:
    """Checked before the work. Also the statistics for the new runs: all that the earlier ones have."""
    earlier = as_ranges(source)
    name = "these ranges" if isinstance(source, Ranges) else quoted(source)
    held = summaries_of(earlier)
    known = {statistic.name: statistic for statistic in (*OPTIONS.values(), *asked)}
    try:
        check_same_model(graph, earlier)
        require_all_shards(earlier)
        for missing in (statistic for statistic in asked if statistic.name not in held):
            option = next((key for key, statistic in OPTIONS.items() if statistic == missing), None)
            raise DataError(
                f"{option or missing.name} are asked for, but the earlier runs have none. "
                f"Leave them out, or calibrate all the records with {f'--{option}' if option else 'them'}."
            )
        for lost in held.keys() - known:
            raise DataError(f"the earlier runs have the statistic {quoted(lost)}. Ask for it again.")
    except DataError as error:
        raise DataError(f"cannot append to {name}: {error}") from error
    if earlier.fingerprint is None:
        warn(f"the runs of {name} fit the model's operators, but nothing shows that they had its weights")
    return earlier, [statistic for statistic in known.values() if statistic.name in held]


def appended(earlier: Ranges, new: Ranges, allow_repeats: bool) -> Ranges:
    parts = [with_columns_of(new, earlier), new]
    return concatenate(parts, ["the earlier ranges", "the new data"], allow_repeats)
