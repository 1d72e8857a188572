"""Run an integer model before it is handed over, and refuse one that has collapsed."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from ..accuracy.judge import Judge
from ..accuracy.tuning.sample import pick_records
from ..accuracy.verdict import Verdict
from ..errors import JaxrtError, JaxrtWarning, ModelError, quoted
from ..graph import TensorType
from ..graph.batch import Batch
from ..quantization.settings import Settings, WeightsOnly
from ..runtime.model import Model, executable_of
from ..runtime.runner import RunOptions
from .compare import compare
from .quantize_plainly import Calibration

MOST_JUDGED = 64
_MOST_BYTES = 1 << 28  # of the records that are kept in memory for one purpose
_BLAMED, _BLAME_RECORDS, _FAULTY_DECIBELS = 3, 8, 15


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    records: Sequence[Batch]
    settings: RunOptions
    is_held_aside: bool


def affordable(model: Model, records: int) -> int:
    size = sum(4 * abs(tensor.size) for tensor in (*model.inputs, *model.outputs))
    return max(2, min(records, _MOST_BYTES // max(size, 1)))


def try_on_calibration_records(model: Model, quantized: Model, calibration: Calibration) -> Trial | None:
    """For a model that must have every record in its ranges. None if each of the first ones holds NaN."""
    records, settings = calibration.data, RunOptions(**calibration.running)
    count = min(affordable(model, MOST_JUDGED), records.count or MOST_JUDGED)
    (batches,) = pick_records(records, range(records.start, records.start + count))
    if not batches:
        return None
    outputs = Judge(model, batches, settings).measure(quantized)
    return Trial(Verdict.of(model.graph, executable_of(model).entry, outputs), batches, settings, False)


def check_trial(
    model: Model,
    quantized: Model,
    trial: Trial | None,
    types: Settings | WeightsOnly,
    effort: str,
    force: bool,
) -> list[str]:
    """A line for each output."""
    if trial is None:
        return []
    count = sum(batch.count for batch in trial.records)
    plural = "s" * (count != 1)
    where = (
        f"{count} record{plural} held aside" if trial.is_held_aside else f"{count} calibration record{plural}"
    )
    collapsed = [score for score in trial.verdict.scores if score.has_collapsed]
    if collapsed and not force:
        raise ModelError(
            f"the integer model has collapsed, and is not kept. On {where}, {collapsed[0]}. "
            f"{_blame(model, quantized, trial)}Try the same command with {_remedy(types, effort)}; "
            "--force (force=True) keeps the model as it is."
        )
    return [f"{score}, on {where}" for score in trial.verdict.scores]


def _blame(model: Model, quantized: Model, trial: Trial) -> str:
    batch, settings = trial.records[0], trial.settings
    records = [tuple(x[row, ...] for x in batch.inputs) for row in range(min(batch.count, _BLAME_RECORDS))]
    try:
        with warnings.catch_warnings(action="ignore", category=JaxrtWarning):
            report = compare(
                model, quantized, records, device=settings.device, carry_state=settings.carry_state
            )
    except JaxrtError:
        return ""
    rated = [(layer.snr_alone, layer) for layer in report.layers if layer.snr_alone is not None]
    faulty = sorted((pair for pair in rated if pair[0] < _FAULTY_DECIBELS), key=lambda pair: pair[1].depth)
    listed = [
        f"{quoted(layer.name)} ({layer.operator}, {own:.0f} dB)" for own, layer in (faulty or rated)[:_BLAMED]
    ]
    return f"The first layers at fault are {', '.join(listed)}. " if listed else ""


def _remedy(types: Settings | WeightsOnly, effort: str) -> str:
    if isinstance(types, WeightsOnly):
        return "--weights-only int16" if types.type is TensorType.INT8 else "--weights-only int8"
    if effort == "none":
        return "--effort fast"
    if types.default.weights in (TensorType.INT4, TensorType.UINT4):
        return "--scheme w8a8"
    if types.default.type is not TensorType.INT16:
        return "--scheme w8a16"
    return "a --config that leaves those layers float32"
