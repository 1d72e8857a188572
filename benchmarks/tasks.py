"""The accuracy, time and memory of `jaxrt quantize` on real PyTorch networks, as Markdown. Linux only.

usage: python benchmarks/tasks.py TOOL [RUN ...]

`TOOL make NAME` must have put a task's model.circle and calibration.npz in ~/.cache/jaxrt-tasks/NAME, and
`TOOL score NAME MODEL` prints its figures as JSON. A RUN is a key of RUNS; by default, all. Each is the whole
command in a fresh process, with no compile cache. The exit status is 1 if one misses its target.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jaxrt
from jaxrt.accuracy.work import work_by_width
from jaxrt.graph.edit.opening import open_drafts
from jaxrt.quantization.embeddings import heads

Figures = dict[str, Any]
Target = Callable[[Figures], bool]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrt-tasks"
LIMITS, LANGUAGE_LIMITS, MOST_SECONDS_AT_BEST = (4, 300), (6, 900), 1800  # GiB and seconds


def top1(points: float, agreement: float = 0) -> Target:
    return lambda found: found["float"] - found["top1"] <= points and found["agreement"] >= agreement


def cosine(least: float) -> Target:
    return lambda found: found["cosine"] >= least


def perplexity(times: float, megabytes: float = math.inf) -> Target:
    return lambda found: found["perplexity"] <= times * found["float"] and found["megabytes"] < megabytes


# By "task.format[:scheme[:effort[:group size]]]".
RUNS: dict[str, Target] = {
    "resnet18.circle": top1(1, agreement=96),
    "mobilenetv3.circle": top1(3),
    "distilbert.circle": top1(100, agreement=98.5),
    "minilm.circle": cosine(0.99),
    "dinov2.circle": cosine(0.95),
    "resnet18.tflite": top1(1, agreement=96),
    "mobilenetv3.tflite": top1(3),
    "minilm.tflite": cosine(0.99),
    "dinov2.circle:w8a16": cosine(0.995),
    "mobilenetv3.circle:w8a8:best": top1(1.5),
    "resnet18.circle:w4a8:best": top1(3),
    "smollm2.circle:w8a16": perplexity(1.02),
    "smollm2.circle:w8a8": perplexity(1.15),
    "smollm2.circle:w4a16": perplexity(1.25),
    "smollm2.circle:w4a16:best": perplexity(1.13),
    "smollm2.circle:w4:fast:32": perplexity(1.12, megabytes=110),
}


def share_in(scheme: str, path: str) -> float:
    """Of the multiply-adds, but for those of a language model's output head."""
    (draft, *_) = open_drafts(jaxrt.load(path).graph)
    subgraph = draft.subgraph
    for head in heads(draft):
        subgraph = replace(subgraph, outputs=(head.sources[0].tensor.index,))
    return work_by_width(subgraph).get(scheme if "a" in scheme else f"{scheme}a32", 0)


def measure(tool: str, run: str, folder: str) -> bool:
    file, *chosen = run.split(":")
    task, output = Path(file).stem, os.path.join(folder, file)
    command = [sys.executable, "-m", "jaxrt.cli.main", "quantize", str(CACHE / task / "model.circle")]
    command += ["--data", str(CACHE / task / "calibration.npz"), "-o", output]
    command += [
        f"--{flag}={value}" for flag, value in zip(("scheme", "effort", "group-size"), chosen, strict=False)
    ]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"JAXRT_CACHE": "off"})
    _, status, usage = os.wait4(process.pid, 0)
    seconds, gigabytes = time.perf_counter() - started, usage.ru_maxrss / 2**20
    if status:
        print(f"| {run} | failed | | | | missed |", flush=True)
        return False
    found = json.loads(subprocess.check_output([sys.executable, tool, "score", task, output]))
    scheme = chosen[0] if chosen else "w8a8"
    share = share_in(scheme, output)
    most_gigabytes, most_seconds = LANGUAGE_LIMITS if "perplexity" in found else LIMITS
    in_time = seconds < (MOST_SECONDS_AT_BEST if "best" in chosen else most_seconds)
    is_scheme = share >= 0.9 and not (found["float_operators"] and "a" in scheme)
    is_met = RUNS[run](found) and is_scheme and in_time and gigabytes < most_gigabytes
    figures = ", ".join(
        f"{key} {found[key]}"
        for key in ("top1", "perplexity", "float", "agreement", "cosine", "megabytes")
        if key in found
    )
    cells = (
        run,
        figures,
        f"{share:.1%}",
        f"{seconds:.0f} s",
        f"{gigabytes:.1f} GiB",
        "met" if is_met else "missed",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_met


def main() -> int:
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(RUNS):
        sys.exit(f"{__doc__}\nRuns: {', '.join(RUNS)}")
    print("| Run | Result | In the scheme | Time | Memory | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(sys.argv[1], run, folder) for run in sys.argv[2:] or RUNS]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
