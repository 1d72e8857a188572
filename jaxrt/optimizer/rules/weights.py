"""Fold multiplications and additions by constants into the weights of a layer next to them."""

from itertools import pairwise

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import COPYING
from ..building import configured, derived, emit, folded
from ..intervals import product
from ..layers import Layer, along_channels, layer_of
from ..matching import data, is_constant, is_plain, private_source, rule, scalar, with_constant
from ..shapes import extents, fits_into, rank

_PASSING_FACTORS = COPYING | {"MEAN", "SUM", "NEG", "PAD", "AVERAGE_POOL_2D"}
_FARTHEST = 8  # operators between a factor and the weights that take it


def _layer_before(op: Op) -> tuple[Layer, np.ndarray] | None:
    """The layer that only this MUL or ADD reads, and the constant for each of its channels."""
    for x, constant in with_constant(op):
        layer = layer_of(x.producer) if len(x.uses) == 1 else None
        if layer and (values := along_channels(constant, x, layer.channels)) is not None:
            return layer, values
    return None


def _take_over(op: Op, before: Op) -> bool:
    """`op` computes what `before` does, with the activation that either has."""
    fused = {} if op.activation == "NONE" else {"fused_activation_function": op.activation}
    op.become(configured(before.operator, **fused), before.inputs)
    return True


def _fold_factor(op: Op, *, into_rms_norm: bool) -> bool:
    found = _layer_before(op)
    if not found or (found[0].op.kind == "RMS_NORM") != into_rms_norm:
        return False
    layer, factor = found
    passes_relu = layer.op.activation == "RELU" and op.activation == "NONE" and (factor > 0).all()
    if not (layer.op.activation == "NONE" or passes_relu) or (into_rms_norm and op.activation != "NONE"):
        return False
    layer.scale(factor)
    return _take_over(op, layer.op)


@rule("MUL")
def fold_mul_into_layer(op: Op, draft: Draft) -> bool:
    """A batch norm's factor, or a layer scale, into the convolution or FULLY_CONNECTED before."""
    return _fold_factor(op, into_rms_norm=False)


@rule("MUL")
def fold_mul_into_rms_norm(op: Op, draft: Draft) -> bool:
    return _fold_factor(op, into_rms_norm=True)


@rule("ADD")
def fold_add_into_layer(op: Op, draft: Draft) -> bool:
    found = _layer_before(op)
    if not found or found[0].op.activation != "NONE" or found[0].op.kind == "RMS_NORM":
        return False
    layer, offset = found
    layer.shift(offset)
    return _take_over(op, layer.op)


@rule("MUL")
def fold_scalar_into_earlier_weights(op: Op, draft: Draft) -> bool:
    """Such as attention's 1 / sqrt(d), back through a product and its reshapes into the query's weights."""
    for x, constant in with_constant(op):
        factor = scalar(constant)
        if not (factor and 1e-6 < abs(factor) < 1e6 and x.is_float and fits_into(constant.tensor.shape, x)):
            continue
        path = _linear_path(x, _FARTHEST) if op.activation == "NONE" else []
        if len(path) < 2:  # a neighbour is for the other rules
            continue
        for step in path:
            y = step.outputs[0]
            y.tensor = derived(y, "/scaled", None, y.range and product(y.range, (factor, factor))).tensor
            if layer := layer_of(step):
                layer.scale(data(constant).ravel())
            elif step.kind == "MUL":
                step.inputs = [folded(v, data(v) * factor) if is_constant(v) else v for v in step.sources]
        return _take_over(op, path[0])
    return False


def _linear_path(value: Value, depth: int) -> list[Op]:
    """The operators from `value` back to constants, whose outputs all grow by a factor if those do."""
    op = value.producer
    if not (
        op and depth and len(value.uses) == len(op.outputs) == 1 and is_plain(op) and op.activation == "NONE"
    ):
        return []
    if layer_of(op) or (op.kind == "MUL" and any(np.abs(data(c)).max() < 1e6 for _, c in with_constant(op))):
        return [op]
    if op.kind in _PASSING_FACTORS or op.kind == "BATCH_MATMUL":
        operands = op.sources[: 2 if op.kind == "BATCH_MATMUL" else 1]
        return next(([op, *path] for x in operands if (path := _linear_path(x, depth - 1))), [])
    if op.kind in ("ADD", "SUB") and all(paths := [_linear_path(x, depth - 1) for x in op.sources]):
        return [op, *paths[0], *paths[1]]
    return []


def _layers_after(op: Op) -> list[tuple[Layer, Value, np.ndarray]]:
    """If only layers read this MUL or ADD: each, with the activation and the constant for its channels.

    A model's own scaling of its inputs stays: it brings features of any size to one range.
    """
    y, found = op.outputs[0], []
    for x, constant in with_constant(op) if op.activation == "NONE" else ():
        for reader, position in y.uses:
            layer = layer_of(reader) if reader.kind in ("FULLY_CONNECTED", "CONV_2D") else None
            if not (layer and position == 0 and x.producer and len(layer.filter.uses) == 1):
                return []
            depth = layer.filter.tensor.shape[-1]
            values = along_channels(constant, x, depth)
            if values is None or x.tensor.signature[-1:] != (depth,):
                return []
            found.append((layer, x, values))
    return found


@rule("MUL")
def fold_mul_into_next_layers(op: Op, draft: Draft) -> bool:
    layers = _layers_after(op)
    for layer, x, factor in layers:
        layer.op.inputs = [x, folded(layer.filter, data(layer.filter) * factor), *layer.op.inputs[2:]]
    return bool(layers)


@rule("ADD")
def fold_add_into_next_layers(op: Op, draft: Draft) -> bool:
    """Not into a convolution that pads: its border would be shifted too."""
    layers = _layers_after(op)
    for layer, _, _ in layers:
        is_wide = any(size > 1 for size in layer.filter.tensor.shape[1:-1])
        if is_wide and layer.op.options.get("padding") != "VALID":
            return False
    for layer, x, offset in layers:
        weights = data(layer.filter)
        weights = weights.reshape(len(weights), -1, weights.shape[-1])
        layer.shift(np.einsum("oki,i->o", weights, np.broadcast_to(offset, weights.shape[-1]), dtype=float))
        layer.op.inputs[0] = x
    return bool(layers)


@rule("MUL", "ADD", "RELU", "RELU6")
def move_into_concatenated_layers(op: Op, draft: Draft) -> bool:
    """TICO joins a convolution for each group. A batch norm after that can fold only into the parts."""
    x, constant = next(with_constant(op), (op.sources[0], None))
    join = private_source(x, "CONCATENATION")
    if (
        not join
        or (op.kind in ("MUL", "ADD") and not constant)
        or join.options.get("axis") not in (-1, rank(x) - 1)
    ):
        return False
    layers = [
        layer_of(private_source(part, "CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"))
        for part in join.sources
    ]
    ends = np.cumsum([0, *(layer.channels for layer in layers if layer)])
    values = along_channels(constant, x, ends[-1]) if constant else np.zeros(1)
    if None in layers or values is None:
        return False
    y, parts = op.outputs[0], []
    for number, (part, (start, stop)) in enumerate(zip(join.sources, pairwise(ends), strict=True)):
        share = [folded(constant, np.broadcast_to(values, ends[-1])[start:stop])] if constant else []
        parts.append(emit(derived(y, f"/part{number}", extents(part), y.range), op.operator, [part, *share]))
    op.become(join.operator, parts)
    return True
