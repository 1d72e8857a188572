"""Tests that take `device` need a GPU, and are skipped without one. Nothing here may need LiteRT.

JAXRT_TEST_DEVICE=gpu makes a missing GPU a failure. JAXRT_TEST_DEVICE=cpu lets the CPU stand in for it,
running the forms of the operators that a GPU would get.
"""

import os
import sys
from pathlib import Path

import pytest

import jaxrt
from jaxrt.backends.devices import find_devices
from jaxrt.ops.quantized import sums
from jaxrt.runtime.runner import RunOptions

CHECKOUT = Path(__file__).resolve().parents[2]
ZOO = CHECKOUT.parent / "shared" / "data" / "zoo"
sys.path.append(str(CHECKOUT / "benchmarks"))


def pytest_generate_tests(metafunc):
    if "zoo_folder" in metafunc.fixturenames:
        folders = sorted(path.parent for path in ZOO.glob("*/model.circle"))
        metafunc.parametrize("zoo_folder", folders, ids=[folder.name for folder in folders])


@pytest.fixture
def gpu_forms_on_cpu(monkeypatch):
    # An integer convolution chooses its form while it is lowered, which `plain` does not reach.
    monkeypatch.setattr(sums, "_convolve_directly", sums.convolve_by_taps)
    return RunOptions("cpu", plain=True)


@pytest.fixture
def device(request):
    """The settings under test."""
    wanted = os.environ.get("JAXRT_TEST_DEVICE")
    if wanted == "cpu":
        return request.getfixturevalue("gpu_forms_on_cpu")
    try:
        find_devices(wanted or "gpu")
    except jaxrt.JaxrtError:
        if wanted:
            raise
        pytest.skip("needs a GPU")
    return RunOptions("gpu")
