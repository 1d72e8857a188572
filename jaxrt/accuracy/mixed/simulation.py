"""One float program that rounds as any candidate does: the grids are its argument, so it compiles once."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...analysis.measures import Fence
from ...backends.devices import find_devices
from ...graph import Graph, Tensor
from ...graph.edit.draft import Draft, Value
from ...graph.names import Place
from ...ops.core.registry import kernel_of
from ...ops.quantized.values import channel_axis, limits, table
from ...quantization.rewriting import close_drafts, open_drafts
from ...quantization.rules import ONE
from ...quantization.scales import FLOAT32, reciprocal
from ...runtime.frame import Hook, Result
from ...runtime.model import Model
from ...runtime.runner import Runner, RunOptions
from .planning import Plan, Planner, edge_name, exit_name


@dataclass(frozen=True)
class _Rounding(Hook):
    """Its extras are the grids by place: a scale, its reciprocal, and the least and greatest step."""

    edges: frozenset[Place]

    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, None]:
        if place not in extras:
            return value, None
        scale, inverse, low, high = extras[place]
        steps = lax.round(jnp.clip(value * inverse, low, high))
        if place not in self.edges:
            # Stored as an integer, NaN becomes 0 as in the real model.
            steps, _ = Fence().visit(place, steps.astype(np.int16), None)
        return steps * scale, None


def outputs_of(result: Result) -> tuple[Any, ...]:
    return result.outputs


class Simulation:
    """Each operator's output is rounded, and so is each operand on its way in: a weight to its own grid, an
    activation to that of the QUANTIZE which the real model has there."""

    def __init__(self, planner: Planner, layers: Collection[str], settings: RunOptions) -> None:
        self._planner, self._settings = planner, settings
        widest = planner.plan(()) | planner.plan(layers)  # int16 has a scale for each channel
        graph = _with_edges(planner.graph, widest)
        self._rounded: dict[Place, tuple[str, tuple[int, ...]]] = {}
        for s, subgraph in enumerate(graph.subgraphs):
            for tensor in (tensor for tensor in subgraph.tensors if tensor.name in widest):
                kind = "" if tensor.defined_by is None else subgraph.operators[tensor.defined_by].kind
                if kind not in ONE.forwarding:  # what those move is on their grid already
                    self._rounded[s, tensor.index] = tensor.name, _grid_shape(widest[tensor.name])
        edges = (place for place, (name, _) in self._rounded.items() if name not in planner.file_names)
        self._hook = _Rounding(frozenset(edges))
        self._model = Model(graph, subgraph=planner.entry)
        self._model.params  # noqa: B018 (the weights go to the device once, not for each candidate)
        self._device = find_devices(settings.device)[0]
        self._grids: dict[Any, jax.Array] = {}

    def runner(self, promoted: Collection[str]) -> Runner:
        """It takes and gives real numbers, whatever types the integer model has at its ends."""
        plan = self._planner.plan(promoted)
        grids = {place: self._grid(plan[name], shape) for place, (name, shape) in self._rounded.items()}
        return Runner(self._model, self._hook, outputs_of, self._settings, extras=grids)

    def _grid(self, tensor: Tensor, shape: tuple[int, ...]) -> jax.Array:
        """An array of its own lets XLA compile like layers once, which slices of one table would not."""
        assert tensor.quantization is not None
        key = tensor.type, tensor.quantization.scale, tensor.quantization.zero_point, shape
        if key not in self._grids:
            (scale, zero_point), (low, high) = table(tensor), limits(tensor)
            with np.errstate(over="ignore"):
                rows = scale, reciprocal(scale), float(low) - zero_point, float(high) - zero_point
            columns = [np.resize(row, shape) for row in rows]
            self._grids[key] = jax.device_put(np.array(columns, np.float32), self._device)
        return self._grids[key]


def _grid_shape(tensor: Tensor) -> tuple[int, ...]:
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
