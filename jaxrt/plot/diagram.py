"""Draw the operator graph: its columns side by side, and a colour scale for the errors."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path
from matplotlib.text import Text

from ..analysis.report.records import Layer
from ..errors import JaxrtError, quoted
from ..graph import Graph
from ..runtime.display import callee_roles
from .canvas import GREY, LITERAL, axes_for
from .panels import FONT_SIZE, LINE_HEIGHT, Panel, is_heading, panel_of, text_width
from .wiring import Box, drawn_operators, in_columns, wiring_of

_DETAILED_UP_TO = 48  # operators; more get one line each
_MOST_OPERATORS = 2000
_SIDEWAYS_UP_TO = 760  # points of width
_MOST_INCHES = 36
_MARGIN, _SPACING, _TITLE_HEIGHT, _SCALE_HEIGHT = 6, 22, 18, 44
_DOWN = np.array([0, 1])
_INK, _LINE = "#1d232b", "#77818d"
_FILLS = {"end": "#eceef1", "op": "#dbe9fa"}
_NOT_COMPARED = "#d5d9de"
# One scale for every picture, so that two can be compared. Dark text reads on all of it.
_HEAT = LinearSegmentedColormap.from_list("error", ["#f0563c", "#fb9a4b", "#fed98e", "#fffdf2"])
_DECIBELS = (10, 50)


class _Label(Text):
    """Text that keeps its size against the boxes, whatever the axes' size or zoom."""

    def draw(self, renderer: Any) -> None:
        (left, _), (right, _) = self.get_transform().transform([(0, 0), (1, 0)])
        size = FONT_SIZE * abs(right - left) / renderer.points_to_pixels(1)
        if size >= 1:  # the least that matplotlib draws
            self.get_fontproperties().set_size(size)
            super().draw(renderer)


def draw_graph(
    graph: Graph, entry: int, layers: Sequence[Layer], ops: Iterable[int] | None, ax: Axes | None
) -> Figure:
    names = {tensor.name for tensor in graph.subgraphs[entry].tensors}
    if layers and names.isdisjoint(layer.name for layer in layers):
        raise JaxrtError(
            f"the report is not of this model, which has no layer such as {quoted(layers[0].name)}"
        )
    panels = _panels(graph, entry, layers, None if ops is None else _chosen_positions(ops, graph, entry))
    corners, extent = _arranged([_extent(*titled) for titled in panels])
    if layers:
        extent = np.array([max(extent[0], 310), extent[1] + _SCALE_HEIGHT])
    inches = (extent + 2 * _MARGIN) / 72
    is_own = ax is None
    figure, ax = axes_for(ax, *inches / max(1, inches.max() / _MOST_INCHES))
    if is_own:
        figure.set_layout_engine("none")
        ax.set_position((0, 0, 1, 1))
    ax.set(xlim=(-_MARGIN, extent[0] + _MARGIN), ylim=(extent[1] + _MARGIN, -_MARGIN), aspect="equal")
    ax.set_axis_off()
    for (title, panel), corner in zip(panels, corners, strict=True):
        if title:
            _write(ax, corner + _DOWN * LINE_HEIGHT / 2, title, ha="left", weight="bold")
        _draw_panel(ax, panel, corner + _DOWN * _TITLE_HEIGHT * bool(title), bool(layers))
    if layers:
        has_others = any(box.kind == "op" and box.snr is None for _, panel in panels for box in panel.boxes)
        _draw_scale(ax, extent[1] - _SCALE_HEIGHT, has_others)
    return figure


def _chosen_positions(ops: Iterable[int], graph: Graph, entry: int) -> set[int]:
    """A range may run past either end, as a slice may."""
    known = range(len(graph.subgraphs[entry].operators))
    expected = f"expected positions of the model's {len(known)} operators, such as range(0, 20)"
    if isinstance(ops, range):
        chosen = [position for position in known if position in ops]
    else:
        chosen = list(ops) if isinstance(ops, Iterable) else []
    if not chosen:
        raise JaxrtError(f"ops is {ops!r}, {expected}")
    if wrong := [
        position for position in chosen if not (isinstance(position, Integral) and position in known)
    ]:
        raise JaxrtError(f"ops holds {wrong[0]!r}, {expected}")
    return set(map(int, chosen))


