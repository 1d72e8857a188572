"""Merge transposes across a reshape, and reshapes across a transpose."""

from collections.abc import Sequence

from ...graph.edit.draft import Draft, Op
from ...graph.kinds import RESHAPING
from ..building import become_transpose, reshaped
from ..matching import permutation, private_source, rule, source
from ..shapes import axis_groups, composed, dims, extents, inverse, is_identity, rank


@rule("TRANSPOSE")
def merge_transposes(op: Op, draft: Draft) -> bool:
    first = op.sources[0].producer
    earlier, order = permutation(first), permutation(op)
    return bool(
        first and earlier and order and become_transpose(op, first.sources[0], composed(earlier, order))
    )


@rule("TRANSPOSE")
def merge_transposes_across_reshape(op: Op, draft: Draft) -> bool:
    """Possible when the axes that the reshape joins were neighbours before the first transpose too."""
    reshape = private_source(op.input(0), *RESHAPING)
    first = source(reshape.input(0), "TRANSPOSE") if reshape else None
    earlier, order = permutation(first), permutation(op)
    if not (first and earlier and order):
        return False
    x, middle = first.sources[0], op.sources[0]
    groups, shape = axis_groups(dims(first.outputs[0]), dims(middle)), dims(x)
    if groups is None or shape is None:
        return False
    groups.sort(key=lambda group: earlier[group[0][0]])
    if not is_identity([earlier[axis] for sources, _ in groups for axis in sources]):
        return False
    stored = _with_short_axes([axis for _, targets in groups for axis in targets], order)
    x = reshaped(x, [extents(middle)[axis] for axis in stored])
    return become_transpose(op, x, composed(inverse(stored), order))


@rule(*RESHAPING)
def merge_reshapes_across_transpose(op: Op, draft: Draft) -> bool:
    """The second one, if it only adds or drops axes of size 1."""
    transpose, y = private_source(op.input(0), "TRANSPOSE"), op.outputs[0]
    order, groups = permutation(transpose), axis_groups(dims(op.sources[0]), dims(y))
    if not (
        transpose and order and groups and source(transpose.input(0), *RESHAPING) and rank(y) <= len(order)
    ):
        return False
    if any(len(sources) > 1 or len(targets) > 1 for sources, targets in groups):
        return False
    long = [targets[0] for _, targets in sorted(groups, key=lambda group: order[group[0][0]])]
    stored = _with_short_axes(long, range(rank(y)))
    x = reshaped(transpose.sources[0], [extents(y)[axis] for axis in stored])
    return become_transpose(op, x, inverse(stored))


def _with_short_axes(long: list[int], order: Sequence[int]) -> list[int]:
    """The axes in `long`, in that order, with each one of size 1 at its place in `order`."""
    remaining = iter(long)
    return [next(remaining) if axis in long else axis for axis in order]
