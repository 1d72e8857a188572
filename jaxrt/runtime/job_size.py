"""Fit the compiled program to the size of the job.

Only the model and the job's total of records count, never a clock or what is cached, so that a resumed
run and a shard round as the whole run does.
"""

import math

from ..backends.devices import core_count
from ..backends.tiling import Tiling
from ..graph import Graph, Operator, Subgraph

# Roughly what one core gets through in a second.
_PRODUCTS, _VALUES = 5e10, 1e9
_BRIEF_SECONDS = 1.0


def is_brief(graph: Graph, entry: int, records: int | None) -> bool:
    """Whether running the records is sure to take less time than compiling for them."""
    subgraph = graph.subgraphs[entry]
    has_open_shapes = any(-1 in tensor.signature[1:] for tensor in subgraph.input_tensors)
    if records is None or has_open_shapes or len(graph.reachable(entry)) > 1:
        return False
    return records * sum(_seconds(subgraph, op) for op in subgraph.operators) < _BRIEF_SECONDS


def fitted(tiling: Tiling, records: int | None, brief: bool) -> Tiling:
    """A CPU's tiling, made smaller if it would leave cores idle.

    A brief job loses little by that, and keeps the code that serves for other numbers of records too.
    """
    cores = core_count()
    if records is not None and (records == 1 or (records < cores and not brief)):
        return Tiling(1, 1, one_thread=False)
    if records is None or brief:
        return tiling
    size = min(tiling.size, 1 << (records // cores).bit_length() - 1)
    return Tiling(size, min(size, tiling.width))


def _seconds(subgraph: Subgraph, op: Operator) -> float:
    values = sum(subgraph.tensors[index].size for index in op.outputs if index >= 0)
    terms = 0  # of the sum behind each value
    if op.kind in ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED") and len(op.inputs) > 1:
        terms = math.prod(subgraph.tensors[op.inputs[1]].shape[1:])
    elif op.kind == "BATCH_MATMUL":
        terms = math.prod(subgraph.tensors[op.inputs[0]].shape[-1:])
    return values / _VALUES + values * terms / _PRODUCTS
