"""Mixed precision on a transformer that uint8 ruins.

usage: python benchmarks/mixed.py ZOO

ZOO/minilm_l6 has model.circle and inputs.h5. It is optimized first. Records 4 to 7 calibrate, and are all
that the search sees. Records 0 to 3 score the integer model. Exits 1 if the embedding's mean cosine
on those is under 0.99.
"""

import argparse
import sys
import time
from pathlib import Path

import h5py
import numpy as np

import jaxrt

EMBEDDING = 1
GOAL = 0.99
BUDGET = 0.993  # four records are few, so ask more of them than the unseen ones must give


def records(path: Path) -> list[tuple[np.ndarray, ...]]:
    with h5py.File(path) as file:
        groups = [file["value"][str(number)] for number in range(8)]
        return [tuple(group[str(i)][()] for i in range(len(group))) for group in groups]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    folder = parser.parse_args().zoo / "minilm_l6"
    model, data = jaxrt.optimize(jaxrt.load(folder / "model.circle")), records(folder / "inputs.h5")

    started = time.perf_counter()
    found = jaxrt.mix_precision(model, data[4:], cosine=BUDGET, outputs=EMBEDDING, progress=True)
    seconds = time.perf_counter() - started
    unseen = jaxrt.compare(model, found.model, data[:4], outputs_only=True).outputs[EMBEDDING].cosine

    print("| Layers in int16 | Cosine on records 4 to 7 | On records 0 to 3 | Time |\n|---|---|---|---|")
    share = f"{found.promoted} of {found.layers} ({found.promoted / found.layers:.0%})"
    print(f"| {share} | {found.cosine:.4f} | {unseen:.4f} | {seconds:.0f} s |")
    return int(unseen < GOAL)


if __name__ == "__main__":
    sys.exit(main())
