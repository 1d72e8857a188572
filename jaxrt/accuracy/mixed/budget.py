"""The error budget of a mixed-precision search: which outputs count, and how far they may stray."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from ...analysis.metrics import OutputMetrics, ordinary
from ...data.records import Records
from ...errors import DataError, JaxrtError, UnsupportedError, quoted
from ...runtime.model import Model
from ...runtime.runner import RunOptions
from ..judge import Judge

Outputs = str | int | Sequence[str | int] | None


class Score(NamedTuple):
    cosine: float  # the mean over the records, of the worst output
    mae: float  # the mean over the records and the outputs

    @classmethod
    def of(cls, outputs: Sequence[OutputMetrics]) -> "Score":
        """A value that is not finite, or an output of another shape, makes the error infinite."""
        errors = [math.inf if o.sums.broken or o.misshapen else o.mean("mae") or 0 for o in outputs]
        return cls(min(output.mean("record_cosine") or 0.0 for output in outputs), float(np.mean(errors)))


FAILED = Score(-1.0, math.inf)


@dataclass(frozen=True)
class Budget:
    """Either the least cosine, or ONE's ratio: 0 allows the error of all-int16, and 1 that of all-uint8."""

    cosine: float | None = None
    qerror_ratio: float | None = None

    def __post_init__(self) -> None:
        if (self.cosine is None) == (self.qerror_ratio is None):
            raise JaxrtError("give one budget: either a cosine, such as 0.99, or a qerror ratio, such as 0.5")
        for name, value in (("cosine", self.cosine), ("qerror ratio", self.qerror_ratio)):
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise JaxrtError(f"the {name} is {value!r}, expected a number from 0 to 1")

    def error(self, score: Score) -> float:
        """Lower is better. The cosine is only negated, so that no rounding lets a near miss pass."""
        error = score.mae if self.cosine is None else -score.cosine
        return math.inf if math.isnan(error) else error

    def between(self, int16: float, uint8: float) -> float:
        """The error that the ratio allows, given those with every layer promoted and with none."""
        assert self.qerror_ratio is not None
        if self.qerror_ratio in (0, 1):
            return uint8 if self.qerror_ratio else int16
        return int16 + self.qerror_ratio * (uint8 - int16)


def judged_outputs(model: Model, wanted: Outputs) -> list[int]:
    """The positions of the outputs that count: those given by name or position, or every float one."""
    tensors = model.outputs
    floats = [position for position, tensor in enumerate(tensors) if tensor.type.is_float]
    known = ", ".join(f"{position}: {tensor.describe()}" for position, tensor in enumerate(tensors))
    if not floats:
        raise UnsupportedError(
            f"the model has no float output to measure the error of; it has {known}. "
            "Export it with the scores as an output."
        )
    positions = []
    for key in wanted if isinstance(wanted, list | tuple) else [] if wanted is None else [wanted]:
        matches = [p for p in floats if tensors[p].name == key] or [p for p in floats if str(p) == str(key)]
        if not matches:
            raise JaxrtError(f"the model has no float output {quoted(str(key))}; it has {known}")
        positions += matches
    return sorted(set(positions)) or floats


def judge_for(model: Model, records: Records, positions: Sequence[int], settings: RunOptions) -> Judge:
    judge = Judge(model, records, settings, positions)
    for position, values in zip(positions, zip(*judge.expected, strict=True), strict=True):
        if not any(ordinary(record).any() for record in values):
            raise DataError(
                f"output {model.outputs[position].describe()} has no finite value on {records.name}, so "
                "its error cannot be measured. Check the data, or choose other outputs."
            )
    return judge
