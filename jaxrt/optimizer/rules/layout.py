"""Run a connected region of operators in another axis order, where that leaves fewer transposes.

This is what turns NCHW into NHWC: the convolutions have their channels last already, and the operators
between them follow. Each change lowers one cost, summed over the graph, so the changes come to an end.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...graph.edit.draft import Draft, Op, Value, computed
from ...graph.kinds import kinds
from ..building import (
    TRANSPOSED,
    become_transpose,
    configured,
    derived,
    folded,
    indices,
    operator,
    reshaped,
    substitute,
    transposed,
)
from ..matching import ELEMENTWISE, data, is_constant, is_plain, permutation, reduced_axes, rule
from ..shapes import (
    REDUCTIONS,
    Shape,
    can_reshape_to,
    composed,
    dims,
    extents,
    inverse,
    is_identity,
    moves_data,
    rank,
)

_CHANNELS_LAST = kinds(
    """CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D FULLY_CONNECTED MAX_POOL_2D AVERAGE_POOL_2D
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR INSTANCE_NORM RMS_NORM"""
)
_REDUCING = REDUCTIONS | {"ARG_MAX", "ARG_MIN"}
# Positions of the constant operands that have an entry for each axis, and of those that name axes.
_PER_AXIS = {"SLICE": (1, 2), "STRIDED_SLICE": (1, 2, 3)} | dict.fromkeys(
    ["PAD", "PADV2", "MIRROR_PAD", "TILE"], (1,)
)
_NAMING_AXES = {"SPLIT": 0, "SPLIT_V": 2} | dict.fromkeys([*_REDUCING, "REVERSE_V2", "CUMSUM"], 1)
_MOVABLE = ELEMENTWISE | {"CONCATENATION", "GATHER", *_PER_AXIS, *_NAMING_AXES}


@rule("TRANSPOSE")
def change_layout(op: Op, draft: Draft) -> bool:
    order = permutation(op)
    if order is None or is_identity(order):
        return False
    for region, new_order in _candidates(op, order):
        if _saving(region, new_order) > 0:
            _permute(region, new_order)
            return True
    return False


def _candidates(transpose: Op, order: Shape) -> Iterator[tuple[dict[Op, None], Shape]]:
    """Whole regions after and before the transpose; failing those, its reader alone."""
    x, y, count = transpose.sources[0], transpose.outputs[0], len(order)
    readers = [op for op in y.readers if _is_movable(op, count) and y in _operands(op)]
    seen: set[Op] = set()
    for reader in readers:
        if reader not in seen:
            seen.update(region := _region(reader, count))
            yield region, inverse(order)
    if x.producer and _is_movable(x.producer, count):
        yield _region(x.producer, count), order
    if len(readers) == 1:
        yield dict.fromkeys(readers), inverse(order)


def _positions(op: Op) -> range:
    """Of the operands that are laid out like the output."""
    if op.kind in ELEMENTWISE or op.kind == "CONCATENATION":
        return range(len(op.inputs))
    return range(1, 2) if op.kind == "SPLIT" else range(1)


def _operands(op: Op) -> list[Value]:
    return [op.inputs[position] for position in _positions(op)]


def _is_movable(op: Op, count: int) -> bool:
    """Whether it works on tensors of this rank, and could with their axes in any order."""
    if op.kind not in _MOVABLE or not is_plain(op):
        return False
    operands = _operands(op)
    settings = [value for position, value in enumerate(op.inputs) if position not in _positions(op)]
    if max(map(rank, operands)) != count or not all(map(is_constant, settings)):
        return False
    if not all(rank(x) == count or can_reshape_to(dims(x)) for x in operands):
        return False
    if op.kind == "GATHER" and (op.options.get("batch_dims") or rank(op.sources[1]) != 1):
        return False
    if op.kind == "STRIDED_SLICE":
        changes_rank = any(op.options.get(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis"))
        if changes_rank or op.sources[1].tensor.size != count:
            return False
    return all(rank(y) == len(_output_order(op, tuple(range(count)))) for y in op.outputs)


def _output_order(op: Op, order: Shape) -> Shape:
    """How the outputs are permuted if the inputs are by `order`."""
    if op.kind not in _REDUCING or op.options.get("keep_dims"):
        return order
    left = [axis for axis in order if axis not in (reduced_axes(op) or ())]
    return tuple(map(sorted(left).index, left))


def _region(start: Op, count: int) -> dict[Op, None]:
    found, pending = {start: None}, [start]
    while pending:
        op = pending.pop()
        for value in (v for v in _operands(op) + op.outputs if rank(v) == count and not is_constant(v)):
            for other in [*value.readers, value.producer]:
                if other and other not in found and _is_movable(other, count):
                    found[other] = None
                    pending.append(other)
    return found


def _entries(region: dict[Op, None], count: int) -> list[Value]:
    """The activations that come in, and any that the region writes with a lower rank and reads again."""
    values = dict.fromkeys(x for op in region for x in _operands(op) if not is_constant(x))
    return [x for x in values if x.producer not in region or rank(x) < count]


def _cost(x: Value, order: Shape | None, readers: list[Op]) -> int:
    """Of a transpose. It is least at a model's input, and most where it keeps operators from a layer."""
    follows_layer = bool(x.producer and x.producer.kind in _CHANNELS_LAST)
    return moves_data(x, order or ()) * (
        3 + bool(x.producer) + 2 * follows_layer + any(op.kind in _CHANNELS_LAST for op in readers)
    )


