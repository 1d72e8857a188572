"""What a per-layer configuration can promote, and that configuration."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...analysis import structure
from ...errors import DataError, quoted, warn
from ...graph import Graph
from ...io.files import PathLike, atomic_path
from ...quantization.settings import Config, Precision
from .planning import PROMOTED, Planner, edge_name


@dataclass(frozen=True)
class Choice:
    """A name in the configuration. Where the file repeats it, it stands for several layers.

    `layers` are the planner's names for them. `depth` is the longest path from an input to any of them.
    """

    name: str
    layers: tuple[str, ...]
    depth: int


def find_choices(graph: Graph, planner: Planner) -> list[Choice]:
    """In the order of execution, for the layers that are integer. `graph` is the model as its file has it."""
    plan = planner.plan(())
    names_of: dict[str, list[str]] = {}
    depths: dict[str, int] = {}
    for s in planner.graph.reachable(planner.entry):
        subgraph = planner.graph.subgraphs[s]
        depth_of = structure.depths(subgraph)
        for op in subgraph.operators:
            outputs = [subgraph.tensors[index] for index in op.outputs]
            reads_integers = outputs and any(
                edge_name(outputs[0].name, position) in plan for position in range(len(op.inputs))
            )
            # A comparison is a layer, but not an operator that stays float between two conversions.
            if any(t.name in plan for t in outputs) or (
                reads_integers and not any(t.type.is_float for t in outputs)
            ):
                names_of[outputs[0].name] = [planner.file_names[tensor.name] for tensor in outputs]
                depths[outputs[0].name] = max(depth_of.get(index, 0) for index in op.outputs)

    uses = Counter(name for names in names_of.values() for name in set(names))
    layers_named: dict[str, list[str]] = {}
    for layer, names in names_of.items():
        layers_named.setdefault(max(names, key=uses.__getitem__), []).append(layer)
    choices = [
        Choice(name, tuple(layers_named[name]), max(depths[layer] for layer in layers_named[name]))
        for name in _accepted(list(layers_named), graph)
    ]
    if shared := [choice for choice in choices if len(choice.layers) > 1]:
        warn(
            f"{sum(len(choice.layers) for choice in shared)} layers share their names, such as "
            f"{quoted(shared[0].name)}. A configuration cannot tell them apart, so those of one name are "
            "promoted together. Give each tensor a name of its own."
        )
    return choices


def _accepted(names: list[str], graph: Graph) -> list[str]:
    """Those that the quantizer takes in one list. It refuses a name that a WHILE has too, for one."""

    def accepts(listed: list[str]) -> bool:
        try:
            Config((tuple((name, PROMOTED) for name in listed),)).layers_for(graph)
        except DataError:
            return False
        return True

    if accepts(names):
        return names
    kept: list[str] = []
    for name in names:
        kept += [name] * accepts([*kept, name])
    refused = [name for name in names if name not in kept]
    warn(
        f"a configuration cannot name {len(refused)} of the layers, such as {quoted(refused[0])}, so they "
        "stay uint8. Give each tensor a name of its own."
    )
    return kept


def config_for(names: Iterable[str], default: Precision) -> dict[str, Any]:
    """The contents of ONE's JSON file."""
    return {
        "default_quantization_dtype": str(default.type),
        "default_granularity": "channel" if default.per_channel else "layer",
        "layers": [{"name": name, "dtype": str(PROMOTED.type), "granularity": "channel"} for name in names],
    }


def write_config(config: Mapping[str, Any], path: PathLike) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(config, indent=2) + "\n", encoding="ascii")
