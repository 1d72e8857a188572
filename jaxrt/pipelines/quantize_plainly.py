"""Quantize as ONE does: round the weights, calibrate, and make the graph integer as it is."""

import os
from dataclasses import dataclass
from typing import Any

from ..data.options import DataOptions
from ..errors import JaxrtError
from ..generation.feeding import Feed
from ..graph import Graph
from ..io.file_kinds import kind_of
from ..quantization.float16 import with_float16_weights
from ..quantization.hazards import warn_of_outliers
from ..quantization.passes import quantize_graph, round_weights
from ..quantization.settings import Settings, WeightsOnly
from ..quantization.weights_only import quantize_weights_only
from ..ranges.derived import with_derived
from ..ranges.embedding import embed_graph
from ..ranges.estimators import Estimator
from ..ranges.formats.minmax_h5 import holds_ranges
from ..ranges.ranges import Ranges
from ..runtime.model import Model
from .calibrate import calibrate


@dataclass(frozen=True)
class Calibration:
    """Where the ranges come from: `data` is records, `Ranges`, or None for those recorded in the model."""

    data: Any
    options: DataOptions | None
    estimator: Estimator
    running: dict[str, Any]
    progress: bool
    feed: Feed | None = None  # for a decode subgraph

    @property
    def has_data(self) -> bool:
        return self.data is not None or (self.options is not None and self.options.format == "random")

    @property
    def has_records(self) -> bool:
        return self.has_data and not isinstance(self.data, Ranges)

    def refuse_unused(self) -> None:
        self.estimator.refuse_unused()
        if not self.has_data and self.estimator != Estimator():
            raise JaxrtError(
                "a method and its settings choose ranges from data or saved ranges; give one of those"
            )
        if not self.has_records and (
            self.running["carry_state"] or self.options not in (None, DataOptions())
        ):
            raise JaxrtError(
                "the data options and carrying state apply only to calibration data; none was given"
            )

    def measure(self, graph: Graph, entry: int) -> Ranges:
        """The ranges of subgraph `entry`, and of the decode subgraph that it feeds."""
        options = {"histograms": self.estimator.needs_histograms, "progress": self.progress, **self.running}
        ranges = calibrate(Model(graph, subgraph=entry), self.data, data_options=self.options, **options)
        if self.feed is None:
            return ranges
        decode = Model(graph, subgraph=self.feed.convention.decode)
        return with_derived(ranges, calibrate(decode, self.feed.records(graph), **options), self.feed.numbers)

    def require_records(self, reason: str) -> None:
        if not self.has_records:
            raise JaxrtError(f"{reason} records, for which ranges cannot stand in; give calibration data")


def to_integers(graph: Graph, entry: int, types: WeightsOnly | Settings, calibration: Calibration) -> Graph:
    """Round the weights, calibrate, embed the ranges and quantize."""
    if isinstance(types, WeightsOnly):
        if types.type.is_float:
            return with_float16_weights(graph)
        return quantize_weights_only(graph, types)
    ranges = calibration.data
    if calibration.has_records:
        graph = round_weights(graph, types)
        ranges = calibration.measure(graph, entry)
    if ranges is not None:
        graph = embed_graph(graph, ranges, calibration.estimator, dtype=str(types.default.type))
        warn_of_outliers(graph, ranges)
    return quantize_graph(graph, types, entry)


def is_ranges_file(data: Any) -> bool:
    """Records and ranges both come as HDF5. A file that cannot be read is left to the reader of records."""
    try:
        format = kind_of(data).format if isinstance(data, str | os.PathLike) else None
        return format == "minmax" or (format == "hdf5" and holds_ranges(data))
    except (OSError, ValueError, KeyError, RuntimeError):
        return False
