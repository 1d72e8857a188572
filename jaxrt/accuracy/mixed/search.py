"""Find a cheap set of numbered choices whose error, given by a function, is within a limit."""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

Chosen = frozenset[int]
Measure = Callable[[Chosen], float]

_PARTS = 8
_LIKELIEST = 32
_NEGLIGIBLE = 0.25  # of the room under the limit, shared by all the choices that are not measured singly
_FIRST_CUT = 1 / 3  # of that room


class _OutOfEvaluations(Exception):
    pass


class Search:
    """Choices are numbered from 0, with neighbours in the graph near each other.

    `measure` gives a set's error. `glance` may estimate it for less, and is then used to rank the choices.
    Together they are called at most `allowance` times, the empty and the full set included.
    """

    def __init__(
        self, costs: Sequence[int], measure: Measure, allowance: int, glance: Measure | None = None
    ) -> None:
        self._costs, self._measure, self._glance = costs, measure, glance
        self.allowance = allowance
        self.everything: Chosen = frozenset(range(len(costs)))
        self.is_cut_short = False
        self._errors: dict[Chosen, float] = {}
        self._glances: dict[Chosen, float] = {}
        self._losses = dict.fromkeys(self.everything, 0.0)
        self._stop = allowance
        self.error(frozenset())
        self.error(self.everything)

    @property
    def evaluations(self) -> int:
        return len(self._errors) + len(self._glances)

    def error(self, chosen: Chosen) -> float:
        return self._look_up(self._errors, self._measure, chosen)

    def fewest(self, limit: float, keep_back: float = 0) -> Chosen:
        """A set within `limit` from which no choice can be dropped, or else everything.

        `keep_back` is the share of the allowance to leave for later calls. If the rest runs out, this is
        the best set seen.
        """
        return self._best_of(self._explore, limit, keep_back)

    def fewest_of(self, ranking: Sequence[int], limit: float, keep_back: float = 0) -> Chosen:
        """The same from a ranking, most needed first, for an allowance too small to measure one."""
        self._losses = {choice: -place * self._costs[choice] for place, choice in enumerate(ranking)}
        return self._best_of(lambda limit: self._cut_and_prune(limit, frozenset()), limit, keep_back)

    def repaired(self, missing: Chosen, limit: float) -> Chosen:
        """A set within a tighter limit, from an earlier answer.

        Only the choices that join it are pruned. Long pruning also selects for lucky rounding, which is what
        makes an answer look better than it is.
        """
        return self._best_of(lambda limit: self._cut_and_prune(limit, missing), limit)

    def first_of(self, groups: Sequence[Sequence[int]], limit: float) -> Chosen:
        """As few of the leading `groups` as stay within `limit`."""
        return self._best_of(lambda limit: self._bisect(frozenset(), groups, limit), limit)

    def _best_of(self, explore: Callable[[float], object], limit: float, keep_back: float = 0) -> Chosen:
        self._stop, self.is_cut_short = math.ceil(self.allowance * (1 - keep_back)), False
        if self.error(self.everything) <= limit < self.error(frozenset()):
            try:
                explore(limit)
            except _OutOfEvaluations:
                self.is_cut_short = True
        return self._best(limit)

    def _best(self, limit: float) -> Chosen:
        within = [chosen for chosen, error in self._errors.items() if error <= limit]
        return min(within, key=lambda c: (self._cost(c), self._errors[c]), default=self.everything)

    def _explore(self, limit: float) -> None:
        room = limit - self.error(self.everything)
        self._measure_losses(self.everything, room)
        essential = frozenset(choice for choice, loss in self._losses.items() if loss > room)
        if self.error(essential) > limit:
            # A layer loses less once its neighbours are uint8 too, so measure again nearer to the answer.
            generous = self._cut(self.everything, limit - room * (1 - _FIRST_CUT))
            self._cut(self.everything, limit)
            self._measure_losses(generous, limit - self.error(generous))
            self._cut(generous, limit)
            self._bisect(essential, self._by_gain(essential), limit)
        self._prune(limit)

    def _cut_and_prune(self, limit: float, base: Chosen) -> None:
        self._cut(self.everything, limit, base)
        self._prune(limit, spared=base)

    def _measure_losses(self, chosen: Chosen, room: float) -> None:
        """What the error gains when one choice leaves `chosen`.

        Runs of neighbours go together, and the worst are split first: harmless ones are never measured
        singly, and a small allowance goes where it matters.
        """
        runs: list[tuple[float, list[int]]] = [(-math.inf, sorted(chosen))]
        with suppress(_OutOfEvaluations), self._half_of_what_is_left():
            base = self._estimate(chosen)
            while runs and sum(max(-loss, 0) for loss, _ in runs) >= _NEGLIGIBLE * room:
                run = heapq.heappop(runs)[1]
                size = max(1, math.ceil(len(run) / _PARTS))
                for part in (run[start : start + size] for start in range(0, len(run), size)):
                    loss = _rise(base, self._estimate(chosen.difference(part)))
                    self._losses.update(dict.fromkeys(part, loss / len(part)))
                    if len(part) > 1:
                        heapq.heappush(runs, (-loss, part))

    def _by_gain(self, base: Chosen) -> list[list[int]]:
        """The likeliest choices by what the error loses when one of them joins `base`, then the others."""
        ranked, gains = self._ranked(self._losses, self.everything - base), {}
        with suppress(_OutOfEvaluations), self._half_of_what_is_left():
            for choice in ranked[:_LIKELIEST]:
                gains[choice] = _rise(self._estimate(base | {choice}), self._estimate(base))
        return [[choice] for choice in self._ranked(gains, frozenset(gains)) + ranked[len(gains) :]]

    def _cut(self, whole: Chosen, limit: float, base: Chosen = frozenset()) -> Chosen:
        """`base`, and as few of the others as will do, taking those that are missed most."""
        return self._bisect(base, [[choice] for choice in self._ranked(self._losses, whole - base)], limit)

    def _bisect(self, base: Chosen, groups: Sequence[Sequence[int]], limit: float) -> Chosen:
        """`base` and the leading groups. It is taken that all of them together are within the limit."""
        too_few, enough = -1, len(groups)
        while enough - too_few > 1:
            count = (too_few + enough) // 2
            if self.error(base.union(*groups[:count])) <= limit:
                enough = count
            else:
                too_few = count
        return base.union(*groups[:enough])

    def _prune(self, limit: float, spared: Chosen = frozenset()) -> None:
        """Drop what can be dropped, least missed first, until a whole round drops nothing."""
        before = None
        while (chosen := self._best(limit)) != before:
            before = chosen
            for choice in reversed(self._ranked(self._losses, chosen - spared)):
                if self.error(chosen - {choice}) <= limit:
                    chosen -= {choice}

    def _ranked(self, worth: Mapping[int, float], among: Chosen) -> list[int]:
        return sorted(among, key=lambda choice: (-worth[choice] / self._costs[choice], choice))

    def _cost(self, chosen: Chosen) -> int:
        return sum(self._costs[choice] for choice in chosen)

    def _estimate(self, chosen: Chosen) -> float:
        return self._look_up(self._glances, self._glance, chosen) if self._glance else self.error(chosen)

    def _look_up(self, known: dict[Chosen, float], measure: Measure, chosen: Chosen) -> float:
        if chosen not in known:
            if self.evaluations >= self._stop:
                raise _OutOfEvaluations
            known[chosen] = measure(chosen)
        return known[chosen]

    @contextmanager
    def _half_of_what_is_left(self) -> Iterator[None]:
        stop = self._stop
        self._stop = (self.evaluations + stop) // 2
        try:
            yield
        finally:
            self._stop = stop


def _rise(before: float, after: float) -> float:
    """Either may be infinite."""
    return 0.0 if before == after else after - before
