"""Choose the operators that get 16 bits: those that ranges show to be at risk, then those that gain most."""

import heapq
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from ...graph.edit.draft import RETURN, Draft, Op, Value, floats
from ...graph.kinds import COPYING, kinds
from ...quantization.weights import float_constants
from ..layers import multiply_adds
from .noise import NoiseModel
from .regions import Region, Wide

Unit = frozenset[Op | Value]
"""What changes its width as one: a layer, the cheap operators between layers, or an end of the model."""

WIDE_SHARE = 0.099  # of the multiply-adds; a scheme promises that 90% have its widths
_FRAGILE = kinds("RSQRT SQRT DIV POW LOG RMS_NORM")  # what they read spans orders of magnitude
_LOOKUPS = ("GATHER", "EMBEDDING_LOOKUP")
_FEWEST_STEPS = 16
_FEWEST_FACTOR_STEPS = 8
# A change must remove so much of the noise that remains...
_OPERATOR_PRICE, _SCALING_PRICE = 2e-3, 5e-4
_QUIET = 1e-4  # ...which counts as no less than this
_END_PRICE = 1e-3  # of the signal: applications have to follow a change of type


class Units:
    """`fixed` are the operators and ends whose width is not for us to choose."""

    def __init__(self, draft: Draft, fixed: Collection[Op | Value]) -> None:
        self.draft, self.of = draft, dict[Op | Value, Unit]()
        ops = [op for op in draft.operators() if floats(op.operands)]
        self.work = {op: multiply_adds(op) for op in ops}
        self.total_work = max(sum(self.work.values()), 1)
        # Each embedding table's share of the constants, since it would double in size.
        sizes = {op: sum(value.tensor.size for _, value in float_constants(op)) for op in ops}
        self.tables: dict[Op | Value, float] = {
            op: size / sum(sizes.values()) for op, size in sizes.items() if size and op.kind in _LOOKUPS
        }
        cheap = {op for op in ops if not (self.work[op] or op in fixed or op in self.tables)}
        starts: list[Op | Value] = [*floats(draft.inputs), *ops, *floats(draft.outputs)]
        for start in starts:
            if start not in self.of and start not in fixed:
                members = [start]
                for member in members if start in cheap else ():
                    members += [op for op in _neighbours(member) if op in cheap and op not in members]
                self.of.update(dict.fromkeys(members, frozenset(members)))

    def joined(self, members: Iterable[Op | Value | None]) -> Unit:
        return Unit().union(*(self.of[member] for member in members if member in self.of))

    def share(self, members: Iterable[Op | Value]) -> float:
        return sum(self.work.get(op, 0) for op in members if isinstance(op, Op)) / self.total_work

    def moves(self) -> list[Unit]:
        """A tensor gains only if its writer and its readers all widen, so neighbours move together."""
        moves = []
        for unit in dict.fromkeys(self.of.values()):
            near = [other for member in self.of if member in unit for other in _neighbours(member)]
            cheap = [op for op in near if isinstance(op, Op) and not (self.work.get(op) or op in self.tables)]
            moves += [unit, unit | self.joined(cheap), unit | self.joined(near)]
            moves += [unit | self.joined([other]) for other in near]
        return list(dict.fromkeys(moves))


def _tensors(member: Op | Value) -> list[Value]:
    return [v for v in floats(member.operands if isinstance(member, Op) else [member]) if not v.is_constant]


def _neighbours(member: Op | Value) -> dict[Op | Value, None]:
    return dict.fromkeys(
        end
        for value in _tensors(member)
        for end in (value.producer or value, *(value if op.kind == RETURN else op for op in value.readers))
        if end is not member
    )


def squeezed_top(output: Value) -> float | None:
    """The greatest value, if 8 bits would leave the positive ones few steps, as with a detector's logits."""
    low, high = output.range or (0, 0)
    return high if 0 < high * 255 < _FEWEST_STEPS * (high - low) else None


def at_risk(units: Units, wide: Wide) -> set[Op | Value]:
    """`wide`, and what the ranges alone show that 8 bits would ruin."""
    found = set(wide)
    for op in units.work:
        if op.kind in _FRAGILE or _has_uneven_factors(op):
            found |= units.joined([op])
        elif op.kind in ("CONCATENATION", "PACK") and _crushes_an_input(op):
            unit = units.joined([op])
            found |= unit | units.joined(value for value in units.draft.outputs if value.producer in unit)
    for output in filter(squeezed_top, floats(units.draft.outputs)):
        writers = units.joined(_writers(output))
        found |= units.joined([output]) | {op for op in writers if not units.share([op])}
        if units.share(found | writers) <= WIDE_SHARE:
            found |= writers
    return found


