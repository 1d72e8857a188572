"""Store prefill's constant attention mask on the grid of the mask that decode is given."""

from collections.abc import Sequence

import numpy as np

from ..graph.edit.draft import Op, Value
from ..ops.quantized.values import real_values
from .scales import ends_of, steps_by_table, without_range


def share_mask_grids(groups: Sequence[Sequence[Op]]) -> None:
    """`groups` are counterparts. An integer ADD rounds by both its scales, even where one term is zero."""
    for ops in (ops for ops in groups if ops[0].kind == "ADD"):
        for position in (0, 1):
            terms = [op.sources[position] for op in ops]
            given = next((term for term in terms if term.is_quantized and not term.is_constant), None)
            for op, term in zip(ops, terms, strict=True):
                if given and term.is_constant and term.type is given.type:
                    op.inputs[position] = _on_grid(term, given)


def _on_grid(constant: Value, given: Value) -> Value:
    """Only a mask, of zero and one value below, and only if the grid goes as low."""
    values, (low, _) = real_values(constant.tensor, ()), ends_of(given.table, given.type)
    levels = np.unique(values)
    if len(levels) != 2 or levels[1] != 0 or levels[0] < low - given.table.scale[0]:
        return constant
    steps = steps_by_table(np.where(values < 0, low, 0), given.table, given.type)
    return constant.storing(steps, given.type, without_range(given.table))
