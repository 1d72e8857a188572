"""Values that stand for "minus infinity": attention masks, and the padding before a max pool.

A scale stretched to hold them leaves no steps for the real values. Each is replaced by the mildest value
that has the same effect. These passes run on the float graph, and change only ranges and constants.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import DataError, quoted, warn
from ..graph import TensorType
from ..graph.edit.draft import Draft, Op, Range, Value, floats
from ..graph.kinds import COPYING, MASK_LEVEL
from .rules import FILTERED
from .scales import FLOAT32, TOP
from .weights import float_constants

_LOWEST = float(np.finfo(np.float32).min)
_BEYOND_ONE = -1e30
_SELECTS = ("SELECT", "SELECT_V2")


def pads_with_lowest(op: Op) -> bool:
    value = op.input(2) if op.kind == "PADV2" and not op.sources[0].is_constant else None
    return bool(value and value.is_constant and value.is_float and (value.tensor.data <= _LOWEST).all())


def check_ranges(draft: Draft) -> None:
    """ONE's recorder lets infinite padding into a range; any other such range is an error."""
    for value in floats(draft.activations()):
        if value.range is None or np.isfinite(value.range).all():
            continue
        if value.producer and pads_with_lowest(value.producer):
            value.update(quantization=value.producer.sources[0].table)
        else:
            raise DataError(
                f"tensor {quoted(value.name)} has the recorded range {list(value.range)}, which gives no "
                "scale. Record it again with jaxrt, which leaves NaN and infinities out."
            )


def bound_infinities(op: Op) -> None:
    """An infinite constant becomes a number beyond all that the operator reads and writes."""
    if op.kind in FILTERED or pads_with_lowest(op):
        return
    for position, constant in float_constants(op):
        if np.isinf(values := constant.tensor.data).any():
            reach = 1 + sum(max(map(abs, bounds_of(value))) for value in op.operands)
            reach = min(2 * reach, -_LOWEST)
            op.inputs[position] = constant.storing(np.clip(values, -reach, reach), FLOAT32)


def bounds_of(value: Value, above: float = -math.inf) -> Range:
    """An activation's range, or that of a constant's finite values with zero."""
    if not value.is_constant:
        return value.range or (0, 0)
    values = value.tensor.data
    values = values[np.isfinite(values) & (values > above)]
    return float(values.min(initial=0)), float(values.max(initial=0))


@dataclass(frozen=True, eq=False)
class _Masking:
    """`op` applies its input `position` to `scores`. `results` are its output and the moved copies."""

    op: Op
    position: int
    scores: Value
    results: list[Value]

    @property
    def mask(self) -> Value:
        return self.op.sources[self.position]


def narrow_masks(types: Mapping[Op, TensorType], as_one: bool, *, derive_tops: bool = False) -> None:
    """Put masked scores just far enough below the others that SOFTMAX rounds their sum to nothing.

    With `derive_tops`, nothing is kept of a masked tensor's own range, which the mask may have upset.
    """
    found: list[tuple[_Masking, float | None]] = []
    for softmax in (op for op in types if op.kind == "SOFTMAX" and types[op].is_integer):
        maskings = list(_maskings(softmax.sources[0]))
        if as_one and all(_depth(masking.mask) > _BEYOND_ONE for masking in maskings):
            found += [(masking, None) for masking in maskings if _depth(masking.mask) <= MASK_LEVEL]
            continue
        length = max(softmax.sources[0].tensor.shape[-1:], default=1)
        margin = math.log(2 * TOP[types[softmax]] * max(length, 1)) / (softmax.options.get("beta") or 1)
        for masking in reversed(maskings):
            low, high = bounds_of(masking.scores)
            bias = bounds_of(masking.mask, MASK_LEVEL) if masking.mask.is_constant else (0, 0)
            floor, margin = low + bias[0] - margin, 0
            top = high + max(bounds_of(masking.mask)[1], 0)
            for result in masking.results:
                result.set_range((floor, top if derive_tops else bounds_of(result)[1]))
            found.append((masking, floor if masking.op.kind in _SELECTS else floor - max(high, 0)))

    if kept := [masking for masking, level in found if level is None]:
        warn(
            f"the attention mask {quoted(kept[0].mask.name)} stretches the range of "
            f"{quoted(kept[0].results[-1].name)}, leaving the scores almost no steps. This is ONE's result; "
            "`jaxrt quantize` narrows such masks."
        )
    _raise_masks({masking: level for masking, level in found if level is not None}, types)


def _moved_from(value: Value) -> list[Value]:
    """`value`, then each tensor of which it is a mere rearrangement."""
    chain = [value]
    while (op := chain[-1].producer) and op.kind in COPYING:
        chain.append(op.sources[0])
    return chain


def _depth(value: Value) -> float:
    """How low the tensor goes. Recorded ranges leave the lowest float out, so constants are asked too."""
    source = _moved_from(value)[-1]
    if source.is_constant:
        return float(source.tensor.data.min(initial=0))
    op = source.producer
    constants = float_constants(op) if op and op.kind in ("MUL", *_SELECTS) else ()
    return min([bounds_of(source)[0], *(_depth(constant) for _, constant in constants)])


def _maskings(logits: Value) -> Iterator[_Masking]:
    """The masks applied to `logits`, the last one first."""
    results = _moved_from(logits)
    op = results[-1].producer
    if not op or op.kind not in ("ADD", *_SELECTS) or op.activation != "NONE":
        return
    if not all(value.range and len(value.readers) == 1 for value in results):
        return
    pair = (1, 0) if op.kind == "ADD" else (2, 1)
    for position, other in (pair, pair[::-1]):
        mask, scores = op.sources[position], op.sources[other]
        inner = [] if scores.is_constant else list(_maskings(scores))
        # Of a mask that is 0 or the lowest float, only the 0 is recorded.
        is_mask = _depth(mask) <= MASK_LEVEL or (not mask.is_constant and mask.range == (0, 0))
        if is_mask and scores.range and not scores.is_constant and (inner or _depth(scores) > MASK_LEVEL):
            yield _Masking(op, position, scores, results)
            yield from inner
            return


def _raise_masks(levels: Mapping[_Masking, float], types: Mapping[Op, TensorType]) -> None:
    chains = {masking: _moved_from(masking.mask) for masking in levels}
    users = {masking.op for masking in levels} | {v.producer for chain in chains.values() for v in chain[:-1]}
    for masking, chain in chains.items():
        source = chain[-1]
        level = min(levels[other] for other in levels if chains[other][-1] is source)
        computed = [value for value in chain if not value.is_constant]
        if not all(value.range and users.issuperset(value.readers) for value in computed):
            continue  # something else reads it, and may need its true values
        for value in computed:
            value.set_range((level, bounds_of(value)[1]))
        op = source.producer or (computed[-1].producer if computed else masking.op)
        if op is None or not (source.is_constant or op.kind in ("MUL", *_SELECTS)):
            continue
        if op.kind == "MUL":
            # One step of the other factor must still reach the level.
            largest = max(
                [abs(bound) for v in op.sources if not v.is_constant for bound in bounds_of(v)], default=0
            )
            level *= TOP.get(types[op], 1) / (largest or 1)
        for position, constant in float_constants(op):
            op.inputs[position] = constant.storing(np.maximum(constant.tensor.data, level), FLOAT32)
