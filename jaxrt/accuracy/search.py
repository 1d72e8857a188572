"""Try the accuracy methods in turn, and keep each only if the integer model gains on records held aside."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..analysis.structure import before_softmax
from ..errors import JaxrtWarning
from ..graph import Graph
from ..graph.batch import Batch
from ..graph.edit.draft import Value
from ..graph.kinds import MASK_LEVEL
from ..quantization.counterparts import count_shared_layers
from ..quantization.scales import INT16
from ..quantization.schemes import FILTER_LIMITS
from ..quantization.visible import visible_bounds
from ..ranges.tails import channel_bounds
from ..runtime.model import Model
from ..runtime.runner import RunOptions
from .judge import Judge
from .layers import channels
from .recipe import Recipe, within_sight
from .rewrites import Plan, Scaling
from .scaling.noise import WIDE_STEPS, Bounds, NoiseModel, Steps
from .scaling.regions import Region
from .scaling.widening import Planner, Units, at_risk, squeezed_top
from .sensitivity import Importance, noise_gains
from .survey import Survey, survey
from .tuning.tune import Tuning, fitted_graph
from .verdict import Verdict

_GRADIENT_WORK, _GRADIENT_RECORDS = 5e10, (8, 64)  # multiply-adds in all; the fewest and the most records


@dataclass
class Contest:
    """Holds the best integer graph so far, with the warnings that making it gave."""

    original: Graph
    entry: int
    judge: Judge
    progress: bool
    graph: Graph = field(init=False)
    verdict: Verdict | None = None
    messages: list[warnings.WarningMessage] = field(default_factory=list)

    def enter(self, name: str, make: Callable[[], Graph | None]) -> bool:
        """Whether the graph that `make` gives is now the best."""
        with warnings.catch_warnings(record=True, action="always", category=JaxrtWarning) as messages:
            graph = make()
        if graph is None:
            return False
        outputs = self.judge.measure(Model(graph, subgraph=self.entry))
        verdict = Verdict.of(self.original, self.entry, outputs)
        wins = self.verdict is None or verdict.error < self.verdict.error
        if self.progress and not (self.verdict is None and verdict.is_good):
            print(f"{name}: error {verdict.error:.2%}{'' if wins else ', so left out'}", file=sys.stderr)
        if wins:
            self.graph, self.verdict, self.messages = graph, verdict, messages
        return wins


def first_plan(recipe: Recipe) -> Plan:
    """What the ranges alone call for."""
    return Plan.of(at_risk(*recipe.units()))


def search(
    recipe: Recipe, contest: Contest, records: Sequence[Batch], seed: int, tuning: Tuning | None
) -> None:
    """`records` are those to fit on, by shape. With `tuning`, the rounding is learned as well."""
    units, wide = recipe.units()
    plan = Plan.of(at_risk(units, wide))
    contest.enter("plain", lambda: recipe.integer_graph(plan))
    assert contest.verdict is not None
    tops = [squeezed_top(output) for output in units.draft.outputs]
    if not records or (contest.verdict.is_good and not any(tops) and tuning is None):
        return

    settings, random = contest.judge.settings, np.random.default_rng(seed)
    model = Model(recipe.graph, subgraph=recipe.entry)
    measured = survey(model, units.draft, records[0], settings, random)
    if recipe.settings.default.weights.dtype.itemsize == 1:
        outputs = [Importance(contest.judge.power(position), top) for position, top in enumerate(tops)]
        gains = _gains(model, units, measured, outputs, records[0], settings, random)
        better = _planned(recipe, units, plan, measured, gains)
        if contest.enter("with channels scaled and operators widened", lambda: recipe.integer_graph(better)):
            plan = better
    del model

    moments = {op.origin: found for op, found in measured.moments.items() if op.origin is not None}
    unrounded: dict[str, np.ndarray] = {}
    name = "with error feedback and corrected biases"
    if not (moments and contest.enter(name, lambda: recipe.integer_graph(plan, moments, unrounded))):
        unrounded.clear()
    moments.clear()  # they may take a gigabyte
    del measured
    if tuning:
        source, start = recipe.float_graph(plan), contest.graph
        contest.enter(
            "with learned rounding",
            lambda: fitted_graph(source, start, recipe.entry, records, tuning, unrounded),
        )


def _gains(
    model: Model,
    units: Units,
    measured: Survey,
    outputs: list[Importance],
    records: Batch,
    settings: RunOptions,
    random: np.random.Generator,
) -> dict[Value, np.ndarray]:
    sample = records.split(int(np.clip(_GRADIENT_WORK / units.total_work, *_GRADIENT_RECORDS)))[0]
    widths = {v: x.shape[-1] for v, x in measured.extremes.items() if channels(v) in (-1, x.shape[-1])}
    gains = noise_gains(model, widths, outputs, sample, settings.device, random)
    for value in (value for value, found in gains.items() if not found.any()):
        # No gradient reaches it, so each channel's error counts relative to a third of its own peak.
        peaks = abs(measured.extremes[value]).max(axis=(0, 1)).astype(np.float64)
        if peaks.any():
            gains[value] = 9 / len(peaks) / np.maximum(peaks, peaks.max() / 255) ** 2
    return gains


def _channel_ranges(measured: Survey, gains: Mapping[Value, np.ndarray], units: Units, target: str) -> Bounds:
    """Without what no reader sees, and without attention masks, which the quantizer narrows."""
    visible, masked, bounds = visible_bounds(units.draft), before_softmax(units.draft.subgraph), {}
    for value, weights in gains.items():
        minima, maxima = measured.extremes[value].astype(np.float64)
        if value.tensor.index in masked:
            minima = np.where(minima > MASK_LEVEL, minima, -maxima.max(initial=0))
        minima, maxima = within_sight(minima, maxima, visible[value])
        low, high = channel_bounds(minima, maxima, max(1, value.tensor.size // len(weights)), weights)
        low, high = within_sight(low, high, visible[value])
        bounds[value] = np.minimum(low, 0), np.maximum(high, 0)
    for op in units.work if target == "tflite" else ():  # there an average keeps its input's grid
        if op.kind == "AVERAGE_POOL_2D" and all(value in bounds for value in op.operands):
            bounds[op.outputs[0]] = bounds[op.sources[0]]
    return bounds


def _planned(
    recipe: Recipe, units: Units, start: Plan, measured: Survey, gains: Mapping[Value, np.ndarray]
) -> Plan:
    default = recipe.settings.default
    narrow, broad = (int(np.ptp(FILTER_LIMITS[each.weights])) for each in (default, recipe.wide))
    steps = Steps(WIDE_STEPS if default.type is INT16 else 255, narrow, broad, default.per_channel)
    bounds = _channel_ranges(measured, gains, units, default.target)
    # Scaling changes the filters of one subgraph alone.
    may_scale = not (recipe.keeps_ranges or count_shared_layers(recipe.graph))
    noise = NoiseModel(bounds, measured.moments, dict(gains), steps, may_scale=may_scale)
    wide, found = Planner(units, noise).plan(start.wide_in(units.draft))

    def scaling(region: Region, factors: np.ndarray) -> Scaling:
        ranges = {}
        for value in region.offsets:
            low, high = (ends / region.part(factors, value) for ends in bounds[value])
            step = (high.max() - low.min()) / 500  # a grid shifts to hold zero
            ranges[value.name] = low.min() - step * bool(low.min()), high.max() + step * bool(high.max())
        return Scaling({value.name: at for value, at in region.offsets.items()}, factors, ranges)

    return Plan.of(wide, tuple(scaling(*pair) for pair in found))
