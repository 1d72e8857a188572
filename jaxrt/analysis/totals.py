"""Add the records' measures up, in double precision, into the figures of a report."""

import math
from typing import Any

import numpy as np

from ..calibration.statistics import binning
from ..errors import DataError, quoted
from ..ranges.histograms import Histogram
from .layer_measures import LayerMeasures
from .measures import TOP, OutputMeasures
from .report.records import SNR_LIMIT, Bars, Layer, Output
from .sums import Sums

_BARS = 64


class _Mean:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, values: np.ndarray) -> None:
        self._total += float(values.sum(dtype=np.float64))
        self._count += len(values)

    @property
    def value(self) -> float | None:
        return self._total / self._count if self._count else None


def _snr(sums: Sums, noise: float) -> float | None:
    if not sums.values or math.isnan(noise):
        return None
    if not (noise and sums.signal):
        return -SNR_LIMIT if noise else SNR_LIMIT
    return max(-SNR_LIMIT, min(SNR_LIMIT, 10 * math.log10(sums.signal / noise)))


def _figures(sums: Sums) -> dict[str, Any]:
    cosine = None
    if sums.signal and sums.other:
        # Through the differences, which keeps the digits of a cosine near 1.
        first, second = math.sqrt(sums.signal), math.sqrt(sums.other)
        cosine = max(-1.0, min(1.0, 1 - (sums.noise - (first - second) ** 2) / (2 * first * second)))
    return {"snr": _snr(sums, sums.noise), "cosine": cosine, "non_finite": round(sums.broken)}


class OutputTotals:
    def __init__(self, name: str) -> None:
        self.name = name
        self._sums = np.zeros(len(Sums._fields))
        self._records = 0
        self.classes = 0
        self.is_scored = True  # whether it could have given every label
        names = "mae", "mse", "mpeir", "top1_agreement", "top5_agreement", "first_accuracy", "second_accuracy"
        self._means = {name: _Mean() for name in names}

    def add(self, count: int, measures: OutputMeasures | None, labels: np.ndarray | None) -> None:
        if measures is None:
            self.is_scored = False
            return
        self._sums += np.sum(measures.sums, axis=1, dtype=np.float64)
        self._records += count
        means, sums, some = self._means, measures.sums, measures.sums.values > 0
        means["mae"].add(measures.absolute[some] / sums.values[some])
        means["mse"].add(sums.noise[some] / sums.values[some])
        interval = measures.interval[some].astype(np.float64)
        means["mpeir"].add(measures.peak[some] / np.where(interval > 0, interval, 1))

        first, second = measures.top[:, 0], measures.top[:, 1]
        self.classes = int(measures.classes[0])
        if first.shape[1] > 1 or self.classes == 1:
            means["top1_agreement"].add(first[:, 0] == second[:, 0])
        if first.shape[1] == TOP:
            means["top5_agreement"].add((first[:, :, None] == second[:, None, :]).sum(axis=(1, 2)) / TOP)
        if labels is not None:
            self.is_scored &= self.classes == 1 or self.classes > max(1, labels.max())
        if labels is not None and self.is_scored:
            means["first_accuracy"].add(first[:, 0] == labels)
            means["second_accuracy"].add(second[:, 0] == labels)

    def output(self) -> Output:
        figures: dict[str, Any] = {name: mean.value for name, mean in self._means.items()}
        if not self.is_scored:
            figures |= {"first_accuracy": None, "second_accuracy": None}
        return Output(self.name, **figures, **_figures(Sums(*self._sums.tolist())), records=self._records)


def check_scored(outputs: list[OutputTotals], labels: np.ndarray) -> None:
    if not any(output.is_scored for output in outputs):
        found = ", ".join(
            f"{quoted(o.name)} has {o.classes} scores" if o.classes else f"{quoted(o.name)} is no such vector"
            for o in outputs
        )
        raise DataError(
            f"the labels run up to {labels.max()}, but no output has a score for each class: {found}. "
            "Accuracy needs one vector of scores, or one class number, per record; classes count from 0."
        )


class LayerTotals:
    def __init__(self, count: int, copies: dict[int, int]) -> None:
        self._copies = copies
        self._sums = np.zeros((len(Sums._fields) + 2, count))
        self._records = np.zeros(count, np.int64)
        self._windows = [binning.Totals() for _ in range(count)]

    def add(self, count: int, measures: LayerMeasures | None) -> None:
        if measures is None:
            return
        by_row = np.sum([*measures.sums, measures.noise_alone, measures.clipped], axis=1, dtype=np.float64)
        starts = np.cumsum(measures.rows) - measures.rows
        self._sums[:, list(measures.layers)] += np.add.reduceat(by_row, starts, axis=1)
        self._records[list(measures.layers)] += count
        for row, number in enumerate(measures.layers):
            self._windows[number].add(binning.Window(*(array[:, row] for array in measures.windows)))

    def layer(self, number: int, **facts: Any) -> Layer:
        source = self._copies.get(number, number)
        *totals, noise_alone, clipped = self._sums[:, source].tolist()
        sums = Sums(*totals)
        return Layer(
            **facts,
            **_figures(sums),
            snr_alone=_snr(sums, noise_alone if source == number else 0),
            clipped=clipped / sums.values if sums.values and facts["range"] else None,
            records=int(self._records[source]),
            histogram=_bars(self._windows[source].histogram()),
        )


def _bars(histogram: Histogram) -> Bars | None:
    if not len(histogram.bins):
        return None
    lower, upper = histogram.edges()
    inner = histogram.below(np.linspace(lower[0], upper[-1], _BARS + 1)[1:-1])
    counts = np.diff(np.round([0, *inner, histogram.counts.sum()])).astype(np.int64)
    return Bars(float(lower[0]), float(upper[-1]), tuple(counts.tolist()))