def _saving(region: dict[Op, None], order: Shape) -> int:
    entries = _entries(region, len(order))
    transposes = {
        x: x.producer for x in entries if x.producer and len(permutation(x.producer) or ()) == len(order)
    }
    if any(x.producer in region for x in [*entries, *(op.sources[0] for op in transposes.values())]):
        return 0  # the region reads its own result in another layout
    gone = [op for x, op in transposes.items() if all(reader in region for reader in x.readers)]
    saving = sum(_cost(op.sources[0], permutation(op), []) for op in gone)
    for x in entries:
        earlier = permutation(transposes.get(x))
        start, wanted = (transposes[x].sources[0], composed(earlier, order)) if earlier else (x, order)
        if not any(permutation(op) == wanted and op not in gone for op in start.readers):
            saving -= _cost(start, wanted, [])
    return saving + sum(_saving_at_outputs(op, order, region) for op in region)


def _saving_at_outputs(op: Op, order: Shape, region: dict[Op, None]) -> int:
    forward, saving = _output_order(op, order), 0
    for y in op.outputs:
        outside = {reader: permutation(reader) for reader in y.readers if reader not in region}
        for z, later in ((reader.outputs[0], later) for reader, later in outside.items() if later):
            saving += _cost(y, later, z.readers) - _cost(z, composed(inverse(later), forward), z.readers)
        if others := [reader for reader, later in outside.items() if not later]:
            saving -= _cost(y, forward, others)
    if op.kind in REDUCTIONS:  # a norm becomes one operator only along the last axis
        saving += 2 * ((reduced_axes(op) == order[-1:]) - (reduced_axes(op) == (len(order) - 1,)))
    return saving


def _permute(region: dict[Op, None], order: Shape) -> None:
    entries = {x: transposed(_with_rank(x, len(order)), order) for x in _entries(region, len(order))}
    forwards = {op: _output_order(op, order) for op in region}
    for op in region:
        inputs = list(op.inputs)
        for position in _positions(op):
            x = op.inputs[position]
            inputs[position] = _permuted_constant(x, order) if is_constant(x) else entries.get(x, x)
        op.become(configured(op.operator, **_permuted_options(op, order)), _with_settings(op, inputs, order))
    for op, forward in forwards.items():
        for y in op.outputs if not is_identity(forward) else ():
            _permute_output(y, forward, region)


def _permute_output(y: Value, order: Shape, region: dict[Op, None]) -> None:
    """Readers outside the region get the old tensor back."""
    old, back = y.copy(), inverse(order)
    y.tensor = derived(y, TRANSPOSED, [extents(y)[axis] for axis in order], y.range).tensor
    outside = [(op, position) for op, position in y.uses if op not in region]
    computed(old, operator("TRANSPOSE"), [y, indices(old, "perm", back)])
    transposes = {op: later for op, _ in outside if (later := permutation(op))}
    for op, position in outside:
        if op not in transposes:
            op.inputs[position] = old
    for op, later in transposes.items():
        become_transpose(op, y, composed(back, later))
        if is_identity(composed(back, later)):
            substitute(op.outputs[0], y)


def _with_rank(x: Value, count: int) -> Value:
    return reshaped(x, [(1, 1)] * (count - rank(x)) + extents(x))


def _permuted_constant(constant: Value, order: Shape) -> Value:
    if constant.tensor.size == 1:
        return constant
    values = data(constant)
    return folded(constant, values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order))


def _with_settings(op: Op, inputs: list[Any], order: Shape) -> list[Value | None]:
    for position in _PER_AXIS.get(op.kind, ()):
        values = data(inputs[position])
        inputs[position] = folded(
            inputs[position], values.reshape(len(order), -1)[list(order)].reshape(values.shape)
        )
    if (named := _NAMING_AXES.get(op.kind)) is not None:
        axes = np.array(inverse(order))[data(inputs[named])]
        inputs[named] = folded(inputs[named], np.sort(axes) if axes.ndim else axes)
    return inputs


def _permuted_options(op: Op, order: Shape) -> dict[str, Any]:
    options = dict(op.options)
    if op.kind in ("CONCATENATION", "GATHER"):
        options["axis"] = inverse(order)[options.get("axis", 0)]
    for mask in {"begin_mask", "end_mask"} & set(options):
        options[mask] = sum((options[mask] >> old & 1) << new for new, old in enumerate(order))
    return options


def inputs_to_nhwc(draft: Draft) -> int:
    """Have the model take each input of rank 4 with its second axis last. It keeps its name."""
    images = [x for x in draft.inputs if rank(x) == 4]
    for x in images:
        old, uses = derived(x, "/nchw", None, x.range), list(x.uses)
        _move_channels_last(x)
        computed(old, operator("TRANSPOSE"), [x, indices(old, "perm", (0, 3, 1, 2))])
        for op, position in uses:
            op.inputs[position] = old
    return len(images)


def outputs_to_nhwc(draft: Draft) -> int:
    """Have the model return each output of rank 4 with its second axis last. It keeps its name."""
    images = {y: y.copy() for y in draft.outputs if rank(y) == 4 and y.producer}
    for y, new in images.items():
        y.update(name=y.name + "/nchw", index=-1)
        _move_channels_last(new)
        computed(new, operator("TRANSPOSE"), [y, indices(new, "perm", (0, 2, 3, 1))])
    draft.outputs = [images.get(y, y) for y in draft.outputs]
    return len(images)


def _move_channels_last(value: Value) -> None:
    moved = derived(value, "", [extents(value)[axis] for axis in (0, 2, 3, 1)], None).tensor
    value.update(shape=moved.shape, shape_signature=moved.shape_signature)