def _panels(
    graph: Graph, entry: int, layers: Sequence[Layer], chosen: set[int] | None
) -> list[tuple[str, Panel]]:
    drawn = {entry: set(drawn_operators(graph.subgraphs[entry])) if chosen is None else chosen}
    titles = {entry: f"subgraph {entry}"}
    for s in (pending := [entry]):
        for position in sorted(drawn[s]):
            for role, callee in callee_roles(graph.subgraphs[s].operators[position]):
                if callee not in drawn:
                    drawn[callee] = set(drawn_operators(graph.subgraphs[callee]))
                    titles[callee] = f"subgraph {callee}: {role} of op {position}" + f" in {s}" * (s != entry)
                    pending.append(callee)
    total = sum(map(len, drawn.values()))
    if total > _MOST_OPERATORS:
        raise JaxrtError(
            f"{total:,} operators are too many for one picture, which takes {_MOST_OPERATORS:,}. "
            "Choose some with `ops`, such as ops=range(0, 200)."
        )
    detailed = total <= _DETAILED_UP_TO
    most_rows = max(12, round(2.2 * math.sqrt(total))) if detailed else round(5 * math.sqrt(total))

    panels = []
    for s, positions in drawn.items():
        subgraph, is_part = graph.subgraphs[s], s == entry and chosen is not None
        wiring = wiring_of(
            subgraph, positions.union(drawn_operators(subgraph)), layers if s == entry else (), detailed
        )
        kept = {i for i, box in enumerate(wiring.boxes) if box.position in positions or not is_part}
        for number, column in enumerate(in_columns(wiring, kept, most_rows) if kept else ()):
            title = titles[s] if number == 0 else f"subgraph {s}, continued"
            panels.append((title * (len(drawn) > 1), panel_of(column, sideways=False)))
    if not panels:
        raise JaxrtError("the model has no input, operator or output to draw")
    if len(panels) == 1 and (level := panel_of(column, sideways=True)).extent[0] <= _SIDEWAYS_UP_TO:
        return [("", level)]
    return panels


def _extent(title: str, panel: Panel) -> np.ndarray:
    width, height = panel.extent
    return np.array([max(width, text_width(title, True)), height + _TITLE_HEIGHT * bool(title)])


def _arranged(extents: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Each panel's corner and the picture's size. Panels follow one another like words on a page."""
    area = sum(float(np.prod(extent + _SPACING)) for extent in extents)
    most_width = max(_SIDEWAYS_UP_TO, 1.8 * math.sqrt(area))
    corners, x, y, bottom = [], 0.0, 0.0, 0.0
    for width, height in extents:
        if x and x + width > most_width:
            x, y = 0.0, bottom + _SPACING
        corners.append(np.array([x, y]))
        x, bottom = x + width + _SPACING, max(bottom, y + height)
    return corners, np.max(np.add(corners, extents), axis=0)


def _draw_panel(ax: Axes, panel: Panel, corner: np.ndarray, is_compared: bool) -> None:
    if panel.lines:
        joined = Path.make_compound_path(*panel.lines)
        path = Path(joined.vertices + corner, joined.codes)
        ax.add_artist(PathPatch(path, fill=False, edgecolor=_LINE, linewidth=0.8))
        heads = [head + corner for head in panel.arrowheads]
        ax.add_collection(PolyCollection(heads, color=_LINE, linewidth=0), autolim=False)
    for box, centre, size in zip(panel.boxes, panel.centres + corner, panel.sizes, strict=True):
        style: dict[str, Any] = {"color": _INK}
        if box.kind == "stub":
            style = {"style": "italic"}
        else:
            shape = f"round,pad=0,rounding_size={7 if box.kind == 'end' else 2}"
            fill = _fill(box, is_compared)
            ax.add_artist(
                FancyBboxPatch(
                    centre - size / 2, size[0], size[1], shape, facecolor=fill, edgecolor=GREY, linewidth=0.6
                )
            )
        for i, line in enumerate(box.lines):
            place = centre + _DOWN * LINE_HEIGHT * (i - (len(box.lines) - 1) / 2)
            _write(ax, place, line, ha="center", weight="bold" if is_heading(box, i) else "normal", **style)


def _fill(box: Box, is_compared: bool) -> Any:
    if box.snr is not None:
        return _heat(box.snr)
    return _NOT_COMPARED if is_compared and box.kind == "op" else _FILLS[box.kind]


def _heat(snr: float) -> Any:
    return _HEAT(Normalize(*_DECIBELS)(snr))


def _write(ax: Axes, place: np.ndarray, text: str, **style: Any) -> None:
    label = _Label(place[0], place[1], text, va="center_baseline", fontsize=FONT_SIZE, **style, **LITERAL)
    label.set_in_layout(False)
    ax.add_artist(label)


def _draw_scale(ax: Axes, top: float, has_others: bool) -> None:
    """Drawn inside the axes, so that it takes no room from a caller's other axes."""
    low, high = _DECIBELS
    signs = {low: "\N{LESS-THAN OR EQUAL TO} ", high: "\N{GREATER-THAN OR EQUAL TO} "}
    swatches = [(46, f"{signs.get(snr, '')}{snr} dB", _heat(snr)) for snr in range(low, high + 1, 10)]
    left = 0
    for width, text, fill in swatches + [(76, "not compared", _NOT_COMPARED)] * has_others:
        ax.add_artist(Rectangle((left, top + 30), width, 13, facecolor=fill, edgecolor=GREY, linewidth=0.6))
        _write(ax, np.array([left + width / 2, top + 36.5]), text, ha="center", color=_INK)
        left += width
    _write(ax, np.array([0, top + 21]), "Signal to noise of each layer alone", ha="left")
