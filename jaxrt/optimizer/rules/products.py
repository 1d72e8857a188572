"""Make each product with a constant matrix a FULLY_CONNECTED, with no reshapes around it."""

import math
from dataclasses import replace

from ...graph import Operator
from ...graph.edit.draft import Draft, Op
from ...graph.kinds import RESHAPING
from ..building import TRANSPOSED, become_transpose, configured, derived, emit, folded, operator, transposed
from ..layers import layer_of
from ..matching import data, is_constant, permutation, private_source, rule, source
from ..shapes import can_reshape_to, dims, extents, rank, static_shape


def _keeping_dims(old: Operator) -> Operator:
    """Version 5 brought the option, and 6 the omitted bias."""
    return replace(configured(old, keep_num_dims=True), version=max(old.version, 5))


@rule("BATCH_MATMUL")
def batch_matmul_to_fully_connected(op: Op, draft: Draft) -> bool:
    """A constant on the left takes transposes: W x = (x' W')'."""
    y, is_left = op.outputs[0], not is_constant(op.input(1))
    matrix, x = op.sources if is_left else op.sources[::-1]
    adjoints = [bool(op.options.get(name)) for name in ("adjoint_lhs", "adjoint_rhs")]
    matrix_is_adjoint, x_is_adjoint = adjoints if is_left else adjoints[::-1]
    shape = matrix.tensor.shape
    if not (
        is_constant(matrix) and y.is_float and math.prod(shape[:-2]) == 1 and len(shape) <= rank(x) == rank(y)
    ):
        return False
    weights = data(matrix).reshape(shape[-2:])
    weights = weights if matrix_is_adjoint != is_left else weights.T
    swap = (*range(rank(x) - 2), rank(x) - 1, rank(x) - 2)
    inputs = [transposed(x, swap) if x_is_adjoint != is_left else x, folded(matrix, weights), None]
    layer = _keeping_dims(operator("FULLY_CONNECTED"))
    if not is_left:
        op.become(layer, inputs)
        return True
    swapped = derived(y, TRANSPOSED, [extents(y)[axis] for axis in swap], y.range)
    return become_transpose(op, emit(swapped, layer, inputs), swap)


@rule("FULLY_CONNECTED")
def fold_reshape_before_fully_connected(op: Op, draft: Draft) -> bool:
    """The operator flattens the leading axes itself."""
    reshape, depth = source(op.input(0), *RESHAPING), op.sources[1].tensor.shape[-1:]
    if not (reshape and layer_of(op) and (dims(reshape.sources[0]) or ())[-1:] == depth):
        return False
    if op.options.get("keep_num_dims") and rank(op.sources[0]) != 2:
        return False
    op.become(configured(op.operator, keep_num_dims=False), [reshape.sources[0], *op.inputs[1:]])
    return True


@rule(*RESHAPING)
def fold_reshape_after_fully_connected(op: Op, draft: Draft) -> bool:
    """One that gives the result the leading axes which the input has, or had before a reshape."""
    layer = layer_of(private_source(op.input(0), "FULLY_CONNECTED", may_be_fused=True))
    shape = dims(op.outputs[0])
    if not (layer and shape and can_reshape_to(shape) and shape[-1] == layer.channels):
        return False
    x, depth = layer.op.sources[0], layer.filter.tensor.shape[-1]
    reshape = source(x, *RESHAPING)
    for rows in [reshape.sources[0], x] if reshape else [x]:
        if dims(rows) == (*shape[:-1], depth):
            op.become(_keeping_dims(layer.op.operator), [rows, *layer.op.inputs[1:]])
            return True
        if len(shape) == 2:
            op.become(configured(layer.op.operator, keep_num_dims=False), layer.op.inputs)
            return True
    return False


@rule("FULLY_CONNECTED")
def fold_transpose_into_fully_connected(op: Op, draft: Draft) -> bool:
    """An image that is flattened channels first: the weights' columns are reordered instead."""
    layer, reshape = layer_of(op), private_source(op.input(0), "RESHAPE")
    transpose = private_source(reshape.input(0), "TRANSPOSE") if reshape else None
    order = permutation(transpose)
    if not (layer and reshape and transpose and order and order[0] == 0 and len(layer.filter.uses) == 1):
        return False
    row, flat = (dims(transpose.outputs[0]) or ())[1:], op.sources[0]
    if not row or -1 in row or static_shape(layer.filter) != (layer.channels, math.prod(row)):
        return False
    weights = data(layer.filter).reshape(-1, *row).transpose([order.index(a) for a in range(len(order))])
    rows = emit(
        derived(flat, "/reordered", None, flat.range),
        reshape.operator,
        [transpose.sources[0], *reshape.inputs[1:]],
    )
    op.inputs = [rows, folded(layer.filter, weights.reshape(layer.channels, -1)), *op.inputs[2:]]
    return True
