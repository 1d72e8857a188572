"""`jaxrt info`"""

import json
import math
import os
from collections import Counter
from typing import Any

import click

from ...errors import ModelError, printable, quoted
from ...io import file_kinds as mixups


@click.command(short_help="Describe a model, or a file of ranges and the records that stretch them.")
@click.argument("path", metavar="MODEL|MINMAX")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
def command(path: str, as_json: bool) -> None:
    """Describe a Circle or TFLite file, or an nnpackage, even if jaxrt cannot run it.

    For a min/max file, list each tensor's extremes and the records that they come from. The stretch says
    how many times wider that is than the median record's range.
    """
    from ...ranges.ranges import Ranges
    from .ranges_info import ranges_facts, ranges_lines

    if _is_ranges(path):
        facts, lines = ranges_facts(Ranges.load(path)), ranges_lines
    else:
        facts, lines = model_facts(path), model_lines
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(lines(facts)))


def _is_ranges(path: str) -> bool:
    import h5py

    from ...ranges.formats.minmax_bin import is_dump

    try:
        may_be_ranges = os.path.isfile(path) and (is_dump(path) or h5py.is_hdf5(path))
        return may_be_ranges and not mixups.explain(path, mixups.RANGES)  # Keras saves HDF5 too
    except OSError:
        return False  # reading it as a model reports why


def _tensor_facts(tensor: Any) -> dict[str, Any]:
    facts = {"name": tensor.name, "type": str(tensor.type), "shape": list(tensor.signature)}
    if tensor.is_quantized:
        facts |= {
            "scale": [scale if math.isfinite(scale) else str(scale) for scale in tensor.quantization.scale],
            "zero_point": list(tensor.quantization.zero_point),
        }
    return facts


def model_facts(path: str) -> dict[str, Any]:
    from ...circle import read_graph
    from ...graph import Usage
    from ...runtime.program import unsupported_operators

    graph = read_graph(path, expected="a model or a file of ranges")
    try:
        unsupported = unsupported_operators(graph)
    except ModelError as error:
        raise ModelError(f"{quoted(path)}: {error}") from error
    main = graph.subgraphs[0]
    tensors = [tensor for subgraph in graph.subgraphs for tensor in subgraph.tensors]
    constants = [tensor for tensor in tensors if tensor.usage is Usage.CONSTANT]
    activations = [tensor for tensor in tensors if tensor.usage in (Usage.INPUT, Usage.OUTPUT)]
    operators = Counter(op.label for subgraph in graph.subgraphs for op in subgraph.operators)
    return {
        "format_version": 1,
        "description": graph.description,
        "inputs": [_tensor_facts(tensor) for tensor in main.input_tensors],
        "outputs": [_tensor_facts(tensor) for tensor in main.output_tensors],
        "subgraphs": [
            {"name": s.name, "operators": len(s.operators), "tensors": len(s.tensors)}
            for s in graph.subgraphs
        ],
        "signatures": [
            {
                "key": s.key,
                "subgraph": s.subgraph,
                "inputs": list(dict(s.inputs)),
                "outputs": list(dict(s.outputs)),
            }
            for s in graph.signatures
        ],
        "metadata": [entry.name for entry in graph.metadata],
        "operators": dict(operators.most_common()),
        "unsupported": unsupported,
        "constant_bytes": sum({id(t.raw): t.byte_size or 0 for t in constants if t.raw is not None}.values()),
        "activations": len(activations),
        "quantized_activations": sum(tensor.is_quantized for tensor in activations),
        "activations_with_ranges": sum(bool(t.quantization and t.quantization.min) for t in activations),
    }


def model_lines(facts: dict[str, Any]) -> list[str]:
    rows = [("description", printable(facts["description"]))] if facts["description"] else []
    for side in ("input", "output"):
        for position, tensor in enumerate(facts[f"{side}s"]):
            text = f"{quoted(tensor['name'])} {tensor['type']}{tensor['shape']}"
            if len(tensor.get("scale", ())) == len(tensor.get("zero_point", ())) == 1:
                text += f", scale {float(tensor['scale'][0]):.6g}, zero point {tensor['zero_point'][0]}"
            rows.append((f"{side} {position}", text))
    for signature in facts["signatures"]:
        inputs, outputs = (", ".join(map(quoted, signature[side])) for side in ("inputs", "outputs"))
        text = f"{quoted(signature['key'])}: subgraph {signature['subgraph']}, ({inputs}) -> ({outputs})"
        rows.append(("signature", text))
    for index, subgraph in enumerate(facts["subgraphs"]):
        name = f"{quoted(subgraph['name'])}: " if subgraph["name"] else ""
        rows.append(
            (f"subgraph {index}", f"{name}{subgraph['operators']} operators, {subgraph['tensors']} tensors")
        )
    rows += [
        ("operators", ", ".join(f"{label} {count}" for label, count in facts["operators"].items()) or "none"),
        ("constants", f"{facts['constant_bytes']:,} bytes"),
        (
            "activations",
            f"{facts['activations']}, of which {facts['quantized_activations']} quantized "
            f"and {facts['activations_with_ranges']} with a recorded range",
        ),
    ]
    if facts["metadata"]:
        rows.append(("metadata", ", ".join(map(quoted, facts["metadata"]))))
    rows.append(("unsupported", printable(", ".join(facts["unsupported"])) or "none"))
    return [f"{label:<13}{text}" for label, text in rows]
