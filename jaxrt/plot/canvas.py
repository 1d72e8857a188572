"""What the plots share: the figure, the colours, and tensor names drawn as plain text."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from ..errors import JaxrtError, printable
from ..io.markup import shortened

# These stand out on white and on black, and differ in lightness or shape wherever two meet.
BLUE, PALE_BLUE, ORANGE, GREY = "#2a76d2", "#9cc2ee", "#e8590c", "#8b95a1"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
NAMED_UP_TO = 32  # tensors; more get numbers on their axis
_NAME_LENGTH = 24
_LEVEL_CHARACTERS = 13  # of all names together, for each inch of an axis


class _Figure(Figure):
    """Shows as a cell's result without pyplot, which would show it again and keep it alive."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def axes_for(ax: Axes | None, width: float, height: float) -> tuple[Figure, Axes]:
    if ax is None:
        figure = _Figure(figsize=(width, height), layout="constrained")
        return figure, figure.add_subplot()
    if not isinstance(ax, Axes):
        raise JaxrtError(f"ax is {type(ax).__name__}, expected one matplotlib Axes")
    return ax.figure.figure, ax


def legible(name: str, length: int) -> str:
    """A name to draw with LITERAL. Letters that the fonts lack become escapes, not empty boxes."""
    text = printable(name)
    if not text.isascii():
        families = matplotlib.rcParams["font.family"]
        fonts = [get_font(findfont(FontProperties(family=[family]))) for family in families]
        lacking = {c for c in text if not any(font.get_char_index(ord(c)) for font in fonts)}
        text = "".join(c.encode("unicode_escape").decode() if c in lacking else c for c in text)
    return shortened(text, length)


def finish(ax: Axes, handles: Sequence[Any], stacked: bool = False) -> None:
    """Style the axes, and put the legend above them, where it hides nothing."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", color=GREY, alpha=0.25, linewidth=0.6)
    ax.set_axisbelow(True)
    if not handles:
        return
    legend = ax.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=1 if stacked else len(handles),
        frameon=False,
        fontsize="small",
        borderaxespad=0.2,
        columnspacing=1.2,
        handletextpad=0.5,
    )
    for text in legend.get_texts():
        text.set(**LITERAL)


def label_tensors(
    ax: Axes, names: Sequence[str], places: Sequence[str], notable: Sequence[tuple[int, float, int]]
) -> None:
    """Name the tensors that stand at x = 0, 1, 2...

    If they are too many, the axis gets their `places`, and only the `notable` ones are named. Each is
    (x, y, side), and gets a letter above (1) or below (-1) that point.
    """
    ax.set_xlim(-0.5 - len(names) / 80, len(names) - 0.5 + len(names) / 80)
    inches = ax.bbox.width / ax.figure.dpi
    if len(names) <= NAMED_UP_TO:
        labels = [legible(name, _NAME_LENGTH) for name in names]
        if not all(0 < len(name) <= _NAME_LENGTH for name in names):  # then names may not tell them apart
            pairs = zip(names, places, strict=True)
            labels = [f"{legible(name, 20)} ({place})" if name else place for name, place in pairs]
        is_level = (max(map(len, labels)) + 1) * len(labels) <= _LEVEL_CHARACTERS * inches
        slant: dict[str, Any] = {} if is_level else {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        ax.set_xticks(range(len(labels)), labels, fontsize="small", **slant, **LITERAL)
        return
    inputs = sum(place.startswith("input") for place in places)  # so that round numbers get the ticks
    ticks = MaxNLocator(int(inches) + 1, steps=[1, 2, 5, 10], integer=True).tick_values(0, len(names))
    ax.xaxis.set_major_locator(FixedLocator([inputs + tick for tick in ticks]))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda x, _: places[int(x)] if 0 <= x < len(places) else ""))
    lines = []
    for letter, (x, y, side) in zip("ABC", notable, strict=False):
        ax.annotate(
            letter, (x, y), (0, 9 * side), textcoords="offset points", ha="center", va="center", weight="bold"
        )
        lines.append(f"{letter}: {places[x]}, {legible(names[x], 70)}".removesuffix(", "))
    ax.tick_params(axis="x", labelsize="small")
    ax.set_xlabel("\n".join(lines), loc="left", fontsize="small", **LITERAL)
