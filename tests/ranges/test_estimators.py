import math

import numpy as np
import pytest
from numpy import float32 as f32

from jaxrt import JaxrtError
from jaxrt.ranges import estimators
from jaxrt.ranges.estimators import Estimator


def estimate(series, **settings):
    table = np.array(series, f32)[:, None]
    return tuple(bound[0] for bound in Estimator(**settings).estimate(table, table))


def percentile_by_definition(series, p):
    v, n, p = sorted(series), len(series), f32(p)
    if n == 1 or p in (0, 100):
        return v[-1 if p == 100 else 0]
    i = math.floor(float(f32(n - 1) * p) / 100)
    a = float(f32(i) / f32(n - 1))
    return v[i] + f32((float(p) / 100 - a) / ((i + 1) / (n - 1) - a)) * (v[i + 1] - v[i])


def average_by_definition(series, extreme, size, constant):
    average, *rest = [extreme(series[i : i + size]) for i in range(0, len(series), size)]
    alpha = f32(1) - f32(constant)
    for value in rest:
        average = f32(float(average * alpha) + float(value) * (1 - float(alpha)))
    return average


def test_the_values_that_ones_own_functions_give():
    assert estimate(range(10)) == (f32(0.0900000036), f32(8.90999985))
    assert estimate(range(10), method="moving_average", moving_avg_batch=4) == (
        f32(1.16000032),
        f32(3.96000004),
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_table_with_holes_matches_the_definitions_bit_for_bit(seed, monkeypatch):
    monkeypatch.setattr(estimators, "_BLOCK", 300)
    random = np.random.default_rng(seed)
    table = random.normal(size=(70, 40)).astype(f32)
    table[random.random(table.shape) < np.linspace(-0.5, 0.97, 40)] = np.nan
    table[0] = 1.5
    columns = [column[~np.isnan(column)] for column in table.T]
    low, high, size, constant = *random.uniform(0, 100, 2), int(random.integers(1, 20)), random.random()

    lows, highs = Estimator("percentile", low, high).estimate(table, table)
    assert lows.tolist() == [percentile_by_definition(c, low) for c in columns]
    assert highs.tolist() == [percentile_by_definition(c, high) for c in columns]
    np.testing.assert_allclose(lows, np.nanpercentile(table, low, axis=0), atol=1e-5)

    lows, highs = Estimator("moving_average", 1, 99, size, constant).estimate(table, table)
    assert lows.tolist() == [average_by_definition(c, min, size, constant) for c in columns]
    assert highs.tolist() == [average_by_definition(c, max, size, constant) for c in columns]


def test_edges():
    assert estimate([7]) == (7, 7)
    assert estimate([3, 1, 2], min_percentile=0, max_percentile=100) == (1, 3)
    assert estimate(range(12), max_percentile=99.999992)[1] == pytest.approx(11)
    assert estimate([-3e38, 3e38]) == pytest.approx((-2.94e38, 2.94e38))
    assert estimate([np.inf, 4, -np.inf]) == (4, 4)
    assert np.isnan(estimate([np.nan, np.inf])).all()
    # ONE takes the batch size modulo 256, and never returns for 256.
    assert estimate(range(300), method="moving_average", moving_avg_batch=512) == (0, 299)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "median"},
        {"min_percentile": -1},
        {"max_percentile": float("nan")},
        {"max_percentile": "99"},
        {"moving_avg_batch": 0},
        {"moving_avg_batch": 1.5},
        {"moving_avg_const": 2},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(JaxrtError, match=next(iter(settings))):
        Estimator(**settings)
