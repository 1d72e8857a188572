"""How far a model may stray from the float one."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from ...errors import JaxrtError


class Score(NamedTuple):
    cosine: float  # the mean over the records, of the worst output
    mae: float  # the mean over the records and the outputs


@dataclass(frozen=True)
class Budget:
    """One of the two is given."""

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
