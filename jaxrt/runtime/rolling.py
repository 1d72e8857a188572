"""Trace and compile a repeated block once, as the body of a loop over the blocks' weights."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ops.core.registry import NeedsValues, Require
from .frame import Frame
from .program import Slot, Step
from .repeats import Run, inline_value

_STACKED_BYTES = 1 << 16  # a larger weight is read where it lies, since slicing a stack would copy it

Values = dict[Slot, Any]
Column = tuple[Slot, ...]
"""What stands at one place in each of the blocks."""


def run_rolled(
    frame: Frame,
    values: Values,
    steps: Sequence[Step],
    run: Run,
    wanted: Collection[Slot | None],
    run_steps: Callable[[Frame, Sequence[Step], Values], None],
) -> None:
    """What `run_steps` does for the steps of `run`, but of their results it keeps only the `wanted`.

    If it raises, `frame` and `values` are unchanged.
    """
    alike = [steps[first : run.end : run.period] for first in range(run.start, run.start + run.period)]
    written: dict[Slot, Column] = {
        column[0]: column for group in alike for column in zip(*(step.outputs for step in group), strict=True)
    }
    inside: Values = {}  # the body reads each column that differs between blocks under a slot of its own
    stacks: Values = {}
    carried: dict[Slot, Slot] = {}
    carry: Values = {}
    fresh = ((-1, -n) for n in range(1, 1 << 30))
    number = next(fresh)

    body = []
    for group in alike:
        inputs, large = list(group[0].inputs), {}
        for position, column in enumerate(zip(*(step.inputs for step in group), strict=True)):
            if column[0] in written or len({inline_value(frame.program, s) or s for s in column}) == 1:
                continue
            inputs[position] = slot = next(fresh)
            if column[1] in written:
                carried[slot], carry[slot] = column[1], frame.read(values, column[0])
                continue
            arrays = [frame.read(values, s) for s in column]
            if len({(array.shape, array.dtype) for array in arrays}) > 1:
                raise NeedsValues
            if arrays[0].size * arrays[0].dtype.itemsize > _STACKED_BYTES:
                large[position], inside[slot] = arrays, arrays[0]
            else:
                stacks[slot] = _stacked(arrays)
        step = replace(group[0], inputs=tuple(inputs))
        body.append(
            replace(step, function=partial(_switching, step, large), inputs=(*inputs, number))
            if large
            else step
        )

    # Inputs that start alike and follow the same result are one value.
    firsts: dict[tuple[Slot, int], Slot] = {}
    same = {slot: firsts.setdefault((source, id(carry[slot])), slot) for slot, source in carried.items()}
    last = {source: slot for (source, _), slot in firsts.items()}
    collected = [
        slot
        for slot, column in written.items()
        if any(s in wanted for s in (column[:-1] if slot in last else column))
    ]

    def block(carry: Values, own: Values) -> tuple[Values, Any]:
        inner, local = frame.fork(frame.state), values | inside | own | {s: carry[same[s]] for s in same}
        run_steps(inner, body, local)
        results = {slot: local[carried[slot]] for slot in carry}, {slot: local[slot] for slot in collected}
        if any(isinstance(value, np.ndarray) for value in jax.tree.leaves(results)):
            raise NeedsValues  # a later step may need it on the host
        return results[0], (results[1], inner.notes, inner.faults)

    stacks[number] = np.arange(run.count, dtype=np.int32)
    carry, (results, notes, faults) = lax.scan(block, {slot: carry[slot] for slot in firsts.values()}, stacks)

    for slot, rows in results.items():
        values.update({s: rows[n] for n, s in enumerate(written[slot]) if s in wanted})
    values.update({written[source][-1]: carry[slot] for source, slot in last.items()})
    for place, note in notes.items():
        frame.absorb(frame.hook.unstack(written[place], note), {})
    positions = {group[0].node.position: group for group in reversed(alike) if group[0].node}
    for (subgraph, position, message), rows in faults.items():
        nodes = zip((step.node for step in positions[position]), jnp.unstack(rows), strict=True)
        frame.absorb({}, {(subgraph, node.position, message): failed for node, failed in nodes if node})


def _stacked(arrays: list[Any]) -> Any:
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.stack(arrays)
    if arrays[0].ndim == 0:
        return jnp.stack(arrays)
    return lax.concatenate(arrays, 0).reshape(len(arrays), *arrays[0].shape)  # without a reshape for each


def _switching(step: Step, large: dict[int, list[Any]], *operands: Any, require: Require) -> tuple[Any, ...]:
    """`step` with a branch for each block, which reads its own `large` operands. The last operand chooses."""
    kept = {
        p: value
        for p, value in enumerate(operands[:-1])
        if p in step.host + step.known and not isinstance(value, jax.Array)
    }
    traced = {p: value for p, value in enumerate(operands[:-1]) if p not in kept}

    @jax.jit  # so that the branches share one trace
    def compute(traced: dict[int, Any]) -> Any:
        assert step.function is not None
        checks: dict[str, Any] = {}

        def note(holds: Any, message: str) -> None:
            checks[message] = checks.get(message, True) & jnp.all(holds)

        given = kept | traced
        return step.function(*(given[p] for p in sorted(given)), require=note), checks

    def branch(weights: tuple[Any, ...]) -> Any:
        return compute(traced | dict(zip(large, weights, strict=True)))

    branches = [partial(branch, weights) for weights in zip(*large.values(), strict=True)]
    results, checks = lax.switch(operands[-1], branches)
    for message, holds in checks.items():
        require(holds, message)
    return tuple(results)
