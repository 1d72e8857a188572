"""Run the GPU tests, then time calibration on the GPU. Needs jaxrt with its cuda extra, and pytest.

usage: python benchmarks/gpu.py [--device cpu] [--quick]

The networks have random weights, so nothing is downloaded. Records start in host memory, and every range
is back there when the clock stops. The exit status is 1 if there is no GPU or a test fails.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from networks import NETWORKS, loaded, random_records
from tables import H100_TARGET, gpu_verdict, markdown

import jaxrt

CHECKOUT = Path(__file__).resolve().parent.parent
RECORDS = 4096  # 2.5 GB of images, and near a second at the target
REPEATS = 3


def device_name(device: str) -> str:
    """Raises a JaxrtError if there is none."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests need the card too
    from jaxrt.backends.devices import describe_device, find_devices

    return describe_device(find_devices(device)[0])


def throughput(network: str, device: str, quick: bool) -> dict[str, Any]:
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


def tests_pass(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not zoo", "tests/gpu"]
    environment = os.environ | {"JAXRT_TEST_DEVICE": device}
    return subprocess.run(command, cwd=CHECKOUT, env=environment, stdout=sys.stderr).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu", help="cpu tries the script out")
    parser.add_argument("--quick", action="store_true", help="small networks; the figures mean nothing")
    parser.add_argument("--no-tests", action="store_true", help="only the timing")
    arguments = parser.parse_args()
    try:
        name = device_name(arguments.device)
    except jaxrt.JaxrtError as error:
        print(f"{error} To try this script without one, pass --device cpu --quick.", file=sys.stderr)
        return 1
    passed = arguments.no_tests or tests_pass(arguments.device)
    rows = []
    for network in NETWORKS:
        print(f"timing {network}", file=sys.stderr)
        found = throughput(network, arguments.device, arguments.quick)
        verdict = "not judged" if arguments.quick else gpu_verdict(found)
        target = f"{H100_TARGET:,} on an H100: {verdict}" if network == "resnet18" else ""
        rows.append([network, found["records"], f"{found['rate']:,.0f}", f"{found['start_up']:.1f}", target])
    print(f"Calibration on {name}, full float32, records in host memory, best of {REPEATS}.\n")
    print(markdown(["Network", "Records", "Records a second", "Start-up, s", "Target"], rows))
    if not passed:
        print("\nThe tests FAILED, so these figures may be for wrong results.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
