"""Runs cases in another process, so that a crash, a hang or a huge allocation fails only its own case."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path

CPU_SECONDS = 5  # Unlike time on the clock, this does not depend on what else the machine does.
MEMORY_BYTES = 2 << 30
_BLOCKED_SECONDS = 300  # Waiting on a pipe takes no CPU time.
_ENDS = {signal.SIGPROF: f"it took over {CPU_SECONDS} s", signal.SIGALRM: "it waits for ever"}


def run_cases(cases):
    """For each (format's name, number): "read", "refused", or else what went wrong."""
    outcomes = []
    while len(outcomes) < len(cases):
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "outcomes")
            child = subprocess.run(
                [sys.executable, "-X", "faulthandler", "-m", "fuzz.watchdog", log],
                input=json.dumps(cases[len(outcomes) :]),
                env=os.environ | {"PYTHONPATH": _search_path(), "JAX_PLATFORMS": "cpu"},
                capture_output=True,
                text=True,
                errors="replace",
            )
            assert log.exists(), child.stderr
            outcomes += map(json.loads, log.read_text().splitlines())
        if len(outcomes) < len(cases):
            assert child.returncode < 0, child.stderr
            end = signal.Signals(-child.returncode)
            outcomes.append(
                _ENDS.get(end) or f"{end.name}\n{child.stderr.split('Extension modules')[0][-3000:]}"
            )
    return dict(zip(cases, outcomes, strict=True))


def _search_path():
    return os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])


def cap_memory():
    """From now on, an allocation that takes this process MEMORY_BYTES further fails."""
    status = Path("/proc/self/status")
    if status.exists():
        held = int(status.read_text().partition("VmData:")[2].split()[0]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY_BYTES, resource.RLIM_INFINITY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def _deadline():
    """Neither signal has a handler, so they end the process even inside a C library."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    signal.alarm(_BLOCKED_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


def _serve(cases, log):
    from fuzz.cases import formats, make_case, outcome

    known = formats()

    @cache
    def prepared(name):
        """Reading the seeds also pays for imports and compiles, outside any case's time."""
        folder = log.parent / name
        folder.mkdir()
        seeds = known[name].seeds(folder)
        for number, seed in enumerate(seeds):
            assert outcome(known[name], seed, folder) == "read", f"seed {number} of {name} is refused"
        cap_memory()
        return seeds, folder

    os.chdir(log.parent)
    with open(log, "w", buffering=1) as file:
        for name, number in cases:
            seeds, folder = prepared(name)
            content = make_case(known[name], seeds, number)
            try:
                with _deadline():
                    result = outcome(known[name], content, folder)
            except Exception:
                result = traceback.format_exc(-6)
            print(json.dumps(result), file=file)


if __name__ == "__main__":
    _serve(json.load(sys.stdin), Path(sys.argv[1]))
