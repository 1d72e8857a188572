"""Give tied inputs and outputs one type, scale and zero point, so that their integers can be fed back."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from ..graph import Graph, Quantization, TensorType
from ..graph.edit.draft import Draft, Op, Range, Value, floats
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.ends import End, Tie, merged
from . import litert
from .counterparts import counterparts, moves_values
from .preparation import requested_precision
from .rules import rules_for
from .scales import INT16, ends_of, fine_table, same_scale, without_range
from .schemes import WIDE
from .settings import Settings

EndTypes = Sequence[tuple[list[TensorType], list[TensorType]]]
"""For each subgraph, the types of its inputs and of its outputs."""


def share_ranges(drafts: Sequence[Draft], settings: Settings, types: EndTypes) -> Settings:
    """Widen ranges and `types` until they agree, and return the settings with their ranges widened too.

    Tied subgraphs also get one range for each quantity that both compute. Decode, of which calibration sees
    few tokens, so has the ranges of all that prefill saw, and rounds a token just as prefill does.
    """
    ties = [[_value(drafts, end) for end in tie] for tie in settings.ties]
    linked = [drafts[s] for s in sorted({end.subgraph for tie in settings.ties for end in tie})]
    tied, narrow = {value for tie in ties for value in tie}, dict(settings.narrow_ranges)
    alike = [group for group in counterparts(linked) if len(linked) > 1 or tied.intersection(group)]
    groups = merged([*ties, *alike, *(_copies_of(value) for value in tied if not value.producer)])
    for group in map(floats, groups):
        if bounds := _union(value.range for value in group):
            for value in group:
                value.set_range(bounds)
        if bounds := _union(narrow.get(value.name) for value in group):
            narrow |= {value.name: bounds for value in group}

    group_of = {value: number for number, group in enumerate(groups) for value in group}
    results: dict[int, list[End]] = {}
    for draft in linked:
        for position, value in enumerate(draft.outputs):
            if value in group_of:
                results.setdefault(group_of[value], []).append(End(draft.index, "output", position))
    for ends in merged([*settings.ties, *results.values()]):
        widest = _widest(types[s][side == "output"][position] for s, side, position in ends)
        for s, side, position in (end for end in ends if _value(drafts, end).is_float):
            types[s][side == "output"][position] = widest
    widened = linked if len(linked) > 1 and not settings.is_faithful else []
    lookups = [op for draft in widened for op in _own_lookups(draft, group_of, settings)]
    wide = {op.outputs[0].name: WIDE[settings.default.target] for op in lookups}
    return replace(settings, layers={**wide, **settings.layers}, narrow_ranges=narrow)


def _own_lookups(draft: Draft, matched: Container[Value], settings: Settings) -> Iterator[Op]:
    """Decode looks up the positions that prefill has as a constant operand. Those keep its 16 bits."""
    for op in draft.operators():
        if (
            op.kind == "GATHER"
            and op.sources[0].is_constant
            and floats(op.outputs)
            and op.outputs[0] not in matched
        ):
            readers = (reader for value in _copies_of(op.outputs[0]) for reader in value.readers)
            if any(requested_precision(reader, settings).type is INT16 for reader in readers):
                yield op


def tie_grids(drafts: Sequence[Draft], settings: Settings) -> None:
    """Where an operator has had its way with an end's grid all the same, convert at that end."""
    for tie in settings.ties:
        values = [_value(drafts, end) for end in tie]
        type = _widest(value.type for value in values)
        table = None if type.is_float else _covering_table(values, type)
        for end in tie:
            value, draft = _value(drafts, end), drafts[end.subgraph]
            if value.type is type and (table is None or same_scale(value.table, table)):
                continue
            if end.side == "input":
                converted = value.converted("/untied", value.type, value.tensor.quantization)
                draft.redirect({value: converted})
                value.update(type=type, quantization=table)
            else:
                converted = value.converted("", type, table)
                draft.outputs = [converted if p == end.position else v for p, v in enumerate(draft.outputs)]
                if value.producer and not value.is_output:  # the end keeps its name
                    value.update(name=f"{value.name}/untied")
            if rules_for(settings).strict and converted.producer:
                litert.raise_version(converted.producer)


def with_tied_grids(graph: Graph, settings: Settings) -> Graph:
    """For an integer graph whose scales may have moved since it was made."""
    if all(is_kept(graph, tie) for tie in settings.ties):
        return graph
    drafts = open_drafts(graph)
    tie_grids(drafts, settings)
    return close_drafts(graph, drafts)


def is_kept(graph: Graph, tie: Tie) -> bool:
    first, *others = (Value(end.tensor(graph)) for end in tie)
    return all(v.type is first.type and (v.type.is_float or same_scale(v.table, first.table)) for v in others)


def _value(drafts: Sequence[Draft], end: End) -> Value:
    draft = drafts[end.subgraph]
    return (draft.inputs if end.side == "input" else draft.outputs)[end.position]


def _copies_of(value: Value) -> list[Value]:
    """With itself. A narrower range on one of these would come back to it."""
    found = [value]
    for each in found:
        for op in each.readers:
            if moves_values(op) and len(floats(op.sources)) == 1:
                found += floats(op.outputs)
    return found


def _union(ranges: Iterable[Range | None]) -> Range | None:
    known = [bounds for bounds in ranges if bounds]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def _widest(types: Iterable[TensorType]) -> TensorType:
    return max(types, key=lambda type: type.dtype.itemsize)


def _covering_table(values: list[Value], type: TensorType) -> Quantization:
    """One of theirs if that reaches to within a step of all, which saves a conversion."""
    bounds = _union(ends_of(value.table, value.type) for value in values)
    assert bounds is not None
    for table in (value.table for value in values if value.type is type):
        (low, high), step = ends_of(table, type), table.scale[0]
        if low - step <= bounds[0] and bounds[1] <= high + step:
            return table
    return without_range(fine_table(bounds, type))
