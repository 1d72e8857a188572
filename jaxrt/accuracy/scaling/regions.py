"""Find the tensors that must share one scale for each channel, and rewrite the graph to use such scales.

A tensor has one grid, so its narrow channels get few steps. Dividing each channel by a factor evens them out.
A filter takes the factors in at no cost, as in cross-layer equalization (Nagel et al., 2019) and SmoothQuant
(Xiao et al., 2023). Beside most other operators they need a MUL, and those must have 16 bits. A gate needs
only the MUL, since it sees no more than a few units around zero.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...graph.edit.draft import RETURN, Op, Value, computed, new_constant
from ...graph.edit.patterns import constant, reduced_axes
from ...graph.kinds import RESHAPING, kinds
from ...optimizer.building import operator
from ...quantization.rules import FILTERED
from ...quantization.scales import FLOAT32
from ..layers import channels, is_layer, layer_input

Wide = Collection[Op | Value]
"""The operators, and the model's inputs and outputs, that have more than 8 bits."""

SCALED = "/scaled"
_LINEAR = ("NONE", "RELU")  # f(a x) = a f(x) for a > 0
_BY_CHANNEL = RESHAPING | kinds(
    "RELU LEAKY_RELU PRELU HARD_SWISH MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
)
_GATE_OPERATORS = {"LOGISTIC": 1, "HARD_SWISH": 3}  # that each needs in addition


def carried(op: Op) -> dict[int, int]:
    """The inputs whose factors go through to the output, each with the output channel of its first one."""
    if len(op.outputs) != 1 or op.activation not in _LINEAR or (depth := channels(op.outputs[0])) <= 0:
        return {}
    inputs = dict(enumerate(op.sources))
    varying = {p: v for p, v in inputs.items() if v.is_float and not v.is_constant}
    if not (varying and op.outputs[0].is_float):
        return {}
    rank, second = len(op.sources[0].tensor.shape), constant(op.input(1))
    if op.kind == "CONCATENATION" and varying == inputs and min(map(channels, op.sources)) > 0:
        is_by_channel = op.options["axis"] in (-1, rank - 1)
        return dict(enumerate(is_by_channel * np.cumsum([0, *map(channels, op.sources[:-1])])))
    if op.kind == "PAD" and second is not None and channels(op.sources[0]) > 0:
        return {0: int(second[-1, 0])}
    if op.kind == "MUL":  # the other factor may be a gate
        position = max(varying, key=lambda p: varying[p].tensor.size)
        return {position: 0} if channels(varying[position]) == depth else {}
    if any(channels(value) != depth for value in varying.values()):
        return {}
    if op.kind in ("ADD", "SUB"):
        return dict.fromkeys(varying, 0)
    keeps_channels = (
        op.kind in _BY_CHANNEL
        or (op.kind == "TRANSPOSE" and second is not None and second[-1] in (-1, rank - 1))
        or (op.kind in ("MEAN", "SUM", "REDUCE_MAX") and rank - 1 not in (reduced_axes(op) or [rank - 1]))
    )
    return {0: 0} if keeps_channels and list(varying) == [0] else {}


@dataclass(frozen=True)
class Region:
    """Tensors that 8-bit operators join. Each has the region's channels from its offset on."""

    offsets: dict[Value, int]
    is_free: bool  # whether it can take factors at all
    multiplications: int  # that the factors would add

    @property
    def depth(self) -> int:
        return max(offset + channels(value) for value, offset in self.offsets.items())

    def part(self, factors: np.ndarray, value: Value) -> np.ndarray:
        return factors[self.offsets[value] :][: channels(value)]


