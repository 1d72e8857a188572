"""Make a program faster: use the platform's fast kernels, and cancel transposes. Only rounding changes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from jax import lax

from ...backends.dispatch import choose_integer_kernel, choose_kernel, is_computed_once
from ...backends.registry import Context
from ...backends.xla import inference_options
from ...ops.core.binding import plain_call
from ...ops.core.registry import Kernel
from ..frame import Freedom
from ..program import Program, Slot, Step
from ..repeats import form_of
from .transposes import cancel_transposes


def optimize(
    program: Program, platform: str, freedom: Freedom = Freedom.NONE, *, inference: bool = False
) -> Program:
    """`inference` promises that nothing differentiates the result, or calls it under a `jit` of its own."""
    finite, guards = inference and freedom >= Freedom.ASSUME_FINITE, inference and freedom == Freedom.GUARD
    bodies = {}
    for s, body in program.bodies.items():
        lowest = min((slot[1] for step in body.steps for slot in step.inputs if slot), default=0)
        spare_slots = ((s, index) for index in count(min(lowest, 0) - 1, -1))
        steps = []
        for step in body.steps:
            if (node := step.node) and step.function:
                context = Context(
                    node.graph, node.subgraph, node.position, inference, finite, step.folds, guards
                )
                # A gradient would sum zeros for every other block's weights, and a GPU wait at each branch.
                step = replace(step, form=form_of(step)) if inference and platform == "cpu" else step
                *layouts, step = _with_fast_kernel(step, context, platform, spare_slots)
                steps += layouts
                step = _computed_once(step) if is_computed_once(context, platform) else step
            steps.append(step)
        if freedom >= Freedom.BYPASS:
            steps = cancel_transposes(program, steps, spare_slots)
        bodies[s] = replace(body, steps=tuple(steps))
    return replace(program, bodies=bodies, compile_options=inference_options(platform) if inference else None)


def _computed_once(step: Step) -> Step:
    function = step.function
    if function is None or step.folds:
        return step

    def kept(*inputs: Any, require: Any) -> tuple[Any, ...]:
        return lax.optimization_barrier(function(*inputs, require=require))

    return replace(step, function=kept)


def _with_fast_kernel(step: Step, node: Context, platform: str, spare_slots: Iterator[Slot]) -> list[Step]:
    """The step, after one that rearranges its filters if its kernel asks for that."""
    is_float = bool(kernel := choose_kernel(node, platform))
    if kernel:
        step = replace(step, function=plain_call(Kernel(kernel.function), node).function)
    elif kernel := choose_integer_kernel(step.function, node, platform):
        step = replace(step, function=kernel.function)
    else:
        return [step]
    if (lay_out := kernel.lay_out) is None:
        return [step]

    def prepare(filters: Any, *, require: Any) -> tuple[Any]:
        arranged = lay_out(filters.astype(np.float32, copy=False) if is_float else filters)
        # Without the barrier, XLA would fold a transpose back into the convolution.
        return (arranged if isinstance(arranged, np.ndarray) else lax.optimization_barrier(arranged),)

    slot = next(spare_slots)
    return [
        Step(step.node, prepare, (step.inputs[1],), (slot,), lays_out=True),
        replace(step, inputs=(step.inputs[0], slot, *step.inputs[1 if kernel.as_stored else 2 :])),
    ]
