"""Lower a graph to a program: a list of steps, each an operator bound to its kernel."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from ..errors import ModelError, UnsupportedError, quoted
from ..graph import Graph, Subgraph, Tensor, TensorType, Usage
from ..graph.names import Place, unique_names
from ..ops.core.checks import MISFITS
from ..ops.core.node import Node
from ..ops.dispatch import bind

Slot = Place
"""A tensor's place, or (subgraph, a negative number) for a value that is no tensor of the file."""

CONTROL_KINDS = ("IF", "WHILE", "CALL_ONCE", "STABLEHLO_COMPOSITE")
RESOURCE_KINDS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
INLINE_SIZE = 64  # larger constants are arguments, so that compile time does not grow with them


@dataclass(frozen=True, eq=False)
class Step:
    """An operator, or with no `node` a point where `outputs` (which are its inputs) meet the hook.

    `function` is None for control flow and resources, which the evaluation itself carries out.
    """

    node: Node | None
    function: Callable[..., tuple[Any, ...]] | None
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    host: tuple[int, ...] = ()
    known: tuple[int, ...] = ()
    mutates: tuple[int, ...] = ()
    dynamic: bool = False
    observed: bool = True
    lays_out: bool = False  # only rearranges one weight, and takes a NumPy array as well
    folds: bool = False  # a later step wants the result on the host, so compute it while tracing
    pauses: bool = False  # with no node: the caller gets the tensor, outside any jit, and gives one back
    form: Hashable = None  # if set, steps of equal form have the same function, and may be rolled into a loop

    @property
    def kind(self) -> str:
        return self.node.operator.kind if self.node else ""

    @property
    def mutated(self) -> list[Slot]:
        return _operands(self, self.mutates)


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Program:
    graph: Graph
    entry: int
    bodies: Mapping[int, Body]
    inline: Mapping[Slot, np.ndarray]  # constants known while tracing
    frozen: Mapping[Slot, np.ndarray]  # constants passed as arguments, beside the learnable ones
    state_names: Mapping[Slot, str]
    fresh_state: Mapping[str, np.ndarray]
    needs_x64: bool
    compile_options: dict[str, Any] | None = None  # what its steps need of XLA
    precision: str = "highest"  # of float32 products; by default a GPU would use TF32
    loop_bound: int | None = None  # how many iterations of each WHILE a gradient may pass through

    @property
    def subgraph(self) -> Subgraph:
        return self.graph.subgraphs[self.entry]


def lower(graph: Graph, entry: int, learnable: frozenset[Slot]) -> Program:
    """Raises one UnsupportedError that names every operator that cannot run."""
    reachable = graph.reachable(entry)
    unsupported: Counter[str] = Counter()
    constants: dict[Slot, np.ndarray] = {}
    bodies = {s: _body(graph, s, constants, unsupported) for s in reachable}
    if unsupported:
        listed = ", ".join(f"{what} ({n} times)" if n > 1 else what for what, n in unsupported.items())
        advice = " Register custom operators with @jaxrt.custom_operator." if "CUSTOM:" in listed else ""
        raise UnsupportedError(f"jaxrt cannot run these operators of the model: {listed}.{advice}")

    steps = [step for body in bodies.values() for step in body.steps]
    tensors = {(s, t.index): t for s in reachable for t in graph.subgraphs[s].tensors}
    read = slots_read(bodies)
    mutated = {slot for step in steps for slot in step.mutated}
    names = unique_names(graph)
    state = {}
    for slot, tensor in tensors.items():
        if slot not in read or slot in learnable:
            continue
        if tensor.usage is Usage.UNDEFINED:
            raise ModelError(f"nothing defines output {quoted(tensor.name)} of subgraph {slot[0]}")
        if tensor.usage is Usage.VARIABLE or (tensor.usage is Usage.CONSTANT and slot in mutated):
            state[slot] = _fresh_value(tensor)
        elif tensor.usage is Usage.CONSTANT:
            constants[slot] = tensor.data

    on_host = {slot for step in steps for slot in _operands(step, step.host + step.known)}
    inline = {slot: v for slot, v in constants.items() if v.size <= INLINE_SIZE or slot in on_host}
    return Program(
        graph=graph,
        entry=entry,
        bodies=bodies,
        inline=inline,
        frozen={slot: value for slot, value in constants.items() if slot not in inline},
        state_names={slot: names[slot] for slot in state},
        fresh_state={names[slot]: value for slot, value in state.items()},
        needs_x64=any(_is_wide(tensor) for tensor in tensors.values()),
    )


