"""Put several graphs into one, with a signature each, and take them apart again."""

from collections.abc import Mapping
from dataclasses import replace

from ..records import Graph, Operator, Signature, Subgraph
from ..sharing import with_shared_constants
from .metadata import OP_TABLE, SOURCE_TABLE, updated_metadata


def join_graphs(graphs: Mapping[str, Graph]) -> Graph:
    """The keys become the signatures'. A computed tensor whose name is taken gets its key in front."""
    subgraphs: list[Subgraph] = []
    signatures: list[Signature] = []
    for key, graph in graphs.items():
        taken, offset = {tensor.name for s in subgraphs for tensor in s.tensors}, len(subgraphs)
        for subgraph in graph.subgraphs:
            inner = {t.index for t in subgraph.tensors if t.defined_by is not None} - set(subgraph.outputs)
            names = [f"{key}/" * (t.index in inner and t.name in taken) + t.name for t in subgraph.tensors]
            subgraphs.append(_moved(subgraph, offset, names))
        for own in graph.signatures or [_signature_of(graph.subgraphs[0])]:
            name = f"{key}.{own.key}" if len(graph.signatures) > 1 else key
            signatures.append(replace(own, key=name, subgraph=own.subgraph + offset))
    first = next(iter(graphs.values()))
    metadata = tuple(replace(entry, buffer=0) for entry in first.metadata)
    joined = Graph(tuple(subgraphs), tuple(signatures), metadata, first.description, first.version)
    return with_shared_constants(joined)


def split_graph(joined: Graph, originals: Mapping[str, Graph]) -> list[Graph]:
    """`joined` is what became of `join_graphs(originals)`. Each part has its original's signatures."""
    known = {entry.name for entry in next(iter(originals.values())).metadata}
    added = [entry for entry in joined.metadata if entry.name not in known]
    parts, offset = [], 0
    for key, original in originals.items():
        own = range(offset, offset + len(original.subgraphs))
        names = {tensor.name for subgraph in original.subgraphs for tensor in subgraph.tensors}
        subgraphs = tuple(
            _moved(
                s, -offset, [t.name if t.name in names else t.name.removeprefix(f"{key}/") for t in s.tensors]
            )
            for s in joined.subgraphs[own.start : own.stop]
        )
        now = [signature for signature in joined.signatures if signature.subgraph in own]
        signatures = tuple(
            replace(new, key=old.key, subgraph=old.subgraph)
            for old, new in zip(original.signatures, now, strict=False)
        )
        # Only the first graph's tables have followed the edits.
        kept = [m for m in updated_metadata(original.metadata, ()) if m.name not in (OP_TABLE, SOURCE_TABLE)]
        metadata = tuple(replace(m, buffer=0) for m in ([*kept, *added] if offset else joined.metadata))
        part = Graph(subgraphs, signatures, metadata, original.description, original.version)
        parts.append(with_shared_constants(part))
        offset = own.stop
    return parts


def _signature_of(subgraph: Subgraph) -> Signature:
    """As `from_torch` names the ends."""
    inputs = tuple((tensor.name.removeprefix("tico::"), tensor.index) for tensor in subgraph.input_tensors)
    outputs = tuple((f"output_{position}", index) for position, index in enumerate(subgraph.outputs))
    return Signature("", 0, inputs, outputs)


def _moved(subgraph: Subgraph, offset: int, names: list[str]) -> Subgraph:
    """For another file, where the subgraphs' numbers are greater by `offset`."""

    def operator(old: Operator) -> Operator:
        options = {
            name: v + offset if name.endswith("_subgraph_index") else v for name, v in old.options.items()
        }
        return replace(old, options=options, code_index=None, debug_metadata_index=-1)

    tensors = tuple(replace(t, name=name, buffer=0) for t, name in zip(subgraph.tensors, names, strict=True))
    operators = tuple(map(operator, subgraph.operators))
    return replace(subgraph, tensors=tensors, operators=operators, debug_metadata_index=-1)
