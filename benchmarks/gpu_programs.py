"""Compile jaxrt's programs for an H100 on a machine that has none, and print what the compiler says.

usage: python benchmarks/gpu_programs.py [--zoo FOLDER] [--conformance FOLDER] [--methods] [--only GLOB]

Each folder holds a folder for each model, with model.circle and inputs.h5. Nothing runs on a GPU, so a
rate is a bound from the card's data sheet. The exit status is 1 if a program does not compile or has a fault.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import h100
import jax
import zoo
from networks import NETWORKS, loaded, random_records
from tables import markdown

import jaxrt
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.runner import RunOptions, output_runner

BATCH = 256
Work = Callable[[], Any]


def infer(model: "jaxrt.Model", data: Any, batch_size: int) -> None:
    runner = output_runner(model, RunOptions(batch_size=batch_size))
    list(runner.stream(open_records(data, model, None).batches(runner.batch_size)))


def speed_set(folder: Path, only: str, assemble: bool) -> str:
    rows = []
    for name in (name for name in zoo.SPEED_SET if fnmatch(name, only)):
        model, data = jaxrt.load(folder / name / "model.circle"), folder / name / "inputs.h5"
        plain, calibrating = (
            h100.programs_of(partial(work, model, data, batch_size=BATCH), h100.BATCH_PROGRAM, whole)[-1]
            for work, whole in ((infer, False), (jaxrt.calibrate, assemble))
        )
        kernels = len(plain.kernels), len(calibrating.kernels)
        moved = plain.bytes_moved / BATCH, calibrating.bytes_moved / BATCH
        operations = calibrating.operations / BATCH
        seconds = max(moved[1] / h100.BANDWIDTH, operations / h100.FLOAT32_RATE)
        rows.append(
            [
                name,
                f"{kernels[0]} / {kernels[1]} ({kernels[1] / kernels[0]:.2f})",
                f"{moved[0] / 1e6:.1f} / {moved[1] / 1e6:.1f} ({moved[1] / moved[0]:.2f})",
                f"{operations / 1e6:,.0f}",
                f"{calibrating.peak_bytes / 1e6:,.0f}" if assemble else "",
                f"{float(f'{1 / seconds:.2g}'):,.0f}",
            ]
        )
        print(*rows[-1], sep=" | ", file=sys.stderr)
    header = [
        "Kernels",
        "MB moved a record",
        "Million operations a record",
        "Peak MB",
        "Estimated bound, records/s",
    ]
    return markdown(["Model", *header], rows)


def conformance_cases(folder: Path, only: str) -> Iterator[tuple[str, Work]]:
    """Those with stored outputs. Calibration computes every tensor, and so covers inference."""
    facts = json.loads((folder / "index.json").read_text())["cases"]
    for case in sorted(path.parent for path in folder.glob(f"{only}/expected.npz")):
        if facts[case.name].get("reliable", True):
            yield case.name, partial(jaxrt.calibrate, case / "model.circle", case / "inputs.h5", batch_size=4)


def methods(only: str) -> Iterator[tuple[str, Work]]:
    """Every public way to run a model, on small networks."""

    def loss(model: "jaxrt.Model", x: Any) -> Any:
        return model(x)[0].sum()

    for network, build in NETWORKS.items():
        graph = build(small=True)
        model, data = loaded(graph), random_records(graph, 16)
        quantize = partial(jaxrt.quantize, model, data, force=True)
        works: dict[str, Work] = {
            "details": partial(jaxrt.calibrate, model, data, histograms=True, channels=True),
            "masked": partial(jaxrt.calibrate, model, data, plain=True),
            "call": partial(model, data[:1]),
            "gradient": lambda model=model, x=data[:1]: jax.jit(jax.grad(loss))(model, x),
            "fast": quantize,
            "best": partial(quantize, scheme="w4a8", effort="best"),
            "tune": partial(quantize, effort="none", tune=True, tune_steps=2),
        }
        for dtype in ("uint8", "int8", "int16"):
            made = partial(quantize, dtype=dtype, effort="none")
            works[dtype] = lambda model=model, made=made, data=data: jaxrt.compare(model, made(), data)
        yield from ((label, w) for name, w in works.items() if fnmatch(label := f"{network}/{name}", only))


def compiles(works: Iterator[tuple[str, Work]], until: str | None, assemble: bool) -> bool:
    """Print a line for each piece of work that has a fault, and the totals."""
    outcomes: Counter[str] = Counter()
    for name, work in works:
        try:
            programs = h100.programs_of(work, until, assemble)
        except (jaxrt.JaxrtError, jax.errors.JaxRuntimeError, h100.CallsHost) as error:
            outcome, detail = "refused" if isinstance(error, jaxrt.JaxrtError) else "FAILED", str(error)[:200]
        else:
            detail = ", ".join(sorted({program.name for program in programs if program.rounded_products}))
            is_staged = until and until not in {program.name for program in programs}
            outcome = "TF32" if detail else "record by record" if is_staged else "compiled"
            outcomes["programs"] += len(programs)
        outcomes[outcome] += 1
        if outcome != "compiled":
            print(f"{name}: {outcome} {detail}", flush=True)
    print(dict(outcomes))
    return not (outcomes["FAILED"] or outcomes["TF32"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--zoo", type=Path, help="print the table of the speed set")
    parser.add_argument("--conformance", type=Path, help="compile every case")
    parser.add_argument("--methods", action="store_true", help="calls, gradients, quantizing and comparing")
    parser.add_argument("--only", default="*", metavar="GLOB")
    parser.add_argument("--quick", action="store_true", help="stop before machine code; no peak memory")
    arguments = parser.parse_args()
    only, assemble, passed = arguments.only, not arguments.quick, True
    warnings.simplefilter("ignore", jaxrt.JaxrtWarning)
    if arguments.zoo:
        print(speed_set(arguments.zoo, only, assemble))
    if arguments.conformance:
        passed &= compiles(conformance_cases(arguments.conformance, only), h100.BATCH_PROGRAM, assemble)
    if arguments.methods:
        passed &= compiles(methods(only), None, assemble)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
