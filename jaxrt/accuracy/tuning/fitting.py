"""Fit rounding, ranges and biases at once, so that the twin's layers and outputs follow the float ones."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ...backends.xla import training_options
from ...graph import Usage
from ...graph.kinds import REARRANGING
from ...runtime.frame import Arguments
from ...runtime.progress import progress_bar
from ..bias_correction import own_biases
from ..learned_rounding import Start, has_own_scale, next_up, rounding_starts, step_share
from ..twin.twin_graph import LOG_SCALES, WEIGHTS, ZERO_SHIFTS, Params, TwinGraph, scale_of
from .context import Context, holds_loop, where_ordinary
from .sample import FULL_STEP, minibatches

# Adam's learning rates in a budget of 1000 steps. Each has a unit that suits any model and bit width.
_ROUNDING_RATE = 0.08  # the way between two integers
_RANGE_RATE, _ZERO_RATE = 4e-3, 1e-3  # an activation's range
_FILTER_RATE = 0.05  # a filter's range, over its number of steps
_BIAS_RATE = 0.1  # a channel's typical output, over the same number

_OUTPUT_SHARE = 0.1  # what the outputs count for in the loss, beside 1 for the layers
_PROBABILITY_SHARE = 1e-3
_STRONGEST_ANCHOR = 0.15


class Variables(NamedTuple):
    up: dict[str, Any]
    others: Any  # one vector, since an optimizer compiles slowly for hundreds of scalars


class Shared(NamedTuple):
    """The arrays that no step changes."""

    float_arguments: Arguments
    params: Params
    starts: dict[str, Start]
    importance: Any


def fit(context: Context) -> Params | None:
    if not context.steps:
        return None
    import optax  # an extra, which the other methods do without

    shared, rates = _start(context)
    twin, steps = context.twin, context.steps
    floors, (flat_rates, unravel) = _floors(twin, rates), ravel_pytree(rates)
    # The loss of a 16-bit model is near 1e-9, so the usual epsilon would stop it.
    adam = optax.scale_by_adam(b2=0.99, eps=1e-18)
    pace = math.sqrt(1000 / max(steps, 100))
    # Where a few records say nothing, a weight should stay by its float value, not wander with the noise.
    anchor = min(1 / sum(batch.count for batch in context.records), _STRONGEST_ANCHOR)

    def params_of(variables: Variables, shared: Shared) -> tuple[Params, dict[str, Array]]:
        """The twin's parameters, and apart from them the weights that are being rounded."""
        params = {kind: dict(named) for kind, named in shared.params.items()}
        for kind, moves in unravel(variables.others * flat_rates).items():
            params[kind] |= {name: params[kind][name] + move for name, move in moves.items()}
        soft = {
            name: (shared.starts[name].below + up) * scale_of(twin.group_of[twin.weight_places[name]], params)
            for name, up in variables.up.items()
        }
        return params, soft

    def loss_of(variables: Variables, shared: Shared, batch: tuple[Array, ...]) -> Array:
        _, expected = context.float_network(shared.float_arguments, batch)
        _, found = context.twin_network(twin.arguments(*params_of(variables, shared)), batch)
        pairs = zip(expected, found, strict=True)
        errors = [jnp.square(where_ordinary(a, b - a)).sum() / max(a.size, 1) for a, b in pairs]
        return jnp.stack(errors) @ shared.importance

    def step(variables: Variables, state: Any, shared: Shared, batch: Any, progress: Array) -> Any:
        loss, gradient = jax.value_and_grad(loss_of)(variables, shared, batch)
        # Coarse rounding can put a zero under a root or a quotient. Such a slope teaches nothing.
        gradient = jax.tree.map(lambda slope: jnp.where(abs(slope) < 1e18, slope, 0), gradient)
        slopes, state = adam.update(gradient, state)
        ups, fullness = {}, len(batch[0]) / FULL_STEP  # fewer records give a noisier direction
        for name, up in variables.up.items():
            descent = anchor * (shared.starts[name].up - up) - slopes.up[name]
            # A short budget hastens the penalty alone: longer steps would have no time to settle.
            descent *= fullness * step_share(twin, name) / max(pace, 1)
            ups[name] = next_up(up, descent, _ROUNDING_RATE * pace, progress)
        # A short warm-up, and a decline over the second half.
        rate = fullness * pace * jnp.minimum(jnp.minimum(1, 2 * (1 - progress)), 20 * progress)
        return Variables(ups, jnp.maximum(variables.others - rate * slopes.others, floors)), state, loss

    @jax.jit
    def begin(shared: Shared) -> tuple[Variables, Any]:
        first = Variables({name: s.up for name, s in shared.starts.items()}, jnp.zeros_like(flat_rates))
        return first, adam.init(first)

    @jax.jit
    def finish(variables: Variables, shared: Shared) -> Params:
        params, rounded = params_of(variables._replace(up=jax.tree.map(jnp.round, variables.up)), shared)
        return {**params, WEIGHTS: {**params[WEIGHTS], **rounded}}

    compiled = jax.jit(step, compiler_options=training_options(context.platform))
    variables, state = begin(shared)
    batches = minibatches(context.records, context.records_per_step, context.random)
    with progress_bar(steps, context.progress) as bar:
        bar.unit = " steps"
        for number, batch in zip(range(steps), batches, strict=False):
            variables, state, loss = compiled(
                variables, state, shared, batch, np.float32((number + 0.5) / steps)
            )
            bar.set_postfix_str(f"loss {float(loss):.3g}", refresh=False)
            bar.update()
    return finish(variables, shared)


