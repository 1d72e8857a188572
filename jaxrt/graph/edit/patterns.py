"""Small questions about a draft, from which rules build their patterns. Each gives None for no match."""

from collections.abc import Iterator

import numpy as np

from .draft import Op, Value


def produced_by(value: Value | None, *kinds: str, may_be_fused: bool = False) -> Op | None:
    """The operator that writes `value`, if it is of one of these kinds and has no fused activation."""
    op = value.producer if value else None
    return op if op and op.kind in kinds and (may_be_fused or op.activation == "NONE") else None


def either_way(op: Op | None) -> Iterator[tuple[Value, Value]]:
    """The two operands of a commutative operator, in both orders."""
    if op and len(op.sources) == 2:
        first, second = op.sources
        yield from ((first, second), (second, first))


def constant(value: Value | None) -> np.ndarray | None:
    return value.tensor.data if value and value.is_constant else None


def reduced_axes(reduction: Op) -> set[int] | None:
    axes, rank = constant(reduction.input(1)), max(len(reduction.sources[0].tensor.shape), 1)
    return None if axes is None else {int(axis) % rank for axis in axes.ravel()}
