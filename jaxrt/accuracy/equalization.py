"""Cross-layer equalization (Nagel et al., 2019): the same float function, with channels of like ranges.

An output channel of one layer is divided by a positive factor, and the next layer's weights for it are
multiplied by the same. That holds across every operator for which f(a x) = a f(x), channel by channel.
"""

from dataclasses import dataclass, field

import numpy as np

from ..errors import warn
from ..graph import Graph
from ..graph.edit.draft import Draft, Op, Value
from ..graph.edit.opening import close_drafts
from ..graph.kinds import kinds
from ..quantization.masks import pads_with_lowest
from ..quantization.preparation import clear_tables, open_float_drafts
from ..quantization.rules import FILTERED
from ..quantization.scales import FLOAT32
from ..quantization.weights import float_constants, float_filter

_ELEMENTWISE = kinds("RELU LEAKY_RELU PRELU")
_SPATIAL = kinds("MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
_ROUNDS = 20
_REACH = 256  # beyond it, a channel is as good as dead, and gains nothing by being raised


@dataclass
class _Link:
    """`first` feeds nothing but `readers`. `offsets` add a constant by channel on the way."""

    first: Op
    readers: list[Op] = field(default_factory=list)
    offsets: list[tuple[Op, int]] = field(default_factory=list)


def equalized(graph: Graph) -> Graph:
    """Ranges are cleared, since they change."""
    drafts = open_float_drafts(graph)
    clear_tables(drafts)
    links = [link for draft in drafts for link in _links(draft)]
    if not links:
        warn("no two layers are joined by just ReLU, pooling or the like, so equalization changes nothing")
    filters = {op: _filter(op).astype(np.float64) for link in links for op in (link.first, *link.readers)}
    divisors = [np.ones(_channels(link.first)) for link in links]
    for _ in range(_ROUNDS):
        for link, divisor in zip(links, divisors, strict=True):
            _balance(link, filters, divisor)

    for op, values in filters.items():
        op.inputs[1] = op.sources[1].storing(values, FLOAT32)
    for link, divisor in zip(links, divisors, strict=True):
        for op, position in link.offsets:
            offset = op.sources[position]
            op.inputs[position] = offset.storing(
                offset.tensor.data / divisor.reshape(offset.tensor.shape), FLOAT32
            )
    return close_drafts(graph, drafts)


def _filter(op: Op) -> np.ndarray:
    return op.sources[1].tensor.data


def _channels(op: Op) -> int:
    return op.sources[1].tensor.shape[FILTERED[op.kind].axis]


def _balance(link: _Link, filters: dict[Op, np.ndarray], divisor: np.ndarray) -> None:
    """Give both sides the geometric mean of their ranges. The arrays change in place."""
    count = divisor.size
    written = np.moveaxis(filters[link.first], FILTERED[link.first.kind].axis, -1)
    # A depthwise filter may have several channels for each that it reads.
    read = [filters[op].reshape(-1, count, filters[op].shape[-1] // count) for op in link.readers]
    own = abs(written).max(tuple(range(written.ndim - 1)))
    theirs = np.max([abs(values).max((0, 2)) for values in read], axis=0)
    is_live = (own > 0) & (theirs > 0)
    wanted = divisor * np.sqrt(np.divide(own, theirs, out=np.ones(count), where=is_live))
    for op, position in link.offsets:
        # A channel that is all bias would stretch the range of the activations, if raised past the others.
        offset = abs(op.sources[position].tensor.data.ravel())
        if offset.any():
            wanted = np.maximum(wanted, offset / offset.max() * np.minimum(1, np.median(wanted)))
    factor = np.clip(wanted, 1 / _REACH, _REACH) / divisor
    written /= factor
    divisor *= factor
    for values in read:
        values *= factor[:, None]


def _is_layer(op: Op) -> bool:
    filter = float_filter(op)
    rank = 2 if op.kind == "FULLY_CONNECTED" else 4
    return bool(
        filter and len(filter.tensor.shape) == rank and filter.tensor.size and np.isfinite(_filter(op)).all()
    )


def _links(draft: Draft) -> list[_Link]:
    links = []
    for op in filter(_is_layer, draft.operators()):
        link, position = _Link(op), FILTERED[op.kind].bias
        if bias := op.input(position):
            if not (bias.is_constant and bias.is_float and bias.tensor.size == _channels(op)):
                continue
            link.offsets.append((op, position))
        if op.activation in ("NONE", "RELU") and _follow(op.outputs[0], -1, link):
            links.append(link)
    return links


def _follow(value: Value, axis: int, link: _Link) -> bool:
    """Whether a factor along `axis` of `value`, counted from the end, can be taken out on every path."""
    count = _channels(link.first)
    for op in value.readers:
        if value.is_output or op.inputs.count(value) != 1:
            return False
        if _is_layer(op) and op.inputs[FILTERED[op.kind].data] is value:
            depth = op.sources[1].tensor.shape[-1]
            if axis != -1 or (depth % count if op.kind == "DEPTHWISE_CONV_2D" else depth != count):
                return False
            link.readers.append(op)
            continue
        onward = _axis_after(op, value, axis, link) if op.activation in ("NONE", "RELU") else None
        if onward is None or not _follow(op.outputs[0], onward, link):
            return False
    return bool(value.readers)


def _axis_after(op: Op, value: Value, axis: int, link: _Link) -> int | None:
    """Where the channels are in the operator's output; None if a factor does not pass through."""
    count = _channels(link.first)
    if op.kind in ("MUL", "ADD", "SUB"):
        for position, constant in float_constants(op):
            if op.kind == "MUL":
                return axis
            shape = constant.tensor.shape
            if constant.tensor.size == count and len(shape) >= -axis and shape[axis] == count:
                link.offsets.append((op, position))
                return axis
        return None
    if op.inputs[0] is not value or not all(other.is_constant for other in op.sources[1:]):
        return None
    if op.kind in _ELEMENTWISE or (op.kind in _SPATIAL and axis == -1):
        return axis
    if op.kind in ("PAD", "MIRROR_PAD") or pads_with_lowest(op):
        return None if op.sources[1].tensor.data[axis].any() else axis
    if op.kind == "TRANSPOSE":
        order = op.sources[1].tensor.data.tolist()
        return [a % len(order) for a in order].index(axis % len(order)) - len(order)
    if op.kind == "MEAN" and (rank := len(value.tensor.shape)):
        axes = {a % rank - rank for a in op.sources[1].tensor.data.ravel().tolist()}
        dropped = 0 if op.options.get("keep_dims") else sum(a > axis for a in axes)
        return None if axis in axes else axis + dropped
    if op.kind == "RESHAPE" and op.outputs[0].tensor.signature[-1:] == (count,):
        before = value.tensor.signature
        return -1 if len(before) >= -axis and set(before[len(before) + axis + 1 :]) <= {1} else None
    return None
