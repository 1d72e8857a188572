"""Fit rounding, ranges and biases at once, so that the twin's layers and outputs follow the float ones."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from ...graph import Usage
from ...runtime.frame import Arguments
from ..bias_correction import own_biases
from ..learned_rounding import Start, advanced, caution, has_own_scale, starts
from ..twin.shared_scales import Grid
from ..twin.structure import LOG_SCALES, WEIGHTS, ZERO_SHIFTS, Blueprint, Params, scale_of
from .sample import FULL_STEP
from .teacher import Survey, Teacher, holds_loop, tame

# Adam's learning rates in a budget of 1000 steps. Each has a unit that suits any model and bit width.
_ROUNDING_RATE = 0.08  # the way between two integers
_RANGE_RATE, _ZERO_RATE = 4e-3, 1e-3  # an activation's range
_FILTER_RATE = 0.05  # a filter's range, over its number of steps
_BIAS_RATE = 0.1  # a channel's typical output, over the same number

_OUTPUT_SHARE = 0.1  # what the outputs count for in the loss, beside 1 for the layers
_SQUASHED = 1e-3
_STRONGEST_ANCHOR = 0.15


class Variables(NamedTuple):
    up: dict[str, Any]
    others: Any  # one vector, since an optimizer compiles slowly for hundreds of scalars


class Shared(NamedTuple):
    """The arrays that no step changes."""

    teacher: Arguments
    params: Params
    starts: dict[str, Start]
    importance: Any


class Fitting:
    def __init__(
        self, blueprint: Blueprint, teacher: Teacher, survey: Survey, originals: Mapping[str, np.ndarray]
    ) -> None:
        self._blueprint, self._teacher = blueprint, teacher
        graph, entry = blueprint.graph, blueprint.entry
        subgraphs = [entry] if holds_loop(graph, entry) else graph.reachable(entry)
        found, params = starts(blueprint, originals, subgraphs), blueprint.stored_params()
        rates = _range_rates(blueprint, params, subgraphs)
        for name, start in found.items():
            del params[WEIGHTS][name]
            if has_own_scale(grid := self._grid(name)):
                params[LOG_SCALES][name] = start.log_scale
                rates[LOG_SCALES][name] = np.full_like(start.log_scale, _FILTER_RATE / (grid.high - grid.low))
        for position, name in own_biases(blueprint, teacher).items():
            params[WEIGHTS][name] = originals.get(name, params[WEIGHTS][name])
            filter = blueprint.ties.grid_of.get((entry, teacher.student.operators[position].inputs[1]))
            size = np.sqrt(survey.channel_powers[position]) / (filter.high - filter.low if filter else 255)
            rates[WEIGHTS][name] = np.float32(_BIAS_RATE) * size
        self._rates, self._unravel = ravel_pytree(rates)
        self._floors = _floors(blueprint, rates)
        self._shared = jax.device_put(Shared(teacher.arguments, params, found, _importance(teacher, survey)))

    def run(
        self, minibatches: Iterator[tuple[np.ndarray, ...]], records: int, steps: int, bar: Any
    ) -> Params:
        """`records` is how many different ones the minibatches hold."""
        # The loss of a 16-bit model is near 1e-9, so the usual epsilon would stop it.
        adam = optax.scale_by_adam(b2=0.99, eps=1e-18)
        pace = math.sqrt(1000 / max(steps, 100))
        # Where a few records say nothing, a weight should stay by its float value, not wander with the noise.
        anchor = min(1 / records, _STRONGEST_ANCHOR)

        def step(variables: Variables, state: Any, shared: Shared, batch: Any, progress: Array) -> Any:
            loss, gradient = jax.value_and_grad(self._loss)(variables, shared, batch)
            # A coarse grid can put a zero under a root or a quotient. Such a slope teaches nothing.
            gradient = jax.tree.map(lambda slope: jnp.where(abs(slope) < 1e18, slope, 0), gradient)
            slopes, state = adam.update(gradient, state)
            ups, fullness = {}, len(batch[0]) / FULL_STEP  # fewer records give a noisier direction
            for name, up in variables.up.items():
                descent = anchor * (shared.starts[name].up - up) - slopes.up[name]
                # A short budget hastens the penalty alone: longer steps would have no time to settle.
                descent *= fullness * caution(self._blueprint, name) / max(pace, 1)
                ups[name] = advanced(up, descent, _ROUNDING_RATE * pace, progress)
            # A short warm-up, and a decline over the second half.
            rate = fullness * pace * jnp.minimum(jnp.minimum(1, 2 * (1 - progress)), 20 * progress)
            others = jnp.maximum(variables.others - rate * slopes.others, self._floors)
            return Variables(ups, others), state, loss

        @jax.jit
        def begin(shared: Shared) -> tuple[Variables, Any]:
            first = Variables({name: s.up for name, s in shared.starts.items()}, jnp.zeros_like(self._rates))
            return first, adam.init(first)

        @jax.jit
        def finish(variables: Variables, shared: Shared) -> Params:
            params, rounded = self._params(
                variables._replace(up=jax.tree.map(jnp.round, variables.up)), shared
            )
            return {**params, WEIGHTS: {**params[WEIGHTS], **rounded}}

        options = {"xla_gpu_deterministic_ops": True} if self._teacher.platform == "gpu" else None
        compiled = jax.jit(step, compiler_options=options)
        variables, state = begin(self._shared)
        for number, batch in zip(range(steps), minibatches, strict=False):
            progress = np.float32((number + 0.5) / steps)
            variables, state, loss = compiled(variables, state, self._shared, batch, progress)
            bar.set_postfix_str(f"loss {float(loss):.3g}", refresh=False)
            bar.update()
        return finish(variables, self._shared)

    def _grid(self, name: str) -> Grid:
        return self._blueprint.ties.grid_of[self._blueprint.weight_places[name]]

    def _params(self, variables: Variables, shared: Shared) -> tuple[Params, dict[str, Array]]:
        """The twin's parameters, and apart from them the weights that are being rounded."""
        params = {kind: dict(named) for kind, named in shared.params.items()}
        for kind, moves in self._unravel(variables.others * self._rates).items():
            params[kind] |= {name: params[kind][name] + move for name, move in moves.items()}
        soft = {
            name: (shared.starts[name].below + up) * scale_of(self._grid(name), params)
            for name, up in variables.up.items()
        }
        return params, soft

    def _loss(self, variables: Variables, shared: Shared, batch: tuple[Array, ...]) -> Array:
        _, expected = self._teacher.network(shared.teacher, batch)
        _, found = self._teacher.student(self._blueprint.arguments(*self._params(variables, shared)), batch)
        pairs = zip(expected, found, strict=True)
        return (
            jnp.stack([jnp.square(tame(a, b - a)).sum() / max(a.size, 1) for a, b in pairs])
            @ shared.importance
        )