def _start(context: Context) -> tuple[Shared, Params]:
    """Where the fitting starts, and the learning rate of each parameter that follows its gradient."""
    twin, graph, entry = context.twin, context.twin.graph, context.twin.entry
    subgraphs = [entry] if holds_loop(graph, entry) else graph.reachable(entry)
    starts, params = rounding_starts(twin, context.float_weights, subgraphs), twin.stored_params()
    rates = _range_rates(twin, params, subgraphs)
    for name, start in starts.items():
        del params[WEIGHTS][name]
        if has_own_scale(group := twin.group_of[twin.weight_places[name]]):
            params[LOG_SCALES][name] = start.log_scale
            rates[LOG_SCALES][name] = np.full_like(start.log_scale, _FILTER_RATE / (group.high - group.low))
    for position, name in own_biases(context).items():
        params[WEIGHTS][name] = context.float_weights.get(name, params[WEIGHTS][name])
        filter = twin.group_of.get((entry, context.twin_network.operators[position].inputs[1]))
        size = np.sqrt(context.means.channel_powers[position]) / (filter.high - filter.low if filter else 255)
        rates[WEIGHTS][name] = np.float32(_BIAS_RATE) * size
    return jax.device_put(Shared(context.float_arguments, params, starts, _importance(context))), rates


def _range_rates(twin: TwinGraph, params: Params, subgraphs: list[int]) -> dict[str, dict[str, Any]]:
    rates: dict[str, dict[str, Any]] = {kind: {} for kind in params}
    for group in twin.groups:
        usages = {twin.quantized[place].usage for place in group.places}
        if Usage.CONSTANT not in usages and group.places[0][0] in subgraphs:
            for kind, rate in ((LOG_SCALES, _RANGE_RATE), (ZERO_SHIFTS, _ZERO_RATE)):
                if group.name in params[kind]:
                    rates[kind][group.name] = np.float32(rate)
    return rates


def _floors(twin: TwinGraph, rates: Params) -> Array:
    """A 16-bit range only grows. Shrinking it gains little, and clips records that were not fitted."""
    floors = jax.tree.map(lambda rate: np.full_like(rate, -np.inf), rates)
    for group in twin.groups:
        if group.is_fine and group.name in floors[LOG_SCALES]:
            floors[LOG_SCALES][group.name] = np.zeros_like(floors[LOG_SCALES][group.name])
    return ravel_pytree(floors)[0]


def _importance(context: Context) -> np.ndarray:
    """Each compared tensor's weight in the loss, which makes its error relative to its power.

    Probabilities count for next to nothing: their error comes from the few records near a boundary, and the
    logits before them teach more. Under Adam, what only they depend on is fitted all the same.
    """
    network, means = context.float_network, context.means
    subgraph = network.program.subgraph

    def is_probability(index: int) -> bool:
        if (position := subgraph.tensors[index].defined_by) is None:
            return False
        op = subgraph.operators[position]
        return is_probability(op.inputs[0]) if op.kind in REARRANGING else op.kind in ("SOFTMAX", "LOGISTIC")

    layers, outputs = len(network.layers), len(network.outputs)
    shares = np.repeat([1 / max(layers, 1), _OUTPUT_SHARE / max(outputs, 1)], [layers, outputs])
    shares[layers:] *= [
        _PROBABILITY_SHARE if is_probability(subgraph.outputs[p]) else 1 for p in network.outputs
    ]
    powers = np.array([*map(np.mean, means.channel_powers), *means.output_powers], np.float32)
    return (shares / np.where(powers > 1e-30, powers, np.inf)).astype(np.float32)
