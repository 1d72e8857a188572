"""Calibration compiles a repeated block once, and still gives each tensor its own statistics."""

import numpy as np
import pytest
from builder import Builder
from on_device import bounds

import jaxrt
from jaxrt.calibration.statistics.observer import Observer
from jaxrt.runtime import repeats

FACTORS = np.linspace(0.8, 1.5, 14, dtype=np.float32)


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_each_block_has_its_own_ranges(monkeypatch):
    """The first record makes a NaN, and so is measured again with masks."""
    unstacked, unstack = [], Observer.unstack
    monkeypatch.setattr(Observer, "unstack", lambda *a: unstacked.append(len(a[1])) or unstack(*a))
    monkeypatch.setattr(repeats, "_LEAST_SAVING", 4)
    b, records = Builder(), np.float32([[[-1, 1, 2]], [[9, 30, 70]]])
    x, expected = b.input((1, 3)), [records]
    for factor in FACTORS:
        x = b.op("RELU6", [b.op("MUL", [b.op("SQRT", [x]), np.full(3, factor)], "MulOptions")])
        with np.errstate(invalid="ignore"):
            root = np.sqrt(expected[-1])
        expected += [root, root * factor, (root * factor).clip(0, 6)]
    ranges = jaxrt.calibrate(b.model(x), records, device="cpu", channels=True, batch_size=1)
    assert unstacked and min(unstacked) >= len(FACTORS) - 1
    ends = [np.nanmin(expected, (2, 3)), np.nanmax(expected, (2, 3))]
    np.testing.assert_allclose(bounds(ranges), np.transpose(ends), rtol=1e-6)
    assert ranges.left_out[1:, 0].tolist() == [1] * 3 * len(FACTORS)
    highest = [channels.maxima for channels in ranges.channel_extremes]
    np.testing.assert_allclose(highest, np.nanmax(expected, (1, 2)), rtol=1e-6)
