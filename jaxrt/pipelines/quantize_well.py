"""Quantize at effort "fast" or "best": optimize, choose ranges, and search among the accuracy methods."""

import warnings
from dataclasses import replace

import numpy as np

from ..accuracy.judge import Judge
from ..accuracy.recipe import Recipe
from ..accuracy.rewrites import layers_after, optimized
from ..accuracy.search import Contest, first_plan, search
from ..accuracy.tuning.context import records_in_step
from ..accuracy.tuning.sample import pick_records
from ..accuracy.tuning.tune import Tuning
from ..errors import warn
from ..graph import Graph
from ..graph.edit.opening import close_drafts, open_drafts
from ..quantization.hazards import warn_of_outliers
from ..quantization.preparation import clear_tables
from ..quantization.settings import Settings
from ..ranges.embedding import embed_graph
from ..ranges.ranges import Ranges
from ..ranges.tails import TailEstimator
from ..runtime.model import Model, executable_of
from ..runtime.runner import RunOptions
from .quantize_check import MOST_JUDGED, Trial, affordable
from .quantize_plainly import Calibration

_HELD_ASIDE = 5  # one record in so many
_STRAY, _FEWEST_USUAL = 4, 10  # a factor; records
_MOST_FITTED, _MOST_TUNED = 256, 1024
_TUNING_WORK, _WORK_PER_VALUE = 2e12, 150  # multiply-adds over all steps; what rounding one value costs


def quantize_well(
    model: Model,
    source: Graph,
    settings: Settings,
    calibration: Calibration,
    keeps_ranges: bool,
    tuning: Tuning,
    scales_steps: bool,
) -> tuple[Graph, Trial | None]:
    """`source` is the model's graph, or one of the same function. Only records give a trial."""
    entry, target = executable_of(model).entry, settings.default.target

    def with_ranges(graph: Graph, ranges: Ranges) -> Graph:
        estimator = calibration.estimator if keeps_ranges else TailEstimator(graph=graph)
        graph = embed_graph(graph, ranges, estimator, dtype=str(settings.default.type))
        warn_of_outliers(graph, ranges)
        return graph

    def recipe_for(graph: Graph) -> Recipe:
        layers = layers_after(source, graph, settings.layers)
        is_rewritten = _outline(graph) != _outline(source)
        return Recipe(graph, entry, replace(settings, layers=layers), keeps_ranges, is_rewritten)

    if not calibration.has_records:
        recorded = source if calibration.data is None else with_ranges(source, calibration.data)
        recipe = recipe_for(optimized(recorded, target))
        return recipe.integer_graph(first_plan(recipe)), None

    graph = optimized(without_ranges(source), target)
    ranges = calibration.measure(graph, entry)
    running = RunOptions(**calibration.running, total_records=len(ranges.records))
    order = np.random.default_rng(tuning.seed).permutation(ranges.records)
    order = ranges.records[::-1] if running.carry_state else order
    strays = _stray_records(ranges, graph, entry)
    order = order[~np.isin(order, strays)]
    aside = min(len(order) // _HELD_ASIDE, affordable(model, MOST_JUDGED))
    fitted = order[aside:][: affordable(model, _MOST_TUNED if tuning.steps else _MOST_FITTED)]
    judged = np.sort(order[:aside] if aside else order)
    fit_on, judge_on = pick_records(
        calibration.data, sorted(fitted) if running.carry_state else fitted.tolist(), judged.tolist()
    )
    # A method of the user's leaves no margin for records that it has not seen, so it sees all.
    unused = order[:0] if keeps_ranges else np.union1d(order[:aside], strays)
    recipe = recipe_for(with_ranges(graph, without_records(ranges, unused)))
    if not judge_on:
        return recipe.integer_graph(first_plan(recipe)), None

    if scales_steps:
        tuning = replace(tuning, steps=min(tuning.steps, _affordable_steps(recipe)))
    contest = Contest(graph, entry, Judge(model, judge_on, running), calibration.progress)
    search(recipe, contest, fit_on, tuning.seed, tuning if tuning.steps else None)
    for message in contest.messages:
        warnings.warn(message.message, stacklevel=2)
    assert contest.verdict is not None
    return contest.graph, Trial(
        contest.verdict, judge_on, running, is_held_aside=aside > 0 and not keeps_ranges
    )


def _outline(graph: Graph) -> object:
    return [
        [(op.kind, [s.tensors[i].name for i in op.outputs]) for op in s.operators] for s in graph.subgraphs
    ]


def without_ranges(graph: Graph) -> Graph:
    drafts = open_drafts(graph)
    clear_tables(drafts)
    return close_drafts(graph, drafts)


def _stray_records(ranges: Ranges, graph: Graph, entry: int) -> np.ndarray:
    """The rare ones whose inputs dwarf all others'. Their errors would outweigh the rest of a mean."""
    inputs = [
        position
        for position, c in enumerate(ranges.columns)
        if (c.subgraph, c.kind) == (entry, "input")
        and graph.subgraphs[entry].input_tensors[c.index].type.is_float
    ]
    if len(ranges.records) <= _FEWEST_USUAL:
        return ranges.records[:0]
    peaks = np.nan_to_num(np.fmax(-ranges.minima[:, inputs], ranges.maxima[:, inputs]), posinf=0)
    usual = np.sort(peaks, axis=0)[-1 - max(1, len(peaks) // 100)]
    strays = ranges.records[((peaks / _STRAY > usual) & (usual > 0)).any(axis=1)]
    if len(strays):
        others = f" and {len(strays) - 1} more" * (len(strays) > 1)
        warn(
            f"record {strays[0]}{others}: an input is over {_STRAY} times as large as in the others, "
            "so the model is neither fitted nor judged there. Check the data."
        )
    return strays


def without_records(ranges: Ranges, numbers: np.ndarray) -> Ranges:
    """A branch that only these records reach keeps them."""
    is_aside = np.isin(ranges.records, numbers)
    hidden = is_aside[:, None] & ~np.isnan(ranges.minima[~is_aside]).all(axis=0)
    minima, maxima = (np.where(hidden, np.float32(np.nan), side) for side in (ranges.minima, ranges.maxima))
    return replace(ranges, minima=minima, maxima=maxima)


def _affordable_steps(recipe: Recipe) -> int:
    units, _ = recipe.units()
    weights = sum(op.sources[1].tensor.size for op, work in units.work.items() if work)
    activations = sum(abs(value.tensor.size) for value in units.draft.activations())
    records = records_in_step(units.total_work)
    step = records * units.total_work + _WORK_PER_VALUE * (weights + records * activations)
    return max(100, int(_TUNING_WORK / step))
