"""Turn a subgraph into boxes and arrows, and split those into columns."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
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
    position: int | None = None
    snr: float | None = None

    @property
    def reference(self) -> str:
        """What a stub calls it."""
        return self.lines[0] if self.position is None else str(self.position)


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

    def add(title: str, position: int | None, reads: Sequence[int], writes: Sequence[int]) -> None:
        results = [subgraph.tensors[index] for index in writes if index >= 0]
        snr = min((ratios[tensor.name] for tensor in results if tensor.name in ratios), default=None)
        lines = (title, *_details(results, snr)) if detailed and results else (title,)
        edges.update({(writer[index], len(boxes)): None for index in reads if index in writer})
        writer.update({tensor.index: len(boxes) for tensor in results})
        boxes.append(Box("end" if position is None else "op", lines, position, snr))

    for position, index in enumerate(subgraph.inputs):
        add(f"input {position}", None, (), [index])
    for position in sorted(positions):
        op = subgraph.operators[position]
        add(f"{position} {legible(operator_title(op), 32)}", position, op.inputs, op.outputs)
    for position, index in enumerate(subgraph.outputs):
        add(f"output {position}", None, [index], ())
    return Wiring(boxes, list(edges))


def _details(results: Sequence[Tensor], snr: float | None) -> Iterator[str]:
    first, more = results[0], f" and {len(results) - 1} more" if results[1:] else ""
    yield legible(first.name, _NAME_LENGTH - len(more)) + more
    yield legible(f"{first.type}{list(first.signature)}", 32)
    if snr is not None:
        yield "no error" if is_exact(snr) else f"{snr:.1f} dB"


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
