"""The histogram methods, against searches over the values themselves."""

import numpy as np
import pytest

from jaxrt.ranges.histograms import Histogram, bins_of
from jaxrt.ranges.thresholds import LEVELS, entropy, least_squares, value_percentile

_random = np.random.default_rng(0)
SIZE = 60_000
SAMPLES = {
    "normal": _random.normal(size=SIZE),
    "rectified": _random.laplace(size=SIZE).clip(0),
    "saturated": (4 * _random.normal(size=SIZE)).clip(0, 6),
    "heavy tails": _random.standard_t(3, size=SIZE),
    "negative": -_random.lognormal(size=SIZE),
    "far from zero": _random.uniform(5, 6, size=SIZE),
    "two values": _random.choice([0.5, 1.0], size=SIZE),
    "tiny": 1e-20 * _random.normal(size=SIZE),
}


def described(values):
    values = values.astype(np.float32)
    return Histogram(*np.unique(bins_of(values), return_counts=True)), (
        float(values.min()),
        float(values.max()),
    )


def squared_error(values, low, high, dtype):
    low, high = min(low, 0), max(high, 0)
    if dtype == "int16":
        low, high = -max(-low, high), max(-low, high)
    step = (high - low) / (65534 if dtype == "int16" else 255)
    return np.square(np.round(values.clip(low, high) / step) * step - values).mean()


@pytest.mark.parametrize("name", SAMPLES)
def test_percentiles_are_numpys_within_a_bin(name):
    histogram, extremes = described(SAMPLES[name])
    assert value_percentile(histogram, extremes, (0, 100)) == extremes
    for percents in ((0.01, 99.99), (5, 80)):
        expected = np.percentile(SAMPLES[name], percents, method="inverted_cdf")
        np.testing.assert_allclose(value_percentile(histogram, extremes, percents), expected, rtol=1 / 64)


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "two values"])
def test_no_range_has_a_much_smaller_squared_error(name, dtype):
    values, shares = SAMPLES[name], np.linspace(0.6, 1, 9)
    best = min(
        squared_error(values, a * values.min(), b * values.max(), dtype) for a in shares for b in shares
    )
    assert squared_error(values, *least_squares(*described(values), LEVELS[dtype]), dtype) <= 1.03 * best


def test_least_squares_clips_a_laplace_tail_where_theory_does():
    """With a range of +-a, the error is 2 exp(-a) + (2a / 255)^2 / 12, which is least at a = 9.89."""
    tail = -np.log((np.arange(2_000_000) + 0.5) / 2_000_000)
    assert least_squares(*described(np.r_[tail, -tail]), LEVELS["uint8"]) == pytest.approx(
        (-9.89, 9.89), rel=0.03
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_entropy_keeps_the_bulk(name):
    low, high = entropy(*described(SAMPLES[name]), LEVELS["uint8"])
    values = SAMPLES[name].astype(np.float32)
    assert ((values < low) | (values > high)).mean() < 0.002


def test_entropy_drops_far_outliers():
    low, high = entropy(*described(np.r_[SAMPLES["normal"], 500, -900]), LEVELS["uint8"])
    assert -7 < low < -3 and 3 < high < 7
