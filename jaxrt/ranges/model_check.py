"""Check that ranges belong to a model: by their fingerprint, or else by their entries and names."""

from collections.abc import Iterator
from dataclasses import replace

from ..errors import DataError, quoted, warn
from ..graph import Graph, Subgraph, Tensor, TensorType
from ..graph.fingerprint import fingerprint
from .ranges import Ranges
from .table import Entry, columns_of, measured_columns, operator_counts, with_columns

_SKIPPED_BY_ONERT = ("IF", "WHILE", "SPLIT", "SPLIT_V", "TOPK_V2", "UNPACK")
_ADVICE = "Ranges hold only for the very file that was run: calibrate this model, or give the one that was."


def tensors_of(graph: Graph, entry: Entry) -> list[Tensor | None] | None:
    """An input's tensor or an operator's outputs; None if the graph has no such input or operator."""
    if entry.model != 0 or entry.subgraph >= len(graph.subgraphs):
        return None
    subgraph = graph.subgraphs[entry.subgraph]
    if entry.position >= len(subgraph.inputs if entry.kind == "input" else subgraph.operators):
        return None
    if entry.kind == "input":
        return [subgraph.tensors[subgraph.inputs[entry.position]]]
    return [subgraph.tensors[i] if i >= 0 else None for i in subgraph.operators[entry.position].outputs]


def surplus_entries(graph: Graph, ranges: Ranges) -> list[Entry]:
    """A file may hold several models. Like ONE's embedder, we take the first and pass over the rest."""
    return [c.entry for c in ranges.columns if c.model == 0 and tensors_of(graph, c.entry) is None]


def check_same_model(graph: Graph, ranges: Ranges, allow_surplus: bool = False) -> None:
    if ranges.fingerprint not in (None, fingerprint(graph)):
        raise DataError(f"the ranges come from another model: its operators or weights differ. {_ADVICE}")
    if not allow_surplus and (surplus := surplus_entries(graph, ranges)):
        raise DataError(
            f"the ranges have {surplus[0]}, but the model has no such {surplus[0].kind}. {_ADVICE}"
        )
    if ranges.fingerprint is None:
        _check_complete(graph, ranges)
        _check_names(graph, ranges)


def with_placeholders(graph: Graph, ranges: Ranges) -> Ranges:
    """Another writer's ranges with the model's names, and an empty column for each entry that they lack.

    An empty column is saved as a placeholder, without which minmax-embedder refuses onert's dump of any
    model that has an integer tensor.
    """
    check_same_model(graph, ranges)
    if ranges.fingerprint is not None:
        return ranges
    known = {c.entry: replace(c, output=0 if c.kind == "input" else None) for c in columns_of(graph).values()}
    present = {column.entry for column in ranges.columns}
    added = [column for entry, column in known.items() if entry not in present]
    if floats := [c for c in added if any(t and t.type.is_float for t in tensors_of(graph, c.entry) or ())]:
        warn(
            f"no run has a range for {len(floats)} float entries, such as {floats[0].entry}. jaxrt embeds "
            "nothing for them, but ONE's minmax-embedder takes their placeholder (0, 0) for a range."
        )
    named = [replace(c, name=known.get(c.entry, c).name) for c in ranges.columns]
    return replace(with_columns(ranges, named + added), operator_counts=operator_counts(graph))


def _check_complete(graph: Graph, ranges: Ranges) -> None:
    present = {column.entry for column in measured_columns(ranges)}
    ran = {entry.subgraph for entry in present if entry.model == 0} or {0}
    for s, subgraph in enumerate(graph.subgraphs):
        expected = _always_recorded(subgraph, s) if s in ran else ()
        if missing := [(entry, tensor) for entry, tensor in expected if entry not in present]:
            entry, tensor = missing[0]
            more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise DataError(f"no run has a range for {entry} (tensor {quoted(tensor.name)}){more}. {_ADVICE}")


def _always_recorded(subgraph: Subgraph, s: int) -> Iterator[tuple[Entry, Tensor]]:
    """What even onert, which leaves out the most, records whenever the subgraph runs."""
    for position, tensor in enumerate(subgraph.input_tensors):
        if tensor.type is not TensorType.FLOAT32 or tensor.raw is not None:
            break
        if tensor.size:
            yield Entry(0, s, "input", position), tensor
    for position, operator in enumerate(subgraph.operators):
        if len(operator.outputs) == 1 and operator.outputs[0] >= 0 and operator.kind not in _SKIPPED_BY_ONERT:
            tensor = subgraph.tensors[operator.outputs[0]]
            from_constants = all(i < 0 or subgraph.tensors[i].raw is not None for i in operator.inputs)
            if tensor.type is TensorType.FLOAT32 and tensor.size and not from_constants:
                yield Entry(0, s, "op", position), tensor


def _check_names(graph: Graph, ranges: Ranges) -> None:
    """Writers may name an entry as they like, but another tensor's name shows a renumbered model."""
    names = [{tensor.name for tensor in subgraph.tensors} - {""} for subgraph in graph.subgraphs]
    for column in ranges.columns:
        own = [tensor.name for tensor in tensors_of(graph, column.entry) or () if tensor]
        if own and column.name and column.name not in own and column.name in names[column.subgraph]:
            raise DataError(
                f"{column.entry} is {quoted(column.name)} in the ranges, but {quoted(own[0])} in the model. "
                f"ONE's tools renumber a model when they save it. {_ADVICE}"
            )
