"""Parse a plot's `method` argument, and find the clipping points that the method chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..errors import JaxrtError
from ..ranges.estimators import Estimator
from ..ranges.ranges import Ranges
from ..ranges.thresholds import LEVELS


@dataclass(frozen=True)
class Method:
    estimator: Estimator
    dtype: str

    def clipping_points(self, ranges: Ranges) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the chosen range as a quantizer widens it: to take in zero, or to be symmetric."""
        lows, highs = self.estimator.choose(ranges, self.dtype)
        return LEVELS[self.dtype].span(lows.astype(float), highs.astype(float))

    def __str__(self) -> str:
        settings, text = self.estimator, self.estimator.method
        if text.endswith("percentile"):
            text += f" {settings.min_percentile:g} to {settings.max_percentile:g}"
        elif settings != Estimator(text):
            text += f" {settings.moving_avg_batch}, {settings.moving_avg_const:g}"
        return text if self.dtype == "uint8" else f"{text}, {self.dtype}"


def method_of(given: str | Mapping[str, Any]) -> Method:
    if not isinstance(given, str | Mapping):
        raise JaxrtError(f"a method is a name or a dict of `embed`'s arguments, not {type(given).__name__}")
    settings = {"method": given} if isinstance(given, str) else dict(given)
    known = [*(field.name for field in fields(Estimator)), "dtype"]
    if unknown := [key for key in settings if key not in known]:
        raise JaxrtError(f"a method has no setting {unknown[0]!r}; there are {', '.join(known)}")
    dtype = settings.pop("dtype", "uint8")
    estimator = Estimator(**settings)
    estimator.refuse_unused()
    return Method(estimator, dtype)
