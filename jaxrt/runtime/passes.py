"""Rewrites that make a program faster and leave its tensors' values the same, up to float rounding."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from jax import lax

from ..graph import TensorType, Usage
from ..ops.binding import plain_call
from ..ops.node import Node
from ..ops.registry import Kernel
from . import cpu_forms
from .cpu_forms import Form
from .frame import Freedom
from .program import Program, Slot, Step
from .transposes import cancel_transposes

_COSTLY = {
    "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "MAX_POOL_2D", "RESIZE_BILINEAR",
    "HARD_SWISH", "GELU", "SOFTMAX",
}  # fmt: skip


def optimize(program: Program, platform: str, freedom: Freedom = Freedom.NONE) -> Program:
    bodies = {}
    for s, body in program.bodies.items():
        lowest = min((slot[1] for step in body.steps for slot in step.inputs if slot), default=0)
        spare_slots = ((s, index) for index in count(min(lowest, 0) - 1, -1))
        steps = list(body.steps)
        if platform == "cpu":  # the plain kernels are already what a GPU wants
            finite = freedom >= Freedom.ASSUME_FINITE
            steps = [_computed_once(new) for step in steps for new in _in_cpu_form(step, spare_slots, finite)]
        if freedom >= Freedom.BYPASS:
            steps = cancel_transposes(program, steps, spare_slots)
        bodies[s] = replace(body, steps=tuple(steps))
    return replace(program, bodies=bodies)


def _computed_once(step: Step) -> Step:
    """XLA would repeat the step inside each reader that sees its result in another shape."""
    function = step.function
    if function is None or step.folds or step.lays_out or step.kind not in _COSTLY:
        return step

    def kept(*inputs: Any, require: Any) -> tuple[Any, ...]:
        return lax.optimization_barrier(function(*inputs, require=require))

    return replace(step, function=kept)


def _form(node: Node, finite: bool) -> Form | None:
    # Constants of other types arrive decoded; a computed tensor is converted by the plain step alone.
    computed = [t for t in (*node.inputs, *node.outputs) if t and t.usage is not Usage.CONSTANT]
    if any(tensor.type is not TensorType.FLOAT32 for tensor in computed):
        return None
    op, (x, filters, *_) = node.operator, (*node.inputs, None, None)
    if op.kind == "MAX_POOL_2D":
        return cpu_forms.max_pool(op.options)
    if not (
        x and filters and filters.type.is_numeric and len(filters.shape) == 4 and min(filters.signature) > 0
    ):
        return None
    if op.kind == "CONV_2D":
        return cpu_forms.convolution(filters.shape, x.signature, op.options, finite=finite)
    if op.kind == "DEPTHWISE_CONV_2D":
        return cpu_forms.depthwise_convolution(filters.shape, op.options)
    if op.kind == "TRANSPOSE_CONV":
        return cpu_forms.transposed_convolution(filters.shape, op.options)
    return None


def _in_cpu_form(step: Step, spare_slots: Iterator[Slot], finite: bool) -> list[Step]:
    form = _form(step.node, finite) if step.node and step.function else None
    if step.node is None or form is None:
        return [step]
    step = replace(step, function=plain_call(Kernel(form.compute), step.node).function)
    if (lay_out := form.lay_out) is None:
        return [step]

    def prepare(filters: Any, *, require: Any) -> tuple[Any]:
        arranged = lay_out(filters.astype(np.float32, copy=False))
        # Without the barrier, XLA would fold a transpose back into the convolution.
        return (arranged if isinstance(arranged, np.ndarray) else lax.optimization_barrier(arranged),)

    slot = next(spare_slots)
    return [
        Step(step.node, prepare, (step.inputs[1],), (slot,), lays_out=True),
        replace(step, inputs=(step.inputs[0], slot, *step.inputs[2:])),
    ]
