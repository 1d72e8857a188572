"""Find the residual streams: what the norms read, and all that is added to it or made of it row by row."""

from dataclasses import dataclass, field

import numpy as np

from ...graph.edit.draft import RETURN, Draft, Op, Value, computed, floats
from ...graph.kinds import TABLE_POSITION
from ...optimizer.building import derived, operator, stored
from ...optimizer.matching import is_plain, reduced_axes
from ...optimizer.shapes import rank
from ...quantization.embeddings import is_tied, table_of
from ..layers import channels, is_dense
from .gains import fold_gains
from .rows import moves_rows
from .spaces import Operand, Space

BRIDGE = "/bridge"
_MOST_BRIDGES, _LAYERS_PER_BRIDGE = 3, 4


@dataclass
class _Region:
    """`entries` are written, and `exits` read, by something that would not turn."""

    space: Space
    entries: list[Value] = field(default_factory=list)
    exits: list[tuple[Op, int]] = field(default_factory=list)


def residual_streams(draft: Draft) -> list[Space]:
    """Edits the draft, but not its function: gains are folded, and bridges put where a stream ends.

    A bridge is a layer that multiplies by the identity, and so has weights that can take a rotation.
    """
    tied = [op for op in draft.operators() if is_dense(op) and is_tied(op)]
    for head in tied:  # it takes the last norm's gain, which the table cannot
        _bridge_before(head, 0)
    fold_gains(draft)
    spaces, seen = list[Space](), set[Value]()
    for op in draft.operators():
        if not (op.kind == "RMS_NORM" or _adds_squares(op)) or (seed := op.sources[0]) in seen:
            continue
        region = _region(seed)
        seen.update(region.space.values)
        gaps = len(region.entries) + len(region.exits)
        if region.space.size > 1 and gaps <= min(
            _MOST_BRIDGES, len(region.space.layers) // _LAYERS_PER_BRIDGE
        ):
            inner = next((value for value in region.space.values if value not in region.entries), None)
            for value in region.entries:
                draft.redirect({value: _bridge(value)})
            for reader, position in region.exits:
                _bridge_before(reader, position)
            if inner and not ((closed := _region(inner)).entries or closed.exits):
                spaces.append(closed.space)
                seen.update(closed.space.values)
    for head in tied:
        if any(operand.constant is head.sources[1] for space in spaces for operand in space.operands):
            spaces.append(_region(head.sources[0]).space)
    return spaces


def is_bridge(op: Op) -> bool:
    return op.kind == "FULLY_CONNECTED" and BRIDGE in op.sources[1].name


def _bridge(x: Value) -> Value:
    identity = stored(f"{x.name}{BRIDGE}/weights", np.eye(channels(x)))
    return computed(derived(x, BRIDGE, None, None), _DENSE, [x, identity, None])


def _bridge_before(op: Op, position: int) -> None:
    x = op.inputs[position]
    op.inputs[position] = result = _bridge(x)
    if op.kind == RETURN:  # which keeps its name
        x.tensor, result.tensor = result.tensor, x.tensor


_DENSE = operator("FULLY_CONNECTED", keep_num_dims=True)


def _region(seed: Value) -> _Region:
    size = channels(seed)
    region = _Region(space := Space(size, [seed]))
    known, passed = {seed}, set[Op]()

    def passes(op: Op) -> bool:
        """If the operator turns with the space, take in its other operands."""
        if op not in passed and (positions := _turning_inputs(op, size)) is not None:
            passed.add(op)
            space.operands += [Operand(op, p, -1) for p in positions if op.inputs[p].is_constant]
            for value in (*(op.inputs[p] for p in positions), op.outputs[0]):
                if not value.is_constant and value not in known:
                    known.add(value)
                    space.values.append(value)
        return op in passed

    for value in space.values:
        writer = value.producer
        if writer and is_dense(writer) and writer.activation == "NONE":
            space.operands += [Operand(writer, 1, 0)] + [Operand(writer, 2, -1)] * bool(writer.input(2))
        elif writer and table_of(writer):
            space.operands.append(Operand(writer, TABLE_POSITION[writer.kind], 1))
        elif not (writer and passes(writer)):
            region.entries.append(value)
        for op, position in value.uses:
            if is_dense(op):
                space.operands.append(Operand(op, 1, 1))
            elif not (op.kind == "SHAPE" or _adds_channels(op) or _adds_squares(op) or passes(op)):
                region.exits.append((op, position))
    # Only the sums of these stay as they are.
    space.values += dict.fromkeys(
        op.outputs[0] for v in space.values for op in v.readers if _adds_squares(op)
    )
    return region


def _turning_inputs(op: Op, size: int) -> list[int] | None:
    """The inputs whose rotation gives that of the output. The others must be alike in all channels."""
    if not (op.outputs and is_plain(op) and op.activation == "NONE" and channels(op.outputs[0]) == size):
        return None
    real = floats(op.sources)
    varied = [p for p, value in enumerate(op.inputs) if value in real and not _is_uniform(value)]
    if any(channels(op.inputs[p]) != size for p in varied):
        return None
    is_linear = {
        "ADD": True,
        "SUB": True,
        "MUL": len(varied) == 1,
        "DIV": varied == [0],
        "RMS_NORM": varied == [0],
        "CONCATENATION": op.options.get("axis") not in (-1, rank(op.outputs[0]) - 1),
    }
    return varied if is_linear.get(op.kind, moves_rows(op) and varied == [0]) else None


def _is_uniform(value: Value) -> bool:
    if value.is_constant and value.tensor.shape:
        return bool((value.tensor.data == value.tensor.data[..., :1]).all())
    return value.tensor.signature[-1:] in ((), (1,))


def _adds_channels(op: Op) -> bool:
    return op.kind in ("MEAN", "SUM") and reduced_axes(op) == (rank(op.sources[0]) - 1,)


def _adds_squares(op: Op) -> bool:
    is_square = op.kind in ("MUL", "SQUARE") and op.sources[0] is op.sources[-1]
    return is_square and op.activation == "NONE" and all(map(_adds_channels, op.outputs[0].readers))
