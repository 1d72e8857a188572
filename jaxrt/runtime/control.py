"""Operators that run subgraphs: traced where shapes allow it, and on the host otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..errors import ModelError
from ..ops.node import Node
from ..ops.registry import NeedsValues
from .frame import Frame, Result

Run = Callable[[Frame, int, Sequence[Any]], tuple[Any, ...]]
"""Runs a subgraph on inputs."""


def run_traced(frame: Frame, node: Node, operands: list[Any], run: Run) -> tuple[Any, ...]:
    """Raises NeedsValues if shapes differ between branches or iterations."""
    _check_counts(node)
    if node.operator.kind == "WHILE":
        result = _traced_while(frame, node, operands, run)
    elif node.operator.kind == "IF" and not isinstance(operands[0], np.ndarray):
        result = _traced_if(frame, node, operands, run)
    else:
        return run_on_host(frame, node, operands, run)
    frame.state = result.state
    frame.absorb(result.notes, result.faults)
    return result.outputs


def run_on_host(frame: Frame, node: Node, operands: Sequence[Any], run: Run) -> tuple[Any, ...]:
    _check_counts(node)
    first, *others = node.operator.callees
    if node.operator.kind == "IF":
        return run(frame, first if _truth(operands[0]) else others[0], operands[1:])
    if node.operator.kind == "WHILE":
        while _truth(run(frame, first, operands)[0]):
            operands = run(frame, others[0], operands)
        return tuple(operands)
    if node.operator.kind == "CALL_ONCE":
        # Whether the state holds this key is known while tracing; its value does not matter.
        if (key := f"called:{first}") not in frame.state:
            run(frame, first, ())
            frame.state[key] = np.array(True)
        return ()
    return run(frame, first, operands)


def _check_counts(node: Node) -> None:
    op = node.operator
    if len(op.callees) != (2 if op.kind in ("IF", "WHILE") else 1):
        raise ModelError("its options do not name its subgraphs")
    for position, callee in enumerate(op.callees):
        subgraph = node.graph.subgraphs[callee]
        found = len(subgraph.inputs), len(subgraph.outputs)
        is_condition = op.kind == "WHILE" and position == 0
        expected = len(op.inputs) - (op.kind == "IF"), 1 if is_condition else len(op.outputs)
        if found != expected:
            raise ModelError(f"subgraph {callee} has {found} inputs and outputs, expected {expected}")


def _truth(condition: Any) -> Any:
    if condition.size != 1:
        raise ModelError(f"its condition has shape {list(condition.shape)}, expected one element")
    return condition.reshape(()).astype(bool)


def _layout(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _with_variables(frame: Frame) -> dict[str, Any]:
    """Variable tensors enter the state when first written, but branches and loops must agree on keys."""
    return {**frame.program.fresh_state, **frame.state}


def _blanks(frame: Frame, like: Result) -> tuple[dict[Any, Any], dict[Any, Any]]:
    notes = {place: frame.hook.blank(note) for place, note in like.notes.items()}
    return notes, dict.fromkeys(like.faults, jnp.zeros((), bool))


def _traced_if(frame: Frame, node: Node, operands: list[Any], run: Run) -> Result:
    truth = _truth(operands[0])

    def branch(subgraph: int, taken: Any) -> Callable[[], Result]:
        def function() -> Result:
            inner = frame.fork(_with_variables(frame), taken)
            return inner.result(run(inner, subgraph, operands[1:]))

        return jax.jit(function)  # traced once, although used twice

    then, otherwise = map(branch, node.operator.callees, (truth, ~truth))
    then_like, otherwise_like = then.eval_shape(), otherwise.eval_shape()  # type: ignore[attr-defined]
    in_both = sorted(then_like.notes.keys() & otherwise_like.notes.keys())  # of a subgraph that both call
    layouts = [_layout((like[:2], [like.notes[p] for p in in_both])) for like in (then_like, otherwise_like)]
    if layouts[0] != layouts[1]:
        raise NeedsValues

    def padded(result: Result, other: Result) -> Result:
        notes, faults = _blanks(frame, other)
        return result._replace(notes=notes | result.notes, faults=faults | result.faults)

    return lax.cond(truth, lambda: padded(then(), otherwise_like), lambda: padded(otherwise(), then_like))


def _traced_while(frame: Frame, node: Node, operands: list[Any], run: Run) -> Result:
    condition, body = node.operator.callees
    ends = frame.program.bodies[body]
    # Values that the body only hands on stay outside the loop: weights unbatched, shapes on the host.
    written = {slot for step in ends.steps for slot in step.mutated}
    moving = [
        position
        for position, (before, after) in enumerate(zip(ends.inputs, ends.outputs, strict=True))
        if before != after or before in written
    ]

    def variables(carried: Sequence[Any]) -> tuple[Any, ...]:
        changed = dict(zip(moving, carried, strict=True))
        return tuple(changed.get(position, operand) for position, operand in enumerate(operands))

    @jax.jit
    def iterate(is_due: Any, carried: tuple[Any, ...], state: dict[str, Any]) -> tuple[Any, Result]:
        inner = frame.fork(state, is_due)
        outputs = run(inner, body, variables(carried))
        proceed = _truth(run(inner, condition, outputs)[0])
        return proceed, inner.result(tuple(outputs[position] for position in moving))

    def advance(loop: tuple[Any, Result]) -> tuple[Any, Result]:
        is_due, so_far = loop
        proceed, result = iterate(is_due, so_far.outputs, so_far.state)
        merged = frame.fork(result.state)
        merged.absorb(so_far.notes, so_far.faults)
        merged.absorb(result.notes, result.faults)
        return proceed, merged.result(result.outputs)

    # On values that it was not meant for, a loop might never end.
    enter = _truth(run(frame, condition, operands)[0]) & frame.is_meant
    start = tuple(operands[position] for position in moving), _with_variables(frame)
    _, like = iterate.eval_shape(enter, *start)
    if _layout(start) != _layout(like[:2]):
        raise NeedsValues
    _, result = lax.while_loop(lambda loop: loop[0], advance, (enter, Result(*start, *_blanks(frame, like))))
    return result._replace(outputs=variables(result.outputs))
