"""Fit rounding, ranges and biases at once, so that the twin's layers and outputs follow the float ones."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from ..graph import Usage
from ..runtime.frame import Arguments
from . import learned_rounding
from .bias_correction import own_biases
from .blueprint import LOG_SCALES, WEIGHTS, ZERO_SHIFTS, Blueprint, Params, scale_of
from .teacher import Survey, Teacher, holds_loop, tame

# How far Adam may move each kind of variable in a thousand steps' budget, for each step.
_ROUNDING_RATE = 0.08  # of the way between two integers
_RANGE_RATE = 4e-3  # of an activation's range
_ZERO_RATE = 1e-3
_FILTER_RATE = 0.05  # of a step, at the end of a filter's grid
_BIAS_RATE = 0.1  # of a channel's typical output, over the number of steps that its filter has
_OUTPUT_SHARE = 0.1  # of the loss; the layers have the rest
_SQUASHED = 1e-3


class Variables(NamedTuple):
    up: dict[str, Any]
    others: Any  # one vector, since an optimizer compiles slowly for hundreds of scalars


class Shared(NamedTuple):
    """The arrays that no step changes."""

    teacher: Arguments
    start: Params
    below: dict[str, Any]
    importance: Any


class Fitting:
    def __init__(
        self,
        blueprint: Blueprint,
        teacher: Teacher,
        survey: Survey,
        originals: Mapping[str, np.ndarray],
        steps: int,
    ) -> None:
        self._blueprint, self._teacher, self._steps = blueprint, teacher, steps
        graph, entry = blueprint.graph, blueprint.entry
        subgraphs = [entry] if holds_loop(graph, entry) else graph.reachable(entry)
        starts = learned_rounding.starts(blueprint, originals, subgraphs)
        params = blueprint.stored_params()
        rates = self._range_rates(params, subgraphs)
        for name, start in starts.items():
            del params[WEIGHTS][name]
            if learned_rounding.has_own_scale(grid := self._grid(name)):
                params[LOG_SCALES][name] = start.log_scale
                rates[LOG_SCALES][name] = np.full_like(start.log_scale, _FILTER_RATE / (grid.high - grid.low))
        for position, name in own_biases(blueprint, teacher).items():
            params[WEIGHTS][name] = originals.get(name, params[WEIGHTS][name])
            grid = blueprint.ties.grid_of.get((entry, teacher.student.operators[position].inputs[1]))
            size = np.sqrt(survey.channel_powers[position]) / (grid.high - grid.low if grid else 255)
            rates[WEIGHTS][name] = np.float32(_BIAS_RATE) * size
        self._rates, self._unravel = ravel_pytree(rates)
        self._pace = math.sqrt(1000 / max(steps, 100))
        below = {name: start.below for name, start in starts.items()}
        self._shared = jax.device_put(Shared(teacher.arguments, params, below, self._importance(survey)))
        self._first = Variables(
            {name: start.up for name, start in starts.items()}, np.zeros_like(self._rates)
        )
        # The loss of a 16-bit model is near 1e-9, so the usual epsilon would stop it.
        self._adam = optax.scale_by_adam(b2=0.99, eps=1e-18)

    def _grid(self, name: str) -> Any:
        return self._blueprint.ties.grid_of[self._blueprint.weight_places[name]]

    def _range_rates(self, params: Params, subgraphs: list[int]) -> dict[str, dict[str, np.ndarray]]:
        rates: dict[str, dict[str, np.ndarray]] = {kind: {} for kind in params}
        for grid in self._blueprint.ties.grids:
            usages = {self._blueprint.tensors[place].usage for place in grid.places}
            if Usage.CONSTANT not in usages and grid.places[0][0] in subgraphs:
                pace = math.sqrt(255 / (grid.high - grid.low))
                for kind, rate in ((LOG_SCALES, _RANGE_RATE), (ZERO_SHIFTS, _ZERO_RATE)):
                    if grid.name in params[kind]:
                        rates[kind][grid.name] = np.float32(rate * pace)  # type: ignore[assignment]
        return rates

    def _importance(self, survey: Survey) -> np.ndarray:
        """Errors count beside each tensor's power.

        Probabilities count for next to nothing: their error comes from the few records near a boundary,
        and the logits before them teach more. Under Adam, what only they depend on is fitted all the same.
        """
        layers, outputs = len(self._teacher.network.layers), len(self._teacher.network.outputs)
        shares = np.repeat([1 / max(layers, 1), _OUTPUT_SHARE / max(outputs, 1)], [layers, outputs])
        shares[layers:] *= np.where(self._teacher.squashed_outputs(), _SQUASHED, 1)
        return (shares / np.where(survey.powers > 1e-30, survey.powers, np.inf)).astype(np.float32)

    def _params(self, variables: Variables, shared: Shared) -> tuple[Params, dict[str, Array]]:
        """The twin's parameters, and apart from them the weights that are being rounded."""
        moves = self._unravel(variables.others * self._rates)
        params = {
            kind: {
                name: value + moves[kind][name] if name in moves[kind] else value
                for name, value in named.items()
            }
            for kind, named in shared.start.items()
        }
        soft = {
            name: (shared.below[name] + up) * scale_of(self._grid(name), params)
            for name, up in variables.up.items()
        }
        return params, soft

    def _loss(self, variables: Variables, shared: Shared, records: tuple[Array, ...]) -> Array:
        _, expected = self._teacher.network(shared.teacher, records)
        _, found = self._teacher.student(self._blueprint.arguments(*self._params(variables, shared)), records)
        errors = [
            jnp.square(tame(a, b - a)).sum() / max(a.size, 1) for a, b in zip(expected, found, strict=True)
        ]
        return jnp.stack(errors) @ shared.importance

    def _step(self, variables: Variables, state: Any, shared: Shared, records: Any, progress: Array) -> Any:
        loss, gradient = jax.value_and_grad(self._loss)(variables, shared, records)
        # A coarse grid can put a zero under a root or a quotient. Such a step teaches nothing.
        gradient = jax.tree.map(lambda g: jnp.where(abs(g) < 1e18, g, 0), gradient)
        slopes, state = self._adam.update(gradient, state)
        advance = partial(learned_rounding.advanced, rate=_ROUNDING_RATE * self._pace, progress=progress)
        up = {name: advance(value, -slopes.up[name]) for name, value in variables.up.items()}
        decay = self._pace * jnp.minimum(jnp.minimum(1, 2 * (1 - progress)), 20 * progress)
        return Variables(up, variables.others - decay * slopes.others), state, loss

    def run(self, minibatches: Iterator[tuple[np.ndarray, ...]], bar: Any) -> Params:
        options = {"xla_gpu_deterministic_ops": True} if self._teacher.platform == "gpu" else None
        step = jax.jit(self._step, donate_argnums=(0, 1), compiler_options=options)
        variables = jax.device_put(self._first)
        state = jax.jit(self._adam.init)(variables)
        for number, records in zip(range(self._steps), minibatches, strict=False):
            progress = np.float32((number + 0.5) / self._steps)
            variables, state, loss = step(variables, state, self._shared, records, progress)
            bar.set_postfix_str(f"loss {float(loss):.3g}", refresh=False)
            bar.update()
        decided = variables._replace(up={name: np.rint(up) for name, up in variables.up.items()})
        params, rounded = jax.jit(self._params)(decided, self._shared)
        return {**params, WEIGHTS: {**params[WEIGHTS], **rounded}}
