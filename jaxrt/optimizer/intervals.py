"""Work out a new tensor's range from the recorded ranges of its inputs."""

from collections.abc import Sequence

import numpy as np

from ..graph.edit.draft import Range, Value
from ..graph.kinds import REARRANGING
from .matching import data, is_constant

_LARGEST = float(np.finfo(np.float32).max)


def range_of(kind: str, inputs: Sequence[Value]) -> Range | None:
    """Bounds on the result of an operator that rules add. None if an input has no recorded range."""
    if any(value.range is None for value in inputs if not is_constant(value)):
        return None
    a, *others = (value.range or extremes(data(value)) for value in inputs)
    if kind in REARRANGING or kind == "MEAN":
        return a
    if kind == "RSQRT":
        return extremes([max(bound, 1 / _LARGEST) ** -0.5 for bound in a])
    if kind == "MUL" and inputs[0] is inputs[1]:
        return max(a[0], -a[1], 0) ** 2, product(a, a)[1]
    return {"ADD": total, "SUB": difference, "MUL": product}[kind](a, others[0])


def extremes(values: np.ndarray | Sequence[float]) -> Range:
    low, high = np.clip([np.min(values), np.max(values)], -_LARGEST, _LARGEST).tolist()
    return low, high


def total(a: Range, b: Range) -> Range:
    return extremes([a[0] + b[0], a[1] + b[1]])


def difference(a: Range, b: Range) -> Range:
    return total(a, (-b[1], -b[0]))


def product(a: Range, b: Range) -> Range:
    return extremes([x * y for x in a for y in b])


def tightest(*ranges: Range | None) -> Range | None:
    """What several bounds on one tensor have in common."""
    known = [bounds for bounds in ranges if bounds]
    return extremes([max(low for low, _ in known), min(high for _, high in known)]) if known else None
