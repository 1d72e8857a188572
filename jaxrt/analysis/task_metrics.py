"""How well a model does its task: top-k accuracy and perplexity, with 95% confidence intervals.

`marks_of` reduces each record to a few numbers on the device. `TaskMetrics` adds those up on the host.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..errors import DataError

PERPLEXITY = "perplexity"
TOP_K = {"top1": 1, "top5": 5}
METRICS = (*TOP_K, PERPLEXITY)

_Z = 1.959964
# ImageNet is numbered from 0, or from 1 after a class for the background. By a model's number of classes,
# what to add to labels that were made for the other kind.
_OTHER_NUMBERING = {1001: 1, 1000: -1}
_ABOVE_CHANCE = 0.05  # of the way from guessing to always being right


class Marks(NamedTuple):
    """One record's results. It has a row of scores for each label: one in all, or one for each token."""

    predicted: Any  # [rows]: the class with the highest score, or -1 where a score is NaN
    classes: Any  # the length of a row; 0 for an output of class numbers
    totals: Any  # the hits, or the sum of the losses; then the hits under the other numbering, if any
    ties: Any  # like `totals`: the rows in which a tie decides between a hit and a miss
    broken: Any  # the rows with NaN


def marks_of(output: Any, labels: Any, metric: str | None, is_probability: bool = False) -> Marks:
    """`labels` is flat, and negative for a row that does not count. Without a `metric` none does."""
    if not jnp.issubdtype(output.dtype, jnp.floating) or not output.size:
        return _marks_of_numbers(output, labels, metric)
    is_vector = output.size == max(output.shape, default=1)
    scores = output.astype(np.float32).reshape(-1, output.size if is_vector else output.shape[-1])
    # Fused into each of its readers, the last operator could round otherwise in each.
    scores = lax.optimization_barrier(scores)
    classes, is_nan = scores.shape[1], jnp.isnan(scores)
    scores, is_broken = jnp.where(is_nan, -np.inf, scores), is_nan.any(axis=1)
    predicted = jnp.where(is_broken, -1, lax.argmax(scores, 1, np.int32))
    if metric is None:
        return Marks(predicted, np.int32(classes), np.zeros(0), np.zeros(0), is_broken.sum())

    if classes <= TOP_K.get(metric, 1) or len(labels) != len(scores):
        raise _misfit(output, labels, metric)
    counts = labels >= 0
    if metric == PERPLEXITY:
        logits = jnp.log(scores) if is_probability else scores
        losses = jnp.where(is_broken, np.nan, jax.nn.logsumexp(logits, axis=1) - _at(logits, labels)[:, 0])
        totals, ties = jnp.where(counts, losses, 0)[None], np.zeros((1, 1), np.int32)
    else:
        ranked = [_in_top(scores, labels + shift, TOP_K[metric]) for shift in _shifts(classes, metric)]
        totals, ties = (jnp.stack(side) & counts & ~is_broken for side in zip(*ranked, strict=True))
    return Marks(predicted, np.int32(classes), totals.sum(1), ties.sum(1), (is_broken & counts).sum())


def _marks_of_numbers(output: Any, labels: Any, metric: str | None) -> Marks:
    predicted, none = output.reshape(-1).astype(np.int32), np.int32(0)
    if metric is None:
        return Marks(predicted, none, np.zeros(0), np.zeros(0), none)
    if metric != "top1" or len(labels) != len(predicted):
        raise _misfit(output, labels, metric)
    return Marks(predicted, none, ((predicted == labels) & (labels >= 0)).sum()[None], np.zeros(1), none)


def _misfit(output: Any, labels: Any, metric: str) -> DataError:
    needs = f"a row of more than {TOP_K.get(metric, 1)} scores" + " or a class number" * (metric == "top1")
    return DataError(
        f"the output is {output.dtype}{list(output.shape)}, for {len(labels)} label(s) in a record. "
        f"For each label, {metric} needs {needs}. A one-hot row must have a single 1 among zeros"
    )


def _shifts(classes: int, metric: str) -> list[int]:
    return [0, _OTHER_NUMBERING[classes]] if metric in TOP_K and classes in _OTHER_NUMBERING else [0]


def _at(scores: Any, labels: Any) -> Any:
    return jnp.take_along_axis(scores, labels[:, None], axis=1, mode="clip")


def _in_top(scores: Any, labels: Any, k: int) -> tuple[Any, Any]:
    """Whether each label is, and whether a tie decided that. It goes to the lower class, as in argmax."""
    own, classes = _at(scores, labels), np.arange(scores.shape[1], dtype=np.int32)
    higher, is_equal = (scores > own).sum(1), scores == own
    place = higher + (is_equal & (classes < labels[:, None])).sum(1)
    return place < k, (higher < k) & (higher + is_equal.sum(1) > k)


