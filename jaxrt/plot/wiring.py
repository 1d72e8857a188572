"""A subgraph as boxes and arrows, and its parts that each fit in a column."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from ..analysis.report.records import Layer, is_exact, own_snr
from ..graph import Subgraph, Tensor, Usage
from ..runtime.display import operator_title
from .canvas import legible
from .layout import Edge, rows_of

_NAME_LENGTH = 26
_LISTED = 3
_FAR = 24  # boxes between two readers that then each get a stub


@dataclass(frozen=True)
class Box:
    """A "stub" stands for boxes that are drawn elsewhere, or not at all."""

    kind: Literal["end", "op", "stub"]
    lines: tuple[str, ...]
    reference: str = ""  # what a stub calls it
    position: int | None = None
    snr: float | None = None


@dataclass(frozen=True)
class Wiring:
    boxes: list[Box]
    edges: list[Edge]


def drawn_operators(subgraph: Subgraph) -> list[int]:
    """All but those that only prepare a constant for another, such as a DEQUANTIZE of weights."""
    fixed = {tensor.index for tensor in subgraph.tensors if tensor.usage is Usage.CONSTANT}
    positions = []
    for position, op in enumerate(subgraph.operators):
        operands = {index for index in op.inputs if index >= 0}
        is_inner = op.outputs and all(
            subgraph.tensors[i].used_by and i not in subgraph.outputs for i in op.outputs
        )
        if operands and operands <= fixed and is_inner and not op.callees:
            fixed.update(op.outputs)
        else:
            positions.append(position)
    return positions


def wiring_of(
    subgraph: Subgraph, positions: Collection[int], layers: Sequence[Layer], detailed: bool
) -> Wiring:
    """A box for each input, for each operator at `positions`, and for each output."""
    ratios: dict[str, float] = {}
    for layer in reversed(layers):  # the worst comes first, and stands for all of its name
        if (snr := own_snr(layer)) is not None:
            ratios[layer.name] = snr
    boxes: list[Box] = []
    edges: dict[Edge, None] = {}
    writer: dict[int, int] = {}

    def add(box: Box, reads: Sequence[int], writes: Sequence[int]) -> None:
        edges.update({(writer[index], len(boxes)): None for index in reads if index in writer})
        writer.update({index: len(boxes) for index in writes if index >= 0})
        boxes.append(box)

    for position, tensor in enumerate(subgraph.input_tensors):
        title = f"input {position}"
        add(
            Box("end", _lines(title, [tensor], ratios, detailed), title, None, _worst([tensor], ratios)),
            (),
            [tensor.index],
        )
    for position in sorted(positions):
        op = subgraph.operators[position]
        results = [subgraph.tensors[index] for index in op.outputs if index >= 0]
        title = f"{position} {legible(operator_title(op), 32)}"
        lines = _lines(title, results, ratios, detailed)
        add(Box("op", lines, str(position), position, _worst(results, ratios)), op.inputs, op.outputs)
    for position, index in enumerate(subgraph.outputs):
        title = f"output {position}"
        add(Box("end", (title,), title), [index], ())
    return Wiring(boxes, list(edges))


def _worst(tensors: Sequence[Tensor], ratios: Mapping[str, float]) -> float | None:
    return min((ratios[tensor.name] for tensor in tensors if tensor.name in ratios), default=None)


def _lines(
    title: str, results: Sequence[Tensor], ratios: Mapping[str, float], detailed: bool
) -> tuple[str, ...]:
    if not (detailed and results):
        return (title,)
    first = results[0]
    more = f" and {len(results) - 1} more" if results[1:] else ""
    lines = [
        title,
        legible(first.name, _NAME_LENGTH - len(more)) + more,
        legible(f"{first.type}{list(first.signature)}", 32),
    ]
    if (snr := _worst(results, ratios)) is not None:
        lines.append("no error" if is_exact(snr) else f"{snr:.1f} dB")
    return tuple(lines)


def part_of(wiring: Wiring, kept: Collection[int]) -> Wiring:
    """The boxes with those numbers, and a stub for what each edge that is cut leads to."""
    numbers = {old: new for new, old in enumerate(sorted(kept))}
    boxes, edges = [wiring.boxes[old] for old in numbers], []
    leaving: dict[int, list[str]] = defaultdict(list)
    last_reader: dict[int, int] = {}
    for source, target in wiring.edges:
        if target in kept:
            # A mask that every layer reads would otherwise run a line past all of them.
            if source not in kept and target - last_reader.get(source, -_FAR) >= _FAR:
                numbers[source] = len(boxes)
                boxes.append(Box("stub", (f"from {wiring.boxes[source].reference}",)))
            edges.append((numbers[source], numbers[target]))
            last_reader[source] = target
        elif source in kept:
            leaving[source].append(wiring.boxes[target].reference)
    for source, targets in leaving.items():
        listed = ", ".join(targets[:_LISTED]) + ", \N{HORIZONTAL ELLIPSIS}" * (len(targets) > _LISTED)
        edges.append((numbers[source], len(boxes)))
        boxes.append(Box("stub", (f"to {listed}",)))
    return Wiring(boxes, edges)


def in_columns(wiring: Wiring, kept: Collection[int], most_rows: int) -> list[Wiring]:
    """The `kept` boxes in parts of like length, cut where few tensors cross."""
    all_rows = rows_of(len(wiring.boxes), wiring.edges)
    used = sorted({all_rows[box] for box in kept})
    count = -(-len(used) // most_rows)
    slack = len(used) // count // 3

    def cost(cut: int, ideal: int) -> tuple[int, int]:
        crossing = {
            source for source, target in wiring.edges if all_rows[source] < used[cut] <= all_rows[target]
        }
        return len(crossing), abs(cut - ideal)

    starts = [used[0]]
    for ideal in (len(used) * i // count for i in range(1, count)):
        starts.append(
            used[min((cost(cut, ideal), cut) for cut in range(ideal - slack, ideal + slack + 1))[1]]
        )
    return [
        part_of(wiring, {box for box in kept if start <= all_rows[box] < stop})
        for start, stop in pairwise([*starts, used[-1] + 1])
    ]
