"""Describe a model or a file of ranges: `jaxrt info`."""

import json
import os
from typing import Any

import click

from ...errors import printable, quoted
from ...io.file_kinds import RANGES, kind_of
from ...pipelines.info import layer_facts, model_facts


@click.command(short_help="Describe a model, or a file of ranges and the records that stretch them.")
@click.argument("path", metavar="MODEL|MINMAX")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
@click.option(
    "--layers", metavar="LAYERS", help="List the layers that `quantize --layer` would select; '*' for all."
)
def command(path: str, layers: str | None, as_json: bool) -> None:
    """Describe a Circle or TFLite file, or an nnpackage, even if jaxrt cannot run it.

    For a min/max file, list each tensor's extremes and the records that they come from. The stretch says
    how many times wider that is than the median record's range.
    """
    from ...ranges.ranges import Ranges
    from .ranges_info import ranges_facts, ranges_lines

    if layers is not None:
        facts, lines = layer_facts(path, layers), layer_lines
    elif os.path.isfile(path) and os.access(path, os.R_OK) and RANGES in kind_of(path).serves_as:
        facts, lines = ranges_facts(Ranges.load(path)), ranges_lines
    else:
        facts, lines = model_facts(path), model_lines
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(lines(facts)))


def layer_lines(facts: dict[str, Any]) -> list[str]:
    lines = []
    for layer in facts["layers"]:
        place = f"subgraph {layer['subgraph']}, " * bool(layer["subgraph"]) + f"op {layer['position']}"
        outputs, weights = (", ".join(map(quoted, layer[key])) for key in ("outputs", "weights"))
        lines.append(f"{place:<7} {layer['kind']:<17} {outputs}" + f" with {weights}" * bool(weights))
    return lines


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
