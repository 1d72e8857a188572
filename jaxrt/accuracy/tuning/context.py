"""What every tuning method works from: the float model beside the twin, the records, and their means."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import count
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...analysis.metrics import ordinary
from ...graph import Graph, Operator
from ...graph.batch import Batch
from ...graph.names import Place
from ...quantization.rules import FILTERED
from ...quantization.simulated import Rounding
from ...runtime.evaluation import evaluate
from ...runtime.executable import Executable
from ...runtime.frame import Arguments
from ...runtime.passes.speed import optimize
from ...runtime.program import Program, Slot, Step
from ..twin.float_weights import find_float_weights
from ..twin.twin_graph import TwinGraph
from .sample import FULL_STEP, rows_of

_MEAN_OVER = 256  # records
_PRODUCTS_PER_STEP = 4e8


def records_in_step(products: float) -> int:
    """Given the multiply-adds of one."""
    return int(np.clip(_PRODUCTS_PER_STEP / products, 1, FULL_STEP))


def holds_loop(graph: Graph, subgraph: int) -> bool:
    return any(op.kind == "WHILE" for s in graph.reachable(subgraph) for op in graph.subgraphs[s].operators)


@dataclass(frozen=True, eq=False)
class Network:
    """The differentiable part of the float model or the twin. `layers` are its operators with a filter."""

    program: Program
    rounded: frozenset[Place]
    layers: tuple[int, ...]
    outputs: tuple[int, ...]  # positions among the model's

    @classmethod
    def of(cls, executable: Executable, platform: str, rounded: frozenset[Place] = frozenset()) -> "Network":
        program = optimize(executable.program, platform, Rounding(rounded).freedom)
        body = program.bodies[program.entry]
        steps, lost = _differentiable(program, body.steps)
        layers = dict.fromkeys(step.node.position for step in steps if step.node and step.kind in FILTERED)
        tensors = executable.subgraph.output_tensors
        outputs = [p for p, slot in enumerate(body.outputs) if slot not in lost and tensors[p].type.is_float]
        kept = [p for p in layers if (program.entry, executable.subgraph.operators[p].outputs[0]) not in lost]
        body = replace(body, steps=tuple(steps), outputs=tuple(body.outputs[p] for p in outputs))
        program = replace(program, bodies={**program.bodies, program.entry: body})
        return cls(program, rounded, tuple(kept), tuple(outputs))

    @property
    def operators(self) -> list[Operator]:
        return [self.program.subgraph.operators[position] for position in self.layers]

    def __call__(self, arguments: Arguments, records: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        """Each layer's input; and each layer's output, followed by the model's outputs."""
        entry = self.program.entry
        read = [(entry, op.inputs[FILTERED[op.kind].data]) for op in self.operators]
        written = [(entry, op.outputs[0]) for op in self.operators]
        hook = Rounding(self.rounded, frozenset(read + written))

        def run(*record: Array) -> tuple[list[Any], list[Array]]:
            result = evaluate(self.program, hook, arguments, record, {})
            return [result.notes.get(p) for p in read], [*(result.notes[p] for p in written), *result.outputs]

        return jax.vmap(run)(*records)


def _differentiable(program: Program, steps: Sequence[Step]) -> tuple[list[Step], set[Slot | None]]:
    """The steps with gradients stopped at each loop, and the slots after a shape that depends on values."""
    graph, spare_slots = program.graph, ((program.entry, index) for index in count(-(2**30)))
    kept, lost = [], set[Slot | None]()
    for step in steps:
        if step.dynamic or not lost.isdisjoint(step.inputs):
            lost.update(step.outputs)
            continue
        if step.node and (
            step.kind == "WHILE" or any(holds_loop(graph, s) for s in step.node.operator.callees)
        ):
            operands = zip(step.inputs, step.node.inputs, strict=True)
            ends = {slot: next(spare_slots) for slot, tensor in operands if tensor and tensor.type.is_float}
            kept += [Step(step.node, _without_gradient, (slot,), (end,)) for slot, end in ends.items()]
            step = replace(step, inputs=tuple(ends.get(slot, slot) for slot in step.inputs))
        kept.append(step)
    return kept, lost


def _without_gradient(x: Array, *, require: Any) -> tuple[Array]:
    return (lax.stop_gradient(x),)


def where_ordinary(expected: Array, values: Array) -> Any:
    """`values`, but 0 where the float model has NaN, infinity or a mask."""
    return jnp.where(ordinary(expected), values, 0)


class Means(NamedTuple):
    """The float model's means over some records."""

    inputs: list[np.ndarray | None]  # of each layer, in one record's shape; None for a constant
    channel_powers: list[np.ndarray]  # of each layer's output
    output_powers: list[np.ndarray]


@dataclass(eq=False)
class Context:
    """The quantizer keeps the order of layers and outputs, so the lists of the two networks correspond."""

    plain: Graph  # the float model, as the quantizer sees it
    twin: TwinGraph
    platform: str
    records: Sequence[Batch]  # to fit on: a batch for each shape, the fullest first
    steps: int
    random: np.random.Generator
    progress: bool

    def __post_init__(self) -> None:
        executable = Executable(self.plain, self.twin.entry)
        self.float_network = Network.of(executable, self.platform)
        self.twin_network = Network.of(self.twin.executable, self.platform, self.twin.rounded)
        self.float_arguments = jax.device_put(executable.arguments(executable.stored_params()))
        self.float_weights = find_float_weights(self.twin, self.plain)

    @cached_property
    def records_per_step(self) -> int:
        """Fewer for a large model, each of whose records holds many examples of a filter's input."""
        subgraph, products = self.twin.executable.subgraph, 1.0
        for op in (op for op in subgraph.operators if op.kind in FILTERED):
            filter, output = subgraph.tensors[op.inputs[1]], subgraph.tensors[op.outputs[0]]
            products += output.size * filter.size / max(*output.shape[-1:], 1)
        declared = sum(tensor.size for tensor in subgraph.input_tensors)
        growth = sum(array[0].size for array in self.records[0].inputs) / max(1, declared)
        return records_in_step(products * max(growth, 1))

    @cached_property
    def means(self) -> Means:
        """Over records of the most common shape."""
        records, layers = self.records[0], len(self.float_network.layers)

        @jax.jit
        def means_of(arguments: Arguments, inputs: tuple[Array, ...]) -> Means:
            read, compared = self.float_network(arguments, inputs)
            squares: list[Any] = [jnp.square(where_ordinary(y, y)) for y in compared]
            return Means(
                [None if x is None else where_ordinary(x, x).mean(0) for x in read],
                [square.mean(range(square.ndim - 1)) for square in squares[:layers]],
                [square.sum() / max(square.size, 1) for square in squares[layers:]],
            )

        size = min(self.records_per_step, records.count)
        parts = np.arange(min(records.count, _MEAN_OVER) // size * size).reshape(-1, size)
        found = (means_of(self.float_arguments, rows_of(records, rows)) for rows in parts)
        shares = (jax.tree.map(lambda x: np.asarray(x) / len(parts), means) for means in found)
        return reduce(partial(jax.tree.map, np.add), shares)
