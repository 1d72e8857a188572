"""Find the heads of attention, in which the values' layer writes a space that the output's layer reads."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ...errors import JaxrtError
from ...graph.edit.draft import Draft, Op, Value, floats
from ...graph.kinds import COPYING, kinds
from ..blocks.parts import Parts
from ..layers import channels, is_dense, is_layer
from .spaces import Operand, Space

_MOVING = COPYING | kinds("CONCATENATION PACK SPLIT SPLIT_V UNPACK GATHER")
_MOST_SHARE = 1000  # whole numbers, whose sums are exact


def value_heads(draft: Draft, parts: Parts) -> list[Space]:
    """A space for each head of values, however many heads of queries share it."""
    position = {op: number for number, op in enumerate(draft.operators())}
    spaces: list[Space] = []
    for reader in position:
        if is_dense(reader) and (found := _attention_before(reader)):
            writer, ops, shares = found
            with suppress(JaxrtError):  # the declared shapes may be none that the operators take
                spaces += list(_heads(writer, sorted(ops, key=position.__getitem__), shares, reader, parts))
    return spaces


def _behind(value: Value) -> tuple[set[Op], set[Op | None]]:
    """The operators that only move values into `value`, and those that compute the values."""
    moves, writers, pending = set[Op](), set[Op | None](), [value]
    while pending:
        op = pending.pop().producer
        if not (op and op.kind in _MOVING and op.activation == "NONE"):
            writers.add(op)
        elif op not in moves:
            moves.add(op)
            pending += floats(op.sources)
    return moves, writers


def _attention_before(reader: Op) -> tuple[Op, set[Op], list[Value]] | None:
    """The values' layer, the operators from it to `reader`, and the shares by which those mix the values."""
    ops, products = _behind(reader.sources[0])
    layers, shares = set[Op | None](), dict[Value, None]()
    for product in products:
        if not product or product.kind != "BATCH_MATMUL":
            return None
        sides = [_behind(value) for value in product.sources]
        is_layers = [all(op and op.kind == "FULLY_CONNECTED" for op in writers) for _, writers in sides]
        if sum(is_layers) != 1 or (other := product.sources[is_layers.index(False)]).is_constant:
            return None
        moves, writers = sides[is_layers.index(True)]
        ops, layers, shares[other] = ops | moves | {product}, layers | writers, None
    (writer, *others) = layers
    if others or not (writer and is_layer(writer) and writer.activation == "NONE"):
        return None
    # A cache that leaves the graph must keep its meaning, as must queries that the same layer makes.
    inner = {value for op in (writer, *ops) for value in op.outputs}
    is_closed = all(ops.issuperset(set(value.readers) - {reader}) for value in inner)
    is_whole = all(v.is_constant or v in inner or v in shares for op in ops for v in op.sources)
    return (writer, ops, list(shares)) if is_closed and is_whole else None


def _heads(writer: Op, ops: list[Op], shares: list[Value], reader: Op, parts: Parts) -> Iterator[Space]:
    """Rather than follow each way to reshape and repeat heads, run those operators on telling values."""
    values, mixed = writer.outputs[0], reader.sources[0]
    model, random = parts.model(ops, [values, *shares], [mixed]), np.random.default_rng(0)
    sizes = [share.tensor.size for share in shares]

    def run(x: np.ndarray | int, drawn: np.ndarray) -> np.ndarray:
        split = np.split(drawn.astype(np.float32), np.cumsum(sizes)[:-1])
        weights = [part.reshape(share.tensor.shape) for part, share in zip(split, shares, strict=True)]
        (y,) = model(np.broadcast_to(x, values.tensor.shape).astype(np.float32), *weights)
        return np.asarray(y).reshape(-1, channels(mixed))

    # The channels of one head have the same sums of shares. Dividing by those leaves each one's origin.
    # Where the file declares one token, a sum is one share, so no two may be equal.
    whole = 1 + random.choice(_MOST_SHARE, sum(sizes), replace=sum(sizes) > _MOST_SHARE)
    sums = run(1, whole)
    origins = np.rint(run(np.arange(channels(values)), whole)[0] / np.maximum(sums[0], 1)).astype(int)
    _, head_of = np.unique(sums, axis=1, return_inverse=True)
    readings: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
    for head in range(head_of.max() + 1):
        columns = np.flatnonzero(head_of.ravel() == head)
        columns = columns[np.argsort(origins[columns])]
        readings.setdefault(tuple(origins[columns].tolist()), []).append(tuple(columns.tolist()))
    if sorted(row for rows in readings for row in rows) != list(range(channels(values))):
        return

    # Any matrix for each head must now pass through the operators, under other shares too.
    x, others = random.normal(size=values.tensor.shape), random.random(sum(sizes))
    turned, expected = x.copy(), run(x, others).astype(np.float64)
    for rows, heads in readings.items():
        matrix = random.normal(size=(len(rows),) * 2)
        turned[..., list(rows)] = x[..., list(rows)] @ matrix
        for read in map(list, heads):
            expected[:, read] = expected[:, read] @ matrix
    if np.allclose(run(turned, others), expected, 0, 1e-3 * abs(expected).max()):
        inner = [value for op in (writer, *ops) for value in op.outputs]
        for rows, heads in sorted(readings.items()):
            written = [Operand(writer, 1, 0, rows)] + [Operand(writer, 2, -1, rows)] * bool(writer.input(2))
            yield Space(len(rows), inner, written + [Operand(reader, 1, 1, columns) for columns in heads])
