import json
import subprocess
import sys
from pathlib import Path

import pytest
from jaxrt.converters import convert

from jaxrt import JaxrtError

DATA = Path(__file__).parents[3] / "shared/data"


def litert_digests(models, cases):
    """None for a model that LiteRT refuses or crashes on."""
    jobs = [json.dumps([str(m), str(case / "inputs.h5")]) for m, case in zip(models, cases, strict=True)]
    command, digests = [sys.executable, Path(__file__).with_name("litert_digests.py")], []
    while len(digests) < len(jobs):
        worker = subprocess.run(
            command, input="\n".join(jobs[len(digests) :]), capture_output=True, text=True
        )
        assert worker.returncode <= 0, worker.stderr  # a crash is a signal; anything else is our fault
        digests += [json.loads(line) for line in worker.stdout.splitlines()] + [None] * bool(
            worker.returncode
        )
    return digests[: len(jobs)]


@pytest.mark.skipif(not DATA.exists(), reason="needs the shared models")
@pytest.mark.parametrize("folder", ["conformance", "zoo"])
@pytest.mark.slow
def test_litert_gives_the_same_bits_after_the_trip_to_circle_and_back(tmp_path, folder):
    models = sorted((DATA / folder).glob("*/model.tflite"))
    cases = [model.parent for model in models]
    before = {case: d for case, d in zip(cases, litert_digests(models, cases), strict=True) if d}
    assert len(before) > len(models) * 0.75
    refused = {}
    for case in before:
        try:
            convert(case / "model.tflite", tmp_path / "m.circle")
            convert(tmp_path / "m.circle", tmp_path / f"{case.name}.tflite")
        except JaxrtError as error:
            refused[case.name] = str(error)
    assert not refused
    after = litert_digests([tmp_path / f"{case.name}.tflite" for case in before], before)
    assert [case.name for case, d in zip(before, after, strict=True) if d != before[case]] == []
