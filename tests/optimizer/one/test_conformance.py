"""ONE's test models give the stored results after ONE's passes."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import jaxrt
from jaxrt.circle import read_graph, serialize_graph
from jaxrt.optimizer.one.flags import CIRCLE2CIRCLE_SWITCHES, O1
from jaxrt.pipelines.circle2circle import circle2circle

FOLDER = Path(__file__).parents[4] / "shared/data/conformance"
CASES = json.loads((FOLDER / "index.json").read_text())["cases"] if FOLDER.is_dir() else {}
CHANGING = ("nchw_to_nhwc_", "dynamic_batch", "remove_gather_guard")
KEEPING = [
    name
    for name, help in CIRCLE2CIRCLE_SWITCHES.items()
    if "Changes results" not in help and not name.startswith(CHANGING)
]

pytestmark = pytest.mark.zoo


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.get("reliable", True)])
def test_the_outputs_stay(name):
    graph = read_graph(FOLDER / name / "model.circle")
    seen = {serialize_graph(circle2circle(graph, [], split_activations=False, check=False)[0])}
    for flags in (O1, KEEPING):
        content = serialize_graph(circle2circle(graph, flags)[0])
        if content not in seen and (FOLDER / name / "expected.npz").exists():
            assert_stored_outputs(jaxrt.load(content), FOLDER / name)
        seen.add(content)


def assert_stored_outputs(model, folder):
    with h5py.File(folder / "inputs.h5") as file, np.load(folder / "expected.npz") as stored:
        for record, group in file["value"].items():
            for i, found in enumerate(model(*(np.asarray(group[str(i)][()]) for i in range(len(group))))):
                expected = stored[f"r{record}_o{i}"]
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                slack = 2e-4 * np.abs(expected[np.isfinite(expected)]).max(initial=1)
                np.testing.assert_allclose(found, expected, rtol=0, atol=slack * (expected.dtype.kind == "f"))
