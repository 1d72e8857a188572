"""Leave broadcasting to the elementwise operator that needs it, so that a mask stays as small as it is."""

from dataclasses import replace

from ...graph.edit.draft import Draft, Op, Value
from ..building import derived, emit, indices, operator
from ..matching import ELEMENTWISE, data, private_source, rule, scalar, source, with_constant
from ..shapes import broadcast_extents, extents, static_shape

_BROADCASTING = ELEMENTWISE - {"PRELU"}  # which broadcasts only its slopes
_FIRST_VERSION = 2  # of BROADCAST_TO in LiteRT


def _become_broadcast(op: Op, x: Value) -> bool:
    y = op.outputs[0]
    op.become(
        replace(operator("BROADCAST_TO"), version=_FIRST_VERSION), [x, indices(y, "shape", y.tensor.shape)]
    )
    return True


@rule("LOGICAL_AND", "LOGICAL_OR")
def neutral_mask_to_broadcast(op: Op, draft: Draft) -> bool:
    """AND with a constant that is true everywhere, or OR with one that is false."""
    return static_shape(op.outputs[0]) is not None and any(
        (data(mask) == (op.kind == "LOGICAL_AND")).all() and _become_broadcast(op, x)
        for x, mask in with_constant(op)
    )


@rule(*_BROADCASTING)
def remove_broadcast(op: Op, draft: Draft) -> bool:
    """If the other operands give the result its shape anyway."""
    shape = static_shape(op.outputs[0])
    for position, value in enumerate(op.sources):
        if shape and len(shape) <= 4 and (broadcast := source(value, "BROADCAST_TO")):
            inputs = [broadcast.sources[0] if p == position else x for p, x in enumerate(op.sources)]
            if None not in map(static_shape, inputs) and broadcast_extents(inputs) == extents(op.outputs[0]):
                op.inputs = inputs
                return True
    return False


@rule(*_BROADCASTING)
def move_broadcast_past_elementwise(op: Op, draft: Draft) -> bool:
    """If the other operands are scalars."""
    y, varying = op.outputs[0], [x for x in op.sources if scalar(x) is None]
    broadcast = private_source(varying[0], "BROADCAST_TO") if len(varying) == 1 else None
    if not (broadcast and static_shape(y) and static_shape(x := broadcast.sources[0])):
        return False
    inputs = [x if value is varying[0] else value for value in op.sources]
    return _become_broadcast(
        op, emit(derived(y, "/narrow", broadcast_extents(inputs), y.range), op.operator, inputs)
    )
