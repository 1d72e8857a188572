"""The operators that decide when a loop ends. They stay float: a value that saturates might never end it."""

from collections.abc import Iterable, Sequence

from ..graph.edit.draft import Draft, Op, Value


def loop_controls(drafts: Sequence[Draft]) -> set[Op]:
    controls: set[Op] = set()
    for loop in (op for draft in drafts for op in draft.operators() if op.kind == "WHILE"):
        condition, body = (drafts[loop.options[f"{part}_subgraph_index"]] for part in ("cond", "body"))
        deciding = _positions_read(condition, condition.outputs, controls)
        followed: set[int] = set()
        while fresh := deciding - followed:
            followed |= fresh
            results = [value for position, value in enumerate(body.outputs) if position in fresh]
            deciding |= _positions_read(body, results, controls)
    return controls


def _positions_read(draft: Draft, results: Iterable[Value], controls: set[Op]) -> set[int]:
    """The inputs that `results` depend on. The operators on the way are added to `controls`."""
    needed = set(results)
    for op in reversed(draft.operators()):
        if op.kind not in ("SHAPE", "RANK") and needed.intersection(op.outputs):
            controls.add(op)
            needed.update(op.sources)
    return {position for position, value in enumerate(draft.inputs) if value in needed}
