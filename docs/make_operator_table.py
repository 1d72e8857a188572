"""Rewrite the generated parts of operators.md from the registry. With --check, only compare."""

import argparse
import re
import sys
import textwrap
from pathlib import Path

from jaxrt.circle.tables import codes_of
from jaxrt.io.files import atomic_path
from jaxrt.ops.core.registry import KERNELS, Kernel
from jaxrt.ops.quantized.registry import EXACT, TYPES
from jaxrt.runtime.program import CONTROL_KINDS, RESOURCE_KINDS

PAGE = Path(__file__).with_name("operators.md")
RUNTIME_NOTES = dict.fromkeys(CONTROL_KINDS, "runs subgraphs") | dict.fromkeys(RESOURCE_KINDS, "state")
NO_OPERATORS = {"CUSTOM", "PLACEHOLDER_FOR_GREATER_OP_CODES"}


def notes(kernel: Kernel) -> str:
    traits = {"weights": kernel.weights, "state": kernel.mutates, "dynamic": kernel.dynamic}
    found = [name for name, holds in traits.items() if holds]
    if kernel.host and not kernel.dynamic:
        found.append("host " + ", ".join(map(str, kernel.host)))
    return "; ".join(found)


def table() -> str:
    rows = {kind: ["as is"] * len(TYPES) + [note] for kind, note in RUNTIME_NOTES.items()}
    for label, kernel in KERNELS.items():
        rows[label] = [*("exact" if (label, type) in EXACT else "via float" for type in TYPES), notes(kernel)]
    labels = sorted(rows, key=lambda label: (label.startswith("CUSTOM:"), label))
    custom = sum(label.startswith("CUSTOM:") for label in labels)
    lines = [["Operator", *map(str, TYPES), "Notes"], ["---"] * (len(TYPES) + 2)]
    lines += [[f"`{label}`", *rows[label]] for label in labels]
    heading = f"jaxrt runs {len(labels) - custom} built-in operators and {custom} custom ones.\n\n"
    return heading + "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def refused() -> str:
    kinds = sorted(codes_of("BuiltinOperator").keys() - KERNELS.keys() - RUNTIME_NOTES.keys() - NO_OPERATORS)
    return textwrap.fill(", ".join(f"`{kind}`" for kind in kinds) + ".", 110)


def regenerated(page: str) -> str:
    for name, text in (("table", table()), ("refused", refused())):
        page, count = re.subn(f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\2", page)
        if count != 1:
            sys.exit(f"{PAGE} needs one pair of the markers <!-- {name} --> and <!-- end -->")
    return page


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date")
    check = parser.parse_args().check
    old = PAGE.read_text(encoding="utf-8")
    new = regenerated(old)
    if new != old and check:
        sys.exit(f"{PAGE} is out of date: run python docs/make_operator_table.py")
    if new != old:
        with atomic_path(PAGE) as path:
            Path(path).write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main()
