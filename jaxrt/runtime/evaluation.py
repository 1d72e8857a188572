"""The one evaluation loop: run each step, and pass each new tensor through the hook."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import JaxrtError, ModelError, quoted
from ..graph import Graph
from ..ops.core.checks import MISFITS, check_size, check_window
from ..ops.core.registry import NeedsValues, Require
from .control import calls, resources
from .frame import Arguments, Frame, Hook, Result
from .program import CONTROL_KINDS, Program, Slot, Step
from .repeats import find_runs
from .rolling import run_rolled

Values = dict[Slot, Any]
"""What a subgraph has computed so far. A NumPy array is a value known while tracing."""


class Blocked(NeedsValues):
    """`step` cannot be traced until the values in `slots` are known."""

    def __init__(self, step: Step, slots: Sequence[Slot]) -> None:
        self.step, self.slots = step, slots


def evaluate(
    program: Program, hook: Hook, arguments: Arguments, inputs: Sequence[Any], state: dict[str, Any]
) -> Result:
    """One record through the graph as written. Pure, so it can be jitted and batched."""
    frame = Frame(program, hook, arguments, dict(state))
    return frame.result(run_subgraph(frame, program.entry, inputs))


def run_subgraph(frame: Frame, subgraph: int, inputs: Sequence[Any]) -> tuple[Any, ...]:
    body = frame.program.bodies[subgraph]
    values = dict(zip(body.inputs, inputs, strict=True))
    done = 0
    for run in find_runs(frame.program, frame.hook, body.steps) if subgraph == frame.program.entry else ():
        run_steps(frame, body.steps[done : run.start], values)
        done = run.start
        wanted = {slot for step in body.steps[run.end :] for slot in step.inputs}.union(body.outputs)
        # The real shapes may differ between blocks. Step by step, a real fault also names its own operator.
        with suppress(NeedsValues, JaxrtError, *MISFITS):
            run_rolled(frame, values, body.steps, run, wanted, run_steps)
            done = run.end
    run_steps(frame, body.steps[done:], values)
    return tuple(frame.read(values, slot) for slot in body.outputs)


def run_steps(frame: Frame, steps: Sequence[Step], values: Values) -> None:
    for step in steps:
        operands = [frame.read(values, slot) for slot in step.inputs]
        results = _compute(frame, step, operands)
        for slot, value in zip(step.outputs, results, strict=False):
            if step.observed and slot[1] >= 0 and not isinstance(value, resources.Handle):
                value, note = frame.hook.visit(slot, value, frame.arguments.extras)
                if note is not None:
                    frame.absorb({slot: note}, {})
            values[slot] = value
        for position, value in zip(step.mutates, results[len(step.outputs) :], strict=True):
            _update(frame, values, step.inputs[position] if position < len(step.inputs) else None, value)


def _update(frame: Frame, values: Values, slot: Slot | None, value: Any) -> None:
    if slot is None:
        return
    if slot in frame.program.state_names:
        frame.state[frame.program.state_names[slot]] = value
    else:
        values[slot] = value


def _compute(frame: Frame, step: Step, operands: list[Any]) -> Sequence[Any]:
    node = step.node
    if node is None:
        return operands
    try:
        with jax.named_scope(f"op_{node.position}"):
            if step.function is not None:
                results = _run_kernel(frame, step, operands)
            elif step.kind in CONTROL_KINDS:
                results = calls.run_traced(frame, node, operands, run_subgraph)
            else:
                results = resources.run(frame, node, operands)
        if (count := len(results) - len(step.mutates)) != len(step.outputs):
            raise ModelError(f"it lists {len(step.outputs)} outputs, but computes {count}")
        return results
    except NeedsValues:
        wanted = [(step.inputs[p], operands[p]) for p in step.host + step.known if p < len(operands)]
        raise Blocked(step, [slot for slot, v in wanted if slot and not isinstance(v, np.ndarray)]) from None
    except JaxrtError as error:
        raise type(error)(f"{node.describe()}: {error}") from error
    except MISFITS as error:
        found = ", ".join(map(partial(_describe, node.graph), step.inputs, operands))
        reason = str(error).partition("\n")[0]
        raise ModelError(f"{node.describe()} cannot run on ({found}): {reason}") from error


def _describe(graph: Graph, slot: Slot | None, operand: Any) -> str:
    if slot is None or not hasattr(operand, "dtype"):
        return "nothing"
    name = f"{quoted(graph.subgraphs[slot[0]].tensors[slot[1]].name)} " if slot[1] >= 0 else ""
    return f"{name}{operand.dtype}{list(operand.shape)}"


def _run_kernel(frame: Frame, step: Step, operands: list[Any]) -> Sequence[Any]:
    node, function = step.node, step.function
    assert node is not None and function is not None
    is_known = [operand is None or isinstance(operand, np.ndarray) for operand in operands]
    if not all(is_known[p] for p in step.host if p < len(operands)):
        raise NeedsValues

    def require(holds: Any, message: str) -> None:
        if not isinstance(holds, np.ndarray | np.bool_ | bool):
            frame.absorb({}, {(node.subgraph, node.position, message): ~jnp.all(holds)})
        elif not np.all(holds):
            frame.absorb({}, {(node.subgraph, node.position, message): np.True_})

    def call(require: Require) -> tuple[Any, ...]:
        kept = step.host + step.known
        arrays = [v if v is None or p in kept else jnp.asarray(v) for p, v in enumerate(operands)]
        return function(*arrays, require=require)

    if not step.lays_out:
        check_window(node, operands)
    if not (step.folds and all(is_known)):
        return _sized(call(require))
    if not step.dynamic:  # what follows allocates at once
        _sized(jax.eval_shape(lambda: call(lambda holds, message: None)))
    with jax.ensure_compile_time_eval():
        results = call(require)
    return [value if isinstance(value, jax.core.Tracer) else np.asarray(value) for value in results]


def _sized(results: tuple[Any, ...]) -> tuple[Any, ...]:
    for value in results:
        check_size(value.shape, value.dtype, "its result")
    return results
