"""Merge transposes that follow each other, also across a reshape."""

from ...graph.edit.draft import Draft, Op
from ...graph.kinds import RESHAPING
from ..building import become_transpose, reshaped
from ..matching import permutation, private_source, rule, source
from ..shapes import axis_groups, composed, dims, extents, inverse, is_identity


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
    # The reshape's axes in the order in which `x` stores them. Those of size 1 go where they end up.
    long = [axis for _, targets in groups for axis in targets]
    remaining = iter(long)
    stored = [next(remaining) if axis in long else axis for axis in order]
    x = reshaped(x, [extents(middle)[axis] for axis in stored])
    return become_transpose(op, x, composed(inverse(stored), order))
