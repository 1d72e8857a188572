"""The search, on errors given by formulas."""

import math
from itertools import product

import numpy as np
import pytest

from jaxrt.accuracy.mixed.search import Search


class Chain:
    """An edge is exact only if both its ends are chosen, and a weight if its layer is."""

    def __init__(self, count, seed):
        rng = np.random.default_rng(seed)
        self.links, self.weights = rng.lognormal(0, 2, count - 1), rng.lognormal(0, 2, count)

    def __call__(self, chosen):
        inside = np.isin(np.arange(len(self.weights)), list(chosen))
        return float(self.links[~(inside[:-1] & inside[1:])].sum() + self.weights[~inside].sum())

    def optimum(self, limit):
        """By dynamic programming over how many are chosen so far, and whether the last one is."""
        least = {(0, False): self.weights[0], (1, True): 0}
        for link, weight in zip(self.links, self.weights[1:], strict=True):
            before, least = least, {}
            for ((count, last), error), taken in product(before.items(), (False, True)):
                total = error + weight * (not taken) + link * (not (taken and last))
                least[count + taken, taken] = min(total, least.get((count + taken, taken), math.inf))
        return min(count for (count, _), error in least.items() if error <= limit)


@pytest.mark.parametrize("share", [0.1, 0.3])
def test_no_choice_can_be_dropped_and_the_optimum_is_near(share):
    for seed in range(5):
        error = Chain(60, seed)
        limit = share * error(())
        search = Search([1] * 60, error, 460)
        found = search.fewest(limit)
        assert error(found) <= limit and not search.is_cut_short
        assert all(error(found - {choice}) > limit for choice in found)
        assert len(found) <= error.optimum(limit) + 1


def test_few_sensitive_layers_among_many_take_few_evaluations():
    search = Search([1] * 1000, lambda chosen: len({17, 640} - chosen), 6100)
    assert search.fewest(0.5) == {17, 640}
    assert search.evaluations < 70


def test_one_layer_that_does_the_work_of_two_is_found_from_below():
    """Nothing is lost without any one layer, so only the gains can tell."""
    search = Search([1] * 6, lambda chosen: float(not (5 in chosen or {0, 1} <= chosen)), 136)
    assert search.fewest(0.5) == {5}


@pytest.mark.parametrize("allowance", [10, 25, 80])
def test_the_allowance_holds_and_so_does_the_limit(allowance):
    error, calls = Chain(60, 1), []
    limit = 0.1 * error(())

    def counted(chosen):
        calls.append(chosen)
        return error(chosen)

    search = Search([1] * 60, counted, allowance, glance=lambda chosen: 1.1 * counted(chosen))
    found = search.fewest(limit, keep_back=0.2)
    is_cut_short = search.is_cut_short
    tighter = search.repaired(found, limit / 2)
    assert error(found) <= limit and error(tighter) <= limit / 2
    assert len(calls) == search.evaluations <= allowance
    assert is_cut_short and (allowance == 10 or len(found) < 60)


def test_a_name_for_many_layers_costs_as_many():
    assert Search([5, 1, 1], lambda chosen: 2.0 - min(2, len(chosen) + (0 in chosen)), 100).fewest(0) == {
        1,
        2,
    }


def test_infinite_errors():
    search = Search([1] * 20, lambda chosen: len({3} - chosen) if {7, 12} <= chosen else math.inf, 220)
    assert search.fewest(0.5) == {3, 7, 12}


def test_a_cut_takes_whole_groups():
    search = Search([1] * 6, lambda chosen: len({2} - chosen), 100)
    assert search.first_of([[5], [4], [3, 2], [1], [0]], 0) == {2, 3, 4, 5}
