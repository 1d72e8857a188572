"""The result of an evaluation, and its forms: JSON, text and a notebook's table."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ...io.markup import block, counted, paragraph
from .tables import Column, html_table, text_table

FORMAT_VERSION = 1
_HEADINGS = {"top1": "top-1", "top5": "top-5", "perplexity": "perplexity"}


@dataclass(frozen=True)
class Score:
    """One model's figures. One is None where nothing defines it; shares run from 0 to 1."""

    name: str
    output: str  # the tensor that was scored
    value: float | None  # the metric's
    interval: tuple[float, float] | None  # at 95% confidence
    agreement: float | None  # with the first model's predictions
    cosine: float | None  # with the first model's output, averaged over the records
    ties: int  # labels for which a tie decided between a hit and a miss
    non_finite: int  # rows of scores with NaN
    bytes: int | None  # of its file
    work: dict[str, float]  # the shares of the multiply-adds, under names such as "w8a8"


@dataclass(frozen=True, repr=False)
class Scores:
    """A `Score` for each model, by position or name. `print(scores)` gives what `jaxrt evaluate` prints."""

    metric: str | None
    records: int
    models: tuple[Score, ...]
    warnings: tuple[str, ...]

    def __getitem__(self, key: int | str) -> Score:
        return {score.name: score for score in self.models}[key] if isinstance(key, str) else self.models[key]

    def __iter__(self) -> Iterator[Score]:
        return iter(self.models)

    def __len__(self) -> int:
        return len(self.models)

    def to_json(self) -> str:
        """An infinite perplexity is null."""
        return json.dumps(_finite({"format_version": FORMAT_VERSION, **asdict(self)}), allow_nan=False)

    def __repr__(self) -> str:
        return "\n".join(
            [*text_table("model", self.models, self._columns()), f"on {counted(self.records, 'record')}"]
        )

    def _repr_html_(self) -> str:
        return block(
            paragraph("Scores", f"on {counted(self.records, 'record')}"),
            *(paragraph("Warning:", message) for message in self.warnings),
            html_table("model", "model", self.models, self._columns(), words=1),
        )

    def _columns(self) -> list[Column]:
        figure = ("{:.2f}" if self.metric == "perplexity" else "{:.2%}").format
        columns = [
            Column(_HEADINGS.get(self.metric or "", ""), "value", figure),
            Column("95% interval", "interval", lambda ends: " to ".join(map(figure, ends))),
            Column("agreement", "agreement", "{:.2%}".format),
            Column("cosine", "cosine", "{:.5f}".format),
            *([Column("ties", "ties", str)] if any(score.ties for score in self) else []),
            Column("size", "bytes", _size),
            Column("multiply-adds", "work", _shares),
        ]
        return [column for column in columns if any(column.of(score) for score in self)]


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _shares(work: dict[str, float]) -> str:
    return ", ".join(f"{share:.1%} {widths}" for widths, share in work.items())


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
