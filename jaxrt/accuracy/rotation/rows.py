"""Tell the operators that treat a tensor as rows of channels, which they move but do not look into."""

from ...graph.edit.draft import Op
from ...graph.kinds import RESHAPING
from ...optimizer.matching import integers, permutation
from ...optimizer.shapes import rank
from ..layers import channels


def moves_rows(op: Op) -> bool:
    """Each row of the output is a whole row of the first input."""
    if not (op.sources and len(op.outputs) == 1 and channels(op.sources[0]) == channels(op.outputs[0]) > 0):
        return False
    last = rank(op.sources[0]) - 1
    match op.kind:
        case "TRANSPOSE":
            return (permutation(op) or ())[-1:] == (last,)
        case "GATHER":
            return op.options.get("axis", 0) not in (-1, last)
        case "STRIDED_SLICE":
            is_plain = not op.options.get("ellipsis_mask") and not op.options.get("new_axis_mask")
            is_forward = min(integers(op.input(3)) or (0,)) > 0
            return is_plain and is_forward and not op.options.get("shrink_axis_mask", 0) >> last
    return op.kind in (*RESHAPING, "SLICE", "TILE", "BROADCAST_TO")