class TaskMetrics:
    """One model's metric, over the records that were added so far."""

    def __init__(self, metric: str) -> None:
        self.metric, self.classes = metric, 0
        self._parts: list[tuple[np.ndarray, ...]] = []  # by record: the labels that count, totals and ties
        self._lowest, self._highest = (math.inf, 0), (-1, 0)  # a label, and the first record with it
        self._predictions = np.zeros(0, np.int64)  # how often each class was predicted

    def add(self, marks: Marks, labels: np.ndarray, start: int) -> None:
        """`marks` and `labels` are stacked over the records from number `start`."""
        classes, counts = int(marks.classes[0]), labels >= 0
        if self._parts and classes != self.classes:
            raise DataError(f"record {start} gets {classes} scores, and those before it {self.classes}")
        self.classes = classes
        self._parts.append((counts.sum(1), marks.totals, marks.ties))
        if classes and counts.any():
            lowest, highest = np.where(counts, labels, labels.max()).min(1), labels.max(1)
            self._lowest = min(self._lowest, (int(lowest.min()), start + int(lowest.argmin())))
            if highest.max() > self._highest[0]:
                self._highest = int(highest.max()), start + int(highest.argmax())
            if not any(map(self._fits, _shifts(classes, self.metric))):
                raise self._out_of_range()
            seen = np.bincount(marks.predicted[counts & (marks.predicted >= 0)], minlength=classes)
            self._predictions = seen + (self._predictions if len(self._predictions) else 0)

    def result(self) -> "Result":
        counts, totals, ties = (
            np.concatenate(side).astype(np.float64) for side in zip(*self._parts, strict=True)
        )
        if not counts.any():
            raise DataError("no record has a label that counts: all are negative, or masked")
        counts, totals = counts[counts > 0], totals[counts > 0]
        if self.metric == PERPLEXITY:
            return Result(*perplexity(totals[:, 0], counts), 0, 0)
        # Under the wrong numbering a model is no better than guessing, so its hits tell which is meant.
        shifts, shares = _shifts(self.classes, self.metric), totals.sum(0) / counts.sum()
        column = int(self._fits(shifts[-1]) and shares[-1] > max(2 * shares[0], _ABOVE_CHANCE))
        if self.classes and not self._fits(shifts[column]):
            raise self._out_of_range()
        return Result(*accuracy(totals[:, column], counts), int(ties[:, column].sum()), shifts[column])

    def doubt(self, value: float) -> str | None:
        """A sign that the labels are not this model's, or that the records are not what it expects."""
        if self.metric == PERPLEXITY or not self.classes:
            return None
        highest, predictions = self._highest[0], self._predictions
        if (
            2 * highest < self.classes
            and (beyond := predictions[highest + 1 :].sum()) > predictions.sum() / 2
        ):
            return (
                f"the labels run only up to {highest} of {self.classes} classes, and "
                f"{beyond / predictions.sum():.0%} of the predictions are higher. If the data has only some "
                "of the classes, their labels must still be the model's own numbers"
            )
        return guessing(value, TOP_K[self.metric] / self.classes)

    def _fits(self, shift: int) -> bool:
        return self._lowest[0] + shift >= 0 and self._highest[0] + shift < self.classes

    def _out_of_range(self) -> DataError:
        label, record = self._highest
        return DataError(
            f"record {record} has the label {label}, but the output has scores for {self.classes} classes, "
            "which count from 0"
        )


def guessing(value: float, chance: float) -> str | None:
    """A warning, if an accuracy is too near `chance`."""
    if value >= chance + _ABOVE_CHANCE * (1 - chance):
        return None
    return (
        f"the accuracy is little or no better than guessing ({chance:.1%}). Check the order and the "
        "numbering of the labels, and how the records are scaled"
    )


class Result(NamedTuple):
    value: float
    interval: tuple[float, float] | None
    ties: int
    shift: int  # what was added to the labels


def accuracy(hits: np.ndarray, counts: np.ndarray) -> tuple[float, tuple[float, float]]:
    """The share of hits and Wilson's interval, from each record's hits and number of labels.

    The labels of one record are not independent, so they count for as many as would vary alike (Kish).
    """
    share, n = float(hits.sum() / counts.sum()), float(len(counts))
    if counts.max() > 1 and (variance := _variance_of_mean(hits, counts)):
        n = min(float(counts.sum()), share * (1 - share) / variance)
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    reach = _Z * math.sqrt(share * (1 - share) / n + (_Z / (2 * n)) ** 2) / (1 + _Z**2 / n)
    return share, (min(share, max(0.0, centre - reach)), max(share, min(1.0, centre + reach)))


@np.errstate(over="ignore")
def perplexity(losses: np.ndarray, counts: np.ndarray) -> tuple[float, tuple[float, float] | None]:
    """exp of the mean loss of a token, and of Student's interval for that mean over the records."""
    if not np.isfinite(losses).all():
        return math.inf, None
    mean = losses.sum() / counts.sum()
    if len(counts) < 2:
        return float(np.exp(mean)), None
    reach = _student(len(counts) - 1) * math.sqrt(_variance_of_mean(losses, counts))
    low, value, high = np.exp([mean - reach, mean, mean + reach]).tolist()
    return value, (low, high)


def _variance_of_mean(totals: np.ndarray, counts: np.ndarray) -> float:
    """Of sum(totals) / sum(counts), where whole records are drawn."""
    records, residuals = len(counts), totals - counts * (totals.sum() / counts.sum())
    return float(records / max(1, records - 1) * (residuals @ residuals) / counts.sum() ** 2)


def _student(freedom: int) -> float:
    """The 97.5% quantile of t, to 1%: the first terms of its series (Abramowitz and Stegun, 26.7.5)."""
    if freedom <= 2:
        return (12.706, 4.303)[freedom - 1]
    return _Z + 2.372 / freedom + 2.822 / freedom**2 + 2.556 / freedom**3
