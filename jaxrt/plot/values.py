"""Draw a tensor's histogram with its clipping points."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.layer_measures import recounted
from ..analysis.report.records import Report
from ..errors import DataError, quoted
from ..graph.names import Candidate, find
from ..io.markup import interval
from ..ranges.estimators import Estimator
from ..ranges.histograms import Histogram
from ..ranges.ranges import Ranges, column_named
from ..ranges.thresholds import with_extremes
from .canvas import BLUE, GREY, LITERAL, ORANGE, axes_for, finish, legible
from .methods import method_of

_BARS = 100
_COLOURS = (ORANGE, BLUE, "#2f9e44", "#ae3ec9", "#b08900")
_DASHES = ("-", (0, (4, 3)), (0, (1, 2)), (0, (6, 2, 1, 2)))  # so that equal bounds all show


class _Clip(NamedTuple):
    title: str
    low: float
    high: float
    share: float | None


def draw_tensor(ranges: Ranges, name: str, given: Any, log: bool, ax: Axes | None) -> Figure:
    is_one = isinstance(given, str | Mapping) or not isinstance(given, Sequence)
    methods = [method_of(each) for each in ([given] if is_one else given)]
    column, histogram = column_named(ranges, name), ranges.histogram(name)
    name, own = ranges.columns[column].name or name, _only(ranges, column, histogram)
    low, high = (float(side[0]) for side in Estimator("percentile", 0, 100).choose(own))
    if np.isnan([low, high]).any() or not histogram.counts.any():
        raise DataError(f"tensor {quoted(name)} has no finite value to draw")
    histogram = with_extremes(histogram, own.minima[:, 0], own.maxima[:, 0])
    clips = []
    for method in methods:
        (start,), (end,) = method.clipping_points(own)
        clips.append(_Clip(str(method), start, end, _share_outside(histogram, (low, high), start, end)))
    margin = 0 if low < high else (abs(low) or 1) / 2
    edges = np.linspace(low - margin, high + margin, _BARS + 1)
    counts = np.histogram([low], edges)[0] * histogram.counts.sum() if margin else recounted(histogram, edges)
    return _draw(name, counts, edges, clips, log, ax)


def draw_layer(report: Report, name: str, log: bool, ax: Axes | None) -> Figure:
    candidates = [Candidate(layer.name, layer.position) for layer in report.layers]
    layer = report.layers[find(name, candidates, "the report has no layer", "`layers` lists what it has")]
    name = layer.name
    if (bars := layer.histogram) is None:
        raise DataError(f"layer {quoted(name)} has no finite value to draw")
    margin = 0 if bars.low < bars.high else 0.01
    edges = np.linspace(bars.low, bars.high + margin, len(bars.counts) + 1)
    clips = [_Clip(layer.type, *layer.range, layer.clipped)] if layer.range else []
    return _draw(name, np.array(bars.counts), edges, clips, log, ax)


def _only(ranges: Ranges, i: int, histogram: Histogram) -> Ranges:
    """The ranges of this tensor alone, so that a method does not search those of all the others."""
    return replace(
        ranges,
        columns=(ranges.columns[i],),
        minima=ranges.minima[:, [i]],
        maxima=ranges.maxima[:, [i]],
        left_out=ranges.left_out[[i]],
        histograms=(histogram,),
        channel_extremes=None,
    )


def _share_outside(histogram: Histogram, extremes: tuple[float, float], low: float, high: float) -> float:
    """Values often pile up at zero or at an extreme, and those on a bound are not clipped."""
    total = histogram.counts.sum()
    under, up_to = histogram.below(np.nextafter([low, high], [-np.inf, np.inf]))
    return float(under * (low > extremes[0]) + (total - up_to) * (high < extremes[1])) / total


def _draw(
    name: str, counts: np.ndarray, edges: np.ndarray, clips: list[_Clip], log: bool, ax: Axes | None
) -> Figure:
    figure, ax = axes_for(ax, 7.5, 2.8 + 0.2 * len(clips))
    ax.stairs(counts, edges, fill=True, color=GREY, alpha=0.7)
    if log:
        ax.set_yscale("log")
        ax.set_ylim(0.5, 2 * max(counts.max(), 5))
    handles = []
    for clip, colour, dashes in zip(clips, cycle(_COLOURS), cycle(_DASHES)):
        label = f"{clip.title}: {interval(clip.low, clip.high)}"
        if clip.share is not None:
            label += f", clips {_percent(clip.share)}"
        ax.axvline(clip.low, color=colour, linestyle=dashes)
        handles.append(ax.axvline(clip.high, color=colour, linestyle=dashes, label=label))
    ax.set_xlabel(legible(name, 70), **LITERAL)
    ax.set_ylabel("values")
    finish(ax, handles, stacked=True)
    return figure


def _percent(share: float) -> str:
    digits = np.format_float_positional(100 * share, 2, fractional=False, trim="-")
    return f"{digits}%" if share else "nothing"
