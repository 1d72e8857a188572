"""Spell out each step of a UNIDIRECTIONAL_SEQUENCE_LSTM."""

import numpy as np

from ...graph.edit import driver
from ...graph.edit.draft import Draft, Op, Value
from ..building import become_reshape, indices, reshaped, stored
from ..matching import data, is_constant
from ..shapes import static_shape
from .building import fixed, step

# Positions of the operands, each for the input, forget, cell and output gate.
_WEIGHTS, _RECURRENT, _BIASES, _STATES = range(1, 5), range(5, 9), range(12, 16), (18, 19)
_NEEDED = (*_WEIGHTS, *_RECURRENT, *_BIASES)


@driver.rule("UNIDIRECTIONAL_SEQUENCE_LSTM")
def unroll_lstm(op: Op, draft: Draft) -> bool:
    """One without peepholes, projection or norms. It starts from zeros, and keeps no state between calls."""
    x, y, shape = op.sources[0], op.outputs[0], static_shape(op.sources[0])
    if not (shape and len(shape) == 3 and min(shape) > 0 and x.is_float and _is_basic(op)):
        return False
    axis = 0 if op.options.get("time_major") else 1
    steps, batch, cells = shape[axis], shape[1 - axis], op.inputs[1].tensor.shape[0]
    one_step = [1 if a == axis else size for a, size in enumerate(shape)]
    hidden = cell = stored(y.name + "/zeros", np.zeros((batch, cells)))
    results = []
    for t in range(steps):
        like = y.copy(name=f"{y.name}/{t}", shape=(batch, cells), shape_signature=None, has_shape=True)
        begin = indices(like, "begin", [t if a == axis else 0 for a in range(3)])
        row = step("SLICE", [x, begin, indices(like, "size", one_step)], like, "/x", fixed(*one_step))
        hidden, cell = _advance(op, t, reshaped(row, fixed(batch, shape[2])), hidden, cell, like)
        results.append(hidden)
    # Side by side, the steps are in the order of a batch-major output; stacked, of a time-major one.
    joined = fixed(batch, steps * cells) if axis else fixed(steps * batch, cells)
    y.update(shape=(*shape[:2], cells), shape_signature=None, has_shape=True)
    become_reshape(
        op, step("CONCATENATION", results, y, "/steps", joined, axis=axis) if steps > 1 else hidden
    )
    op.pin(False)
    return True


def _is_basic(op: Op) -> bool:
    given = {position: value for position, value in enumerate(op.inputs) if value and value.tensor.size}
    if set(given) != {0, *_NEEDED, *_STATES} or op.activation != "TANH":
        return False
    has_own_state = all(given[p].tensor.is_variable and given[p].readers == [op] for p in _STATES)
    has_matrices = all(data(given[p]).ndim == 2 for p in _RECURRENT if is_constant(given[p]))
    return (
        has_own_state and has_matrices and all(is_constant(given[p]) and given[p].is_float for p in _NEEDED)
    )


def _advance(op: Op, t: int, x: Value, hidden: Value, cell: Value, like: Value) -> tuple[Value, Value]:
    gates = []
    for name, weights, recurrent, bias in zip("ifgo", _WEIGHTS, _RECURRENT, _BIASES, strict=True):
        total = step("FULLY_CONNECTED", [x, op.inputs[weights], op.inputs[bias]], like, f"/{name}/input")
        if t:
            back = step("FULLY_CONNECTED", [hidden, op.inputs[recurrent], None], like, f"/{name}/recurrent")
            total = step("ADD", [total, back], like, f"/{name}/sum")
        gates.append(step("TANH" if name == "g" else "LOGISTIC", [total], like, f"/{name}"))
    admit, forget, candidate, show = gates
    new = step("MUL", [admit, candidate], like, "/admitted")
    cell = step("ADD", [step("MUL", [forget, cell], like, "/kept"), new], like, "/cell") if t else new
    if 0 < (limit := op.options.get("cell_clip", 0)) < t + 1:  # a step adds at most 1
        cell = step("MINIMUM", [cell, stored(like.name + "/high", limit)], like, "/capped")
        cell = step("MAXIMUM", [cell, stored(like.name + "/low", -limit)], like, "/clipped")
    return step("MUL", [show, step("TANH", [cell], like, "/squashed")], like, "/hidden"), cell
