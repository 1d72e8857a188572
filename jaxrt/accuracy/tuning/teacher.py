"""The float model beside the twin: the tensors at which the two are compared, and their typical sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...graph import Graph, Operator
from ...graph.batch import Batch
from ...graph.kinds import REARRANGING
from ...graph.names import Place
from ...quantization.rules import FILTERED
from ...runtime.evaluation import evaluate
from ...runtime.executable import Executable
from ...runtime.frame import Arguments
from ...runtime.program import Program, Slot, Step
from ...runtime.speed_passes import optimize
from ..judge import EXTREME
from ..twin.rounding import Rounding
from ..twin.structure import Blueprint
from .sample import rows_of

_SURVEYED = 256  # records


def holds_loop(graph: Graph, subgraph: int) -> bool:
    return any(op.kind == "WHILE" for s in graph.reachable(subgraph) for op in graph.subgraphs[s].operators)


@dataclass(frozen=True, eq=False)
class Network:
    """One of the two models, as far as it can be traced. `layers` are its operators that have a filter."""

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
        return cls(
            replace(program, bodies={**program.bodies, program.entry: body}),
            rounded,
            tuple(kept),
            tuple(outputs),
        )

    @property
    def operators(self) -> list[Operator]:
        return [
            self.program.graph.subgraphs[self.program.entry].operators[position] for position in self.layers
        ]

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
    """Gradients end at a loop. What follows a shape that depends on values is lost."""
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


def tame(expected: Array, values: Array) -> Array:
    """`values`, but 0 where the float model has NaN or what stands for infinity."""
    return jnp.where(abs(expected) < EXTREME, values, 0)


@dataclass(frozen=True)
class Survey:
    """The float model's means over some records."""

    inputs: list[np.ndarray | None]  # of each layer, in one record's shape; None for a constant
    channel_powers: list[np.ndarray]  # of each layer's output
    powers: np.ndarray  # of each tensor that is compared


class Teacher:
    """The quantizer keeps the order of layers and of outputs, so the two networks' lists correspond."""

    def __init__(self, plain: Graph, blueprint: Blueprint, platform: str) -> None:
        executable = Executable(plain, blueprint.entry)
        self.platform = platform
        self.network = Network.of(executable, platform)
        self.student = Network.of(blueprint.executable, platform, blueprint.rounded)
        self.arguments = jax.device_put(executable.arguments(executable.stored_params()))

    def squashed_outputs(self) -> list[bool]:
        """For each output that is compared, whether it holds probabilities."""
        subgraph = self.network.program.graph.subgraphs[self.network.program.entry]

        def is_squashed(index: int) -> bool:
            if (position := subgraph.tensors[index].defined_by) is None:
                return False
            op = subgraph.operators[position]
            return is_squashed(op.inputs[0]) if op.kind in REARRANGING else op.kind in ("SOFTMAX", "LOGISTIC")

        return [is_squashed(subgraph.outputs[position]) for position in self.network.outputs]

    def survey(self, records: Batch, size: int) -> Survey:
        layers = len(self.network.layers)

        @jax.jit
        def means(arguments: Arguments, inputs: tuple[Array, ...]) -> Any:
            read, compared = self.network(arguments, inputs)
            squares = [jnp.square(tame(y, y)) for y in compared]
            return (
                [None if x is None else tame(x, x).mean(0) for x in read],
                [square.mean(range(square.ndim - 1)) for square in squares[:layers]],
                [square.sum() / max(square.size, 1) for square in squares[layers:]],
            )

        size = min(size, records.count)
        parts = np.arange(min(records.count, _SURVEYED) // size * size).reshape(-1, size)
        total = None
        for rows in parts:
            part = jax.tree.map(
                lambda x: np.asarray(x) / len(parts), means(self.arguments, rows_of(records, rows))
            )
            total = part if total is None else jax.tree.map(np.add, total, part)
        assert total is not None
        inputs, channel_powers, powers = total
        return Survey(inputs, channel_powers, np.array([*map(np.mean, channel_powers), *powers], np.float32))
