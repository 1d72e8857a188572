"""Real processes that are killed, or run out of room."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from builder import Builder
from long_runs import contents

import jaxrt
from jaxrt.calibration.checkpoint.file_format import read_checkpoint
from jaxrt.cli.main import main

pytestmark = pytest.mark.slow
RECORDS = 3000
FLAGS = "m.circle --data x.npy --batch-size 4 --histograms --channels --skip-bad-records --table-only"

SAVING_OFTEN = """
import sys
from unittest.mock import patch
from jaxrt.cli.main import main
patch.multiple("jaxrt.calibration.checkpoint.saving", INTERVAL_SECONDS=0, WORK_PER_SAVE=0).start()
sys.exit(main())
"""

SHORT_OF_ROOM = """
import os, resource, sys
from pathlib import Path
from jaxrt.cli.main import main
for command in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert main(command.split()) == 0
    before = {name: (os.stat(name).st_ino, Path(name).read_bytes()) for name in os.listdir()}
    size = os.path.getsize(command.split()[-1])
    for limit in (0, 1, size // 2, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        assert main(command.split()) == 1, (command, limit)
        assert before == {name: (os.stat(name).st_ino, Path(name).read_bytes()) for name in os.listdir()}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, b = np.random.default_rng(0), Builder()
    weights = random.normal(size=(40, 50)).astype(np.float32)
    hidden = b.op(
        "FULLY_CONNECTED", [b.input((1, 50)), weights, None], "FullyConnectedOptions", out=b.tensor((1, 40))
    )
    b.model(b.op("TANH", [hidden], out=b.tensor((1, 40)))).save("m.circle")
    values = random.normal(size=(RECORDS, 50)).astype(np.float32)
    values[[150, 701], 3] = np.inf
    values[[90, 333, 2900]] = np.nan
    np.save("x.npy", values)


def saved():
    parts = read_checkpoint("o.h5.checkpoint").parts if os.path.exists("o.h5.checkpoint") else []
    return parts[-1].stop if parts else 0


def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(capsys):
    assert main(f"calibrate {FLAGS} -o unbroken.h5".split()) == 0
    warnings = capsys.readouterr().err.splitlines()[:-1]
    words = f"calibrate {FLAGS} -o o.h5 --resume".split()
    Path("o.h5").write_text("earlier")
    stops = [(signal.SIGKILL, -9), (signal.SIGTERM, -15), (signal.SIGKILL, -9), (signal.SIGINT, 130)]
    for further, (number, status) in zip((1, 200, 300, 100), stops, strict=True):
        goal = saved() + further
        with subprocess.Popen(
            [sys.executable, "-c", SAVING_OFTEN, *words], stderr=subprocess.PIPE
        ) as process:
            while saved() < goal and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(number)
            said = process.communicate()[1].decode()
        assert process.returncode == status and "Traceback" not in said, said
        assert goal <= saved() < RECORDS and Path("o.h5").read_text() == "earlier"
        assert number == signal.SIGKILL or f"the first {saved():,} record(s) are saved" in said
    assert main(words) == 0
    assert capsys.readouterr().err.splitlines()[1:-1] == warnings and "skipped 3 of" in warnings[0]
    assert contents(jaxrt.Ranges.load("o.h5")) == contents(jaxrt.Ranges.load("unbroken.h5"))
    assert sorted(os.listdir()) == ["m.circle", "o.h5", "unbroken.h5", "x.npy"]


def test_no_command_harms_an_earlier_output_when_the_disk_fills():
    commands = [
        "calibrate m.circle --data x.npy --limit 1 --table-only --output-model r.circle -o t.h5",
        "calibrate m.circle --data x.npy --limit 9 --histograms -o o.h5",
        "run m.circle --data x.npy --limit 9 -o y.h5",
        "merge t.h5 -o all.h5",
        "convert t.h5 t.bin",
        "convert --model m.circle --limit 9 x.npy x.h5",
        "embed m.circle o.h5 -o e.circle",
        "quantize m.circle --ranges o.h5 -o q.circle",
    ]
    python = [sys.executable, "-B"]  # or it may leave bytecode that is cut short
    done = subprocess.run([*python, "-c", SHORT_OF_ROOM, *commands], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("File too large") == 4 * len(commands)
