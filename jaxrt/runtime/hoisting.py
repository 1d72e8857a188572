"""Split off the steps that read only weights, so that they run once instead of for every record."""

from dataclasses import replace

from .program import Body, Program, Slot, Step


def hoist(program: Program) -> tuple[Program, Program]:
    """A program with no inputs whose outputs are further constants, and the rest, which reads them."""
    body = program.bodies[program.entry]
    varying: set[Slot | None] = {*body.inputs, *program.state_names}
    varying.update(slot for step in body.steps for p, slot in enumerate(step.inputs) if p in step.mutates)
    varying.discard(None)
    once: list[Step] = []
    each: list[Step] = []
    for step in body.steps:
        is_plain = step.function and not (step.dynamic or step.folds or step.mutates)
        # With only inline inputs a result could be far larger than they are, and XLA can fuse it away.
        reads_weights = any(slot and slot not in program.inline for slot in step.inputs)
        if is_plain and reads_weights and varying.isdisjoint((*step.inputs, *step.outputs)):
            once.append(step)
        else:
            each.append(step)
            varying.update(step.outputs)

    needed = {slot for step in each for slot in step.inputs}.union(body.outputs)
    prepared = tuple(slot for step in once for slot in step.outputs if slot in needed)
    setup = replace(program, bodies={program.entry: Body((), tuple(once), prepared)})
    return setup, replace(program, bodies={**program.bodies, program.entry: replace(body, steps=tuple(each))})


def slots_read(program: Program) -> set[Slot | None]:
    bodies = program.bodies.values()
    read = {slot for body in bodies for step in body.steps for slot in step.inputs}
    return read.union(*(body.outputs for body in bodies))