def _writers(value: Value) -> Iterator[Op]:
    """The operators that compute the values, and those that move them here."""
    if op := value.producer:
        yield op
        for source in floats(op.sources) if op.kind in (*COPYING, "CONCATENATION") else ():
            yield from _writers(source)


def _span(value: Value) -> float:
    low, high = value.range or (0, 0)
    return max(high, 0) - min(low, 0)


def _crushes_an_input(op: Op) -> bool:
    return any(0 < 255 * _span(value) < _FEWEST_STEPS * _span(op.outputs[0]) for value in op.sources)


def _has_uneven_factors(op: Op) -> bool:
    for _, factors in float_constants(op) if op.kind == "MUL" else ():
        sizes = abs(factors.tensor.data[np.isfinite(factors.tensor.data) & (factors.tensor.data != 0)])
        if sizes.size and np.median(sizes / sizes.max()) < _FEWEST_FACTOR_STEPS / 255:
            return True
    return False


class Planner:
    """Weighs the predicted noise against the number of wide operators and their multiply-adds."""

    def __init__(self, units: Units, noise: NoiseModel) -> None:
        self._units, self._noise, self._floor = units, noise, 0.0
        self._activations = floats(units.draft.activations())

    def plan(self, start: Wide) -> tuple[set[Op | Value], list[tuple[Region, np.ndarray]]]:
        """What is to be wide, and the factors of each region that gains from some."""
        units, wide = self._units, set(start)
        moves, before = units.moves(), -1
        while len(wide) > before:  # prices fall with the noise, and a move may come to pay only after another
            before = len(wide)
            estimates = [self._noise.estimate(r, wide) for r in self._regions(self._activations, wide)]
            self._floor = max(sum(min(each.plain, each.scaled) for each in estimates), _QUIET)
            queue = [(-self._worth(move, wide), number) for number, move in enumerate(moves)]
            heapq.heapify(queue)
            while queue and queue[0][0] < 0:
                _, number = heapq.heappop(queue)
                worth = self._worth(moves[number], wide)
                if queue and worth < -queue[0][0]:
                    heapq.heappush(queue, (-worth, number))
                elif worth > 0:
                    wide |= moves[number]
        scalings = []
        for region in self._regions(self._activations, wide):
            estimate = self._noise.estimate(region, wide)
            if estimate.factors is not None and self._cost([region], wide) < estimate.plain:
                scalings.append((region, estimate.factors))
        return wide, scalings

    def _regions(self, values: Iterable[Value], wide: Wide) -> list[Region]:
        regions, seen = [], set[Value]()
        for value in values:
            if value not in seen:
                regions.append(self._noise.regions.around(value, wide))
                seen.update(regions[-1].offsets)
        return regions

    def _cost(self, regions: Iterable[Region], wide: Wide) -> float:
        total = 0.0
        for region in regions:
            estimate = self._noise.estimate(region, wide)
            price = self._floor * (_SCALING_PRICE + _OPERATOR_PRICE * region.multiplications)
            total += min(estimate.plain, estimate.scaled + price)
        return total

    def _worth(self, move: Unit, wide: set[Op | Value]) -> float:
        """The net gain for each multiply-add; 0 for a move that is not allowed."""
        new, after = move - wide, wide | move
        share = self._units.share(new)
        if not new or (share and self._units.share(after) > WIDE_SHARE):
            return 0
        touched = sorted({v for member in new for v in _tensors(member)}, key=lambda v: v.tensor.index)
        regions = self._regions(touched, wide)
        parts = self._regions([value for region in regions for value in region.offsets], after)
        ends = sum(isinstance(member, Value) for member in new)
        working = sum(isinstance(member, Op) and member.kind not in COPYING for member in new)
        growth = sum(self._units.tables.get(member, 0) for member in new)
        price = self._floor * (_OPERATOR_PRICE * max(working, 1) + share + growth) + _END_PRICE * ends
        return (self._cost(regions, wide) - self._cost(parts, after) - price) / (share + 1e-4)
