"""LiteRT's integer LSTM: 8-bit input, weights and output, with 16-bit gates and cell state."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...graph import Tensor, TensorType
from ..core.binding import Call
from ..core.node import Node
from ..core.sequences import state_rows, stored_like, unroll
from ..linear import add_bias, project
from .approximations import inverse_root, sigmoid_16, tanh_16
from .fixed_point import Multiplier, divide_rounding, multiplier, rescale, saturate, shift_right, wide
from .grid import Grid, grid
from .pointwise import look_up
from .registry import INT8, INT16, NoIntegerForm, exact, integer_call
from .sums import product_type

_PROJECTION, _PROJECTION_BIAS, _HIDDEN, _CELL, _TABLES = 16, 17, 18, 19, 24
_PEEPHOLES = (9, 10, None, 11)
_GATE_BITS = 3  # integer bits of a gate before its activation


@dataclass(frozen=True)
class _Gate:
    """Positions among the operator's inputs, each with the multiplier of its product."""

    input: tuple[int, Multiplier]
    recurrent: tuple[int, Multiplier]
    peephole: tuple[int, Multiplier] | None
    norm: tuple[int, Multiplier] | None
    bias: int
    least_variance: int


@exact("UNIDIRECTIONAL_SEQUENCE_LSTM", types=(INT8,))
def sequence_lstm(node: Node) -> Call:
    options, tensors = node.operator.options, node.graph.subgraphs[node.subgraph].tensors
    inputs = {p: tensor for p, tensor in enumerate(node.inputs) if tensor and tensor.size}
    between = [tensors[index] for index in node.operator.intermediates]
    if len(between) != 5 or options.get("fused_activation_function") != "TANH":
        raise NoIntegerForm
    source, hidden, output = (_grid(t, INT8) for t in (inputs.get(0), inputs.get(_HIDDEN), node.outputs[0]))
    emitted, cell = grid(between[4]), _grid(inputs.get(_CELL), INT16)
    cell_bits = 15 + round(math.log2(cell.scale))
    if not (0 <= cell_bits <= 6 and cell.matches(2.0 ** (cell_bits - 15), 0, tolerance=1e-3)):
        raise NoIntegerForm
    gates = [
        _gate(g, inputs, between[g], source, hidden, cell_bits) for g in range(0 if 1 in inputs else 1, 4)
    ]
    to_emitted = multiplier(np.float32(2.0**-30 / float(emitted.scale)))
    to_hidden = None
    if _PROJECTION in inputs:
        to_hidden = multiplier(_grid(inputs[_PROJECTION], INT8).scale * emitted.scale / hidden.scale)
    cell_limit = int(np.minimum(np.float32(options.get("cell_clip", 0)) / cell.scale, 32767))
    hidden_limit = int(np.minimum(np.float32(options.get("proj_clip", 0)) / output.scale, 127))
    time_major = options.get("time_major", False)

    def run(x: Array, *others: Any) -> tuple[Array, Array, Array]:
        operands = (x, *others)
        sigmoid, tanh, cell_tanh = operands[_TABLES:]
        drives = jnp.concatenate([_drive(gate, operands, source.centred(x)) for gate in gates], -1)

        def step(carried: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
            last, memory = hidden.centred(carried[0]), wide(carried[1])
            shares = jnp.split(drive, len(gates), -1)

            def opened(index: int, curve: Array, memory: Array) -> Array:
                return _look_up(curve, _gate_sum(gates[index], operands, shares[index], last, memory))

            forget = opened(-3, sigmoid, memory)
            admit = opened(0, sigmoid, memory) if len(gates) == 4 else 32767 - forget
            added = shift_right(admit * opened(-2, tanh, memory), 15 + cell_bits)
            memory = _within(saturate(shift_right(forget * memory, 15) + added, 16), cell_limit)
            y = rescale(opened(-1, sigmoid, memory) * _look_up(cell_tanh, memory), to_emitted)
            if to_hidden is None:
                y = saturate(y + emitted.zero_point, 8)
            else:
                y = saturate(y - emitted.zero_point, 8) + emitted.zero_point
                y = rescale(_sums(y, operands[_PROJECTION], operands[_PROJECTION_BIAS]), to_hidden)
                y = _within(hidden.store(y), hidden_limit)
            return (y.astype(np.int8), memory.astype(np.int16)), y.astype(np.int8)

        states, (cells, width) = operands[_HIDDEN : _CELL + 1], operands[gates[-1].recurrent[0]].shape
        batch = x.shape[int(time_major)]
        first = state_rows(states[0], batch, width), state_rows(states[1], batch, cells)
        y, final = unroll(step, first, drives, time_major)
        return y, stored_like(final[0], states[0]), stored_like(final[1], states[1])

    tables = _table(sigmoid_16, _GATE_BITS), _table(tanh_16, _GATE_BITS), _table(tanh_16, cell_bits)
    return integer_call(node, run, dict(enumerate(tables, _TABLES)))


def _grid(tensor: Tensor | None, type: TensorType) -> Grid:
    if tensor is None or tensor.type is not type:
        raise NoIntegerForm
    return grid(tensor)


def _gate(
    g: int, inputs: dict[int, Tensor], between: Tensor, source: Grid, hidden: Grid, cell_bits: int
) -> _Gate:
    """Gates are in the order input, forget, cell, output."""
    weights, recurrent, bias, norm, peephole = 1 + g, 5 + g, 12 + g, 20 + g, _PEEPHOLES[g]
    if bias not in inputs or recurrent not in inputs or len(inputs[recurrent].shape) != 2:
        raise NoIntegerForm
    unit = grid(between).scale if norm in inputs else np.float32(2.0 ** (_GATE_BITS - 15))

    def product(position: int, type: TensorType, scale: Any) -> tuple[int, Multiplier]:
        factor = _grid(inputs.get(position), type)
        if factor.zero_point:
            raise NoIntegerForm
        return position, multiplier(factor.scale * np.float32(scale) / unit)

    gain = _grid(inputs[norm], INT16).scale if norm in inputs else None
    return _Gate(
        input=product(weights, INT8, source.scale),
        recurrent=product(recurrent, INT8, hidden.scale),
        peephole=product(peephole, INT16, 2.0 ** (cell_bits - 15)) if peephole in inputs else None,
        norm=None if gain is None else (norm, multiplier(gain * 2**12)),
        bias=bias,
        least_variance=max(1, int(10000 * (gain or 0))),
    )


def _sums(centred: Array, weights: Array, bias: Array | None = None) -> Array:
    dtype = product_type(weights.shape[1] * 128 * 256)
    return add_bias(
        wide(project(centred.astype(dtype), weights.astype(dtype))), None if bias is None else wide(bias)
    )


def _drive(gate: _Gate, operands: tuple[Any, ...], centred: Array) -> Array:
    """The input's share of a gate, for all steps at once."""
    position, factor = gate.input
    return saturate(
        rescale(_sums(centred, operands[position], None if gate.norm else operands[gate.bias]), factor), 16
    )


def _gate_sum(gate: _Gate, operands: tuple[Any, ...], drive: Array, last: Array, memory: Array) -> Array:
    position, factor = gate.recurrent
    total = saturate(drive + rescale(_sums(last, operands[position]), factor), 16)
    if gate.peephole:
        position, factor = gate.peephole
        total = saturate(total + rescale(wide(operands[position])[None] * memory, factor), 16)
    if gate.norm is None:
        return total
    position, factor = gate.norm
    count, sums = total.shape[-1], total.sum(-1, keepdims=True)
    mean = jnp.sign(sums) * (abs(sums) * 1024 // count)
    variance = (total * total).sum(-1, keepdims=True) * (2**20 // count) - mean * mean >> 20
    normal = rescale(
        1024 * total - mean, inverse_root(jnp.where(variance < 1, gate.least_variance, variance))
    )
    scaled = add_bias(normal * wide(operands[position])[None], wide(operands[gate.bias]))
    return saturate(rescale(divide_rounding(scaled, 1024), factor), 16)


def _within(x: Array, limit: int) -> Array:
    return x.clip(-limit, limit) if limit > 0 else x


@cache
def _table(curve: Any, integer_bits: int) -> np.ndarray:
    return curve(np.arange(-(2**15), 2**15), integer_bits).astype(np.int16)


def _look_up(table: Array, x: Array) -> Array:
    return wide(look_up(table, (x + 2**15).astype(np.int32)))
