"""Place one column's boxes and route its arrows. Lengths are in points, and y grows downwards."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from .layout import lay_out
from .wiring import Box, Wiring

FONT_SIZE = 8
LINE_HEIGHT = 10.5
_PADDING = np.array([11, 4])
_GAP = 9
_ARROW = 4


@dataclass(frozen=True)
class Panel:
    """One column of the picture."""

    boxes: list[Box]
    centres: np.ndarray
    sizes: np.ndarray
    lines: list[Path]
    arrowheads: list[np.ndarray]
    extent: np.ndarray


def text_width(text: str, bold: bool = False) -> float:
    font = FontProperties(size=FONT_SIZE, weight="bold" if bold else "normal")
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def size_of(box: Box) -> np.ndarray:
    width = max(text_width(line, is_heading(box, i)) for i, line in enumerate(box.lines))
    return np.array([width, LINE_HEIGHT * len(box.lines)]) + _PADDING * (box.kind != "stub")


def is_heading(box: Box, line: int) -> bool:
    return line == 0 and len(box.lines) > 1


def panel_of(wiring: Wiring, sideways: bool) -> Panel:
    """Worked out as (across, along) the flow, which is downwards unless `sideways`."""
    turn = slice(None, None, -1 if sideways else 1)
    sizes = np.array([size_of(box) for box in wiring.boxes])[:, turn]
    layout = lay_out(sizes[:, 0].tolist(), wiring.edges, _GAP)
    rows, across, count = np.array(layout.rows), layout.across, len(sizes)

    depths, room = np.zeros(rows.max() + 1), np.zeros(rows.max() + 1)
    np.maximum.at(depths, rows[:count], sizes[:, 1])
    sources: dict[int, list[int]] = defaultdict(list)
    for source, target in layout.links:
        sources[target].append(source)
        # A slanting link needs more room before its row than a straight one.
        slant = abs(across[source] - across[target])
        room[rows[target]] = max(room[rows[target]], min(9 + slant / 10, 36) + 3 * sideways)
    ends = np.cumsum(depths + room)
    along = (ends - depths / 2)[rows]
    halves = np.r_[sizes[:, 1] / 2, np.zeros(len(rows) - count)]

    lines, arrowheads = [], []
    for target, feeding in sources.items():
        ports = np.full(len(feeding), across[target])
        feeding.sort(key=lambda source: across[source])
        if target < count:
            ports = _ports(across[feeding], across[target], sizes[target, 0])
        for source, port in zip(feeding, ports, strict=True):
            start, tip = along[source] + halves[source], along[target] - halves[target]
            stop = tip - _ARROW * (target < count)
            top, bottom = ends[rows[source]], min(stop, ends[rows[target]] - depths[rows[target]])
            middle, x = (top + bottom) / 2, across[source]
            points = [(x, start), (x, top), (x, middle), (port, middle), (port, bottom), (port, stop)]
            codes = [Path.MOVETO, Path.LINETO, *[Path.CURVE4] * 3, Path.LINETO]
            lines.append(Path(np.array(points)[:, turn], codes))
            if target < count:
                arrowheads.append(np.array([(port - 2, stop), (port + 2, stop), (port, tip)])[:, turn])
    centres, extent = np.c_[across, along][:count], np.array([layout.breadth, ends[-1]])
    return Panel(wiring.boxes, centres[:, turn], sizes[:, turn], lines, arrowheads, extent[turn])


def _ports(sources: np.ndarray, centre: float, breadth: float) -> np.ndarray:
    """Where the arrows from ascending `sources` enter a box: apart, and straight for one that is in line."""
    step = min(breadth / (2 * len(sources)), 14)
    straight = np.flatnonzero(np.abs(sources - centre) < 0.5)
    middle = straight[0] if len(straight) else (len(sources) - 1) / 2
    return centre + step * (np.arange(len(sources)) - middle)
