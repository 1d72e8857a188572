"""Where the integer model rounds, and to which grid, for any set of int16 layers.

Nothing here knows the quantizer's rules. It runs the quantizer itself, on a copy of the model whose large
constants are cut down to their extremes, and reads the grids off the result.
"""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ...errors import JaxrtWarning
from ...graph import Graph, Subgraph, Tensor
from ...graph.edit.draft import Draft, Op, Value
from ...graph.edit.opening import close_drafts, open_drafts
from ...graph.kinds import MASK_LEVEL
from ...quantization.passes import quantize_graph
from ...quantization.preparation import open_float_drafts
from ...quantization.rules import FILTERED
from ...quantization.scales import FLOAT32, INT16
from ...quantization.settings import Precision, Settings
from ...quantization.weights import float_constants

PROMOTED = Precision(INT16)
Plan = dict[str, Tensor]
"""By a tensor's or an edge's name, a tensor with the type and table that its values are rounded to."""

_SMALL = 4096


def edge_name(reader: str, position: int) -> str:
    """An operator goes by the name of its first output."""
    return f"{reader}<{position}"


def exit_name(subgraph: int) -> str:
    """Stands for the reader of a subgraph's outputs."""
    return f"outputs of {subgraph}"


class Planner:
    """`graph` is the float model as the quantizer sees it, but with a name of its own for each tensor.

    `file_names` leads from those names back to the file's.
    """

    def __init__(self, recorded: Graph, settings: Settings, entry: int) -> None:
        plain = close_drafts(recorded, open_float_drafts(recorded))
        tensors = {(s, t.index): t for s, subgraph in enumerate(plain.subgraphs) for t in subgraph.tensors}
        renamed = {(s, i): replace(t, name=f"{t.name}#{s}.{i}") for (s, i), t in tensors.items()}
        self.graph = replace(plain.with_tensors(renamed), signatures=(), metadata=())
        self.file_names = {renamed[place].name: tensor.name for place, tensor in tensors.items()}
        self.entry = entry
        self._floats = {tensor.name for tensor in renamed.values() if tensor.type is FLOAT32}
        self._settings = settings
        drafts = open_drafts(self.graph)
        for draft in drafts:
            _shrink_constants(draft)
        self._skeleton = close_drafts(self.graph, drafts)

    def plan(self, promoted: Collection[str]) -> Plan:
        settings = replace(self._settings, layers=dict.fromkeys(promoted, PROMOTED))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxrtWarning)  # the model that is kept gives its own
            quantized = quantize_graph(self._skeleton, settings, self.entry)
        reachable = quantized.reachable(self.entry)
        return dict(pair for s in reachable for pair in self._roundings(quantized.subgraphs[s], s))

    def _roundings(self, subgraph: Subgraph, s: int) -> Iterator[tuple[str, Tensor]]:
        tensors = subgraph.tensors
        for tensor in tensors:
            if tensor.is_quantized and tensor.raw is None and tensor.name in self._floats:
                yield tensor.name, tensor
        readers = [(tensors[op.outputs[0]].name, op.inputs) for op in subgraph.operators if op.outputs]
        readers = [(name, inputs) for name, inputs in readers if name in self.file_names]
        for reader, inputs in (*readers, (exit_name(s), subgraph.outputs)):
            for position, index in enumerate(inputs):
                if index >= 0 and (last := self._last_rounding(subgraph, tensors[index])):
                    yield edge_name(reader, position), last

    def _last_rounding(self, subgraph: Subgraph, tensor: Tensor) -> Tensor | None:
        """The quantizer never leaves two QUANTIZE in a row, so the last rounding is an edge's only one."""
        while (
            not tensor.is_quantized and tensor.name not in self.file_names and tensor.defined_by is not None
        ):
            tensor = subgraph.tensors[subgraph.operators[tensor.defined_by].inputs[0]]
        is_inserted = tensor.name not in self.file_names and tensor.defined_by is not None
        return tensor if tensor.is_quantized and (is_inserted or tensor.name in self._floats) else None


def _shrink_constants(draft: Draft) -> None:
    for op in draft.operators():
        for position, constant in float_constants(op):
            if (extremes := _extremes(op, position, constant)) is not None:
                op.inputs[position] = constant.storing(extremes, FLOAT32, constant.tensor.quantization)


def _extremes(op: Op, position: int, constant: Value) -> np.ndarray | None:
    """Few values that get the same table as all. None for what may be a bias, a gain or a mask."""
    shape, layout = constant.tensor.shape, FILTERED.get(op.kind)
    if constant.tensor.size <= _SMALL or constant.tensor.size in shape:
        return None
    values = constant.tensor.data
    channel = layout.axis if layout and position == layout.filter else None
    if not np.isfinite(values).all() or (channel is None and values.min() <= MASK_LEVEL):
        return None
    others = tuple(axis for axis in range(values.ndim) if axis != channel)
    ends = [values.min(others, keepdims=True), values.max(others, keepdims=True)]
    return np.concatenate(ends, axis=others[0])
