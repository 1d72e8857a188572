"""The LSTM: one step, a sequence, or a sequence in both directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid

from ..errors import ModelError
from ..graph import Operator
from .core.fused import activate
from .core.registry import operator
from .core.sequences import backward_inputs, both_directions, state_rows, stored_like, unroll
from .linear import add_bias, project
from .normalization import moments

_NORM_EPSILON = 1e-8
_ABSENT = (None,) * 4
_WEIGHTS = (*range(1, 18), *range(20, 24))


@dataclass(frozen=True)
class _Gate:
    weights: Any
    recurrent: Any
    peephole: Array | None
    bias: Any
    norm: Array | None
    aux_weights: Any


@dataclass(frozen=True)
class _Layer:
    gates: tuple[_Gate, ...]  # input (unless it is coupled to the next), forget, cell, output
    projection: Array | None
    projection_bias: Array | None


def _state_inputs(op: Operator) -> tuple[int, ...]:
    return (1, 4) if op.options.get("kernel_type") == "BASIC" else (18, 19)


@operator("LSTM", weights=_WEIGHTS, mutates=(1, 4, 18, 19), mutated_by=_state_inputs)
def lstm(x: Array, *operands: Any, kernel_type: str = "FULL", **options: Any) -> tuple[Any, ...]:
    if kernel_type == "BASIC":
        y, cell, *scratch = _basic_step(x, *operands)
        return y, cell, *scratch, y, cell
    steps = x[None] if x.ndim == 2 else x
    y, hidden, cell = unidirectional_sequence_lstm(steps, *operands, **options | {"time_major": True})
    return (y[0] if x.ndim == 2 else y), hidden, cell


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", weights=_WEIGHTS, mutates=(18, 19))
def unidirectional_sequence_lstm(x: Array, *operands: Any, **options: Any) -> tuple[Array, Array, Array]:
    """After `x`: a layer's 17 weights, the two states, and optionally four layer-norm scales."""
    if len(operands) not in (19, 23):
        raise ModelError(f"it has {len(operands) + 1} inputs, expected 20 or 24")
    layer = _layer(operands[:17], norms=operands[19:] or _ABSENT)
    return _run(layer, x, None, operands[17:19], **options)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", weights=(*range(1, 35), *range(40, 48)), mutates=(35, 36, 37, 38))
def bidirectional_sequence_lstm(
    x: Array, *operands: Any, merge_outputs: bool = False, time_major: bool = True, **options: Any
) -> tuple[Array, ...]:
    """After `x`: two layers' weights, their states, an auxiliary input, and each layer's weights for that."""
    if len(operands) != 47:
        raise ModelError(f"it has {len(operands) + 1} inputs, expected 48")
    forward = _layer(operands[:17], aux_weights=operands[39:43])
    backward = _layer(operands[17:34], aux_weights=operands[43:])
    back_x, aux = backward_inputs(x, operands[38], forward.gates[-1].aux_weights is not None)
    options["time_major"] = time_major
    y, *state = _run(forward, x, aux, operands[34:36], **options)
    back_y, *back_state = _run(backward, back_x, aux, operands[36:38], reverse=True, **options)
    return (*both_directions(y, back_y, merge_outputs), *state, *back_state)


def _layer(
    weights: Sequence[Any], norms: Sequence[Any] = _ABSENT, aux_weights: Sequence[Any] = _ABSENT
) -> _Layer:
    # Old converters wrote an empty tensor for one that is omitted.
    w = [None if tensor is None or tensor.size == 0 else tensor for tensor in weights]
    gates = tuple(map(_Gate, w[0:4], w[4:8], [w[8], w[9], None, w[10]], w[11:15], norms, aux_weights))
    if gates[0].weights is None and gates[0].recurrent is None:
        gates = gates[1:]
    if any(gate.weights is None or gate.recurrent is None or gate.bias is None for gate in gates):
        raise ModelError("one of its gates lacks input weights, recurrent weights or a bias")
    cells = gates[-1].weights.shape[0]
    for gate in gates:
        for tensor in vars(gate).values():
            if tensor is not None and tensor.shape[:1] != (cells,):
                raise ModelError(
                    f"it has {cells} cells, but a gate has weights of shape {list(tensor.shape)}"
                )
    return _Layer(gates, w[15], w[16])


def _run(
    layer: _Layer,
    x: Array,
    aux: Array | None,
    state: Sequence[Array],
    reverse: bool = False,
    *,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    **ignored: Any,
) -> tuple[Array, Array, Array]:
    """The output sequence, then the last output and cell state."""
    gates, activation = layer.gates, fused_activation_function
    # The inputs' share of every gate at every step is one product, outside the loop.
    drive = project(x, jnp.concatenate([gate.weights for gate in gates]))
    if aux is not None:
        drive += project(aux, jnp.concatenate([gate.aux_weights for gate in gates]))
    recurrent = jnp.concatenate([gate.recurrent for gate in gates])

    def step(carried: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = carried
        if recurrent.ndim == 1:  # the diagonals alone
            feedback = jnp.tile(hidden, len(gates)) * recurrent[None]
        else:
            feedback = project(hidden, recurrent)
        sums = jnp.split(drive + feedback, len(gates), -1)
        forget = sigmoid(_gate(gates[-3], sums[-3], cell))
        admit = sigmoid(_gate(gates[0], sums[0], cell)) if len(gates) == 4 else 1 - forget
        candidate = activate(_gate(gates[-2], sums[-2], cell), activation)
        cell = _clip(forget * cell + admit * candidate, cell_clip)
        hidden = sigmoid(_gate(gates[-1], sums[-1], cell)) * activate(cell, activation)
        if layer.projection is not None:
            hidden = _clip(project(hidden, layer.projection, layer.projection_bias), proj_clip)
        return (hidden, cell), hidden

    batch, last_gate = x.shape[int(time_major)], gates[-1].recurrent
    first = state_rows(state[0], batch, last_gate.shape[-1]), state_rows(state[1], batch, last_gate.shape[0])
    y, (hidden, cell) = unroll(step, first, drive, time_major, reverse)
    return y, stored_like(hidden, state[0]), stored_like(cell, state[1])


def _gate(gate: _Gate, total: Array, cell: Array) -> Array:
    if gate.peephole is not None:
        total += gate.peephole[None] * cell
    if gate.norm is not None:
        _, centred, variance = moments(total, (1,))
        total = centred * lax.rsqrt(variance + _NORM_EPSILON) * gate.norm[None]
    return add_bias(total, gate.bias)


def _clip(x: Array, limit: float) -> Array:
    return jnp.clip(x, -limit, limit) if limit > 0 else x


def _basic_step(x: Array, hidden: Array, weights: Array, bias: Array, cell: Array) -> tuple[Array, ...]:
    """The output and cell state, then two scratch values that the operator lists as outputs."""
    joined = jnp.concatenate([x, hidden], -1)
    sums = project(joined, weights, bias)
    admit, candidate, forget, emit = jnp.split(sums, 4, -1)
    cell = sigmoid(admit) * jnp.tanh(candidate) + sigmoid(forget) * cell
    return sigmoid(emit) * jnp.tanh(cell), cell, joined, sums
