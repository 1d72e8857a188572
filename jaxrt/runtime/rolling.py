"""Trace and compile a repeated block once, as the body of a loop over the blocks' weights."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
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
_NUMBER: Slot = -1, -1  # holds the number of the block that is running

Values = dict[Slot, Any]


@dataclass
class _Loop:
    """The first block's steps. They read what differs between the blocks from slots of the loop's own."""

    written: dict[Slot, tuple[Slot, ...]]  # for each result of the first block, that of every block
    steps: list[Step] = field(default_factory=list)
    stacks: Values = field(default_factory=dict)  # with a row for each block
    carry: Values = field(default_factory=dict)  # what the first block reads in place of earlier results
    sources: dict[Slot, Slot] = field(default_factory=dict)  # those results

    def add(self, frame: Frame, values: Values, alike: Sequence[Step]) -> None:
        """`alike` has the step at one place of each block."""
        inputs, weights = list(alike[0].inputs), {}
        for position, slots in enumerate(zip(*(step.inputs for step in alike), strict=True)):
            if slots[0] in self.written or len({inline_value(frame.program, s) or s for s in slots}) == 1:
                continue
            if slots[1] in self.written:
                inputs[position] = self._carried(frame.read(values, slots[0]), slots[1])
                continue
            weights[position] = [frame.read(values, slot) for slot in slots]
            if len({(array.shape, array.dtype) for array in weights[position]}) > 1:
                raise NeedsValues

        step = alike[0]
        if weights and step.folds:  # it would be computed at once, with the first block's
            raise NeedsValues
        if any(first.size * first.dtype.itemsize > _STACKED_BYTES for first, *_ in weights.values()):
            step, inputs = replace(step, function=partial(_switching, step, weights)), [*inputs, _NUMBER]
        else:
            for position, arrays in weights.items():
                inputs[position] = slot = -2, -1 - len(self.stacks)
                self.stacks[slot] = _stacked(arrays)
        self.steps.append(replace(step, inputs=tuple(inputs)))

    def _carried(self, first: Any, source: Slot) -> Slot:
        known = (
            slot for slot, value in self.carry.items() if value is first and self.sources[slot] == source
        )
        slot = next(known, (-3, -1 - len(self.carry)))
        self.carry[slot], self.sources[slot] = first, source
        return slot


def run_rolled(
    frame: Frame,
    values: Values,
    steps: Sequence[Step],
    run: Run,
    wanted: Collection[Slot | None],
    run_steps: Callable[[Frame, Sequence[Step], Values], None],
) -> None:
    """What `run_steps` does for the steps of `run`, but of their results it keeps only the `wanted`.

    If the blocks do not fit one loop after all, it raises, and leaves `frame` and `values` as they were.
    """
    places = [steps[first : run.end : run.period] for first in range(run.start, run.start + run.period)]
    outputs = (slots for alike in places for slots in zip(*(step.outputs for step in alike), strict=True))
    loop = _Loop({slots[0]: slots for slots in outputs})
    for alike in places:
        loop.add(frame, values, alike)
    last = {loop.written[source][-1]: slot for slot, source in loop.sources.items()}
    kept = [
        first for first, slots in loop.written.items() if any(s in wanted and s not in last for s in slots)
    ]

    def block(carry: Values, rows: Values) -> tuple[Values, Any]:
        # XLA vectorizes no loop that holds a dynamic slice.
        inner, local = frame.fork(frame.state), values | carry | lax.optimization_barrier(rows)
        run_steps(inner, loop.steps, local)
        carry, results = {s: local[loop.sources[s]] for s in carry}, {slot: local[slot] for slot in kept}
        if any(isinstance(value, np.ndarray) for value in (*carry.values(), *results.values())):
            raise NeedsValues  # a later step may need it on the host
        return carry, (results, inner.notes, inner.faults)

    numbers = {_NUMBER: np.arange(run.count, dtype=np.int32)}
    carry, (results, notes, faults) = lax.scan(block, loop.carry, loop.stacks | numbers)

    for first, rows in results.items():
        values.update({slot: rows[n] for n, slot in enumerate(loop.written[first]) if slot in wanted})
    values.update({result: carry[slot] for result, slot in last.items()})
    for place, note in notes.items():
        frame.absorb(frame.hook.unstack(loop.written[place], note), {})
    operators = {alike[0].node.position: alike for alike in reversed(places) if alike[0].node}
    for (subgraph, position, message), rows in faults.items():
        nodes = zip((step.node for step in operators[position]), jnp.unstack(rows), strict=True)
        frame.absorb({}, {(subgraph, node.position, message): failed for node, failed in nodes if node})


def _stacked(arrays: list[Any]) -> Any:
    if all(isinstance(array, np.ndarray) for array in arrays):
        return np.stack(arrays)
    if arrays[0].ndim == 0:
        return jnp.stack(arrays)
    return lax.concatenate(arrays, 0).reshape(len(arrays), *arrays[0].shape)  # without a reshape for each


def _switching(step: Step, weights: dict[int, list[Any]], *inputs: Any, require: Require) -> tuple[Any, ...]:
    """`step` with a branch for each block, which reads its own `weights`. The last input chooses."""
    *operands, number = inputs
    on_host = [p for p in step.host + step.known if p < len(operands) and p not in weights]
    known = {p: operands[p] for p in on_host if isinstance(operands[p], np.ndarray)}
    traced = {p: value for p, value in enumerate(operands) if p not in known}
    if weights.keys() & step.host:
        raise NeedsValues

    @jax.jit  # so that the branches share one trace
    def compute(traced: dict[int, Any]) -> Any:
        assert step.function is not None
        checks: dict[str, Any] = {}

        def note(holds: Any, message: str) -> None:
            checks[message] = checks.get(message, True) & jnp.all(holds)

        return step.function(*map((known | traced).get, range(len(operands))), require=note), checks

    def branch(own: tuple[Any, ...]) -> Any:
        return compute(traced | dict(zip(weights, own, strict=True)))

    results, checks = lax.switch(
        number, [partial(branch, own) for own in zip(*weights.values(), strict=True)]
    )
    for message, holds in checks.items():
        require(holds, message)
    return tuple(results)
