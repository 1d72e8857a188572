"""Tests that take `device` need a GPU, and are skipped without one. Nothing here may need LiteRT.

JAXRT_TEST_DEVICE=gpu makes a missing GPU a failure. JAXRT_TEST_DEVICE=cpu lets the CPU stand in for it,
without its fast kernels.
"""

import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import jaxrt
from jaxrt.backends.devices import find_devices
from jaxrt.ops.quantized import sums
from jaxrt.runtime.runner import RunOptions

CHECKOUT = Path(__file__).resolve().parents[2]
ZOO = CHECKOUT.parent / "shared" / "data" / "zoo"

# Left on the path, benchmarks/accuracy.py would hide the folder tests/accuracy.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(CHECKOUT / "benchmarks")
    import_module("networks")  # and with it `sketch`
    h100 = import_module("h100")


def pytest_generate_tests(metafunc):
    if "zoo_folder" in metafunc.fixturenames:
        folders = sorted(path.parent for path in ZOO.glob("*/model.circle"))
        metafunc.parametrize("zoo_folder", folders, ids=[folder.name for folder in folders])


@pytest.fixture
def gpu_programs():
    """The CPU gets the kernels, the reductions and the tiling that a GPU would."""
    with h100.posing_as_gpu():
        yield


@pytest.fixture
def gpu_sums(monkeypatch):
    """An integer convolution chooses its kernel while it is lowered, which no setting reaches."""
    by_taps = SimpleNamespace(
        convolve=lambda x, filters, _, window: sums.convolve_by_taps(x, filters, window)
    )
    monkeypatch.setattr(sums, "convolution", by_taps)


@pytest.fixture
def device(request):
    """The settings under test."""
    wanted = os.environ.get("JAXRT_TEST_DEVICE")
    if wanted == "cpu":
        request.getfixturevalue("gpu_sums")
        return RunOptions("cpu", plain=True)
    try:
        find_devices(wanted or "gpu")
    except jaxrt.JaxrtError:
        if wanted:
            raise
        pytest.skip("needs a GPU")
    return RunOptions("gpu")
