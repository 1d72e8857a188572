"""Merge neighbouring operators in the ways that ONE has flags for and the optimizer has no rule for."""

import math

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.edit.patterns import either_way
from ...ops.core.windows import Window
from ..building import configured, folded, indices
from ..layers import Layer, along_channels, layer_of
from ..matching import (
    data,
    integers,
    permutation,
    private_source,
    reduced_axes,
    rule,
    scalar,
    source,
    with_constant,
)
from ..rules.weights import fold_add_into_layer, fold_mul_into_layer
from ..shapes import dims, fits_into, is_identity, static_shape
from .building import builtin, step


@rule("ADD")
def fold_batch_norm(op: Op, draft: Draft) -> bool:
    """A MUL and this ADD, into the layer before them."""
    for scaled, _ in with_constant(op):
        if (mul := private_source(scaled, "MUL")) and fold_mul_into_layer.rewrite(mul, draft):
            fold_add_into_layer.rewrite(op, draft)
            return True
    return False


@rule("DIV")
def merge_mul_into_div(op: Op, draft: Draft) -> bool:
    """(x * a) / b, or b / (x * a), for scalars a and b."""
    for position, (product, b) in enumerate([op.sources, op.sources[::-1]]):
        for x, a in with_constant(private_source(product, "MUL")):
            factor, other = scalar(a), scalar(b)
            if not (x.is_float and factor and other and fits_into(a.tensor.shape, x)):
                continue
            if not 1e-30 < abs(ratio := other / factor if position else factor / other) < 1e30:
                continue
            joined = folded(b, np.full(b.tensor.shape, ratio))
            kind, inputs = ("DIV", [joined, x]) if position else ("MUL", [x, joined])
            op.become(builtin(kind, fused_activation_function=op.activation), inputs)
            return True
    return False


@rule("MEAN")
def fold_transpose_into_mean(op: Op, draft: Draft) -> bool:
    """If the axes that are left keep their order."""
    transpose, axes = source(op.input(0), "TRANSPOSE"), reduced_axes(op)
    order = permutation(transpose)
    if not (transpose and order and axes) or op.options.get("keep_dims"):
        return False
    if not is_identity([old for new, old in enumerate(order) if new not in axes]):
        return False
    op.inputs = [transpose.sources[0], folded(op.sources[1], np.array(sorted(order[axis] for axis in axes)))]
    return True


@rule("SLICE")
def fold_slice_into_transpose_conv(op: Op, draft: Draft) -> bool:
    """If it cuts off only channels, and what SAME or VALID padding would for the smaller output."""
    conv, begin = private_source(op.input(0), "TRANSPOSE_CONV", may_be_fused=True), integers(op.input(1))
    whole, part = static_shape(op.sources[0]), static_shape(op.outputs[0])
    layer = layer_of(conv)
    if not (conv and layer and begin and whole and part and len(whole) == 4 and whole[0] == part[0]):
        return False
    size, strides = conv.sources[1].tensor.shape[1:3], (conv.options["stride_h"], conv.options["stride_w"])
    margins = Window(size, conv.options["padding"], strides).pads(whole)
    origin = [before + cut for (before, _), cut in zip(margins, begin[1:3], strict=True)]
    for padding in ("SAME", "VALID"):
        window = Window(size, padding, strides)
        fits_input = tuple(map(len, window.starts(part))) == (dims(conv.sources[2]) or ())[1:3]
        if fits_input and [before for before, _ in window.pads(part)] == origin:
            kept = slice(begin[3], begin[3] + part[3])
            weights, *bias = (folded(v, data(v)[kept]) for v in (layer.filter, layer.bias) if v)
            inputs = [indices(op.outputs[0], "shape", part), weights, conv.sources[2], *bias]
            op.become(configured(conv.operator, padding=padding), inputs)
            return True
    return False


