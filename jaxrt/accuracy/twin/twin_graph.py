"""The fixed part of a twin: its integer and float graphs, and how parameters give each tensor's scale."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...analysis.scales import keeps_scale
from ...graph import Graph, Tensor, Usage
from ...graph.names import Place
from ...ops.quantized.values import limits
from ...quantization.simulated import Levels, simulate_rounding
from ...runtime.executable import Executable
from ...runtime.frame import Arguments
from .shared_scales import ScaleGroup, find_scale_groups
from .unquantized import quantized_tensors, unquantized

Params = Mapping[str, Mapping[str, Any]]
"""By kind, then by tensor name."""

WEIGHTS, LOG_SCALES, ZERO_SHIFTS = KINDS = ("weights", "log_scales", "zero_shifts")
_LOG_REACH = 20  # a product of two scales stays a positive float32


class TwinGraph:
    """`graph` is the integer model, and `executable` runs the same operators on real numbers.

    The entry subgraph's tensors at the indices `kept` keep their scales and zero points. A graph that was
    cut from `whole` has those of its parameters that are left instead, under the same names.
    """

    def __init__(
        self,
        graph: Graph,
        entry: int,
        kept: Iterable[int],
        loop_bound: int | None = None,
        whole: "TwinGraph | None" = None,
    ) -> None:
        self.graph, self.entry = graph, entry
        self.integer = Executable(graph, entry, loop_bound)
        self.quantized = quantized_tensors(graph, entry)
        self.executable = executable = Executable(
            unquantized(graph, entry, self.quantized),
            entry,
            loop_bound,
            whole.weight_places if whole else None,
        )
        self.weight_places: dict[str, Place] = executable.param_places
        weights, places = set(self.weight_places.values()), [(entry, index) for index in kept]
        self.groups, self.bias_factors = find_scale_groups(
            graph, entry, self.quantized, weights, executable.names, places
        )
        if whole:
            self.groups = whole._groups_for(self.groups, executable.names)
        self.group_of = {place: group for group in self.groups for place in group.places}
        self.rounded = frozenset(place for place in self.group_of if self._is_rounded(place))

    def tensor(self, place: Place) -> Tensor:
        return self.graph.subgraphs[place[0]].tensors[place[1]]

    def _groups_for(self, found: list[ScaleGroup], names: Mapping[Place, str]) -> list[ScaleGroup]:
        """This graph's groups at the places of a part, which has cut some of the ties that made them."""
        by_name = {self.executable.names[place]: group for place, group in self.group_of.items()}
        places = defaultdict[ScaleGroup, list[Place]](list)
        for group in found:
            known = (by_name[names[place]] for place in group.places if names[place] in by_name)
            places[next(known, replace(group, is_fixed=True))] += group.places
        return [replace(group, places=tuple(members)) for group, members in places.items()]

    def _is_rounded(self, place: Place) -> bool:
        tensor, subgraph = self.quantized[place], self.graph.subgraphs[place[0]]
        if tensor.defined_by is None:
            return tensor.usage is Usage.INPUT
        op = subgraph.operators[tensor.defined_by]
        sources = {self.group_of.get((place[0], index)) for index in op.inputs} - {None}
        is_clamped = op.options.get("fused_activation_function", "NONE") != "NONE"
        return (
            is_clamped or sources != {self.group_of[place]} or not keeps_scale(op, tensor, subgraph.tensors)
        )

    def stored_params(self) -> dict[str, dict[str, np.ndarray]]:
        """The parameters of the integer model as it is."""
        free = [group for group in self.groups if not group.is_fixed]
        zeros = {group: np.zeros(group.scale.shape and group.scale.size, np.float32) for group in free}
        return {
            WEIGHTS: self.executable.stored_params(),
            LOG_SCALES: {group.name: zeros[group] for group in free},
            ZERO_SHIFTS: {group.name: zeros[group] for group in free if not group.is_symmetric},
        }

    def levels(self, params: Params) -> dict[Place, Levels]:
        by_group = {group: _levels(group, params) for group in self.groups}
        levels = {place: by_group[group] for place, group in self.group_of.items()}
        for bias, (data, filter) in self.bias_factors.items():
            scale = levels[data].scale * levels[filter].scale
            # A bias is rounded so finely that its slope would give the two scales nothing but noise.
            scale = lax.stop_gradient(scale.reshape(-1) if scale.size > 1 else scale.reshape(()))
            levels[bias] = Levels(scale, *map(np.float32, limits(self.quantized[bias])))
        return levels

    def arguments(self, params: Params, as_given: Mapping[str, Any] | None = None) -> Arguments:
        """The rounded weights and the activations' levels. Weights in `as_given` are not rounded."""
        levels, weights = self.levels(params), dict(as_given or {})
        for name, place in self.weight_places.items():
            if name not in weights:
                value = jnp.asarray(params[WEIGHTS][name])
                weights[name] = simulate_rounding(value, levels[place]) if place in levels else value
        return self.executable.arguments(weights)._replace(
            extras={place: levels[place] for place in self.rounded}
        )


def scale_of(group: ScaleGroup, params: Params, xp: Any = jnp) -> Any:
    if (log := params[LOG_SCALES].get(group.name)) is None:
        return group.scale
    return group.scale * xp.exp(xp.clip(log, -_LOG_REACH, _LOG_REACH)).reshape(group.scale.shape)


def unrounded_zero_point(group: ScaleGroup, params: Params) -> Any:
    if (shift := params[ZERO_SHIFTS].get(group.name)) is None:
        return group.zero_point
    return group.zero_point + np.float32(group.high - group.low) * shift.reshape(group.zero_point.shape)


def _levels(group: ScaleGroup, params: Params) -> Levels:
    zero_point, low, high = unrounded_zero_point(group, params), np.float32(group.low), np.float32(group.high)
    if group.name in params[ZERO_SHIFTS]:
        zero_point = simulate_rounding(zero_point, Levels(np.float32(1), low, high))
    return Levels(scale_of(group, params), low - zero_point, high - zero_point)
