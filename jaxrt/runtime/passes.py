"""Rewrites that make a program faster and leave its tensors' values the same, up to float rounding."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from jax import lax

from ..graph import TensorType, Usage
from ..ops.binding import plain_call
from ..ops.registry import Kernel
from . import cpu_forms
from .program import Body, Program, Slot, Step

_MAX_TAPS = 81  # of a depthwise filter, each of which is a few instructions to compile


def optimize(program: Program, platform: str) -> Program:
    """The plain kernels are already what a GPU wants."""
    if platform != "cpu":
        return program
    return replace(program, bodies={s: _for_cpu(s, body) for s, body in program.bodies.items()})


def _for_cpu(s: int, body: Body) -> Body:
    lowest = min((slot[1] for step in body.steps for slot in step.inputs if slot), default=0)
    spare_slots = ((s, index) for index in count(min(lowest, 0) - 1, -1))
    return replace(body, steps=tuple(new for step in body.steps for new in _rewritten(step, spare_slots)))


def _rewritten(step: Step, spare_slots: Iterator[Slot]) -> list[Step]:
    node = step.node
    if node is None or step.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D") or len(node.inputs) < 2:
        return [step]
    x, filters = node.inputs[:2]
    if not (x and filters) or {t.type for t in (x, *node.outputs)} != {TensorType.FLOAT32}:
        return [step]
    if len(filters.shape) != 4 or filters.size < 1:
        return [step]
    # Constants of other types arrive decoded; a computed tensor is converted by the plain step alone.
    if any(t and t.type is not TensorType.FLOAT32 and t.usage is not Usage.CONSTANT for t in node.inputs):
        return [step]
    if step.kind == "CONV_2D":
        return _with_form(step, cpu_forms.conv_2d, cpu_forms.filters_last, next(spare_slots))
    if filters.shape[0] != 1 or filters.shape[1] * filters.shape[2] > _MAX_TAPS:
        return [step]
    return [replace(step, function=plain_call(Kernel(cpu_forms.depthwise_conv_2d), node).function)]


def _with_form(
    step: Step, kernel: Callable[..., Any], lay_out: Callable[[Any], Any], slot: Slot
) -> list[Step]:
    assert step.node is not None

    def prepare(filters: Any, *, require: Any) -> tuple[Any]:
        # Without the barrier, XLA would fold a transpose back into the convolution.
        return (lax.optimization_barrier(lay_out(filters)),)

    function = plain_call(Kernel(kernel), step.node).function
    return [
        Step(step.node, prepare, (step.inputs[1],), (slot,)),
        replace(step, function=function, inputs=(step.inputs[0], slot, *step.inputs[2:])),
    ]
