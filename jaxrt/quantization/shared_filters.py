"""Keep a filter that several subgraphs share the same in all, when a method changes it in one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..graph import Graph
from ..graph.edit.draft import Draft, Op, Value, new_constant
from ..graph.edit.opening import close_drafts, open_drafts
from ..ops.quantized.values import real_values
from .counterparts import shared_layers
from .rules import FILTERED
from .scales import FLOAT32
from .weights import quantize_bias


@contextmanager
def filters_following(graph: Graph, drafts: Sequence[Draft], entry: int) -> Iterator[None]:
    """What the block does to the float filters and biases of `entry` is then done to the other subgraphs."""
    groups = [(ops, ops[0].sources[1], _bias(ops[0])) for ops in shared_layers(graph, drafts, entry)]
    yield
    for (leader, *others), filter, bias in groups:
        for op in others if leader.sources[1] is not filter else ():
            _take(op, leader.sources[1], _bias(leader) - bias)


def with_tuned_filters(start: Graph, tuned: Graph, entry: int) -> Graph:
    """`tuned`, which is `start` with other values in subgraph `entry`.

    If they share filters with other subgraphs, only filters and biases are taken over, in all alike: the
    scales of activations and tables hang together with tensors that the tuning has not seen.
    """
    drafts = open_drafts(start)
    groups = {ops[0]: ops for ops in shared_layers(start, drafts, entry)}
    if not groups:
        return tuned
    for op, new in zip(drafts[entry].originals, open_drafts(tuned)[entry].originals, strict=True):
        if op.kind in FILTERED and op.sources[1].is_constant:
            shift = _bias(new) - _bias(op)
            for each in groups.get(op, [op]):
                _take(each, new.sources[1], shift)
    return close_drafts(start, drafts)


def _bias(op: Op) -> np.ndarray:
    """Its real values; zero if the layer has none, or computes it."""
    bias = op.input(FILTERED[op.kind].bias)
    return real_values(bias.tensor, ()) if bias and bias.is_constant else np.zeros((), np.float32)


def _take(op: Op, filter: Value, shift: np.ndarray) -> None:
    layout, values = FILTERED[op.kind], _bias(op) + shift
    op.inputs[layout.filter] = op.sources[layout.filter].copy(
        raw=filter.tensor.raw, quantization=filter.tensor.quantization
    )
    bias = op.input(layout.bias)
    if values.ndim and (bias is None or bias.is_constant):
        bias = bias or new_constant(f"{op.outputs[0].name}_bias", values)
        op.inputs = [*op.inputs[: layout.bias], bias.storing(values, FLOAT32)]
        if op.sources[layout.data].is_quantized:
            quantize_bias(op)
