"""Run IF, WHILE and calls of subgraphs: traced where shapes allow it, and on the host otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ...errors import ModelError
from ...ops.core.node import Node
from ...ops.core.registry import NeedsValues
from ..frame import Frame, Result
from . import loops
from .subgraphs import Run, blanks, layout, truth_of, with_variables


def run_traced(frame: Frame, node: Node, operands: list[Any], run: Run) -> tuple[Any, ...]:
    """Raises NeedsValues if shapes differ between branches or iterations."""
    _check_counts(node)
    if node.operator.kind == "WHILE":
        result = loops.run_traced(frame, node, operands, run)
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
        return run(frame, first if truth_of(operands[0]) else others[0], operands[1:])
    if node.operator.kind == "WHILE":
        return loops.run_on_host(frame, node, operands, run)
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


def _traced_if(frame: Frame, node: Node, operands: list[Any], run: Run) -> Result:
    truth = truth_of(operands[0])

    def branch(subgraph: int, taken: Any) -> Callable[[], Result]:
        def function() -> Result:
            inner = frame.fork(with_variables(frame), taken)
            return inner.result(run(inner, subgraph, operands[1:]))

        return jax.jit(function)  # traced once, although used twice

    then, otherwise = map(branch, node.operator.callees, (truth, ~truth))
    then_like, otherwise_like = then.eval_shape(), otherwise.eval_shape()  # type: ignore[attr-defined]
    in_both = sorted(then_like.notes.keys() & otherwise_like.notes.keys())  # of a subgraph that both call
    layouts = [layout((like[:2], [like.notes[p] for p in in_both])) for like in (then_like, otherwise_like)]
    if layouts[0] != layouts[1]:
        raise NeedsValues

    def padded(result: Result, other: Result) -> Result:
        notes, faults = blanks(frame, other)
        return result._replace(notes=notes | result.notes, faults=faults | result.faults)

    return lax.cond(truth, lambda: padded(then(), otherwise_like), lambda: padded(otherwise(), then_like))
