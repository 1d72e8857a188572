"""Split a layer whose output is cut into parts at once, and merge layers that differ only by a factor."""

from itertools import pairwise

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import REARRANGING
from ..building import derived, elementwise, emit, folded, operator, reshaped, stored, substitute, transposed
from ..layers import Layer, layer_of
from ..matching import data, integers, is_plain, permutation, rule
from ..shapes import axis_groups, can_reshape_to, dims, extents, rank

Part = tuple[Value, int, int]
"""A tensor, and where it starts and stops along an axis of the whole."""


@rule("FULLY_CONNECTED")
def split_fully_connected(op: Op, draft: Draft) -> bool:
    """One that makes query, key and value together. Each then has its own range, and can take a factor."""
    layer, steps, whole = layer_of(op), [], op.outputs[0]
    while len(whole.uses) == 1 and (step := whole.readers[0]).kind in REARRANGING and is_plain(step):
        steps.append(step)
        whole = step.outputs[0]
    cut = _parts(whole) if layer and len(layer.filter.uses) == 1 else None
    if not (layer and cut and all(can_reshape_to(dims(step.outputs[0])) for step in [op, *steps])):
        return False
    axes, parts = _traced_back(cut[0], steps), cut[1]
    if (
        not axes
        or axes[0] != rank(op.outputs[0]) - 1
        or not all(can_reshape_to(dims(y)) for y, _, _ in parts)
    ):
        return False
    sizes = [step.outputs[0].tensor.signature[axis] for step, axis in zip([op, *steps], axes, strict=True)]
    if -1 in sizes or any(size * end % sizes[-1] for size in sizes for part in parts for end in part[1:]):
        return False
    for number, (y, start, stop) in enumerate(parts):
        first, last = (end * layer.channels // sizes[-1] for end in (start, stop))
        bounds, value = y.range or whole.range, None
        for step, axis, size in zip([op, *steps], axes, sizes, strict=True):
            shape = extents(step.outputs[0])
            shape[axis] = (size * (stop - start) // sizes[-1],) * 2
            if value is None:
                weights = [w and folded(w, data(w)[first:last]) for w in (layer.filter, layer.bias)]
                result = derived(op.outputs[0], f"/part{number}", shape, bounds)
                value = emit(result, op.operator, [op.sources[0], *weights])
            else:
                value = transposed(value, order) if (order := permutation(step)) else reshaped(value, shape)
        assert value
        substitute(y, reshaped(value, extents(y)))
    return True


def _parts(whole: Value) -> tuple[int, list[Part]] | None:
    """The axis, if the readers of `whole` cut it into two or more parts that do not overlap."""
    cuts = [_cut(reader, whole) for reader in whole.readers]
    if None in cuts or len({cut[0] for cut in cuts if cut}) != 1 or not cuts[0]:
        return None
    parts = sorted((part for cut in cuts if cut for part in cut[1] if part[0].uses), key=lambda part: part[1])
    overlap = any(a[2] > b[1] for a, b in pairwise(parts))
    return None if overlap or len(parts) < 2 else (cuts[0][0], parts)


def _cut(op: Op, whole: Value) -> tuple[int, list[Part]] | None:
    shape = dims(whole)
    if not (shape and is_plain(op) and all(rank(y) == len(shape) for y in op.outputs)):
        return None
    short = {a for y in op.outputs for a, n in enumerate(shape) if y.tensor.signature[a] != n}
    if len(short) != 1 or any(y.tensor.signature[min(short)] < 0 for y in op.outputs):
        return None
    axis, start = min(short), 0
    if op.kind in ("SLICE", "STRIDED_SLICE"):
        begin, is_strided = integers(op.input(1)), op.kind == "STRIDED_SLICE"
        if is_strided and (any(op.options.values()) or set(integers(op.input(3)) or ()) != {1}):
            return None
        # An axis that varies could be cut too, without its signature showing it.
        if not begin or len(begin) != len(shape) or begin[axis] < 0 or -1 in shape:
            return None
        start = begin[axis]
    elif op.kind not in ("SPLIT", "SPLIT_V"):
        return None
    ends = np.cumsum([start, *(y.tensor.shape[axis] for y in op.outputs)]).tolist()
    return axis, list(zip(op.outputs, ends, ends[1:], strict=False))


def _traced_back(axis: int, steps: list[Op]) -> list[int] | None:
    """Before each step and after the last, the axis of which a run holds the same values as one of `axis`."""
    axes = [axis]
    for step in reversed(steps):
        if step.kind == "TRANSPOSE":
            earlier = [order[axes[0]]] if (order := permutation(step)) else []
        else:
            groups = axis_groups(dims(step.sources[0]), dims(step.outputs[0])) or []
            earlier = [sources[0] for sources, targets in groups if targets[0] == axes[0]]
        if not earlier:
            return None
        axes = earlier + axes
    return axes


@rule("FULLY_CONNECTED")
def merge_proportional_layers(op: Op, draft: Draft) -> bool:
    """TICO computes 0.5 * h or h + 3 with a second copy of h's layer, which hides GELU and HARD_SWISH."""
    layer, x = layer_of(op), op.sources[0]
    for other in x.readers if layer else ():
        if other is op or other.kind != op.kind or other.activation != "NONE" or other.sources[0] is not x:
            continue
        base = layer_of(other)
        keeps_alike = bool(op.options.get("keep_num_dims")) == bool(other.options.get("keep_num_dims"))
        if not (layer and base and keeps_alike and (relation := _relation(layer, base))):
            continue
        (factor, offset), y, h = relation, op.outputs[0], other.outputs[0]
        terms = [h, stored(y.name + "/factor", factor)]
        if offset:
            scaled = h if factor == 1 else elementwise("MUL", terms, y, "/unshifted")
            terms = [scaled, stored(y.name + "/offset", offset)]
        op.become(operator("ADD" if offset else "MUL", fused_activation_function=op.activation), terms)
        return True
    return False


def _relation(layer: Layer, base: Layer) -> tuple[float, float] | None:
    """The factor, of at most 1, and the offset that make `layer`'s output of `base`'s."""
    if layer.filter.tensor.shape != base.filter.tensor.shape or layer.filter.tensor.size < 4:
        return None
    ours, theirs = data(layer.filter), data(base.filter)
    at = np.abs(theirs[0]).argmax()
    factor = float(ours[0, at]) / float(theirs[0, at] or np.nan)
    if not 0 < abs(factor) <= 1:
        return None
    if not all(np.allclose(a, factor * b, rtol=1e-6, atol=0) for a, b in zip(ours, theirs, strict=True)):
        return None
    own, given = (data(each.bias).ravel() if each.bias else np.zeros(1) for each in (layer, base))
    offset = round(float(np.median(own - factor * given)), 5)
    return (
        (factor, offset)
        if np.allclose(own, factor * given + offset, rtol=1e-6, atol=1e-6 * abs(offset))
        else None
    )
