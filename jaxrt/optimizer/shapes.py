"""Say what is certain about a tensor's shape, and how a reshape or a transpose maps axes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest

from ..graph import Tensor
from ..graph.edit.draft import Draft, Op, Value
from ..graph.kinds import RESHAPING, kinds
from ..ops.core.registry import kernel_of

Shape = tuple[int, ...]
Extent = tuple[int, int]
"""An axis: its declared size, and its size in the signature, which is -1 if it can vary."""

REDUCTIONS = kinds("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL")
_DROPPING_AXES = REDUCTIONS | RESHAPING | kinds("STRIDED_SLICE GATHER UNPACK ARG_MAX ARG_MIN RANK")
_ANY_SIZE = 2**61 - 1  # a prime, so it cannot be mistaken for a product of known sizes


def dims(value: Value) -> Shape | None:
    """The shape, with -1 for a size that can vary. None if even the rank is unknown."""
    tensor = value.tensor
    return tensor.signature if tensor.has_shape or tensor.has_rank or value.is_constant else None


def rank(value: Value) -> int:
    """-1 if it is unknown."""
    return -1 if (shape := dims(value)) is None else len(shape)


def static_shape(value: Value) -> Shape | None:
    return None if (shape := dims(value)) is None or -1 in shape else shape


def can_reshape_to(shape: Shape | None) -> bool:
    """Whether a constant can name this shape."""
    return shape is not None and shape.count(-1) <= 1


def extents(value: Value) -> list[Extent]:
    return list(zip(value.tensor.shape, value.tensor.signature, strict=True))


def broadcast_extents(values: Sequence[Value]) -> list[Extent]:
    columns = zip_longest(*(extents(value)[::-1] for value in values), fillvalue=(1, 1))
    # A known size above 1 settles the axis. Failing that, one that varies makes it vary.
    return [max(column, key=lambda axis: (axis[1] > 1, axis[1] < 0, axis[0])) for column in columns][::-1]


def fits_into(shape: Shape, value: Value) -> bool:
    """Whether broadcasting `value` with a constant of this shape is sure to leave its shape alone."""
    whole = dims(value) or ()
    return len(shape) <= len(whole) and all(
        n in (1, size) for n, size in zip(shape[::-1], whole[::-1], strict=False)
    )


def axis_groups(before: Shape | None, after: Shape | None) -> list[tuple[list[int], list[int]]] | None:
    """The runs of axes that a reshape turns into each other, leaving out axes of size 1."""
    if before is None or after is None or not before.count(-1) == after.count(-1) <= 1:
        return None
    old = [_ANY_SIZE if n < 0 else n for n in before]
    new = [math.prod(old) // -math.prod(after) if n < 0 else n for n in after]
    if math.prod(old) != math.prod(new):
        return None
    sources, targets = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while excess := math.prod(old[a] for a in left) - math.prod(new[a] for a in right):
            (right if excess > 0 else left).append((targets if excess > 0 else sources).pop(0))
        groups.append((left, right))
    return groups


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def composed(first: Sequence[int], second: Sequence[int]) -> Shape:
    """The one permutation that does what these two do in turn."""
    return tuple(first[axis] for axis in second)


def is_identity(order: Sequence[int]) -> bool:
    return list(order) == sorted(order)


def moves_data(value: Value, order: Sequence[int]) -> bool:
    """Moving only axes of size 1 is a reshape."""
    shape = dims(value) or (-1,) * len(order)
    shape = (1,) * (len(order) - len(shape)) + shape
    return not is_identity([axis for axis in order if shape[axis] != 1])


@contextmanager
def doubtful_shapes_hidden(drafts: Sequence[Draft]) -> Iterator[None]:
    """While rules run, show as unknown each shape that the file may have left out or let go stale."""
    declared: dict[tuple[int, int], Tensor] = {}

    def doubt(draft: Draft, value: Value, *, keeps_rank: bool = True) -> None:
        declared.setdefault((draft.index, value.tensor.index), value.tensor)
        unknown = (-1,) * len(value.tensor.shape) if keeps_rank else ()
        value.update(shape_signature=unknown or None, has_shape=bool(unknown), has_rank=False)

    for draft in drafts:
        varying = set(draft.inputs)
        for op in draft.operators():
            is_fixed = all(static_shape(source) is not None for source in op.sources)
            for value in op.outputs:
                if op.kind == "SQUEEZE" and not (is_fixed or op.options.get("squeeze_dims")):
                    doubt(draft, value, keeps_rank=False)  # it drops a size that happens to be 1
                elif not _is_credible(value, op, varying):
                    doubt(draft, value)
            reads_fixed_shape = op.kind in ("SHAPE", "RANK") and is_fixed
            if not reads_fixed_shape and (op.has_effects or not varying.isdisjoint(op.sources)):
                varying.update(op.outputs)
            for callee in (drafts[index] for index in op.operator.callees):
                for given, taken in zip(op.sources[::-1], callee.inputs[::-1], strict=False):
                    if static_shape(taken) not in (None, static_shape(given)):
                        doubt(callee, taken)
    yield
    for draft in drafts:
        for value in draft.activations():
            if old := declared.get((draft.index, value.tensor.index)):
                value.update(
                    shape_signature=old.shape_signature, has_shape=old.has_shape, has_rank=old.has_rank
                )


def _is_credible(value: Value, op: Op, varying: set[Value]) -> bool:
    """A file that says which sizes vary is believed. A fixed shape must follow from the inputs."""
    shape, kernel = static_shape(value), kernel_of(op.operator)
    if shape is None or op.kind in ("SHAPE", "RANK"):
        return True
    sources = [static_shape(source) for source in op.sources]
    if None in sources or kernel is None or kernel.dynamic:
        return False
    if any(op.input(position) in varying for position in kernel.host):
        return False
    if op.kind in RESHAPING or op.kind == "TRANSPOSE":
        return math.prod(shape) == op.sources[0].tensor.size
    return bool(shape) or value.tensor.has_rank or op.kind in _DROPPING_AXES or not any(sources)
