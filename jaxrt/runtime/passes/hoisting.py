"""Split off the steps that read only weights, so that they run once instead of for every record."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..program import Body, Program, Slot, Step


@dataclass(frozen=True)
class Hoisted:
    setup: Program  # has no inputs; its outputs are further constants
    layouts: tuple[Step, ...]  # rearrange constants after that, in NumPy, which needs no compiling
    rest: Program

    def laid_out(self, constants: Mapping[Slot, Any], place: Callable[[np.ndarray], Any]) -> dict[Slot, Any]:
        """What `layouts` make of the constants. Each is placed at once, so that the host holds only one."""
        known, made = {**self.rest.inline, **constants}, {}
        for step in self.layouts:
            assert step.function is not None and step.inputs[0] is not None
            made[step.outputs[0]] = place(step.function(np.asarray(known[step.inputs[0]]), require=None)[0])
        return made


def hoist(program: Program) -> Hoisted:
    body = program.bodies[program.entry]
    late: set[Slot | None] = {*body.inputs, *program.state_names}  # not known until setup has ended
    late.update(slot for step in body.steps for slot in step.mutated)
    once: list[Step] = []
    layouts: list[Step] = []
    each: list[Step] = []
    for step in body.steps:
        is_plain = step.function and not (step.dynamic or step.folds or step.mutates)
        is_constant = is_plain and late.isdisjoint((*step.inputs, *step.outputs))
        # With only inline inputs a result could be far larger than they are, and XLA can fuse it away.
        reads_weights = any(slot and slot not in program.inline for slot in step.inputs)
        if is_constant and reads_weights and not step.lays_out:
            once.append(step)
        else:
            (layouts if is_constant and step.lays_out else each).append(step)
            late.update(step.outputs)

    needed = {slot for step in layouts + each for slot in step.inputs}.union(body.outputs)
    prepared = tuple(slot for step in once for slot in step.outputs if slot in needed)
    return Hoisted(
        replace(program, bodies={program.entry: Body((), tuple(once), prepared)}),
        tuple(layouts),
        replace(program, bodies={**program.bodies, program.entry: replace(body, steps=tuple(each))}),
    )
