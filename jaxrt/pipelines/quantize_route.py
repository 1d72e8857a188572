"""Choose how `quantize` makes the integer graph, and refuse the arguments that this way would not use."""

from dataclasses import dataclass
from typing import Literal

from ..accuracy.tuning.tune import DEFAULT_STEPS
from ..errors import JaxrtError
from ..graph import Graph
from ..quantization.embeddings import all_heads
from ..quantization.preparation import quantized_activation, require_float
from ..quantization.settings import Settings, WeightsOnly
from ..ranges.estimators import Estimator
from .quantize_plainly import Calibration

Route = Literal["blocks", "search", "tuned", "plain"]
_ROTATION_STEPS = 100


@dataclass(frozen=True)
class Effort:
    """`tune` is true at the `level` "best" too."""

    level: str
    tune: bool
    tune_steps: int | None
    seed: int
    equalize: bool
    fake: bool

    def refuse_unused(self, graph: Graph, calibration: Calibration) -> None:
        if not self.tune and self.tune_steps is not None:
            raise JaxrtError("a number of steps applies only to tuning; add --tune (tune=True)")
        if self.seed != 0 and not (self.tune or (calibration.has_records and self.level != "none")):
            raise JaxrtError("a seed applies only to tuning, and to choosing among calibration records")
        if self.tune:
            require_float(graph, "tuning", "Start from the float model, or quantize the rest without tuning.")

    def route(self, graph: Graph, types: Settings | WeightsOnly, calibration: Calibration) -> Route:
        is_language_model = self.level != "none" and not quantized_activation(graph) and all_heads(graph)
        if isinstance(types, WeightsOnly):
            self._check_weights_only(types, calibration)
            is_tunable = self.tune and not types.group_size  # gradients reach only scales by channel
            if types.type.is_integer and (is_language_model or (calibration.has_records and not is_tunable)):
                return "blocks"
        elif self.equalize:
            calibration.require_records("equalization changes the ranges, so it needs")
        if self.tune:
            calibration.require_records("tuning runs the model on")
        if isinstance(types, Settings) and self.level != "none":
            return "blocks" if is_language_model and calibration.has_records else "search"
        return "tuned" if self.tune else "plain"

    def steps(self, route: Route) -> int:
        """By blocks, those that learn the rotations; otherwise, those that learn the rounding."""
        if self.tune_steps is None and self.tune:
            return _ROTATION_STEPS if route == "blocks" else DEFAULT_STEPS
        return self.tune_steps or 0

    def _check_weights_only(self, types: WeightsOnly, calibration: Calibration) -> None:
        if types.type.is_float and (self.tune or self.fake or calibration.has_data):
            raise JaxrtError("float16 weights take no data, and there is nothing to tune or to fake")
        if calibration.has_data != calibration.has_records or calibration.estimator != Estimator():
            raise JaxrtError("quantizing weights only chooses no ranges; give it records, or no data")
        if calibration.has_data and self.level == "none" and not self.tune:
            raise JaxrtError("at effort none, quantizing weights only takes no data, but to tune it")
