"""Find a model's embedding tables, and a language model's output head, which may read the same table."""

import numpy as np

from ..graph import Graph
from ..graph.edit.draft import Draft, Op, Value
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.kinds import COPYING, MASK_LEVEL, TABLE_POSITION
from .rules import FILTERED
from .weights import float_filter

_LEAST_VOCABULARY = 16_000  # of a head whose table is in another file


def table_of(op: Op) -> Value | None:
    """The float matrix whose rows the operator looks up."""
    table = op.input(TABLE_POSITION[op.kind]) if op.kind in TABLE_POSITION else None
    if not (table and table.is_constant and table.is_float and len(table.tensor.shape) == 2):
        return None
    by_rows = op.options.get("axis", 0) in (0, -2) and not op.options.get("batch_dims")
    return table if by_rows and table.tensor.size else None


def embedding_of(op: Op) -> Value | None:
    """Not a table of masks, or of the sines by which rotary positions multiply: those need their bits."""
    if not (table := table_of(op)) or _only_multiplies(op.outputs[0]):
        return None
    values = table.tensor.data
    return table if values.min() > MASK_LEVEL and np.isfinite(values.max()) else None


def _only_multiplies(value: Value) -> bool:
    def multiplies(op: Op) -> bool:
        if op.kind in (*COPYING, "QUANTIZE"):
            return _only_multiplies(op.outputs[0])
        is_product = op.kind == "MUL" and all(
            not v.is_constant and v.tensor.shape[-1:] != (1,) for v in op.sources
        )
        return is_product or op.kind in ("ROPE", "ATTENTION")

    return all(map(multiplies, value.readers))


def is_tied(op: Op) -> bool:
    """Whether the layer's filter is a table too."""
    return any(reader.kind in TABLE_POSITION for reader in op.sources[1].readers)


def tie_heads(draft: Draft) -> bool:
    """Have a layer whose filter equals a table read that table. Says whether any had a copy of its own."""
    ops, found = draft.operators(), False
    for table in filter(None, map(table_of, ops)):
        for op in ops:
            own = float_filter(op)
            is_alike = own and own is not table and own.tensor.shape == table.tensor.shape
            if own and is_alike and np.array_equal(own.tensor.data, table.tensor.data):
                op.inputs[1], found = table, True
    return found


def with_tied_heads(graph: Graph) -> Graph:
    drafts = open_drafts(graph)
    return close_drafts(graph, drafts) if any([*map(tie_heads, drafts)]) else graph


def heads(draft: Draft) -> list[Op]:
    """The layers that score every token of a vocabulary, behind attention and with no layer after them."""
    ops = draft.operators()
    if not any(op.kind == "ATTENTION" or (op.kind == "SOFTMAX" and not _is_last(op)) for op in ops):
        return []
    vocabulary = max((table.tensor.shape[0] for op in ops if (table := table_of(op))), default=0)
    has_images = any(op.kind == "CONV_2D" for op in ops)

    def is_head(op: Op) -> bool:
        rows = op.sources[1].tensor.shape[:1]
        fits = rows == (vocabulary,) or (rows >= (_LEAST_VOCABULARY,) and not has_images)
        return fits and _is_last(op)

    return [op for op in ops if op.kind == "FULLY_CONNECTED" and op.sources[1].is_constant and is_head(op)]


def _is_last(layer: Op) -> bool:
    after = [layer]
    for op in after:
        if op is not layer and op.kind in (*FILTERED, "BATCH_MATMUL"):
            return False
        after += [reader for value in op.outputs for reader in value.readers if reader not in after]
    return True


def all_heads(graph: Graph) -> list[Op]:
    """A language model is one that has some."""
    return [op for draft in open_drafts(graph) for op in heads(draft)]