def _range_rates(blueprint: Blueprint, params: Params, subgraphs: list[int]) -> dict[str, dict[str, Any]]:
    rates: dict[str, dict[str, Any]] = {kind: {} for kind in params}
    for grid in blueprint.ties.grids:
        usages = {blueprint.tensors[place].usage for place in grid.places}
        if Usage.CONSTANT not in usages and grid.places[0][0] in subgraphs:
            for kind, rate in ((LOG_SCALES, _RANGE_RATE), (ZERO_SHIFTS, _ZERO_RATE)):
                if grid.name in params[kind]:
                    rates[kind][grid.name] = np.float32(rate)
    return rates


def _floors(blueprint: Blueprint, rates: Params) -> Array:
    """A 16-bit range only grows. Shrinking it gains little, and clips records that were not fitted."""
    floors = jax.tree.map(lambda rate: np.full_like(rate, -np.inf), rates)
    for grid in blueprint.ties.grids:
        if grid.is_fine and grid.name in floors[LOG_SCALES]:
            floors[LOG_SCALES][grid.name] = np.zeros_like(floors[LOG_SCALES][grid.name])
    return ravel_pytree(floors)[0]


def _importance(teacher: Teacher, survey: Survey) -> np.ndarray:
    """Errors count beside each tensor's power.

    Probabilities count for next to nothing: their error comes from the few records near a boundary, and the
    logits before them teach more. Under Adam, what only they depend on is fitted all the same.
    """
    layers, outputs = len(teacher.network.layers), len(teacher.network.outputs)
    shares = np.repeat([1 / max(layers, 1), _OUTPUT_SHARE / max(outputs, 1)], [layers, outputs])
    shares[layers:] *= np.where(teacher.squashed_outputs(), _SQUASHED, 1)
    return (shares / np.where(survey.powers > 1e-30, survey.powers, np.inf)).astype(np.float32)