class Regions:
    """Answers for one draft, which must not change meanwhile."""

    def __init__(self) -> None:
        self.carried, self.is_layer = cache(carried), cache(is_layer)

    def writes_factors(self, op: Op | None) -> bool:
        return bool(op and self.is_layer(op) and op.activation in _LINEAR)

    def reads_factors(self, op: Op, position: int) -> bool:
        return self.is_layer(op) and position == FILTERED[op.kind].data

    def is_scaled_in_place(self, value: Value, wide: Wide) -> bool:
        """Otherwise a MUL makes a scaled copy for the 8-bit readers."""
        if (value.producer or value) not in wide:
            return True
        return self.writes_factors(value.producer) and not any(
            reads_wide(op, value, wide) for op in value.readers
        )

    def around(self, start: Value, wide: Wide) -> Region:
        offsets, is_free, multiplications = {start: 0}, True, 0
        pending = [start]
        for value in pending:
            links: list[tuple[Value, int]] = []
            in_place, writer = self.is_scaled_in_place(value, wide), value.producer
            narrow = [(op, p) for op, p in value.uses if not reads_wide(op, value, wide)]
            if in_place and not self.writes_factors(writer):
                links += self._links(writer, 0) if writer else ()
                is_free &= bool(links)
            for op, position in narrow:
                multiplications += _GATE_OPERATORS.get(op.kind, 0)
                if position in self.carried(op):
                    links += self._links(op, self.carried(op)[position])
                else:
                    is_free &= self.reads_factors(op, position) or op.kind == "LOGISTIC"
            multiplications += bool(self._needing_originals(value, wide)) if in_place else 1
            is_free &= channels(value) > 0 and (in_place or bool(narrow))
            for other, shift in links:
                if other not in offsets:
                    pending.append(other)
                is_free &= offsets.setdefault(other, offsets[value] + shift) == offsets[value] + shift
        lowest = min(offsets.values())
        return Region(
            {value: int(offset - lowest) for value, offset in offsets.items()}, is_free, multiplications
        )

    def _links(self, op: Op, origin: int) -> Iterator[tuple[Value, int]]:
        if inputs := self.carried(op):
            yield op.outputs[0], -origin
            yield from ((op.sources[position], offset - origin) for position, offset in inputs.items())

    def _needing_originals(self, value: Value, wide: Wide) -> list[tuple[Op, int]]:
        return [
            (op, p) for op, p in value.uses if reads_wide(op, value, wide) and not self.reads_factors(op, p)
        ]

    def rescale(self, region: Region, factors: np.ndarray, wide: set[Op | Value]) -> dict[Value, Value]:
        """Divide the channels by `factors`. Returns what holds each tensor's result. New MULs join `wide`."""
        scaled, originals = {}, {value: value.copy() for value in region.offsets}
        for value, original in originals.items():
            part, writer = region.part(factors, value), value.producer
            if not self.is_scaled_in_place(value, wide):
                uses = [(op, p) for op, p in value.uses if not reads_wide(op, value, wide)]
                scaled[value] = value.copy(name=value.name + SCALED)
                wide.add(_multiply(value, 1 / part, scaled[value], uses))
            else:
                assert writer is not None
                scaled[value] = value
                _divide_output(writer, part)
                value.update(name=value.name + SCALED)
                if uses := self._needing_originals(value, wide):
                    wide.add(_multiply(value, part, original, uses))
                    wide.update([original] if value in wide else [])
            for op, position in list(scaled[value].uses):
                if self.reads_factors(op, position):
                    _multiply_input(op, part)
        for value, original in originals.items():  # last, since a HARD_SWISH becomes several operators
            for op in (op for op in scaled[value].readers if op.kind in _GATE_OPERATORS):
                _restore_gate(op, original, region.part(factors, value))
        return scaled


def reads_wide(op: Op, value: Value, wide: Wide) -> bool:
    return (value if op.kind == RETURN else op) in wide


def _multiply(value: Value, factors: np.ndarray, product: Value, uses: list[tuple[Op, int]]) -> Op:
    operands = [value, new_constant(f"{product.name}/factors", factors.astype(np.float32))]
    computed(product, operator("MUL"), operands)
    for op, position in uses:
        op.inputs[position] = product
    assert product.producer
    return product.producer


def _restore_gate(op: Op, original: Value, factors: np.ndarray) -> None:
    """HARD_SWISH(a x) / a = x * RELU6(a x + 3) / 6."""
    scaled, stem = op.sources[0], op.outputs[0].name
    _multiply(scaled, factors, original.copy(name=f"{stem}/gate/input"), [(op, 0)])
    if op.kind == "HARD_SWISH":
        gate = op.sources[0]
        for suffix, made, term, top in (
            ("/gate/sixfold", operator("ADD", fused_activation_function="RELU6"), 3, 6),
            ("/gate", operator("MUL"), 1 / 6, 1),
        ):
            operands = [gate, new_constant(f"{stem}{suffix}/constant", np.array([term], np.float32))]
            gate = computed(original.copy(name=stem + suffix), made, operands)
            gate.set_range((0, top))
        op.become(operator("MUL"), [scaled, gate])


def _scale_constant(op: Op, position: int, factors: np.ndarray) -> None:
    if (value := op.input(position)) and value.is_constant:
        op.inputs[position] = value.storing(value.tensor.data * factors.astype(np.float32), FLOAT32)


def _divide_output(op: Op, factors: np.ndarray) -> None:
    if layout := FILTERED.get(op.kind):
        trailing = len(op.sources[1].tensor.shape) - 1 - layout.axis
        _scale_constant(op, layout.filter, 1 / factors.reshape(-1, *[1] * trailing))
        _scale_constant(op, layout.bias, 1 / factors)
    elif op.kind in ("ADD", "SUB"):
        for position in (0, 1):
            _scale_constant(op, position, 1 / factors)


def _multiply_input(op: Op, factors: np.ndarray) -> None:
    _scale_constant(op, 1, np.repeat(factors, op.sources[1].tensor.shape[-1] // channels(layer_input(op))))
