"""The result of a comparison, as records, JSON and text."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ...errors import printable
from ...io.files import PathLike
from .tables import aligned

FORMAT_VERSION = 1
SNR_LIMIT = 200.0  # dB; stands for "no error", since JSON has no infinity


@dataclass(frozen=True)
class Output:
    """One output of both models. A figure is None where nothing defines it; shares run from 0 to 1."""

    name: str
    mae: float | None
    mse: float | None
    mpeir: float | None
    snr: float | None
    cosine: float | None
    top1_agreement: float | None
    top5_agreement: float | None
    first_accuracy: float | None
    second_accuracy: float | None
    non_finite: int  # values that are NaN, infinite or huge in the second model only
    records: int  # those in which it has one shape in both models; the figures leave the others out


@dataclass(frozen=True)
class Layer:
    """One tensor of both models. `snr` is accumulated, and `snr_alone` is this layer's own doing."""

    name: str
    operator: str
    position: int | None  # the operator's in the second model's file; None for an input
    depth: int
    type: str
    snr_alone: float | None
    snr: float | None
    cosine: float | None
    clipped: float | None
    range: tuple[float, float] | None  # what the second model can store
    non_finite: int
    records: int
    histogram: "Bars | None" = field(repr=False)


@dataclass(frozen=True)
class Bars:
    """How many of the first model's values fall in each of equal steps from `low` to `high`."""

    low: float
    high: float
    counts: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """`layers` come worst first. `print(report)` gives the tables that `jaxrt compare` prints."""

    first: str
    second: str
    records: int
    outputs: tuple[Output, ...]
    layers: tuple[Layer, ...]
    only_in_first: tuple[str, ...]
    only_in_second: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, allow_nan=False)

    def save_html(self, path: PathLike) -> None:
        """Write one page that needs no other file and no network."""
        from .page import write_page

        write_page(self, path)

    def __repr__(self) -> str:
        return (
            f"<Report of {len(self.outputs)} outputs and {len(self.layers)} layers on {self.records} records>"
        )

    def __str__(self) -> str:
        return as_text(self, 10)

    def _repr_html_(self) -> str:
        from .display import report_html

        return report_html(self)


class Field(NamedTuple):
    """A column of the tables, in a terminal and in a notebook."""

    heading: str
    key: str
    show: Callable[[Any], str]

    def of(self, item: Output | Layer) -> str | None:
        value = getattr(item, self.key)
        return None if value is None else self.show(value)


def _general(value: float) -> str:
    return f"{value:.4g}"


def _percent(value: float) -> str:
    return f"{100 * value:.2f}%"


def _decibels(value: float) -> str:
    return "exact" if is_exact(value) else f"{value:.1f}"


def is_exact(snr: float) -> bool:
    return math.isclose(snr, SNR_LIMIT)


def own_snr(layer: Layer) -> float | None:
    """A layer that cannot be run alone goes by its accumulated error, which includes its own."""
    return layer.snr if layer.snr_alone is None else layer.snr_alone


OUTPUT_FIELDS = (
    Field("MAE", "mae", _general),
    Field("MSE", "mse", _general),
    Field("MPEIR", "mpeir", _general),
    Field("SNR dB", "snr", _decibels),
    Field("top-1", "top1_agreement", _percent),
    Field("top-5", "top5_agreement", _percent),
    Field("accuracy 1st", "first_accuracy", _percent),
    Field("accuracy 2nd", "second_accuracy", _percent),
)
LAYER_FIELDS = (
    Field("op", "position", str),
    Field("operator", "operator", str),
    Field("type", "type", str),
    Field("alone dB", "snr_alone", _decibels),
    Field("accumulated dB", "snr", _decibels),
    Field("cosine", "cosine", "{:.6f}".format),
    Field("clipped", "clipped", _percent),
)


def as_text(report: Report, shown: int) -> str:
    """The outputs, then the `shown` worst layers."""
    has_labels = any(output.first_accuracy is not None for output in report.outputs)
    fields = [field for field in OUTPUT_FIELDS if has_labels or not field.key.endswith("accuracy")]
    lines = _table("output", report.outputs, fields)
    if layers := report.layers[:shown]:
        lines += ["", *_table("layer, worst first", layers, LAYER_FIELDS)]
        if hidden := len(report.layers) - len(layers):
            lines.append(f"and {hidden} more")
    if report.only_in_first or report.only_in_second:
        counts = len(report.only_in_first), len(report.only_in_second)
        lines.append("unmatched layers: {} in the first model, {} in the second".format(*counts))
    return "\n".join(lines)


def _table(title: str, items: Sequence[Output | Layer], fields: Sequence[Field]) -> list[str]:
    rows = [[*(field.of(item) or "-" for field in fields), printable(item.name)] for item in items]
    return aligned([[*(field.heading for field in fields), title], *rows])
