"""jaxrt's speed targets beside its peers, as Markdown. Linux only; run it on a quiet machine.

usage: python benchmarks/speed.py ZOO [--only SECTION ... | --all] [--models NAME ...] [--quick] [--json]

ZOO has a folder for each model, with model.circle and inputs.h5. LiteRT (ai-edge-litert) is needed; onert,
and onnx with onnxruntime, are measured if they are installed.

Every time is wall-clock time in a fresh process that is pinned to its cores. The contenders get the same
records, warm up once, take turns, and each counts with its best pass. The exit status is 1 if a section
fails, as it does when ranges differ from LiteRT's; a missed target is no failure.

Much of the time goes into compiling off the clock. With JAX_COMPILATION_CACHE_DIR set, a second run is
spared that; the sections that time compiling ignore it.
"""

import argparse
import compileall
import json
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import report
import sections
import targets
import workloads
from sections import Bench, Effort, Figures
from stopwatch import ONE_CORE, Worker
from zoo import SPEED_SET

import jaxrt

_PACKAGES = ("jaxrt", "jax", "ai-edge-litert", "onert", "onnxruntime")


def measure(folders: list[Path], wanted: list[str], effort: Effort) -> Figures:
    started = time.monotonic()
    failures: list[str] = []
    figures: Figures = {"models": {}, "failures": failures}

    def attempt(what: str, section: Callable[..., Any], *arguments: Any) -> Any:
        """One section's failure does not cost the figures of the others."""
        print(f"{time.monotonic() - started:4.0f} s: measuring {what}", file=sys.stderr, flush=True)
        try:
            return section(*arguments)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"{what}: {type(error).__name__}: {' '.join(str(error).split())}")
            return {}

    def model(folder: Path) -> Figures:
        with tempfile.TemporaryDirectory() as scratch, Worker(ONE_CORE) as worker:
            count = sections.records_per_pass(worker, folder, effort)
            long_count = count if effort == sections.QUICK else worker.call(workloads.long_job, folder, count)
            bench = Bench(folder, Path(scratch), worker, effort, count, long_count)
            found = {name: attempt(f"{folder.name}, {name}", run, bench) for name, run in by_model.items()}
            return found | worker.call(workloads.facts, folder) | {"records": long_count}

    if by_model := {name: run for name, run in sections.BY_MODEL.items() if name in wanted}:
        figures["models"] = {folder.name: attempt(folder.name, model, folder) for folder in folders}
    once = {
        "export": partial(sections.export, folders[0]),
        "compile": sections.compile_time,
        "compile-weights": sections.compile_by_weights,
        "gpu": sections.on_gpu,
    }
    return figures | {name: attempt(name, run, effort) for name, run in once.items() if name in wanted}


def setting() -> Figures:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    installed = {name: version for name in _PACKAGES for version in _version(name)}
    return {"processor": next(names, platform.machine()), "versions": installed}


def _version(package: str) -> list[str]:
    return [found.version for found in metadata.distributions(name=package)][:1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    several = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--only", choices=sections.NAMES, metavar="SECTION", help=", ".join(sections.NAMES), **several
    )
    parser.add_argument("--all", action="store_true", help=f"not only {', '.join(sections.MAIN)}")
    parser.add_argument("--models", metavar="NAME", help=", ".join(SPEED_SET), **several)
    parser.add_argument("--quick", action="store_true", help="try the script out; the figures mean nothing")
    parser.add_argument("--json", action="store_true", help="print the raw figures, in seconds and bytes")
    arguments = parser.parse_args()
    names = arguments.models or (["kws"] if arguments.quick else SPEED_SET)
    folders = [arguments.zoo.resolve() / name for name in names]
    for path in (folder / file for folder in folders for file in ("model.circle", "inputs.h5")):
        if not path.is_file():
            parser.error(f"there is no {path}")
    if not find_spec("ai_edge_litert"):
        parser.error("LiteRT is the yardstick: install ai-edge-litert")

    effort = sections.QUICK if arguments.quick else Effort()
    figures = {"version": 2, "quick": arguments.quick, "effort": asdict(effort), **setting()}
    compileall.compile_dir(jaxrt.__path__[0], quiet=2)  # as installing does; a checkout may have no bytecode
    wanted = arguments.only or (sections.NAMES if arguments.all else sections.MAIN)
    figures |= measure(folders, wanted, effort)
    if arguments.json:
        print(json.dumps(figures | {"targets": [row._asdict() for row in targets.judge(figures)]}, indent=1))
    else:
        print(report.page(figures))
    return 1 if figures["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