def slots_read(bodies: Mapping[int, Body]) -> set[Slot | None]:
    read = {slot for body in bodies.values() for step in body.steps for slot in step.inputs}
    return read.union(*(body.outputs for body in bodies.values()))


def unsupported_operators(graph: Graph) -> list[str]:
    unsupported: Counter[str] = Counter()
    for s in range(len(graph.subgraphs)):
        _body(graph, s, {}, unsupported)
    return list(unsupported)


def _is_wide(tensor: Tensor) -> bool:
    """Quantized activations count too, since fixed-point arithmetic takes 64-bit products."""
    return tensor.is_quantized_activation or tensor.type.name.endswith(("INT64", "FLOAT64", "COMPLEX128"))


def _fresh_value(tensor: Tensor) -> np.ndarray:
    if tensor.raw is not None:
        return tensor.data
    zero_points = tensor.quantization.zero_point if tensor.is_quantized and tensor.quantization else ()
    return np.full(tensor.shape, zero_points[0] if zero_points else 0, tensor.dtype)


def _operands(step: Step, positions: tuple[int, ...]) -> list[Slot]:
    return [slot for position, slot in enumerate(step.inputs) if slot and position in positions]


def _body(graph: Graph, s: int, constants: dict[Slot, np.ndarray], unsupported: Counter[str]) -> Body:
    subgraph = graph.subgraphs[s]
    spare_slots = ((s, index) for index in count(-1, -1))
    inputs = tuple((s, index) for index in subgraph.inputs)
    steps = [Step(None, None, inputs, inputs)]
    for position, op in enumerate(subgraph.operators):
        node = Node(graph, s, position)
        operands = {p: (s, index) if index >= 0 else None for p, index in enumerate(op.inputs)}
        outputs = tuple((s, tensor.index) for tensor in node.outputs)
        if op.kind in CONTROL_KINDS + RESOURCE_KINDS:
            step = Step(node, None, tuple(operands.values()), outputs)
        else:
            try:
                call = bind(node)
            except UnsupportedError as error:
                unsupported[f"{op.label} {error}".strip()] += 1
                continue
            except (ModelError, *MISFITS) as error:
                raise ModelError(f"{node.describe()}: {error}") from error
            for p, value in call.constants.items():
                operands[p] = slot = next(spare_slots)
                constants[slot] = value
            slots = tuple(operands.get(p) for p in range(max(operands, default=-1) + 1))
            kernel = call.kernel
            host = tuple(range(len(slots))) if kernel.dynamic else kernel.host
            step = Step(
                node, call.function, slots, outputs, host, kernel.known, kernel.mutates, kernel.dynamic
            )
        if step.dynamic or op.kind in CONTROL_KINDS:
            # These may run on the host, while the hook belongs in the jitted part that follows.
            steps += [replace(step, observed=False), Step(None, None, outputs, outputs)]
        else:
            steps.append(step)
    return Body(inputs, _mark_folding(steps), tuple((s, index) for index in subgraph.outputs))


def _mark_folding(steps: list[Step]) -> tuple[Step, ...]:
    """Walk back from each shape, axis or padding to the steps that compute it."""
    wanted: set[Slot | None] = set()
    marked = []
    for step in reversed(steps):
        if step.function and wanted.intersection(step.outputs):
            step = replace(step, folds=True)
            if step.kind not in ("SHAPE", "RANK"):
                wanted.update(step.inputs)
        if step.node and step.kind in CONTROL_KINDS:
            shapes = (TensorType.INT32, TensorType.INT64)
            wanted.update(
                s for s, t in zip(step.inputs, step.node.inputs, strict=True) if t and t.type in shapes
            )
        if not step.dynamic:
            wanted.update(_operands(step, step.host + step.known))
        marked.append(step)
    return tuple(reversed(marked))