def _operand_before(op: Op, kind: str) -> tuple[Layer, Value, np.ndarray] | None:
    """The layer, and the activation and constant of the MUL or ADD that it reads.

    Unlike the optimizer's own rules, ONE's also take a MUL or ADD of a model's input.
    """
    layer = layer_of(op)
    for x, constant in with_constant(source(op.input(0), kind)):
        depth = op.sources[1].tensor.shape[-1]
        values = along_channels(constant, x, depth)
        if layer and values is not None and (values.size == 1 or x.tensor.signature[-1:] == (depth,)):
            return layer, x, np.broadcast_to(values, depth)
    return None


@rule("FULLY_CONNECTED")
def fold_earlier_mul(op: Op, draft: Draft) -> bool:
    if found := _operand_before(op, "MUL"):
        layer, x, factor = found
        op.inputs = [x, folded(layer.filter, data(layer.filter) * factor), *op.inputs[2:]]
    return bool(found)


@rule("FULLY_CONNECTED")
def fold_earlier_add(op: Op, draft: Draft) -> bool:
    if found := _operand_before(op, "ADD"):
        layer, x, offset = found
        layer.shift(data(layer.filter) @ offset.astype(float))
        op.inputs[0] = x
    return bool(found)


def _twin_layers(a: Value, b: Value) -> tuple[Layer, Layer] | None:
    """The FULLY_CONNECTEDs that write these, if they differ only in their weights' values."""
    first, second = (layer_of(source(value, "FULLY_CONNECTED")) for value in (a, b))
    if not (first and second and first.op.input(0) is second.op.input(0)):
        return None
    forms = [(x.filter.tensor.shape, bool(x.op.options.get("keep_num_dims"))) for x in (first, second)]
    return (first, second) if forms[0] == forms[1] else None


def _bias(layer: Layer) -> np.ndarray:
    return data(layer.bias).ravel() if layer.bias else np.zeros(layer.channels, np.float32)


@rule("ADD")
def merge_parallel_layers(op: Op, draft: Draft) -> bool:
    """x A + x B = x (A + B)."""
    layers = _twin_layers(*op.sources)
    if not layers or any(value.readers != [op] for value in op.sources):
        return False
    first, second = layers
    weights = folded(first.filter, data(first.filter) + data(second.filter))
    fused = configured(first.op.operator, fused_activation_function=op.activation)
    op.become(fused, [first.op.sources[0], weights, None])
    if (merged := layer_of(op)) and (first.bias or second.bias):
        merged.shift(_bias(first) + _bias(second))
    return True


@rule("FULLY_CONNECTED")
def restore_gelu_between_layers(op: Op, draft: Draft) -> bool:
    """h * (1 + erf(h / sqrt 2)) is twice GELU(h). A converter makes a layer of its own of h / sqrt 2."""
    last, product = layer_of(op), op.sources[0]
    for h, gate in either_way(source(product, "MUL")):
        for erf, one in with_constant(source(gate, "ADD")):
            if not (last and erf.producer and erf.producer.operator.label == "CUSTOM:Erf"):
                continue
            layers = _twin_layers(h, erf.producer.sources[0])
            if layers and scalar(one) == 1 and fits_into(one.tensor.shape, h) and _is_scaled_copy(*layers):
                doubled = folded(last.filter, 2 * data(last.filter))
                op.inputs = [step("GELU", [h], product, "/gelu"), doubled, *op.inputs[2:]]
                return True
    return False


def _is_scaled_copy(first: Layer, second: Layer) -> bool:
    pairs = [(data(first.filter), data(second.filter)), (_bias(first), _bias(second))]
    return all(np.allclose(a * math.sqrt(0.5), b, rtol=1e-5, atol=0) for a, b in pairs)


def merge_equal_constants(draft: Draft) -> int:
    """Returns how many tensors went."""
    first: dict[object, Value] = {}
    replacements = {}
    for value in dict.fromkeys(value for op in draft.operators() for value in op.sources):
        tensor = value.tensor
        if not value.is_constant or value.is_output or tensor.raw is None or tensor.sparsity:
            continue
        key = tensor.type, tensor.shape, tensor.compression, repr(tensor.quantization), tensor.raw.tobytes()
        if (kept := first.setdefault(key, value)) is not value:
            replacements[value] = kept
    draft.redirect(replacements)
    return len(replacements)
