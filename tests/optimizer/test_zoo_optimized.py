"""Optimized models of the zoo and the conformance set give the stored outputs."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from builder import litert

import jaxrt
from jaxrt.circle import read_graph, serialize_graph
from jaxrt.optimizer.passes import optimize_graph

DATA = Path(__file__).parents[3] / "shared/data"
LOOSER = {"kws_hybrid": 2e-2}  # as in the suite: the reference quantizes activations as it runs
pytestmark = [pytest.mark.zoo, pytest.mark.skipif(not DATA.is_dir(), reason="needs the zoo")]


def models(folder):
    index = DATA / folder / "index.json"
    facts = json.loads(index.read_text())["cases"] if index.exists() else {}
    cases = sorted(path.parent for path in (DATA / folder).glob("*/expected.npz"))
    reliable = [case for case in cases if facts.get(case.name, {}).get("reliable", True)]
    return [path for case in reliable for path in sorted(case.glob("model.*"))]


def assert_stored_outputs(case, run):
    stored = np.load(case / "expected.npz")
    with h5py.File(case / "inputs.h5") as file:
        for record in sorted({key.split("_")[0][1:] for key in stored}):
            group = file[f"value/{record}"]
            for position, found in enumerate(
                run(*(np.asarray(group[str(i)][()]) for i in range(len(group))))
            ):
                expected = stored[f"r{record}_o{position}"]
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
                if expected.dtype.kind == "f":
                    slack = LOOSER.get(case.name, 2e-4) * float(
                        np.abs(expected[np.isfinite(expected)]).max(initial=1)
                    )
                else:
                    slack = int(expected.dtype.kind != "b" and expected.itemsize <= 2)
                found, expected = np.asarray(found, float), expected.astype(float)
                np.testing.assert_allclose(found, expected, rtol=0, atol=slack, err_msg=case.name)


@pytest.mark.parametrize(
    "path", models("zoo") + models("conformance"), ids=lambda p: f"{p.parent.name}{p.suffix}"
)
def test_outputs_stay(path):
    graph, target = read_graph(path), path.suffix[1:]
    result, fired = optimize_graph(graph, target=target)
    if not fired:
        assert result is graph
        return
    assert optimize_graph(result, target=target)[0] is result
    assert_stored_outputs(path.parent, jaxrt.load(serialize_graph(result, tflite=target == "tflite")))


@pytest.mark.parametrize("name", ["resnet18", "minilm_l6", "smollm2_layer", "face_detection"])
def test_as_tflite_they_run_in_litert(name):
    result, _ = optimize_graph(read_graph(DATA / "zoo" / name / "model.circle"), target="tflite")
    assert_stored_outputs(DATA / "zoo" / name, lambda *inputs: litert(result, *inputs))


def test_resnet18_has_at_most_40_operators():
    assert len(optimize_graph(read_graph(DATA / "zoo/resnet18/model.circle"))[0].operators) <= 40
