"""Top-1 accuracy of quantized models, run in exact integers.

usage: python benchmarks/accuracy.py ZOO

ZOO has a folder for each model, with model.circle and labelled.npz (`x`, `y`, and if `x` is stored
quantized, `scale` and `zero_point`). Every fourth record calibrates, and the others are scored.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import jaxrt
from jaxrt.circle import serialize_graph

MODELS = ("resnet8", "kws")
FLOAT_ENDS = {"input_type": "float32", "output_type": "float32"}
COLUMNS = {
    "uint8, layer": {"dtype": "uint8", "granularity": "layer"},
    "uint8, channel": {"dtype": "uint8"},
    "int16, channel": {"dtype": "int16"},
    "int8, channel": {"dtype": "int8"},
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


def row(folder: Path) -> tuple[list[str], bool]:
    """The table's cells, and whether all is within a point of float and LiteRT agrees."""
    x, y = labelled(folder)
    calibrates = np.arange(len(x)) % 4 == 0
    calibration, x, y = x[calibrates], x[~calibrates], y[~calibrates]
    model = jaxrt.load(folder / "model.circle")
    models = {"float": model}
    models |= {name: jaxrt.quantize(model, calibration, **FLOAT_ENDS, **how) for name, how in COLUMNS.items()}
    models["int4"] = jaxrt.quantize(model, weights_only="int4")
    results = {name: outputs(candidate, x) for name, candidate in models.items()}
    top1 = {name: 100 * np.mean(scores.argmax(-1) == y) for name, scores in results.items()}
    agreeing = (litert_outputs(models["int8, channel"], x) == results["int8, channel"]).all(-1).sum()
    holds = agreeing == len(x) and all(top1[name] >= top1["float"] - 1 for name in COLUMNS)
    return [folder.name, *(f"{score:.1f}" for score in top1.values()), f"{agreeing} of {len(x)}"], holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    zoo = parser.parse_args().zoo
    header = ["Model", "float", *COLUMNS, "int4 weights only", "int8 equal in LiteRT"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    status = 0
    for name in MODELS:
        cells, holds = row(zoo / name)
        print(f"| {' | '.join(cells)} |", flush=True)
        status |= not holds
    return status


if __name__ == "__main__":
    sys.exit(main())
