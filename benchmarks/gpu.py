"""Test and time jaxrt on a GPU machine that is offline, and write one JSON report.

usage: python benchmarks/gpu.py pack                                      (where pip works)
       python benchmarks/gpu.py run [-o FILE] [--device cpu] [--quick]    (there, in a copy of the tree)

That machine needs JAX with CUDA, h5py, flatbuffers, click, tqdm and pytest. `pack` puts the other packages,
which are pure Python, into .offline/. The networks have random weights. The exit status is 1 if a step fails.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent
PACKED = CHECKOUT / ".offline"
LACKING = ("circle-schema", "webencodings")
RECORDS = 4096  # 2.5 GB of images, and near a second at the target
REPEATS = 3
SECONDS = 570  # for all steps, of which none may take over half


def device_name(device: str) -> str:
    """Raises a JaxrtError if there is none."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests need the card too
    from jaxrt.backends.devices import describe_device, find_devices

    return describe_device(find_devices(device)[0])


def throughput(network: str, device: str, quick: bool) -> dict[str, Any]:
    """Records start in host memory, and every range is back there when the clock stops."""
    from networks import NETWORKS, loaded, random_records

    import jaxrt

    name = device_name(device)
    graph = NETWORKS[network](small=quick)
    model, records = loaded(graph), random_records(graph, 64 if quick else RECORDS)
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        jaxrt.calibrate(model, records, device=device)
        seconds.append(time.perf_counter() - start)
    first, best = seconds[0], min(seconds[1:])
    return {"device": name, "records": len(records), "rate": len(records) / best, "start_up": first - best}


def pack() -> int:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    install = ["install", "--no-deps", "--no-compile", "--upgrade", "--target", str(PACKED)]
    wanted = [need for need in project["dependencies"] if need.startswith(LACKING)]
    status = subprocess.run([sys.executable, "-m", "pip", *install, *wanted]).returncode
    if status == 0:
        (PACKED / ".gitignore").write_text("*\n")
        (facts := PACKED / "jaxrt.dist-info").mkdir(exist_ok=True)  # a checkpoint notes the version
        (facts / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: jaxrt\nVersion: {project['version']}\n"
        )
    return status


def steps(device: str, quick: bool) -> dict[str, list[str]]:
    """Python's arguments for each, the most telling first. All but the tests print JSON."""
    small = ["--quick"] if quick else []
    timing = "import gpu, json; print(json.dumps(gpu.throughput({!r}, {!r}, {})))"
    tests = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/gpu/test_on_gpu.py"]
    return {
        "selftest": ["-m", "jaxrt.cli.main", "selftest", "--device", device, *small],
        "resnet18": ["-c", timing.format("resnet18", device, quick)],
        "tests": tests + (["-k", "public or sums"] if quick else []),
        "host": ["benchmarks/gpu_host.py", *small],
        **{name: ["-c", timing.format(name, device, quick)] for name in ("mobilenet", "transformer")},
    }


def run(device: str, quick: bool, output: Path, seconds: float) -> int:
    """Each step has a process of its own, and the report is written after each, so a crash loses little."""
    deadline, report = time.monotonic() + seconds, {}
    for name, arguments in steps(device, quick).items():
        paths = [CHECKOUT, PACKED, *([CHECKOUT / "benchmarks"] if arguments[0] == "-c" else [])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "JAXRT_TEST_DEVICE": device,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        started = time.monotonic()
        limit = max(0, min(seconds / 2, deadline - started))
        try:
            command = [sys.executable, *arguments]
            done = subprocess.run(
                command, cwd=CHECKOUT, env=environment, stdout=subprocess.PIPE, text=True, timeout=limit
            )
            passed, result = done.returncode == 0, done.stdout
        except subprocess.TimeoutExpired:
            passed, result = False, f"stopped after {limit:.0f} s"
        result = json.loads(result) if result.startswith("{") else result.splitlines()[-200:]
        report[name] = {"passed": passed, "seconds": round(time.monotonic() - started), "result": result}
        output.write_text(json.dumps(report, indent=2))
        print(f"{name}: {'passed' if passed else 'FAILED'}", file=sys.stderr)
    return 0 if all(step["passed"] for step in report.values()) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("pack", "run"))
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu.json"), metavar="FILE")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu rehearses the run")
    parser.add_argument("--quick", action="store_true", help="small networks; the figures mean nothing")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="when to give up")
    given = parser.parse_args()
    return pack() if given.action == "pack" else run(given.device, given.quick, given.output, given.seconds)


if __name__ == "__main__":
    sys.exit(main())
