"""Run an integer model before it is handed over, and refuse one that has collapsed."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax

from ..accuracy.judge import Judge
from ..accuracy.tuning.sample import pick_records
from ..accuracy.verdict import Score, Verdict
from ..analysis.metrics import OutputMetrics, as_real, errors_of
from ..backends.devices import find_devices
from ..errors import JaxrtError, JaxrtWarning, ModelError, quoted
from ..graph import TensorType
from ..graph.batch import Batch
from ..graph.ends import key_of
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
    """A line for each output; of the tied ones, only for the worst."""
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
    return _lines(trial.verdict, executable_of(model).entry, types, where)


def check_decode(
    model: Model,
    quantized: Model,
    calibration: Calibration,
    types: Settings | WeightsOnly,
    effort: str,
    force: bool,
) -> list[str]:
    """The same for decode, to which the integer prefill hands its cache as it is."""
    if (feed := calibration.feed) is None:
        return []
    decode, graph = feed.convention.decode, quantized.graph
    with jax.default_device(find_devices(calibration.running["device"])[0]):
        found = feed.outputs_of(graph)
    outputs = [OutputMetrics(tensor.name) for tensor in model.graph.subgraphs[decode].output_tensors]
    for step in zip(feed.expected, found, strict=True):
        for metrics, tensor, a, b in zip(outputs, graph.subgraphs[decode].output_tensors, *step, strict=True):
            metrics.add(errors_of(a.reshape(1, -1), as_real(b, tensor).reshape(1, -1)))
    verdict = Verdict.of(model.graph, decode, outputs)
    where = f"{len(found)} steps of {quoted(key_of(graph, decode))} with the integer cache"
    # So few steps tell nothing by their agreement.
    scores = (replace(s, agreement=None) if isinstance(s, Score) else s for s in verdict.scores)
    verdict = replace(verdict, scores=tuple(scores))
    for score in (score for score in verdict.scores if score.has_collapsed and not force):
        raise ModelError(
            f"the integer model has collapsed, and is not kept. On {where}, {score}. Try the same command "
            f"with {_remedy(types, effort)}; --force (force=True) keeps the model as it is."
        )
    return _lines(verdict, decode, types, where)


def _lines(verdict: Verdict, subgraph: int, types: Settings | WeightsOnly, where: str) -> list[str]:
    ends = {end for tie in types.ties for end in tie} if isinstance(types, Settings) else set()
    tied = {
        p: s for p, s in enumerate(verdict.scores) if (subgraph, "output", p) in ends and isinstance(s, Score)
    }
    lines = [
        f"{score}, on {where}" for p, score in enumerate(verdict.scores) if p not in tied or len(tied) < 2
    ]
    if len(tied) > 1:
        worst = min(tied.values(), key=lambda score: 1 if score.cosine is None else score.cosine)
        lines.append(f"{worst}, the lowest of {len(tied)} tied outputs, on {where}")
    return lines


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
