"""How far a tensor is from its reference: SQNR, cosine, mean errors and top-k agreement.

`errors_of` reduces each record to a few numbers: JAX arrays on the device in float32, NumPy arrays on the
host in float64. `OutputMetrics` adds those up over the records, in float64. Accuracy against
labels, with its confidence interval, and perplexity are in task_metrics.py.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..graph import Tensor
from ..ops.quantized.values import dequantize
from ..ops.quantized.via_float import is_real
from .report.records import SNR_LIMIT, Output

TOP = 5
_HUGE = 1e12  # below it, float32 holds the sum of squares of a tensor of any size


class Sums(NamedTuple):
    """Sums along the last axis, over the positions at which the reference is ordinary."""

    values: Any  # how many they are
    signal: Any  # the reference's squares
    other: Any  # the other tensor's squares
    noise: Any  # the squares of the differences
    broken: Any  # how many values are not ordinary in the other tensor, and count as zero


class Errors(NamedTuple):
    """What one record of one output adds to the metrics."""

    sums: Sums
    absolute: Any  # the sum of the absolute differences
    peak: Any  # the largest of them
    interval: Any  # from the reference's least value to its greatest
    top: Any  # [2, k]: each side's indices of its largest values, or its class number
    classes: Any  # the length of a vector of scores, 1 for a class number, and 0 for any other output
    unequal: Any  # how many values differ; None for real numbers


def ordinary(values: Any) -> Any:
    """Where the values are neither NaN, nor infinite, nor as huge as an attention mask."""
    return abs(values) < _HUGE


def as_real(values: Any, tensor: Tensor) -> Any:
    """One record of a tensor: dequantized if it is quantized, and as pairs if it is complex."""
    if tensor.dtype.kind == "c":
        return values.__array_namespace__().stack([values.real, values.imag], axis=-1)
    return dequantize(values, tensor) if is_real(tensor) else values


def sums_of(first: Any, second: Any, counts: Callable[[Any], Any] = ordinary) -> tuple[Sums, Any]:
    """The sums, and the differences, which are zero at the positions that are left out."""
    kept, is_sound = counts(first), counts(second)
    a, b = _where(kept, first, 0), _where(kept & is_sound, second, 0)
    difference = a - b
    if isinstance(a, np.ndarray):  # several times quicker there, and a search measures hundreds of candidates
        squares = [np.einsum("...i,...i", x, x) for x in (a, b, difference)]
        values, broken = (np.count_nonzero(mask, axis=-1) for mask in (kept, kept & ~is_sound))
        return Sums._make((values, *squares, broken)), difference
    terms = kept, a * a, b * b, difference**2, kept & ~is_sound
    return Sums(*(term.sum(axis=-1, dtype=np.float32) for term in terms)), difference


def _where(kept: Any, values: Any, otherwise: float) -> Any:
    if isinstance(values, np.ndarray) and kept.all():
        return values
    return values.__array_namespace__().where(kept, values, otherwise)


def errors_of(
    first: Any, second: Any, is_vector: bool = False, counts: Callable[[Any], Any] = ordinary
) -> Errors:
    """Compare along the last axis. `is_vector` says that it may hold a score for each class."""
    xp, size = first.__array_namespace__(), first.shape[-1]
    a, b = (values.astype(np.float64 if xp is np else np.float32) for values in (first, second))
    sums, difference = sums_of(a, b, counts)
    kept = counts(a)
    low = _where(kept, a, np.inf).min(axis=-1, initial=np.inf)
    high = _where(kept, a, -np.inf).max(axis=-1, initial=-np.inf)
    is_whole = first.dtype.kind in "iu" and second.dtype.kind in "iu"
    if is_whole and size == 1:
        top, classes = xp.stack([a, b], axis=-2).astype(np.int32), 1
    else:
        top, classes = xp.stack([_top(a), _top(b)], axis=-2), size if is_vector and not is_whole else 0
    unequal = (first != second).sum(axis=-1) if is_whole or first.dtype == bool else None
    distance = abs(difference)
    absolute, peak = distance.sum(axis=-1), distance.max(axis=-1, initial=0)
    return Errors(sums, absolute, peak, high - low, top, np.int32(classes), unequal)


def _top(values: Any) -> Any:
    """The indices of the largest values, in order. NaN comes last, and a tie goes to the lower index."""
    k = min(TOP, values.shape[-1])
    if not isinstance(values, np.ndarray):  # top_k would put -0.0 after 0.0
        return lax.top_k(jnp.where(jnp.isnan(values), -np.inf, jnp.where(values == 0, 0, values)), k)[1]
    scores, top = np.fmax(values, np.finfo(values.dtype).min), np.empty((*values.shape[:-1], k), int)
    for rank in range(k):  # far quicker than sorting a large output
        top[..., rank] = scores.argmax(axis=-1)
        np.put_along_axis(scores, top[..., rank, None], -np.inf, axis=-1)
    return top


def snr(sums: Sums) -> float | None:
    """The signal-to-noise ratio (SQNR) in dB, within +-SNR_LIMIT."""
    if not sums.values or math.isnan(sums.noise):
        return None
    if not (sums.noise and sums.signal):
        return -SNR_LIMIT if sums.noise else SNR_LIMIT
    return max(-SNR_LIMIT, min(SNR_LIMIT, 10 * math.log10(sums.signal / sums.noise)))


@np.errstate(all="ignore")
def cosine(sums: Sums) -> Any:
    """Computed from the differences, which keeps the digits near 1. NaN where either side is all zero."""
    first, second = np.sqrt(sums.signal), np.sqrt(sums.other)
    distance = (sums.noise - (first - second) ** 2) / (2 * first * second)
    return np.where(first * second > 0, np.clip(1 - distance, -1, 1), np.nan)


def record_cosines(sums: Sums) -> np.ndarray:
    """Defined for every record: 0 if only one side is all zero, and -1 if the other tensor has NaN."""
    return np.where(sums.broken > 0, -1, np.where(sums.noise == 0, 1, np.nan_to_num(cosine(sums))))


def agreement(errors: Errors, k: int) -> np.ndarray:
    """For each record, the share of the `k` largest positions that both sides have."""
    return (errors.top[:, 0, :k, None] == errors.top[:, 1, None, :k]).sum(axis=(1, 2)) / k


def mean_errors(errors: Errors) -> dict[str, np.ndarray]:
    """The MAE, MSE and MPEIR of each record that has a value to compare."""
    sums, some = errors.sums, errors.sums.values > 0
    interval = errors.interval[some].astype(np.float64)
    return {
        "mae": errors.absolute[some] / sums.values[some],
        "mse": sums.noise[some] / sums.values[some],
        "mpeir": errors.peak[some] / np.where(interval > 0, interval, 1),
    }


def overall(sums: Sums) -> dict[str, Any]:
    """The figures that a report has for outputs and layers alike."""
    similarity = float(cosine(sums)) if sums.signal and sums.other else None
    return {"snr": snr(sums), "cosine": similarity, "non_finite": round(sums.broken)}


class OutputMetrics:
    """One output's metrics, over the records that were added so far."""

    def __init__(self, name: str) -> None:
        self.name, self.sums = name, Sums(*np.zeros(len(Sums._fields)))
        self.records = self.classes = 0
        self.misshapen = 0  # records in which the two sides differ in shape
        self.can_score = True  # whether it could have given every label
        self._totals, self._counts = defaultdict[str, float](float), Counter[str]()

    def add(self, errors: Errors, labels: np.ndarray | None = None, *, misshapen: bool = False) -> None:
        """`errors` are stacked over some records. `misshapen` ones count as wholly wrong."""
        sums, count = errors.sums, len(errors.top)
        self.sums = Sums(*np.add(self.sums, np.sum(sums, axis=1, dtype=np.float64)))
        self.records += count
        self.misshapen += count * misshapen
        self.classes = int(np.max(errors.classes))
        figures = mean_errors(errors)
        figures["record_cosine"] = np.where(misshapen, -1, record_cosines(sums))
        if errors.unequal is not None:
            figures["unequal"] = sums.values if misshapen else errors.unequal
        if errors.top.shape[-1] > 1 or self.classes == 1:
            figures["top1_agreement"] = agreement(errors, 1)
        if errors.top.shape[-1] == TOP:
            figures["top5_agreement"] = agreement(errors, TOP)
        if labels is not None:
            self.can_score &= self.classes == 1 or self.classes > max(1, labels.max())
            if self.can_score:
                figures["first_accuracy"], figures["second_accuracy"] = labels == errors.top[:, :, 0].T
        self.add_figures(figures)

    def add_figures(self, figures: Mapping[str, np.ndarray]) -> None:
        """Each has a value for every record."""
        for name, values in figures.items():
            self._totals[name] += float(values.sum(dtype=np.float64))
            self._counts[name] += len(values)

    def mean(self, name: str) -> float | None:
        """A figure's mean over the records: "record_cosine", or one of `Output`'s that is such a mean."""
        if not self._counts[name] or (name.endswith("accuracy") and not self.can_score):
            return None
        return self._totals[name] / self._counts[name]

    def summary(self) -> Output:
        names = "mae", "mse", "mpeir", "top1_agreement", "top5_agreement", "first_accuracy", "second_accuracy"
        means: dict[str, Any] = {name: self.mean(name) for name in names}
        return Output(self.name, **means, **overall(self.sums), records=self.records)


def relative_error(outputs: Sequence[OutputMetrics]) -> float:
    """The RMS error over the reference's RMS, with each output counting alike. Infinite for a NaN.

    For an output of whole numbers, the share of wrong values takes the place of the squared ratio.
    """

    def squared(output: OutputMetrics) -> float:
        if (unequal := output.mean("unequal")) is not None:
            return unequal * output.records / (output.sums.values or 1)
        return math.inf if output.sums.broken else output.sums.noise / (output.sums.signal or 1)

    return math.sqrt(np.mean(list(map(squared, outputs))))
