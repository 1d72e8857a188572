"""Simulate any choice of int16 layers in one float program. It takes the scales, so it compiles once."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...backends.devices import find_devices
from ...graph import Graph, Tensor
from ...graph.edit.draft import Draft, Value
from ...graph.edit.opening import close_drafts, open_drafts
from ...graph.names import Place
from ...ops.core.registry import kernel_of
from ...ops.quantized.values import channel_axis
from ...quantization.rules import ONE
from ...quantization.scales import FLOAT32
from ...quantization.simulated import Levels, Rounding
from ...runtime.model import Model
from .planning import Plan, Planner, edge_name, exit_name


class Simulation:
    """Rounds each operator's output, and each operand on its way in.

    A weight is rounded by its own scale, and an activation by that of the real model's QUANTIZE there.
    """

    def __init__(self, planner: Planner, layers: Collection[str], device: str | None) -> None:
        self._planner = planner
        widest = planner.plan(()) | planner.plan(layers)  # int16 has a scale for each channel
        graph = _with_edges(planner.graph, widest)
        self._rounded: dict[Place, tuple[str, tuple[int, ...]]] = {}
        for s, subgraph in enumerate(graph.subgraphs):
            for tensor in (tensor for tensor in subgraph.tensors if tensor.name in widest):
                kind = "" if tensor.defined_by is None else subgraph.operators[tensor.defined_by].kind
                if kind not in ONE.forwarding:  # what those move is rounded already
                    self._rounded[s, tensor.index] = tensor.name, _scales_shape(widest[tensor.name])
        results = frozenset(place for place, (name, _) in self._rounded.items() if name in planner.file_names)
        self.hook = Rounding(frozenset(self._rounded), stored=results)
        self.model = Model(graph, subgraph=planner.entry)
        self.model.params  # noqa: B018 (the weights go to the device once, not for each candidate)
        self._device = find_devices(device)[0]
        self._on_device: dict[Any, jax.Array] = {}

    def extras(self, promoted: Collection[str]) -> dict[Place, jax.Array]:
        """What makes `model`, under `hook`, round as if those layers were int16. Its ends stay float."""
        plan = self._planner.plan(promoted)
        return {place: self._levels(plan[name], shape) for place, (name, shape) in self._rounded.items()}

    def _levels(self, tensor: Tensor, shape: tuple[int, ...]) -> jax.Array:
        """An array of its own lets XLA compile like layers once, which slices of one table would not."""
        assert tensor.quantization is not None
        key = tensor.type, tensor.quantization.scale, tensor.quantization.zero_point, shape
        if key not in self._on_device:
            columns = [np.resize(field, shape) for field in Levels.of(tensor)]
            self._on_device[key] = jax.device_put(np.array(columns, np.float32), self._device)
        return self._on_device[key]


def _scales_shape(tensor: Tensor) -> tuple[int, ...]:
    assert tensor.quantization is not None
    if (count := len(tensor.quantization.scale)) == 1:
        return ()
    return (count,) + (1,) * (len(tensor.shape) - 1 - channel_axis(tensor))


def _with_edges(graph: Graph, plan: Plan) -> Graph:
    """A hook sees only what operators write, so each edge that rounds gets an operator that does nothing."""
    drafts = open_drafts(graph)
    for draft in drafts:
        _add_edges(draft, plan)
    return close_drafts(graph, drafts)


def _add_edges(draft: Draft, plan: Plan) -> None:
    def edge(value: Value, reader: str, position: int) -> Value:
        if (name := edge_name(reader, position)) not in plan or not value.is_float:
            return value
        copy = value.converted("", FLOAT32)
        copy.tensor = replace(copy.tensor, name=name)
        return copy

    for op in (op for op in draft.operators() if op.outputs):
        kernel = kernel_of(op.operator)
        untouched = kernel.host + kernel.mutates if kernel else ()
        op.inputs = [
            edge(value, op.outputs[0].name, position) if value and position not in untouched else value
            for position, value in enumerate(op.inputs)
        ]
    draft.outputs = [edge(value, exit_name(draft.index), p) for p, value in enumerate(draft.outputs)]
