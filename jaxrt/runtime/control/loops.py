"""Run WHILE within the limit on iterations, and differentiate it up to the program's loop bound."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import limits
from ...errors import UnsupportedError
from ...ops.core.derivatives import before_pullback, with_tangents_of
from ...ops.core.node import Node
from ...ops.core.registry import NeedsValues
from ..frame import Check, Frame, Result, any_fault
from .subgraphs import Run, blanks, layout, truth_of, with_variables

# An iteration on the host is so much slower that, past the first few seconds' worth, it counts as many.
_HOST_COST, _HOST_ITERATIONS = 100, 10_000


def run_on_host(frame: Frame, node: Node, operands: Sequence[Any], run: Run) -> tuple[Any, ...]:
    condition, body = node.operator.callees
    count, limit = 0, max(_limit() // _HOST_COST, min(_limit(), _HOST_ITERATIONS))
    while truth_of(run(frame, condition, operands)[0]):
        if count == limit:
            frame.absorb({}, {_endless(node, limit): np.True_})
        if any(not isinstance(failed, jax.core.Tracer) and failed for failed in frame.faults.values()):
            break
        operands, count = run(frame, body, operands), count + 1
    return tuple(operands)


def run_traced(frame: Frame, node: Node, operands: Sequence[Any], run: Run) -> Result:
    """Raises NeedsValues if shapes differ between iterations."""
    loop, bound = _Loop(frame, node, operands, run), frame.program.loop_bound
    start = loop.start()
    if bound is None:
        end = loop.finish(start)
        result = before_pullback(end.result, lambda: _refuse_gradient(node))
    else:
        bounded = loop.repeat(start, bound)
        # Values are right however long the loop runs. Only their derivatives end at the bound.
        program = replace(frame.program, loop_bound=None)
        constant = replace(frame, program=program, arguments=_constant(frame.arguments))
        end = _Loop(constant, node, _constant(operands), run).finish(_constant(bounded))
        result, is_differentiated = with_tangents_of(bounded.result, end.result)
        advice = f"it runs more than {bound:,} times; for a gradient, give `model.with_loop_bound` more"
        overrun = {(node.subgraph, node.position, advice): is_differentiated & bounded.continues}
        result = result._replace(faults=result.faults | overrun)
    faults = result.faults | {_endless(node, _limit()): end.continues}
    return result._replace(outputs=loop.variables(result.outputs), faults=faults)


class _Progress(NamedTuple):
    continues: Any  # whether another iteration follows
    count: Any
    result: Result


class _Loop:
    def __init__(self, frame: Frame, node: Node, operands: Sequence[Any], run: Run) -> None:
        self._frame, self._operands, self._run = frame, operands, run
        self._condition, body = node.operator.callees
        ends = frame.program.bodies[body]
        # Values that the body only hands on stay outside the loop: weights unbatched, shapes on the host.
        written = {slot for step in ends.steps for slot in step.mutated}
        self._moving = [
            position
            for position, (before, after) in enumerate(zip(ends.inputs, ends.outputs, strict=True))
            if before != after or before in written
        ]

        @jax.jit  # traced once, although used twice
        def iterate(continues: Any, carried: tuple[Any, ...], state: dict[str, Any]) -> tuple[Any, Result]:
            inner = frame.fork(state, continues)
            outputs = run(inner, body, self.variables(carried))
            # After a fault nothing counts, and loops that nest would each run to the limit.
            proceed = truth_of(run(inner, self._condition, outputs)[0]) & ~any_fault(inner.faults)
            return proceed, inner.result(tuple(outputs[position] for position in self._moving))

        self._iterate = iterate

    def variables(self, carried: Sequence[Any]) -> tuple[Any, ...]:
        changed = dict(zip(self._moving, carried, strict=True))
        return tuple(changed.get(position, operand) for position, operand in enumerate(self._operands))

    def start(self) -> _Progress:
        frame = self._frame
        # On the values of a branch that is not taken, a loop might never end.
        enter = truth_of(self._run(frame, self._condition, self._operands)[0]) & frame.is_active
        first = tuple(self._operands[position] for position in self._moving), with_variables(frame)
        _, like = self._iterate.eval_shape(enter, *first)
        if layout(first) != layout(like[:2]):
            raise NeedsValues
        return _Progress(enter, np.int32(0), Result(*first, *blanks(frame, like)))

    def finish(self, progress: _Progress) -> _Progress:
        limit = np.int32(_limit())
        return lax.while_loop(lambda now: now.continues & (now.count < limit), self._advance, progress)

    def repeat(self, progress: _Progress, times: int) -> _Progress:
        """A fixed number of turns, which JAX can reverse. Those past the loop's end change nothing."""

        def turn(now: _Progress, _: None) -> tuple[_Progress, None]:
            return lax.cond(now.continues, self._advance, lambda now: now, now), None

        return lax.scan(turn, progress, length=min(times, _limit()))[0]

    def _advance(self, now: _Progress) -> _Progress:
        proceed, result = self._iterate(now.continues, now.result.outputs, now.result.state)
        merged = self._frame.fork(result.state)
        merged.absorb(now.result.notes, now.result.faults)
        merged.absorb(result.notes, result.faults)
        return _Progress(proceed, now.count + 1, merged.result(result.outputs))


def _limit() -> int:
    return min(limits.current().loop_iterations, int(jnp.iinfo(np.int32).max))


def _endless(node: Node, count: int) -> Check:
    share = f" on the host, where each counts as {_HOST_COST}" if count < _limit() else ""
    advice = (
        f"it has not ended after {count:,} iterations{share}. If that is no mistake, raise the limit with "
        "`jaxrt --limits loop_iterations=N ...` or jaxrt.set_limits(loop_iterations=N)."
    )
    return node.subgraph, node.position, advice


def _constant(tree: Any) -> Any:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


def _refuse_gradient(node: Node) -> None:
    raise UnsupportedError(
        f"{node.describe()}: a gradient through a loop needs a bound on its iterations. "
        "Differentiate `model.with_loop_bound(n)`."
    )
