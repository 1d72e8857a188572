"""Make the operators that only ONE's passes add."""

from collections.abc import Sequence
from typing import Any

from ...graph import Operator
from ...graph.edit.draft import Value, computed
from ..building import configured, derived, operator
from ..shapes import Extent

_OPTIONS_TABLES = {
    "ARG_MAX": "ArgMaxOptions",
    "CAST": "CastOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DIV": "DivOptions",
    "EXP": "ExpOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MAXIMUM": "MaximumMinimumOptions",
    "MINIMUM": "MaximumMinimumOptions",
    "REDUCE_MAX": "ReducerOptions",
    "SLICE": "SliceOptions",
    "SPLIT": "SplitOptions",
    "SPLIT_V": "SplitVOptions",
    "SUM": "ReducerOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
}


def builtin(kind: str, **options: Any) -> Operator:
    table = _OPTIONS_TABLES.get(kind)
    return configured(Operator(kind, (), (), table), **options) if table else operator(kind, **options)


def step(
    kind: str,
    inputs: Sequence[Value | None],
    like: Value,
    suffix: str,
    axes: Sequence[Extent] | None = None,
    **options: Any,
) -> Value:
    """The output of a new operator, with the type of `like` and by default its shape."""
    return computed(derived(like, suffix, axes, None), builtin(kind, **options), inputs)


def fixed(*sizes: int) -> list[Extent]:
    return [(size, size) for size in sizes]
