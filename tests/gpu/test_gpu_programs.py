"""The programs that a GPU gets, run on the CPU against the zoo's stored results."""

import numpy as np
import pytest
from on_device import TOLERANCE, assert_close, outputs_of

import jaxrt
from jaxrt.runtime.runner import RunOptions

pytestmark = pytest.mark.zoo
LOOSER = {"kws_hybrid": 2e-2}  # it quantizes its activations as it runs, and a rounding may flip


def test_the_first_record_gives_the_stored_outputs(zoo_folder, gpu_programs, gpu_sums):
    """One record, since these convolutions are slow on a CPU."""
    model = jaxrt.load(zoo_folder / "model.circle")
    outputs = outputs_of(
        model, zoo_folder / "inputs.h5", RunOptions("cpu", batch_size=1), jaxrt.DataOptions(limit=1)
    )
    with np.load(zoo_folder / "expected.npz") as stored:
        assert len(outputs) == sum(key.startswith("r0_") for key in stored)
        for i, (found,) in enumerate(outputs):
            assert_close(found, stored[f"r0_o{i}"], f"output {i}", LOOSER.get(zoo_folder.name, TOLERANCE))
