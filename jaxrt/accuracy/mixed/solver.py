"""Choose the int16 layers: search in the simulation, and check each answer on the real integer model."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from tqdm import tqdm

from ...errors import DataError, JaxrtError, JaxrtWarning, warn
from ...graph import Graph
from ...graph.edit.opening import open_drafts
from ...quantization.settings import Settings
from ...runtime.model import Model
from ..judge import Judge
from ..layers import multiply_adds
from .budget import FAILED, Budget, Score
from .layers import Choice, config_for, find_choices
from .planning import Planner
from .ranking import by_need
from .search import Chosen, Search
from .simulation import Simulation

_REPAIRS = 5
_KEPT_FOR_REPAIRS = 0.2
_WORK, _FEWEST_EVALUATIONS = 4e11, 16  # the multiply-adds of all the candidates that are simulated by default
_MARGIN = 0.1  # of the room under the limit: a repair costs a large model more than its whole search
_GLANCE = 32  # records, which are enough to rank the layers


@dataclass(frozen=True)
class MixedPrecision:
    """What `mix_precision` found. The figures are the integer model's, on the records that it was judged on.

    model      the quantized model
    config     the contents of ONE's per-layer JSON file, which `quantize` takes as its `config`
    promoted   how many layers are int16
    layers     how many could be
    cosine     with the float model: the mean over the records, for the worst of the outputs
    mae        the mean absolute error, over the records and the outputs
    """

    model: Model = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    promoted: int
    layers: int
    cosine: float
    mae: float

    def __str__(self) -> str:
        share = self.promoted / max(self.layers, 1)
        return (
            f"{self.promoted} of {self.layers} layers ({share:.1%}) are int16; "
            f"cosine {self.cosine:.6f}, mean absolute error {self.mae:.6g}"
        )


@dataclass(frozen=True)
class Problem:
    """`recorded` is the float model with ranges. `side` "front" or "back" allows only one cut by depth."""

    recorded: Graph
    entry: int
    settings: Settings
    build: Callable[[Mapping[str, Any]], Model]  # quantizes the model by a configuration
    judge: Judge
    budget: Budget
    max_evaluations: int | None = None
    side: str | None = None


class _Trials:
    """The integer models that were tried. Their warnings are held back, since only one model is kept."""

    def __init__(self, problem: Problem, choices: Sequence[Choice]) -> None:
        self._problem, self._choices = problem, choices
        self._tried: dict[Chosen, tuple[MixedPrecision, list[warnings.WarningMessage]]] = {}

    def error(self, chosen: Chosen) -> float:
        problem = self._problem
        if chosen not in self._tried:
            picked = [self._choices[number] for number in sorted(chosen)]
            config = config_for((choice.name for choice in picked), problem.settings.default)
            with warnings.catch_warnings(record=True) as held:
                warnings.simplefilter("always", JaxrtWarning)
                model = problem.build(config)
            try:
                score = Score.of(problem.judge.measure(model))
            except DataError as error:  # the float model ran these records, so rounding is to blame
                warn(f"a candidate fails in integers, and counts as missing the budget: {error}")
                score = FAILED
            promoted, layers = (sum(len(c.layers) for c in some) for some in (picked, self._choices))
            self._tried[chosen] = MixedPrecision(model, config, promoted, layers, *score), held
        result = self._tried[chosen][0]
        return problem.budget.error(Score(result.cosine, result.mae))

    def keep(self, chosen: Chosen) -> MixedPrecision:
        result, held = self._tried[chosen]
        for warning in held:
            warnings.warn(warning.message, stacklevel=4)
        return result


def solve(problem: Problem, progress: bool) -> MixedPrecision:
    planner = Planner(problem.recorded, problem.settings, problem.entry)
    choices = find_choices(problem.recorded, planner)
    judge, budget = problem.judge, problem.budget

    def layers_of(chosen: Chosen) -> list[str]:
        return [layer for number in chosen for layer in choices[number].layers]

    simulation = Simulation(planner, layers_of(frozenset(range(len(choices)))), judge.settings.device)
    allowance = problem.max_evaluations or _affordable(problem, len(choices))
    is_scant = allowance < 2 * len(choices) and not problem.side
    with tqdm(total=allowance, unit=" candidates", leave=False, disable=None if progress else True) as bar:

        def measure(chosen: Chosen, limit: int | None = None) -> float:
            bar.update()
            extras = simulation.extras(layers_of(chosen))
            try:
                return budget.error(Score.of(judge.measure(simulation.model, simulation.hook, extras, limit)))
            except DataError:
                return budget.error(FAILED)

        glance = partial(measure, limit=_GLANCE) if len(judge.expected) >= 2 * _GLANCE else None
        search = Search([len(choice.layers) for choice in choices], measure, allowance, glance)
        trials = _Trials(problem, choices)
        groups = _by_depth(choices, problem.side) if problem.side else None
        chosen = _verified(
            search, trials, problem, groups, by_need(planner, choices, judge) if is_scant else None
        )
    if search.is_cut_short:
        warn(
            f"the search stopped after {search.evaluations} evaluations. The model meets the budget, but "
            "fewer int16 layers might too. Allow more with --max-evaluations (max_evaluations)."
        )
    return trials.keep(chosen)


def _affordable(problem: Problem, choices: int) -> int:
    operators = open_drafts(problem.recorded)[problem.entry].operators()
    work = len(problem.judge.expected) * sum(map(multiply_adds, operators))
    return min(100 + 6 * choices, max(_FEWEST_EVALUATIONS, int(_WORK / max(work, 1))))


def _by_depth(choices: Sequence[Choice], side: str) -> list[list[int]]:
    ordered = sorted(range(len(choices)), key=lambda number: choices[number].depth, reverse=side == "back")
    return [list(group) for _, group in groupby(ordered, lambda number: choices[number].depth)]


def _verified(
    search: Search,
    trials: _Trials,
    problem: Problem,
    groups: list[list[int]] | None,
    ranking: list[int] | None,
) -> Chosen:
    """A set whose integer model is within the budget, `limit`. The simulation is held to `aim`."""
    nothing: Chosen = frozenset()
    everything, budget = search.everything, problem.budget
    floor = search.error(everything)
    if budget.cosine is None:
        limit = budget.between(trials.error(everything), trials.error(nothing))
        if not math.isfinite(limit):
            raise JaxrtError(
                "a qerror ratio needs the errors of the all-int16 and the all-uint8 model, but one of them "
                "fails on these records, or gives outputs that are not finite. Give a cosine instead."
            )
        if trials.error(nothing) <= limit:
            return nothing
        aim = budget.between(floor, search.error(nothing))
    else:
        aim = limit = -budget.cosine
        if min(floor, search.error(nothing)) > aim:
            _require_reachable(trials.error(everything), limit, problem)
            aim = floor + limit - trials.error(everything)

    if groups:
        chosen = search.first_of(groups, aim)
    elif ranking:
        chosen = search.fewest_of(ranking, aim - _MARGIN * (aim - floor), _KEPT_FOR_REPAIRS)
    else:
        chosen = search.fewest(aim, _KEPT_FOR_REPAIRS)
    for repair in range(_REPAIRS):
        if (excess := trials.error(chosen) - limit) <= 0:
            return chosen
        if chosen == everything:
            break
        # The simulation was too hopeful. Ask it for more than the difference, lest the next one just miss.
        error = search.error(chosen)
        aim = max(error - excess * 1.5 ** (repair + 1), (error + floor) / 2 if repair < 2 else floor)
        if not floor <= aim < error:
            break
        chosen = search.first_of(groups, aim) if groups else search.repaired(chosen, aim)
    if trials.error(chosen) <= limit:
        return chosen
    _require_reachable(trials.error(everything), limit, problem)
    if chosen != everything:
        warn("the integer model kept missing the budget that its simulation met, so every layer is int16")
    return everything


def _require_reachable(error: float, limit: float, problem: Problem) -> None:
    if error <= limit:
        return
    settings = problem.settings
    ends = [types or (settings.default.type,) for types in (settings.input_types, settings.output_types)]
    advice = "Ask for less, or widen the ranges (percentiles 0 and 100)"
    if any(settings.default.type in types for types in ends):
        advice += ", or make the inputs and outputs int16 too"
    reached = math.floor(-error * 1e6) / 1e6 if math.isfinite(error) else -1
    raise JaxrtError(
        f"a cosine of {-limit} is out of reach: with every layer int16, the model reaches {reached:.6f} on "
        f"these {len(problem.judge.expected)} records. {advice}."
    )
