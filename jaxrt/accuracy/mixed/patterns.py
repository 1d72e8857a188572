"""ONE's two fixed recipes: the layers of a spelled-out layer norm or softmax that uint8 ruins."""

from functools import partial

from ...graph import Graph
from ...graph.edit.draft import Op
from ...graph.edit.opening import open_drafts
from ...graph.edit.patterns import either_way, produced_by, reduced_axes

_from = partial(produced_by, may_be_fused=True)  # as ONE matches them


def pattern_layers(graph: Graph, *, layer_norm: bool, softmax: bool) -> list[str]:
    """The names of the layers that are to be int16."""
    found: list[Op] = []
    for op in (op for draft in open_drafts(graph) for op in draft.operators()):
        if layer_norm and op.kind == "MUL":
            found += _variance_layers(op)
        if softmax and op.kind == "DIV":
            found += _exponential_layers(op)
    return list(dict.fromkeys(op.outputs[0].name for op in found))


def _variance_layers(last: Op) -> list[Op]:
    """Of (x - mean(x)) * rsqrt(mean((x - mean(x)) ** 2) + epsilon), from the square to the root."""
    for centred, factor in either_way(last):
        sub, root = _from(centred, "SUB"), _from(factor, "RSQRT")
        if not (sub and root and (mean := _from(sub.sources[1], "MEAN"))):
            continue
        add = _from(root.sources[0], "ADD")
        for term, epsilon in either_way(add):
            variance = _from(term, "MEAN")
            if not (add and variance and epsilon.is_constant and epsilon.tensor.size == 1):
                continue
            square = _from(variance.sources[0], "MUL")
            if (
                square
                and square.sources == [centred, centred]
                and reduced_axes(mean) == reduced_axes(variance) is not None
            ):
                return [square, variance, add, root]
    return []


def _exponential_layers(last: Op) -> list[Op]:
    """Of exp(x - max(x)) / sum(exp(x - max(x))) along the last axis, the difference and the exponential."""
    exp, total = _from(last.sources[0], "EXP"), _from(last.sources[1], "SUM")
    if not (exp and total and total.sources[0] is exp.outputs[0] and (sub := _from(exp.sources[0], "SUB"))):
        return []
    x, peak = sub.sources[0], _from(sub.sources[1], "REDUCE_MAX")
    if not (peak and peak.sources[0] is x):
        return []
    last_axis = {max(len(x.tensor.shape) - 1, 0)}
    fits = all(op.options.get("keep_dims") and reduced_axes(op) == last_axis for op in (peak, total))
    return [sub, exp] if fits else []
