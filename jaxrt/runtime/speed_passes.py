"""Rewrites that make a program faster and leave its tensors' values the same, up to float rounding."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from jax import lax

from ..backends.cpu import image_kernels as cpu_forms
from ..backends.cpu.convolution import convolution
from ..backends.cpu.image_kernels import Allowed, Form
from ..backends.cpu.rows import KEEP_BARRIERS, by_rows, padded
from ..graph import TensorType, Usage
from ..ops.core.binding import plain_call
from ..ops.core.fused import CLAMPS
from ..ops.core.node import Node
from ..ops.core.registry import Kernel
from .frame import Freedom
from .program import Program, Slot, Step
from .transposes import ELEMENTWISE, cancel_transposes

_COSTLY = {
    "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "MAX_POOL_2D", "RESIZE_BILINEAR",
    "HARD_SWISH", "GELU", "SOFTMAX",
}  # fmt: skip


def optimize(
    program: Program, platform: str, freedom: Freedom = Freedom.NONE, *, inference: bool = False
) -> Program:
    """`inference` promises that nothing differentiates the result, or calls it under a `jit` of its own."""
    allowed = Allowed(inference, finite=inference and freedom >= Freedom.ASSUME_FINITE)
    bodies = {}
    for s, body in program.bodies.items():
        lowest = min((slot[1] for step in body.steps for slot in step.inputs if slot), default=0)
        spare_slots = ((s, index) for index in count(min(lowest, 0) - 1, -1))
        steps = list(body.steps)
        if platform == "cpu":  # the plain kernels are already what a GPU wants
            steps = [new for step in steps for new in _in_cpu_form(step, spare_slots, allowed)]
            steps = [_computed_once(_on_rows(step) if inference else step) for step in steps]
        if freedom >= Freedom.BYPASS:
            steps = cancel_transposes(program, steps, spare_slots)
        bodies[s] = replace(body, steps=tuple(steps))
    options = KEEP_BARRIERS if inference and platform == "cpu" else None
    return replace(program, bodies=bodies, compile_options=options)


def _computed_once(step: Step) -> Step:
    """XLA would repeat the step inside each reader that sees its result in another shape."""
    function = step.function
    if function is None or step.folds or step.lays_out or step.kind not in _COSTLY:
        return step

    def kept(*inputs: Any, require: Any) -> tuple[Any, ...]:
        return lax.optimization_barrier(function(*inputs, require=require))

    return replace(step, function=kept)


def _on_rows(step: Step) -> Step:
    node, function = step.node, step.function
    if node is None or function is None or step.folds or step.lays_out:
        return step
    if len(node.outputs) != 1 or not _is_float32(node):
        return step
    # A clamp that is only padded goes straight into the padded copy.
    readers = {node.graph.subgraphs[node.subgraph].operators[p].kind for p in node.outputs[0].used_by}
    keep = not (step.kind in CLAMPS and readers <= {"DEPTHWISE_CONV_2D", "MAX_POOL_2D", "PAD", "PADV2"})

    def elementwise(*inputs: Any, require: Any) -> tuple[Any]:
        return (by_rows(lambda *rows: function(*rows, require=require)[0], *inputs, keep=keep),)

    def pad(x: Any, paddings: np.ndarray, *value: Any, require: Any) -> tuple[Any, ...]:
        (y,) = function(x, paddings, *value, require=require)  # which checks the operands
        if x.ndim != 4 or paddings.shape != (4, 2) or paddings[::3].any():
            return (y,)
        border = value[0].reshape(()) if value and value[0] is not None else 0
        return (padded(x, paddings[1:3].tolist(), border, on_rows=True),)

    if step.kind in ELEMENTWISE and None not in step.inputs:
        return replace(step, function=elementwise)
    return replace(step, function=pad) if step.kind in ("PAD", "PADV2") else step


def _is_float32(node: Node) -> bool:
    """Constants of other types arrive decoded; a computed tensor is converted by the plain step alone."""
    computed = [t for t in (*node.inputs, *node.outputs) if t and t.usage is not Usage.CONSTANT]
    return all(tensor.type is TensorType.FLOAT32 for tensor in computed)


def _form(node: Node, allowed: Allowed) -> Form | None:
    if not _is_float32(node):
        return None
    op, (x, filters, *_) = node.operator, (*node.inputs, None, None)
    if op.kind == "MAX_POOL_2D":
        return cpu_forms.max_pool(op.options, allowed)
    if op.kind == "RESIZE_BILINEAR":
        return cpu_forms.enlargement(op.options, allowed)
    if not (
        x and filters and filters.type.is_numeric and len(filters.shape) == 4 and min(filters.signature) > 0
    ):
        return None
    if op.kind == "CONV_2D":
        return convolution(filters.shape, x.signature, op.options, allowed)
    if op.kind == "DEPTHWISE_CONV_2D":
        return cpu_forms.depthwise_convolution(filters.shape, op.options, allowed)
    if op.kind == "TRANSPOSE_CONV":
        return cpu_forms.transposed_convolution(filters.shape, op.options)
    return None


def _in_cpu_form(step: Step, spare_slots: Iterator[Slot], allowed: Allowed) -> list[Step]:
    form = _form(step.node, allowed) if step.node and step.function else None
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
