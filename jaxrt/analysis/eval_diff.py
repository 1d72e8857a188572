"""The metrics of ONE's circle-eval-diff: on stored values, with nothing dequantized and nothing left out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Metric:
    """`of` takes one record's output of each model, flat and as float64."""

    flag: str
    heading: str
    label: str
    of: Callable[[np.ndarray, np.ndarray], float]
    unit: str = ""
    least_size: int = 0


def _peak_to_interval(a: np.ndarray, b: np.ndarray) -> float:
    return np.abs(a - b).max() / (np.ptp(a) or 1.0)


def _top_match(k: int, a: np.ndarray, b: np.ndarray) -> float:
    first, second = (set(np.argsort(-values, kind="stable")[:k].tolist()) for values in (a, b))
    return len(first & second) / k


def _top(k: int) -> Metric:
    heading = f"Ratio of Matched Indices between Top-{k} results of the models"
    return Metric(f"print_top{k}_match", heading, f"Mean Top-{k} match ratio", partial(_top_match, k), "", k)


METRICS = (
    Metric("print_mae", "Mean Absolute Error (MAE)", "MAE", lambda a, b: np.abs(a - b).mean()),
    Metric(
        "print_mape",
        "Mean Absolute Percentage Error (MAPE)",
        "MAPE",
        lambda a, b: 100 * np.abs((a - b) / a).mean(),
        "%",
    ),
    Metric("print_mpeir", "Mean Peak Error to Interval Ratio (MPEIR)", "MPEIR", _peak_to_interval),
    _top(1),
    _top(5),
    Metric("print_mse", "Mean Squared Error (MSE)", "MSE", lambda a, b: np.square(a - b).mean()),
)


def measure(metric: Metric, first: np.ndarray, second: np.ndarray) -> float:
    if first.size < max(1, metric.least_size):
        return np.nan
    with np.errstate(all="ignore"):
        return float(metric.of(*(values.astype(np.float64).ravel() for values in (first, second))))
