"""Run a graph whose shapes depend on values: jitted stages, with the host stepping in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..errors import ModelError, UnsupportedError
from ..graph.names import Place
from .control import calls
from .control.subgraphs import Run
from .evaluation import Blocked, Values, run_steps
from .frame import Arguments, Frame, Hook, Result, raise_faults
from .program import CONTROL_KINDS, Program, Slot, Step

HashableArray = tuple[Slot, str, tuple[int, ...], bytes]
"""A slot's dtype, shape and bytes, as a static argument: jit compiles once for each value."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Known:
    """A shape that a stage worked out while tracing. As an array, a caller's jit would hide it again."""

    frozen: HashableArray


@dataclass(frozen=True)
class Stage:
    """Steps [start, end) of a subgraph as one jitted call, with the `static` values known to it."""

    subgraph: int
    start: int
    end: int
    static: tuple[tuple[Slot, Step], ...] = ()  # each with the step that needs it


class Staged:
    """Finds where to cut by tracing until a step is blocked, and remembers the cuts.

    With `each_execution`, all control flow runs on the host, so that no notes are merged.
    """

    def __init__(self, program: Program, hook: Hook, *, each_execution: bool = False) -> None:
        self._program, self._hook, self._each_execution = program, hook, each_execution
        self._stages: dict[tuple[int, int], Stage] = {}
        self._on_host: set[Step] = set()
        self._jitted = jax.jit(self._trace, static_argnums=(0, 1), compiler_options=program.compile_options)

    def __call__(
        self,
        arguments: Arguments,
        inputs: Sequence[Any],
        state: dict[str, Any],
        at_pause: Callable[[Slot, Any], Any] = lambda slot, value: value,
    ) -> tuple[Result, list[dict[Place, Any]]]:
        """The result without notes, and the notes of each stage in the order that they ran."""
        frame = Frame(self._program, self._hook, arguments, dict(state))
        log: list[dict[Place, Any]] = []

        def run(frame: Frame, subgraph: int, inputs: Sequence[Any]) -> tuple[Any, ...]:
            body = self._program.bodies[subgraph]
            values = dict(zip(body.inputs, inputs, strict=True))
            position = 0
            while position < len(body.steps):
                step = body.steps[position]
                if step.pauses:
                    values |= {slot: at_pause(slot, values[slot]) for slot in step.outputs}
                    position += 1
                elif self._runs_on_host(step):
                    _run_on_host(frame, step, values, run)
                    position += 1
                else:
                    position = self._advance(frame, subgraph, position, values, log)
            return tuple(frame.read(values, slot) for slot in body.outputs)

        try:
            return frame.result(run(frame, self._program.entry, inputs)), log
        except ModelError:
            # A bad index or a stopped loop that came first is the real cause.
            raise_faults(self._program, frame.faults)
            raise

    def _runs_on_host(self, step: Step) -> bool:
        is_control = step.kind in CONTROL_KINDS
        return step.dynamic or step.pauses or step in self._on_host or (self._each_execution and is_control)

    def _advance(
        self, frame: Frame, subgraph: int, start: int, values: Values, log: list[dict[Place, Any]]
    ) -> int:
        """Run the stage at `start` and return its end; or learn why it cannot run and return `start`."""
        steps = self._program.bodies[subgraph].steps
        stage = self._stages.get((subgraph, start))
        if stage is None:
            end = next((i for i in range(start, len(steps)) if self._runs_on_host(steps[i])), len(steps))
            stage = self._stages[subgraph, start] = Stage(subgraph, start, end)
        static = tuple(_freeze(slot, _fetch(frame.read(values, slot), step)) for slot, step in stage.static)
        reads = {slot for step in steps[start : stage.end] for slot in step.inputs}
        reads.difference_update(slot for slot, _ in stage.static)
        live = {slot: value for slot, value in values.items() if slot in reads}
        try:
            result = self._jitted(stage, static, frame.arguments, live, frame.state)
        except Blocked as blocked:
            self._learn(stage, blocked, available=set(values))
            return start
        values.update(
            {s: _thaw(v.frozen) if isinstance(v, _Known) else v for s, v in result.outputs[0].items()}
        )
        frame.state = result.state
        frame.absorb({}, result.faults)
        log.append(result.notes)
        return stage.end

    def _learn(self, stage: Stage, blocked: Blocked, available: set[Slot]) -> None:
        subgraph, start = stage.subgraph, stage.start
        position = self._program.bodies[subgraph].steps.index(blocked.step)
        if blocked.slots and (position == start or available.issuperset(blocked.slots)):
            static = (*stage.static, *((slot, blocked.step) for slot in blocked.slots))
            self._stages[subgraph, start] = Stage(subgraph, start, stage.end, static)
        elif position > start:
            self._stages[subgraph, start] = Stage(subgraph, start, position, stage.static)
        elif blocked.step.kind in CONTROL_KINDS:
            self._on_host.add(blocked.step)
        else:
            raise UnsupportedError(f"{_describe(blocked.step)} needs values that it did not declare")

    def _trace(
        self, stage: Stage, static: tuple[HashableArray, ...], arguments: Arguments, live: Values, state: Any
    ) -> Result:
        body = self._program.bodies[stage.subgraph]
        steps = body.steps[stage.start : stage.end]
        frame = Frame(self._program, self._hook, arguments, dict(state))
        values = live | {frozen[0]: _thaw(frozen) for frozen in static}
        run_steps(frame, steps, values)
        needed = {slot for step in body.steps[stage.end :] for slot in step.inputs}.union(body.outputs)
        written = {slot for step in steps for slot in step.outputs}
        written.update(slot for step in steps for slot in step.mutated)
        kept = {slot: values[slot] for slot in written & needed if slot in values}
        known = {s: _Known(_freeze(s, v)) for s, v in kept.items() if isinstance(v, np.ndarray)}
        return frame.result((kept | known,))


def _describe(step: Step) -> str:
    return step.node.describe() if step.node else "an operator"


def _freeze(slot: Slot, value: np.ndarray) -> HashableArray:
    return slot, value.dtype.name, value.shape, value.tobytes()


def _thaw(frozen: HashableArray) -> np.ndarray:
    _, dtype, shape, raw = frozen
    return np.frombuffer(raw, dtype).reshape(shape)


def _fetch(value: Any, step: Step) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise UnsupportedError(
            f"from {_describe(step)} on, shapes depend on values, which jit, vmap and grad hide. "
            "Call the model directly: it jits the parts around such operators itself. "
            "To differentiate what comes before or after, use `model.cut`."
        )
    return np.asarray(value)


def _run_on_host(frame: Frame, step: Step, values: Values, run: Run) -> None:
    assert step.node is not None
    if step.dynamic:
        fetched = {slot: _fetch(frame.read(values, slot), step) for slot in step.inputs if slot}
        run_steps(frame, [step], fetched)
        values.update({slot: fetched[slot] for slot in step.outputs})
        return
    try:
        results = calls.run_on_host(frame, step.node, [frame.read(values, s) for s in step.inputs], run)
    except jax.errors.ConcretizationTypeError as error:
        raise UnsupportedError(
            f"{_describe(step)} has shapes that depend on values, which jit and vmap hide. "
            "Call the model directly: it jits the subgraphs itself."
        ) from error
    except ModelError as error:
        raise ModelError(f"{_describe(step)}: {error}") from error
    values.update(zip(step.outputs, results, strict=True))
