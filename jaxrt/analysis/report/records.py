"""The result of a comparison, and its forms: JSON, text, a notebook's tables and an HTML page."""

import json
import math
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from string import Template

from ...io.files import PathLike, atomic_path
from ...io.markup import Cell, Name, block, counted, paragraph
from .tables import Column, html_table, text_table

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
    kl_divergence: float | None = None  # in nats a token, for a language model's logits
    next_token_agreement: float | None = None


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
        html, style, script = (
            files(__package__).joinpath(f"page.{kind}").read_text(encoding="utf-8")
            for kind in ("html", "css", "js")
        )
        # Names reach the page only as JSON, with no "<" to end the element. The script shows them as text.
        page = Template(html).substitute(
            style=style, script=script, report=self.to_json().replace("<", r"\u003c")
        )
        with atomic_path(path) as scratch:
            scratch.write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return (
            f"<Report of {len(self.outputs)} outputs and {len(self.layers)} layers on {self.records} records>"
        )

    def __str__(self) -> str:
        return as_text(self, 10)

    def _repr_html_(self) -> str:
        paths: list[Cell] = ["of ", Name(self.first), " and ", Name(self.second), " "]
        has_paths = (self.first, self.second) != ("first model", "second model")
        unmatched = _unmatched(self)
        return block(
            paragraph("Comparison", *(paths if has_paths else ()), f"on {counted(self.records, 'record')}"),
            *(paragraph("Warning:", message) for message in self.warnings),
            html_table("output", "output", self.outputs, _OUTPUT_COLUMNS + _token_columns(self), words=1),
            html_table("layer, worst first", "layer", self.layers, _LAYER_COLUMNS, words=4),
            *([paragraph("Unmatched layers:", unmatched)] if unmatched else []),
        )


def _decibels(value: float) -> str:
    return "exact" if is_exact(value) else f"{value:.1f}"


def is_exact(snr: float) -> bool:
    return math.isclose(snr, SNR_LIMIT)


def own_snr(layer: Layer) -> float | None:
    """The ratio that ranks a layer: its own or, if it cannot be run alone, the accumulated one."""
    return layer.snr if layer.snr_alone is None else layer.snr_alone


_OUTPUT_COLUMNS = (
    Column("MAE", "mae", "{:.4g}".format),
    Column("MSE", "mse", "{:.4g}".format),
    Column("MPEIR", "mpeir", "{:.4g}".format),
    Column("SNR dB", "snr", _decibels),
    Column("top-1", "top1_agreement", "{:.2%}".format),
    Column("top-5", "top5_agreement", "{:.2%}".format),
    Column("accuracy 1st", "first_accuracy", "{:.2%}".format),
    Column("accuracy 2nd", "second_accuracy", "{:.2%}".format),
)
_TOKEN_COLUMNS = (
    Column("KL", "kl_divergence", "{:.4g}".format),
    Column("next token", "next_token_agreement", "{:.2%}".format),
)
_LAYER_COLUMNS = (
    Column("op", "position", str),
    Column("operator", "operator", str),
    Column("type", "type", str),
    Column("alone dB", "snr_alone", _decibels),
    Column("accumulated dB", "snr", _decibels),
    Column("cosine", "cosine", "{:.6f}".format),
    Column("clipped", "clipped", "{:.2%}".format),
)


def as_text(report: Report, shown: int) -> str:
    """The outputs, then the `shown` worst layers."""
    has_labels = any(output.first_accuracy is not None for output in report.outputs)
    columns = [column for column in _OUTPUT_COLUMNS if has_labels or not column.key.endswith("accuracy")]
    lines = text_table("output", report.outputs, [*columns, *_token_columns(report)])
    if layers := report.layers[:shown]:
        lines += ["", *text_table("layer, worst first", layers, _LAYER_COLUMNS)]
        if hidden := len(report.layers) - len(layers):
            lines.append(f"and {hidden} more")
    if unmatched := _unmatched(report):
        lines.append(f"unmatched layers: {unmatched}")
    return "\n".join(lines)


def _token_columns(report: Report) -> tuple[Column, ...]:
    return _TOKEN_COLUMNS if any(output.kl_divergence is not None for output in report.outputs) else ()


def _unmatched(report: Report) -> str:
    first, second = len(report.only_in_first), len(report.only_in_second)
    return f"{first} in the first model, {second} in the second" if first or second else ""
