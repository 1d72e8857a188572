"""Recurrent layers other than the LSTM."""

from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from ..errors import ModelError
from .core.fused import activate
from .core.registry import operator
from .core.sequences import backward_inputs, both_directions, state_rows, stored_like, unroll
from .linear import add_bias, project


@operator("RNN", weights=(1, 2, 3), mutates=(4,))
def rnn(
    x: Array,
    weights: Array,
    recurrent: Array,
    bias: Array,
    state: Array,
    *,
    fused_activation_function: str = "NONE",
) -> tuple[Array, Array]:
    y, state = _rnn(project(x, weights, bias)[None], recurrent, state, fused_activation_function, True)
    return y[0], state


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", weights=(1, 2, 3), mutates=(4,))
def unidirectional_sequence_rnn(
    x: Array,
    weights: Array,
    recurrent: Array,
    bias: Array,
    state: Array,
    *,
    time_major: bool = False,
    fused_activation_function: str = "NONE",
) -> tuple[Array, Array]:
    return _rnn(project(x, weights, bias), recurrent, state, fused_activation_function, time_major)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", weights=(1, 2, 3, 5, 6, 7, 10, 11), mutates=(4, 8))
def bidirectional_sequence_rnn(
    x: Array,
    weights: Array,
    recurrent: Array,
    bias: Array,
    state: Array,
    back_weights: Array,
    back_recurrent: Array,
    back_bias: Array,
    back_state: Array,
    aux: Array | None = None,
    aux_weights: Array | None = None,
    back_aux_weights: Array | None = None,
    *,
    time_major: bool = False,
    merge_outputs: bool = False,
    fused_activation_function: str = "NONE",
) -> tuple[Array, ...]:
    back_x, aux = backward_inputs(x, aux, aux_weights is not None)
    drive, back_drive = project(x, weights, bias), project(back_x, back_weights, back_bias)
    if aux is not None and aux_weights is not None:
        if back_aux_weights is None:
            raise ModelError("it has auxiliary weights for one direction only")
        drive, back_drive = drive + project(aux, aux_weights), back_drive + project(aux, back_aux_weights)
    run = partial(_rnn, activation=fused_activation_function, time_major=time_major)
    y, state = run(drive, recurrent, state)
    back_y, back_state = run(back_drive, back_recurrent, back_state, reverse=True)
    return (*both_directions(y, back_y, merge_outputs), state, back_state)


def _rnn(
    drive: Array, recurrent: Array, state: Array, activation: str, time_major: bool, reverse: bool = False
) -> tuple[Array, Array]:
    """`drive` is what the inputs and the bias add to each step."""
    units = drive.shape[-1]
    if recurrent.shape != (units, units):
        raise ModelError(f"its recurrent weights have shape {list(recurrent.shape)}, expected {[units] * 2}")

    def cell(hidden: Array, step: Array) -> tuple[Array, Array]:
        hidden = activate(step + project(hidden, recurrent), activation)
        return hidden, hidden

    first = state_rows(state, drive.shape[int(time_major)], recurrent.shape[1])
    y, last = unroll(cell, first, drive, time_major, reverse)
    return y, stored_like(last, state)


@operator("GRU", weights=(1, 2, 3, 4))
def gru(
    x: Array,
    weights: Array,
    bias: Array | None,
    recurrent: Array,
    recurrent_bias: Array | None,
    state: Array,
    *,
    return_sequences: bool = False,
    time_major: bool = False,
    fused_activation_function: str = "NONE",  # declared so that it is ignored, as ONE's kernels ignore it
) -> Array:
    """The gates are update, reset and candidate. `state` is only where each run starts."""
    width = recurrent.shape[0] // 3
    if (weights.shape[1], recurrent.shape[1]) == (width, x.shape[-1]) and width != x.shape[-1]:
        # The schema's names for the two pairs say the opposite of ONE's kernels, and some files follow them.
        weights, bias, recurrent, recurrent_bias = recurrent, recurrent_bias, weights, bias
    if recurrent.shape != (3 * width, width) or len(weights) != 3 * width:
        found = f"{list(weights.shape)} and {list(recurrent.shape)}"
        raise ModelError(f"its weights have shapes {found}, expected three rows for each unit")
    # ONE writes [T, 1, I] with `time_major` unset, so the option counts only where the state agrees with it.
    time_major = time_major or (x.shape[1] == 1 and state.size == width)

    def cell(hidden: Array, step: Array) -> tuple[Array, Array]:
        u, v = jnp.split(step, 3, -1), jnp.split(project(hidden, recurrent, recurrent_bias), 3, -1)
        update, reset = sigmoid(u[0] + v[0]), sigmoid(u[1] + v[1])
        hidden = update * hidden + (1 - update) * jnp.tanh(u[2] + reset * v[2])
        return hidden, hidden

    first = state_rows(state, x.shape[int(time_major)], width)
    y, last = unroll(cell, first, project(x, weights, bias), time_major)
    return y if return_sequences else jnp.expand_dims(last, 0 if time_major else 1)


@operator("SVDF", weights=(1, 2, 3), mutates=(4,))
def svdf(
    x: Array, feature_weights: Array, time_weights: Array, bias: Array | None, state: Array, *, rank: int = 0
) -> tuple[Array, Array]:
    """Each filter remembers its latest responses, oldest first; each unit sums `rank` filters."""
    batch, (filters, depth) = x.shape[0], time_weights.shape
    if rank < 1 or filters % rank:
        raise ModelError(f"its rank is {rank}, expected a divisor of its {filters} filters")
    memory = state_rows(state, batch, filters * depth).reshape(batch, filters, depth)
    memory = jnp.concatenate([memory[..., 1:], project(x, feature_weights)[..., None]], -1)
    y = (memory * time_weights[None]).reshape(batch, filters // rank, rank * depth).sum(-1)
    return add_bias(y, bias), stored_like(memory.reshape(batch, filters * depth), state)
