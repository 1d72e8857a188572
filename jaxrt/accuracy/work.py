"""The share of a model's multiply-adds at each pair of bit widths."""

from collections import Counter

from ..graph import Subgraph, Tensor
from ..graph.edit.draft import Draft
from ..graph.types import GGML_BLOCK
from ..quantization.rules import FILTERED
from .layers import layer_input, multiply_adds


def work_by_width(subgraph: Subgraph) -> dict[str, float]:
    """Greatest first. "w4a8" has 4-bit weights, or second operands, and 8-bit activations."""
    work = Counter[str]()
    for op in Draft(subgraph).operators():
        if count := multiply_adds(op):
            data = layer_input(op) if op.kind in FILTERED else op.sources[0]
            work[f"w{_bits(op.sources[1].tensor)}a{_bits(data.tensor)}"] += count
    return {widths: count / work.total() for widths, count in work.most_common()}


def _bits(tensor: Tensor) -> int:
    return 8 * (tensor.type.byte_size(GGML_BLOCK) or 0) // GGML_BLOCK
