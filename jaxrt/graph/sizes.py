"""Hold a graph to the limits, before anything is allocated or traced for it."""

import math
from collections.abc import Iterable, Mapping, Sequence

from .. import limits
from ..errors import quoted
from .records import Graph
from .tensor import Tensor, Usage

_FEW_OPERATORS = 10_000


def check_tensor_size(tensor: Tensor, allowed: limits.Limits) -> None:
    rank = max(len(tensor.shape), len(tensor.signature))
    if rank > allowed.rank:
        limits.require("rank", rank, f"the rank of tensor {quoted(tensor.name)}")
    for shape in {tensor.shape, tensor.signature}:
        # NumPy refuses an empty array, too, if its other dimensions overflow.
        size = _bytes_for(tensor, [n or 1 for n in shape])
        if size > allowed.tensor_bytes:
            what = f"the size of tensor {quoted(tensor.name)} {tensor.type}{list(shape)}"
            limits.require("tensor_bytes", size, what)


def check_expansion(graph: Graph, file_size: int) -> None:
    """Sparse data, buffers that tensors share and variables all take more room than they do in the file."""
    held = [
        (_bytes_for(tensor, tensor.shape), tensor)
        for subgraph in graph.subgraphs
        for tensor in subgraph.tensors
        if tensor.usage in (Usage.CONSTANT, Usage.VARIABLE)
    ]
    if held:
        _, largest = max(held, key=lambda pair: pair[0])
        what = f"the size of the constants and variables (the largest is {largest.describe()})"
        limits.require_proportion(sum(size for size, _ in held), file_size, what)


def check_calls(graph: Graph, calls: Mapping[int, Sequence[int]], callees_first: Iterable[int]) -> None:
    """A subgraph is traced once for each call, so a few that call the next one twice never finish."""
    stored = sum(len(subgraph.operators) for subgraph in graph.subgraphs)
    depth: dict[int, int] = {}
    traced: dict[int, int] = {}
    for s in callees_first:
        depth[s] = max((depth[callee] + 1 for callee in calls[s]), default=0)
        traced[s] = len(graph.subgraphs[s].operators) + sum(traced[callee] for callee in calls[s])
        limits.require("nesting", depth[s], f"the depth of the calls under subgraph {s}")
        what = f"the number of operators that subgraph {s} and its calls run"
        limits.require("count", traced[s], what)
        limits.require_proportion(traced[s], stored, what, harmless=_FEW_OPERATORS)


def _bytes_for(tensor: Tensor, shape: Sequence[int]) -> int:
    return abs(math.prod(shape)) * tensor.dtype.itemsize
