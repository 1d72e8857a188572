"""All that a twin holds besides its parameters, and what those mean for each tensor."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...analysis.grids import keeps_grid
from ...graph import Graph, Tensor, Usage
from ...graph.names import Place
from ...ops.quantized.values import limits
from ...runtime.executable import Executable
from ...runtime.frame import Arguments
from .rounding import Steps, fake_quantize
from .shared_scales import Grid, find_ties
from .unquantized import quantized_tensors, unquantized

Params = Mapping[str, Mapping[str, Any]]
"""By kind, then by tensor name."""

WEIGHTS, LOG_SCALES, ZERO_SHIFTS = KINDS = ("weights", "log_scales", "zero_shifts")
_LOG_REACH = 20  # a product of two scales stays a positive float32


class Blueprint:
    """`graph` is the integer model, and `executable` runs the same operators on real numbers.

    The entry subgraph's tensors at the indices `kept` keep their tables.
    """

    def __init__(self, graph: Graph, entry: int, kept: Iterable[int], loop_bound: int | None = None) -> None:
        self.graph, self.entry = graph, entry
        self.integer = Executable(graph, entry, loop_bound)
        self.tensors = quantized_tensors(graph, entry)
        self.executable = executable = Executable(unquantized(graph, entry, self.tensors), entry, loop_bound)
        self.weight_places = executable.param_places
        weights, places = set(self.weight_places.values()), [(entry, index) for index in kept]
        self.ties = find_ties(graph, entry, self.tensors, weights, executable.names, places)
        self.rounded = frozenset(place for place in self.ties.grid_of if self._is_rounded(place))

    def tensor(self, place: Place) -> Tensor:
        return self.graph.subgraphs[place[0]].tensors[place[1]]

    def _is_rounded(self, place: Place) -> bool:
        tensor, subgraph = self.tensors[place], self.graph.subgraphs[place[0]]
        if tensor.defined_by is None:
            return tensor.usage is Usage.INPUT
        op, grid_of = subgraph.operators[tensor.defined_by], self.ties.grid_of
        sources = {grid_of.get((place[0], index)) for index in op.inputs} - {None}
        is_clamped = op.options.get("fused_activation_function", "NONE") != "NONE"
        return is_clamped or sources != {grid_of[place]} or not keeps_grid(op, tensor, subgraph.tensors)

    def stored_params(self) -> dict[str, dict[str, np.ndarray]]:
        """Those that give `graph` back."""
        free = [grid for grid in self.ties.grids if not grid.is_fixed]
        zeros = {grid: np.zeros(grid.scale.shape and grid.scale.size, np.float32) for grid in free}
        return {
            WEIGHTS: self.executable.stored_params(),
            LOG_SCALES: {grid.name: zeros[grid] for grid in free},
            ZERO_SHIFTS: {grid.name: zeros[grid] for grid in free if not grid.is_symmetric},
        }

    def steps(self, params: Params) -> dict[Place, Steps]:
        """The grid of every quantized tensor."""
        by_grid = {grid: _steps(grid, params) for grid in self.ties.grids}
        steps = {place: by_grid[grid] for place, grid in self.ties.grid_of.items()}
        for bias, (data, filter) in self.ties.biases.items():
            scale = steps[data].scale * steps[filter].scale
            # Too fine a grid to teach its factors anything, and they would only learn the noise.
            scale = lax.stop_gradient(scale.reshape(-1) if scale.size > 1 else scale.reshape(()))
            steps[bias] = Steps(scale, *map(np.float32, limits(self.tensors[bias])))
        return steps

    def arguments(self, params: Params, as_given: Mapping[str, Any] | None = None) -> Arguments:
        """The rounded weights and the activations' grids. Weights in `as_given` are taken unrounded."""
        steps, weights = self.steps(params), dict(as_given or {})
        for name, place in self.weight_places.items():
            if name not in weights:
                value = jnp.asarray(params[WEIGHTS][name])
                weights[name] = fake_quantize(value, steps[place]) if place in steps else value
        return self.executable.arguments(weights)._replace(
            extras={place: steps[place] for place in self.rounded}
        )


def scale_of(grid: Grid, params: Params, xp: Any = jnp) -> Any:
    if (log := params[LOG_SCALES].get(grid.name)) is None:
        return grid.scale
    return grid.scale * xp.exp(xp.clip(log, -_LOG_REACH, _LOG_REACH)).reshape(grid.scale.shape)


def unrounded_zero_point(grid: Grid, params: Params) -> Any:
    if (shift := params[ZERO_SHIFTS].get(grid.name)) is None:
        return grid.zero_point
    return grid.zero_point + np.float32(grid.high - grid.low) * shift.reshape(grid.zero_point.shape)


def _steps(grid: Grid, params: Params) -> Steps:
    zero_point, low, high = unrounded_zero_point(grid, params), np.float32(grid.low), np.float32(grid.high)
    if grid.name in params[ZERO_SHIFTS]:
        zero_point = fake_quantize(zero_point, Steps(np.float32(1), low, high))
    return Steps(scale_of(grid, params), low - zero_point, high - zero_point)
