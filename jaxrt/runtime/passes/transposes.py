"""Cancel the TRANSPOSE pairs that converters from PyTorch put around every convolution.

Elementwise operators between two transposes run on the untransposed tensor. Each tensor of the file is
still given, as a transpose of that result; XLA drops those that are only reduced.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...graph import TensorType, Usage
from ...ops.core.registry import ELEMENTWISE
from ..program import Program, Slot, Step

Axes = tuple[int, ...]


def cancel_transposes(program: Program, steps: list[Step], spare_slots: Iterator[Slot]) -> list[Step]:
    if any(step.mutates for step in steps):
        return steps
    origins: dict[Slot | None, tuple[Slot, Axes]] = {}  # each of these is a transpose of another slot
    rewritten = []
    for step in steps:
        if not _is_float(step):
            rewritten.append(step)
        elif step.kind == "TRANSPOSE" and (order := _order(program, step)):
            assert step.inputs[0] is not None
            base, before = origins.get(step.inputs[0], (step.inputs[0], tuple(range(len(order)))))
            if len(before) != len(order):
                return steps  # malformed; the plain step says how
            origins[step.outputs[0]] = base, tuple(before[axis] for axis in order)
            rewritten.append(_transposing(step, *origins[step.outputs[0]]))
        elif moved := _before_transposing(step, origins, spare_slots):
            *prepared, computed, axes = moved
            origins[step.outputs[0]] = computed.outputs[0], axes
            rewritten += [*prepared, computed, _transposing(step, computed.outputs[0], axes)]
        else:
            rewritten.append(step)
    return rewritten


def _is_float(step: Step) -> bool:
    if step.node is None or step.function is None or step.folds or step.lays_out or len(step.outputs) != 1:
        return False
    ends = (*step.node.inputs[:1], *step.node.outputs)
    return len(ends) == 2 and all(tensor and tensor.type is TensorType.FLOAT32 for tensor in ends)


def _order(program: Program, step: Step) -> Axes | None:
    order = program.inline.get(step.inputs[1]) if len(step.inputs) == 2 and step.inputs[1] else None
    if order is None or order.ndim != 1 or sorted(order.tolist()) != list(range(order.size)):
        return None
    return tuple(order.tolist())


def _transposing(step: Step, base: Slot, axes: Axes) -> Step:
    assert step.node is not None

    def transpose(x: Any, *, require: Any) -> tuple[Any]:
        return (jnp.transpose(x, axes),)

    return Step(step.node, transpose, (base,), step.outputs, form=step.form and ("transpose", axes))


def _before_transposing(
    step: Step, origins: dict[Slot | None, tuple[Slot, Axes]], spare_slots: Iterator[Slot]
) -> tuple[Any, ...] | None:
    """Steps that compute `step` in its inputs' earlier layout, then the axes that lead back from it."""
    assert step.node is not None and step.function is not None
    orders = {origins[slot][1] for slot in step.inputs if slot in origins}
    if len(orders) != 1 or list(axes := orders.pop()) == sorted(axes):
        return None
    inverse, function = tuple(np.argsort(axes).tolist()), step.function
    computed = replace(step, outputs=(next(spare_slots),))

    if step.kind in ("PAD", "PADV2") and step.inputs[0] in origins:

        def pad(x: Any, paddings: np.ndarray, *value: Any, require: Any) -> tuple[Any, ...]:
            fits = paddings.shape == (len(axes), 2)
            return function(x, paddings[list(inverse)] if fits else paddings, *value, require=require)

        operands = (origins[step.inputs[0]][0], *step.inputs[1:])
        return replace(computed, function=pad, inputs=operands, form=step.form and (step.form, axes)), axes

    def rearrange(constant: Any, *, require: Any) -> tuple[Any]:
        return (constant.reshape((1,) * (len(axes) - constant.ndim) + constant.shape).transpose(inverse),)

    if step.kind not in ELEMENTWISE:
        return None
    prepared, inputs = [], []
    for slot, tensor in zip(step.inputs, step.node.inputs, strict=True):
        if slot in origins:
            inputs.append(origins[slot][0])
        elif tensor and tensor.usage is Usage.CONSTANT and len(tensor.shape) <= len(axes):
            inputs.append(next(spare_slots))
            prepared.append(Step(step.node, rearrange, (slot,), (inputs[-1],), lays_out=True))
        else:
            return None
    return *prepared, replace(computed, inputs=tuple(inputs)), axes
