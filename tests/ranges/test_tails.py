"""Ranges from the tails of the records' extremes."""

import numpy as np
import pytest

from jaxrt.ranges.tails import channel_bounds, least_error_bounds

DRAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "laplace": lambda rng, shape: rng.laplace(size=shape),
    "rectified": lambda rng, shape: np.maximum(rng.normal(size=shape), 0),
    "uniform": lambda rng, shape: rng.uniform(-1, 3, shape),
}


def error(x, low, high):
    step = (high - low) / 255
    return np.square(np.clip(np.rint(x / step) * step, low, high) - x).mean()


def bounds(x):
    return least_error_bounds(x.min(axis=1), x.max(axis=1), x.shape[1])


@pytest.mark.parametrize("values", [4, 100, 3000])
@pytest.mark.parametrize("name", DRAWS)
def test_the_range_is_nearly_the_best_for_unseen_records(name, values):
    rng = np.random.default_rng(0)
    unseen = DRAWS[name](rng, 100_000)
    least = min(error(unseen, unseen.min() * f, unseen.max() * f) for f in np.linspace(0.6, 1, 9))
    found = [error(unseen, *bounds(DRAWS[name](rng, (100, values)))) for _ in range(5)]
    assert np.median(found) < 2.5 * least


def test_a_limit_that_records_reach_is_the_bound():
    pixels = np.random.default_rng(0).normal(0.5, 0.2, (50, 300)).clip(0, 1)
    assert bounds(pixels) == (0, 1)


def test_a_faulty_record_does_not_set_the_range():
    x = np.random.default_rng(0).normal(size=(100, 50))
    x[7] *= 1e6
    low, high = bounds(x)
    assert -20 < low < -3 and 3 < high < 20


@pytest.mark.parametrize("records", [1, 2, 5, 11])
def test_few_records_are_not_clipped_and_zero_stays_zero(records):
    x = np.random.default_rng(records).uniform(1, 2, (records, 10))
    low, high = bounds(x)
    assert low == 0 and x.max() <= high <= 2 * x.max()
    assert bounds(0 * x) == (0, 0)


def test_the_range_follows_scale_and_sign_but_not_the_order():
    x = np.random.default_rng(0).laplace(size=(40, 30))
    low, high = bounds(x)
    np.testing.assert_allclose(bounds(-1e20 * x[::-1]), (-1e20 * high, -1e20 * low))


def test_steady_channels_keep_their_own_ranges():
    sizes = np.geomspace(1, 100, 8)
    x = np.random.default_rng(0).normal(size=(64, 50, 8)) * sizes
    for ends in channel_bounds(x.min(axis=1), x.max(axis=1), 50, sizes**-2):
        assert np.all((abs(ends) > 3 * sizes) & (abs(ends) < 8 * sizes))


def test_a_channel_that_stayed_small_by_chance_gets_room():
    """Each record lights one of many channels, as a class does."""
    rng = np.random.default_rng(0)
    x = abs(rng.normal(size=(64, 100))) / 10
    x[np.arange(64), rng.integers(0, 100, 64)] = rng.uniform(8, 10, 64)
    _, high = channel_bounds(x, x, 1, np.ones(100))
    assert high.min() > 8
