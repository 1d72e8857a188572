"""Top-1 accuracy of models quantized at effort "none", run in exact integers.

usage: python benchmarks/accuracy.py ZOO [--seed N] [--models NAME ...] [--only-tuned]

ZOO has a folder for each model, with model.circle and labelled.npz (`x`, `y`, and if `x` is stored
quantized, `scale` and `zero_point`). Every fourth record calibrates, and the others are scored.
"""

import argparse
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import jaxrt
from jaxrt.circle import serialize_graph

MODELS = ("resnet8", "kws")
PLAIN = {"effort": "none", "input_type": "float32", "output_type": "float32"}
COLUMNS = {
    "uint8, layer": {"dtype": "uint8", "granularity": "layer"},
    "uint8, channel": {"dtype": "uint8"},
    "int16, channel": {"dtype": "int16"},
    "int8, channel": {"dtype": "int8"},
}
# The options, the points of top-1 that the tuned model may lose, and its least agreement with float.
TUNED = {
    "int4 weights only": ({"weights_only": "int4"}, 2.34, 0),
    "uint8, layer": (PLAIN | COLUMNS["uint8, layer"], 1, 97),
}


def labelled(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(folder / "labelled.npz") as stored:
        x = (stored["x"].astype(np.float32) - stored.get("zero_point", 0)) * stored.get("scale", 1)
        return x.astype(np.float32), stored["y"]


def outputs(model: jaxrt.Model, x: np.ndarray) -> np.ndarray:
    return np.concatenate([model(record[None])[0] for record in x])


def litert_outputs(model: jaxrt.Model, x: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(
        model_content=serialize_graph(model.graph, tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    results = []
    for record in x:
        interpreter.set_tensor(model.inputs[0].index, record[None])
        interpreter.invoke()
        results.append(interpreter.get_tensor(model.outputs[0].index))
    return np.concatenate(results)


def split(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The calibration records; the scored ones, and their labels."""
    x, y = labelled(folder)
    calibrates = np.arange(len(x)) % 4 == 0
    return x[calibrates], x[~calibrates], y[~calibrates]


def untuned_row(folder: Path) -> tuple[list[str], bool]:
    """The table's cells, and whether all is within a point of float and LiteRT agrees."""
    calibration, x, y = split(folder)
    model = jaxrt.load(folder / "model.circle")
    models = {"float": model}
    models |= {name: jaxrt.quantize(model, calibration, **PLAIN, **how) for name, how in COLUMNS.items()}
    models["int4"] = jaxrt.quantize(model, weights_only="int4")
    results = {name: outputs(candidate, x) for name, candidate in models.items()}
    top1 = {name: 100 * np.mean(scores.argmax(-1) == y) for name, scores in results.items()}
    agreeing = (litert_outputs(models["int8, channel"], x) == results["int8, channel"]).all(-1).sum()
    holds = agreeing == len(x) and all(top1[name] >= top1["float"] - 1 for name in COLUMNS)
    return [folder.name, *(f"{score:.1f}" for score in top1.values()), f"{agreeing} of {len(x)}"], holds


def tuned_row(folder: Path, seed: int) -> tuple[list[str], bool]:
    """Each cell has the top-1, and in brackets how often the class is the float model's."""
    calibration, x, y = split(folder)
    model = jaxrt.load(folder / "model.circle")
    classes = outputs(model, x).argmax(-1)
    cells, holds = [folder.name, f"{100 * np.mean(classes == y):.1f}"], True
    for name, (how, allowed_loss, least_agreement) in TUNED.items():
        untuned = jaxrt.quantize(model, None if "weights_only" in how else calibration, **how)
        started, cpu_started = time.perf_counter(), time.process_time()
        tuned = jaxrt.quantize(model, calibration, **how, tune=True, seed=seed, progress=True)
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        print(
            f"{folder.name}, {name}: tuned in {seconds:.0f} s ({cpu_seconds:.0f} s of CPU)", file=sys.stderr
        )
        for candidate in (untuned, tuned):
            found = outputs(candidate, x).argmax(-1)
            top1, agreement = 100 * np.mean(found == y), 100 * np.mean(found == classes)
            cells.append(f"{top1:.1f} ({agreement:.1f})")
        holds &= top1 >= 100 * np.mean(classes == y) - allowed_loss and agreement >= least_agreement
    return cells, holds


def print_table(header: list[str], rows: Iterable[tuple[list[str], bool]]) -> bool:
    print(f"| {' | '.join(['Model', 'float', *header])} |\n|{'---|' * (2 + len(header))}")
    all_hold = True
    for cells, holds in rows:
        print(f"| {' | '.join(cells)} |", flush=True)
        all_hold &= holds
    print()
    return all_hold


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="for tuning")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="NAME")
    parser.add_argument("--only-tuned", action="store_true", help="leave out the first table")
    arguments = parser.parse_args()
    folders = [arguments.zoo / name for name in arguments.models]
    header = [*COLUMNS, "int4 weights only", "int8 equal in LiteRT"]
    holds = arguments.only_tuned or print_table(header, map(untuned_row, folders))
    header = [title for name in TUNED for title in (name, f"{name}, tuned")]
    holds &= print_table(header, (tuned_row(folder, arguments.seed) for folder in folders))
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
