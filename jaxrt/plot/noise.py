"""Draw each layer's signal-to-noise ratio, in the order that the layers run."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.report.records import Report, is_exact, own_snr
from .canvas import BLUE, NAMED_UP_TO, ORANGE, axes_for, finish, label_tensors

_TOP = 0.97  # of the axes' height: where a layer without error is marked


def draw_errors(report: Report, ax: Axes | None) -> Figure:
    layers = sorted(report.layers, key=lambda layer: -1 if layer.position is None else layer.position)
    is_crowded = len(layers) > NAMED_UP_TO
    figure, ax = axes_for(ax, 10 if is_crowded else 7.5, 4 if len(layers) > 8 else 3)
    x, size = np.arange(len(layers)), 3.5 if is_crowded else 7
    accumulated = _finite([layer.snr for layer in layers])
    alone = _finite([layer.snr_alone for layer in layers])
    handles = [
        *ax.plot(x, alone, "o", color=ORANGE, markersize=size, label="alone", zorder=3),
        *ax.plot(x, accumulated, ".-", color=BLUE, markersize=size, linewidth=1.2, label="accumulated"),
    ]
    if exact := [i for i, layer in enumerate(layers) if is_exact(own_snr(layer) or 0)]:
        top = ax.get_xaxis_transform()
        (marks,) = ax.plot(exact, [_TOP] * len(exact), "^", color=ORANGE, transform=top)
        marks.set(markersize=size, fillstyle="none", label="adds no error")
        handles.append(marks)
    ax.margins(y=0.15)
    ax.set_ylabel("signal to noise, dB\n(lower is worse)")
    if np.isnan([alone, accumulated]).all():
        ax.set_yticks([])

    own = _finite([own_snr(layer) for layer in layers])
    worst = [(int(i), own[i], -1) for i in np.argsort(own, kind="stable")[:3] if not np.isnan(own[i])]
    places = ["input" if layer.position is None else f"op {layer.position}" for layer in layers]
    label_tensors(ax, [layer.name for layer in layers], places, worst)
    finish(ax, handles)
    return figure


def _finite(ratios: Sequence[float | None]) -> np.ndarray:
    return np.array([np.nan if ratio is None or is_exact(ratio) else ratio for ratio in ratios])
