"""Operators that move or choose values. While their tables agree, the plain kernel runs on the integers."""

from typing import Any

import numpy as np
from jax import Array

from ...graph.kinds import COPYING, kinds
from ..core.binding import Call, plain_call
from ..core.node import Node
from ..core.registry import KERNELS, Require
from .grid import Grid, grid, shared_grid
from .pointwise import tabulated
from .registry import INT8, UINT8, NoIntegerForm, exact, integer_call
from .values import round_away

_FIRST = COPYING | kinds(
    """BATCH_TO_SPACE_ND CUSTOM:BroadcastTo CUSTOM:SplitV DEPTH_TO_SPACE GATHER GATHER_ND MATRIX_DIAG
    MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT_V TOPK_V2 UNIQUE UNPACK"""
)
_VALUES = {
    **dict.fromkeys(_FIRST, slice(1)),
    **dict.fromkeys(["SPLIT", "FILL", "EMBEDDING_LOOKUP"], slice(1, 2)),
    **dict.fromkeys(["MAXIMUM", "MINIMUM", "DYNAMIC_UPDATE_SLICE", "MATRIX_SET_DIAG"], slice(2)),
    **dict.fromkeys(["SELECT", "SELECT_V2"], slice(1, 3)),
    **dict.fromkeys(["CONCATENATION", "PACK"], slice(None)),
    "PADV2": slice(0, 3, 2),
    "ONE_HOT": slice(2, 4),
}
"""Which inputs hold values. The others are indices, shapes and conditions, whatever table they carry."""
_FILL_WITH_ZERO = ("PAD", "PADV2", "SPACE_TO_BATCH_ND", "MATRIX_DIAG")
_WITH_INDICES = ("TOPK_V2", "UNIQUE")


@exact(*_VALUES)
def move(node: Node) -> Call:
    label = node.operator.label
    positions = [p for p in range(len(node.inputs))[_VALUES[label]] if node.inputs[p]]
    tensors = [*(node.inputs[p] for p in positions), *node.outputs[: 1 if label in _WITH_INDICES else None]]
    if len({tensor.type for tensor in tensors if tensor}) != 1:
        raise NoIntegerForm
    if node.operator.options.get("fused_activation_function", "NONE") != "NONE":
        raise NoIntegerForm
    plain = plain_call(KERNELS[label], node)
    # A tensor without a table takes that of the others.
    found = [grid(tensor) for tensor in tensors if tensor and tensor.is_quantized]
    if not found:
        return plain
    if label == "CONCATENATION" and found[0].type is UINT8 and len(found) == len(tensors):
        return _rescaling_concatenation(node, plain, found[:-1], found[-1])
    common = shared_grid(found)
    if label not in _FILL_WITH_ZERO or not common.zero_point:
        return plain
    zero = common.type.dtype.type(common.zero_point)

    def run(*inputs: Any, require: Require) -> Array:
        """This puts real zero at 0 and loses nothing. Subtracting would not: XLA may saturate 8-bit sums."""
        shifted = [value ^ zero if p in positions else value for p, value in enumerate(inputs)]
        return plain.function(*shifted, require=require)[0] ^ zero

    return integer_call(node, run)


def _rescaling_concatenation(node: Node, plain: Call, sources: list[Grid], output: Grid) -> Call:
    """uint8 has a kernel for parts of different scales, in float32."""

    def converter(source: Grid) -> Any:
        ratio = source.scale * (np.float32(1) / output.scale)

        def convert(x: np.ndarray) -> np.ndarray:
            stored = (x + source.zero_point).astype(np.float32)
            return output.store(round_away(stored * ratio - np.float32(source.zero_point) * ratio))

        return (lambda x: x) if source == output else tabulated(source, convert)

    converters = [converter(source) for source in sources]

    def run(*parts: Array, require: Require) -> tuple[Array, ...]:
        converted = (convert(part) for convert, part in zip(converters, parts, strict=True))
        return plain.function(*converted, require=require)

    return integer_call(node, run)


@exact("ARG_MAX", "ARG_MIN")
def position(node: Node) -> Call:
    grid(node.inputs[0])  # with one positive scale, the integers are in the order of the reals
    return plain_call(KERNELS[node.operator.label], node)


@exact("SHAPE", "RANK", "BITCAST", "DENSIFY")
@exact("CAST", types=(INT8,))  # as in LiteRT
def regardless_of_table(node: Node) -> Call:
    return plain_call(KERNELS[node.operator.label], node)
