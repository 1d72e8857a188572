"""Add new runs to ranges that exist."""

from dataclasses import replace

from ..errors import DataError, quoted, warn
from ..graph import Graph
from ..io.files import PathLike
from ..ranges.merging import one_after_another, require_all_shards, with_columns_of
from ..ranges.model_check import check_fit
from ..ranges.ranges import Ranges, as_ranges
from .measuring import Request


def earlier_ranges(source: Ranges | PathLike, graph: Graph, request: Request) -> tuple[Ranges, Request]:
    """Checked before the work. The new runs get the details of the earlier ones, lest those be lost."""
    earlier = as_ranges(source)
    name = "these ranges" if isinstance(source, Ranges) else quoted(source)
    has = {"histograms": earlier.histograms is not None, "channels": earlier.channel_extremes is not None}
    try:
        check_fit(graph, earlier)
        require_all_shards(earlier)
    except DataError as error:
        raise DataError(f"cannot append to {name}: {error}") from error
    for detail, is_there in has.items():
        if getattr(request, detail) and not is_there:
            raise DataError(
                f"cannot append to {name}: {detail} are asked for, but the earlier runs have none. "
                f"Leave them out, or calibrate all the records with --{detail}."
            )
    if earlier.fingerprint is None:
        warn(f"the runs of {name} fit the model's operators, but nothing shows that they had its weights")
    return earlier, replace(request, histograms=has["histograms"], channels=has["channels"])


def appended(earlier: Ranges, new: Ranges, allow_repeats: bool) -> Ranges:
    parts = [with_columns_of(new, earlier), new]
    return one_after_another(parts, ["the earlier ranges", "the new data"], allow_repeats)
