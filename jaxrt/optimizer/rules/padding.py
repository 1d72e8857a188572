"""Fold padding into the convolution or pool that reads it, where every output stays the same."""

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...graph.kinds import COPYING
from ..building import derived, emit, operator
from ..matching import CLAMPS, integers, is_plain, rule, scalar, source
from ..shapes import dims

_LOWEST = float(np.finfo(np.float32).min)


def _border(pad: Op) -> float | None:
    return scalar(pad.input(2)) if pad.input(2) else 0


def _is_never_negative(value: Value) -> bool:
    op = value.producer
    while op and (op.kind in COPYING or op.kind == "MAX_POOL_2D") and op.activation == "NONE":
        op = op.sources[0].producer
    return bool(op and is_plain(op) and max(CLAMPS[op.activation][0], CLAMPS.get(op.kind, (-1,))[0]) >= 0)


def _is_unseen_by_maximum(pad: Op) -> bool:
    border = _border(pad)
    return border is not None and border <= (0 if _is_never_negative(pad.sources[0]) else _LOWEST)


def _margins(pad: Op) -> list[tuple[int, int]] | None:
    """Before and after, for height and width, if no other axis is padded."""
    sizes = integers(pad.input(1))
    if not sizes or len(sizes) != 8 or any(sizes[:2] + sizes[6:]):
        return None
    return [(sizes[2], sizes[3]), (sizes[4], sizes[5])]


def _spans(op: Op) -> list[int]:
    if op.kind == "MAX_POOL_2D":
        return [op.options["filter_height"], op.options["filter_width"]]
    sizes = zip(op.sources[1].tensor.signature[1:3], "hw", strict=False)
    return [(size - 1) * op.options.get(f"dilation_{axis}_factor", 1) + 1 for size, axis in sizes]


@rule("CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D")
def fold_pad_into_window(op: Op, draft: Draft) -> bool:
    """As SAME padding. An average pool would leave the border out of its count."""
    pad = source(op.input(0), "PAD", "PADV2")
    if not (pad and op.options.get("padding") == "VALID" and (margins := _margins(pad))):
        return False
    if not (_is_unseen_by_maximum(pad) if op.kind == "MAX_POOL_2D" else _border(pad) == 0):
        return False
    sizes, spans = (dims(pad.sources[0]) or (-1,) * 4)[1:3], _spans(op)
    strides = op.options["stride_h"], op.options["stride_w"]
    if len(spans) != 2 or not all(map(_is_same_padding, sizes, spans, strides, margins)):
        return False
    op.set_options(padding="SAME")
    op.inputs[0] = pad.sources[0]
    return True


def _is_same_padding(size: int, span: int, stride: int, margin: tuple[int, int]) -> bool:
    """Whether the windows start where SAME starts them, and are as many."""
    if min(span, stride) < 1 or (size < 0 and stride > 1):
        return False
    size = span if size < 0 else size  # with a stride of 1 any size gives the same answer
    needed = max(span - 1 - (size - 1) % stride, 0)
    return margin[0] == needed // 2 and (size + sum(margin) - span) // stride == (size - 1) // stride


@rule("MAX_POOL_2D")
def pad_with_zeros_before_max_pool(op: Op, draft: Draft) -> bool:
    """In place of minus infinity, which no integer type holds, if the data is never negative."""
    pad = source(op.input(0), "PADV2")
    if not (pad and (margins := _margins(pad)) and _is_never_negative(pad.sources[0])):
        return False
    sees_data = all(max(margin) < span for margin, span in zip(margins, _spans(op), strict=True))
    if not (sees_data and op.options.get("padding") == "VALID" and _is_unseen_by_maximum(pad)):
        return False
    x = pad.sources[0]
    padded = derived(pad.outputs[0], "/zeros", None, x.range and (0, x.range[1]))
    op.inputs[0] = emit(padded, operator("PAD"), pad.inputs[:2])
    return True
