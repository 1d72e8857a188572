"""Merge reshapes, and move them to where they meet."""

import math

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import RESHAPING
from ..building import TRANSPOSED, become_reshape, configured, derived, emit, folded, reshaped
from ..matching import (
    ELEMENTWISE,
    data,
    integers,
    is_constant,
    permutation,
    private_source,
    reduced_axes,
    rule,
    source,
)
from ..shapes import (
    REDUCTIONS,
    axis_groups,
    can_reshape_to,
    dims,
    extents,
    fits_into,
    moves_data,
    rank,
    static_shape,
)


@rule(*RESHAPING)
def merge_reshapes(op: Op, draft: Draft) -> bool:
    first = source(op.input(0), *RESHAPING)
    return bool(first and can_reshape_to(dims(op.outputs[0])) and become_reshape(op, first.sources[0]))


@rule("SQUEEZE", "EXPAND_DIMS")
def squeeze_to_reshape(op: Op, draft: Draft) -> bool:
    return can_reshape_to(dims(op.outputs[0])) and become_reshape(op, op.sources[0])


@rule("PACK", "UNPACK")
def pack_to_reshape(op: Op, draft: Draft) -> bool:
    """Of one part."""
    is_single = len(op.sources) == len(op.outputs) == 1
    return is_single and can_reshape_to(dims(op.outputs[0])) and become_reshape(op, op.sources[0])


@rule("STRIDED_SLICE", "BROADCAST_TO")
def whole_copy_to_reshape(op: Op, draft: Draft) -> bool:
    """One that only adds or drops axes of size 1."""
    before, after = static_shape(op.sources[0]), static_shape(op.outputs[0])
    if before is None or after is None or math.prod(before) != math.prod(after):
        return False
    runs_forward = op.kind == "BROADCAST_TO" or min(integers(op.input(3)) or [-1]) > 0
    return runs_forward and become_reshape(op, op.sources[0])


@rule("GATHER", "GATHER_ND")
def whole_gather_to_reshape(op: Op, draft: Draft) -> bool:
    """One that takes every row, in order."""
    (x, places), shape = op.sources, static_shape(op.sources[0])
    if not (
        shape and is_constant(places) and places.tensor.size and static_shape(op.outputs[0])
    ) or op.options.get("batch_dims"):
        return False
    rows = shape[: places.tensor.shape[-1]] if op.kind == "GATHER_ND" else [shape[op.options.get("axis", 0)]]
    if places.tensor.size != math.prod(rows) * len(rows):
        return False
    everything = np.indices(rows).reshape(len(rows), -1).T
    return np.array_equal(data(places).ravel(), everything.ravel()) and become_reshape(op, x)


@rule("TRANSPOSE")
def transpose_to_reshape(op: Op, draft: Draft) -> bool:
    """One that moves only axes of size 1."""
    order, x = permutation(op), op.sources[0]
    if order is None or moves_data(x, order):
        return False
    return can_reshape_to(dims(op.outputs[0])) and become_reshape(op, x)


@rule(*RESHAPING)
def fold_reshape_into_reduction(op: Op, draft: Draft) -> bool:
    """One that only drops the reduced axes, or puts them back."""
    reduction = private_source(op.input(0), *REDUCTIONS)
    if not reduction or (axes := reduced_axes(reduction)) is None or not reduction.operator.options_type:
        return False
    keeps = not reduction.options.get("keep_dims")
    sizes = enumerate(dims(reduction.sources[0]) or ())
    shape = tuple(1 if axis in axes else n for axis, n in sizes if keeps or axis not in axes)
    if shape != dims(op.outputs[0]) or not can_reshape_to(shape):
        return False
    op.become(configured(reduction.operator, keep_dims=keeps), reduction.inputs)
    return True


@rule(*ELEMENTWISE)
def move_reshape_past_elementwise(op: Op, draft: Draft) -> bool:
    """So that it meets the next reshape, and the operator meets the layer that can absorb it."""
    y = op.outputs[0]
    reshapes = {x: source(x, *RESHAPING) for x in op.sources if not is_constant(x)}
    earlier = {x: reshape.sources[0] for x, reshape in reshapes.items() if reshape and x.readers == [op]}
    if not reshapes or len(earlier) < len(reshapes) or not can_reshape_to(dims(y)):
        return False
    first = next(iter(earlier.values()))
    if dims(first) is None or any(
        (dims(x), dims(old)) != (dims(y), dims(first)) for x, old in earlier.items()
    ):
        return False
    # Runtimes broadcast over at most four axes.
    if rank(first) > max(rank(y), 4) or (len(earlier) > 1 and not can_reshape_to(dims(first))):
        return False
    inputs = [earlier.get(x) or _before_reshape(x, first, y) for x in op.sources]
    if None in inputs:
        return False
    shape = dims(y) or ()
    is_nhwc = len(shape) == 4 and dims(first) == (shape[0], *shape[2:], shape[1])
    suffix = TRANSPOSED if is_nhwc and not moves_data(y, (0, 2, 3, 1)) else "/reshaped"
    return become_reshape(op, emit(derived(y, suffix, extents(first), y.range), op.operator, inputs))


def _before_reshape(constant: Value, before: Value, after: Value) -> Value | None:
    """What broadcasts against `before` as `constant` does against `after`, if it needs no more values."""
    shape, old, new = constant.tensor.shape, before.tensor.signature, after.tensor.signature
    if constant.tensor.size == 1:
        return constant if len(shape) <= len(old) else folded(constant, data(constant).reshape(()))
    groups = axis_groups(old, new)
    if groups is None or not fits_into(shape, after):
        return None
    shape, wanted = (1,) * (len(new) - len(shape)) + shape, np.ones(len(old), int)
    for sources, targets in groups:
        if any(shape[axis] > 1 for axis in targets):
            if any(shape[axis] != new[axis] for axis in targets):
                return None
            wanted[sources] = [old[axis] for axis in sources]
    return folded(constant, data(constant).reshape(wanted))


@rule(*RESHAPING)
def fold_reshapes_into_batch_matmul(op: Op, draft: Draft) -> bool:
    """PyTorch flattens the leading axes of both operands, and restores them after the product."""
    product, shape = private_source(op.input(0), "BATCH_MATMUL"), static_shape(op.outputs[0])
    flat = static_shape(op.sources[0])
    if not (product and shape and flat and shape[-2:] == flat[-2:] and len(shape) <= 4):
        return False
    if not all(source(x, *RESHAPING) and (static_shape(x) or ())[:-2] == flat[:-2] for x in product.sources):
        return False
    leading = extents(op.outputs[0])[:-2]
    op.become(product.operator, [reshaped(x, leading + extents(x)[-2:]) for x in product.sources])
    return True
