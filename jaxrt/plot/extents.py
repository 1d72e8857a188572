"""Draw each tensor's range as a bar, in the order that the operators run."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, NullLocator

from ..errors import DataError
from ..ranges.display import place_of
from ..ranges.outliers import tensor_ranges
from ..ranges.ranges import Ranges
from ..ranges.table import Column
from .canvas import BLUE, GREY, NAMED_UP_TO, ORANGE, PALE_BLUE, axes_for, finish, label_tensors
from .methods import method_of

_LINEAR_UP_TO = 15  # times the typical reach


def draw_ranges(
    ranges: Ranges, method: str | Mapping[str, Any] | None, log: bool | None, ax: Axes | None
) -> Figure:
    found = sorted(tensor_ranges(ranges), key=lambda item: _run_order(item.column))
    if not found:
        raise DataError("these ranges have no finite value to draw")
    columns = [item.column for item in found]
    chosen = None if method is None else method_of(method)
    points = chosen and chosen.clipping_points(ranges)
    lows, highs, usual_lows, usual_highs = np.array(
        [(s.min, s.max, s.usual_min, s.usual_max) for s in found]
    ).T

    is_crowded = len(found) > NAMED_UP_TO
    figure, ax = axes_for(ax, 10 if is_crowded else 7.5, 4 if len(found) > 8 else 3)
    x, half = np.arange(len(found)), 0.5 if len(found) > 100 else 0.3
    handles: list[Any] = [
        _bars(ax, half, lows, highs, PALE_BLUE, "all records"),
        _bars(ax, half, usual_lows, usual_highs, BLUE, "median record"),
    ]
    if points:
        number = {column: i for i, column in enumerate(ranges.columns)}
        ends = np.concatenate([side[[number[column] for column in columns]] for side in points])
        both, reach = np.tile(x, 2), min(half + 0.1, 0.5)
        handles.append(
            ax.hlines(ends, both - reach, both + reach, ORANGE, label=f"clipped by {chosen}", linewidth=1.6)
        )

    reaches = np.maximum(-lows, highs)
    usual = np.maximum(-usual_lows, usual_highs)
    sizes = usual[usual > 0] if usual.any() else np.ones(1)
    if reaches.max() > _LINEAR_UP_TO * np.median(sizes) if log is None else log:
        _logarithmic(ax, float(np.percentile(sizes, 10)), float(reaches.max()))
    ax.margins(y=0.08)
    ax.autoscale_view()
    ax.set_ylabel("value")
    _divide_subgraphs(ax, columns)

    # A tensor that is only moved keeps its range, so the first of equals is the one to name.
    widest = np.unique(-reaches, return_index=True)[1]
    notable = [(int(i), highs[i], 1) if highs[i] >= -lows[i] else (int(i), lows[i], -1) for i in widest[:3]]
    label_tensors(ax, [c.name or "" for c in columns], [place_of(c) for c in columns], notable)
    finish(ax, handles)
    return figure


def _run_order(column: Column) -> tuple[int, ...]:
    return column.model, column.subgraph, column.kind == "op", column.index, column.output or 0


def _bars(ax: Axes, half: float, lows: np.ndarray, highs: np.ndarray, colour: str, label: str) -> Any:
    """One artist for all of them. The outline keeps a range of no width in sight."""
    corners = [
        [(x - half, low), (x + half, low), (x + half, high), (x - half, high)]
        for x, (low, high) in enumerate(zip(lows, highs, strict=True))
    ]
    return ax.add_collection(PolyCollection(corners, color=colour, linewidth=0.5, label=label))


def _logarithmic(ax: Axes, small: float, largest: float) -> None:
    """Linear from zero to a power of ten near `small`, with ticks that keep apart however far it goes."""
    first = int(np.floor(np.log10(small)))
    last = max(first, int(np.log10(max(largest, small)))) + 1
    step = -(-(last - first) // 5)
    ax.set_yscale("symlog", linthresh=10.0**first, linscale=step)
    powers = 10.0 ** np.arange(first, last + 1, step)
    ax.yaxis.set_major_locator(FixedLocator([*-powers[::-1], 0, *powers]))
    ax.yaxis.set_minor_locator(NullLocator())


def _divide_subgraphs(ax: Axes, columns: list[Column]) -> None:
    sizes = [len(list(group)) for _, group in groupby(columns, lambda c: (c.model, c.subgraph))]
    for end in np.cumsum(sizes)[:-1]:
        ax.axvline(end - 0.5, color=GREY, linewidth=0.8, linestyle=":")
