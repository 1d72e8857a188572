"""Put a minimum and a maximum on each float tensor of a model."""

from dataclasses import replace

import numpy as np

from ..errors import DataError, quoted, warn
from ..graph import Graph, Quantization, Tensor
from ..graph.names import Place
from .estimators import Estimator
from .merging import require_all_shards
from .model_check import check_same_model, surplus_entries, tensors_of
from .ranges import Ranges
from .table import Column, columns_of, measured_columns

_SHOWN = 5


def embed_graph(
    graph: Graph, ranges: Ranges, estimator: Estimator, *, dtype: str = "uint8", like_embedder: bool = False
) -> Graph:
    """`like_embedder` passes over entries that the model lacks, and gives integer tensors a range too."""
    check_same_model(graph, ranges, allow_surplus=like_embedder)
    if surplus := surplus_entries(graph, ranges):
        warn(f"the model lacks {len(surplus)} of the entries, such as {surplus[0]}. Is it the right model?")
    try:
        require_all_shards(ranges)
    except DataError as error:
        if not like_embedder:
            raise
        warn(str(error))
    lows, highs = estimator.choose(ranges, dtype)
    has_infinity = np.isinf(ranges.minima).any(axis=0) | np.isinf(ranges.maxima).any(axis=0)
    changed: dict[Place, Tensor] = {}
    infinite, inverted = [], []
    for column, low, high, is_infinite in zip(ranges.columns, lows, highs, has_infinity, strict=True):
        tensor = tensor_of(graph, column)
        if tensor is None or not (tensor.type.is_float or (like_embedder and not tensor.is_quantized)):
            continue
        if is_infinite:
            infinite.append(tensor)
        if low > high:
            inverted.append(tensor)
        if not np.isnan([low, high]).any():
            table = Quantization(min=(float(low),), max=(float(high),))
            changed[column.subgraph, tensor.index] = replace(tensor, quantization=table)
    if infinite:
        warn(f"infinite bounds were left out of the ranges of {_listed(infinite)}")
    if inverted:
        warn(f"the minimum is above the maximum for {_listed(inverted)}. Check the percentiles.")
    _warn_of_missing(graph, ranges, changed)
    return graph.with_tensors(changed)


def tensor_of(graph: Graph, column: Column) -> Tensor | None:
    """One pair for several outputs fits none: some writers give the first output's, some the union."""
    tensors = tensors_of(graph, column.entry) or []
    if column.output is None:
        return tensors[0] if len(tensors) == 1 else None
    return tensors[column.output] if column.output < len(tensors) else None


def _warn_of_missing(graph: Graph, ranges: Ranges, embedded: dict[Place, Tensor]) -> None:
    ran = {column.subgraph for column in measured_columns(ranges)}
    joint = {column.entry for column in ranges.columns if column.output is None}
    missing: dict[str, list[Tensor]] = {}
    for (s, index), column in columns_of(graph).items():
        tensor = graph.subgraphs[s].tensors[index]
        if (s, index) in embedded or not tensor.type.is_float or tensor.size == 0:
            continue
        if s not in ran:
            cause = "their subgraph never ran. Calibrate on records that reach it."
        elif column.entry in joint and len(tensors_of(graph, column.entry) or ()) > 1:
            cause = (
                "the file has one range for all outputs of their operator. The HDF5 file that "
                "`jaxrt calibrate` writes has one for each."
            )
        else:
            cause = "no run has a finite value for them."
        missing.setdefault(cause, []).append(tensor)
    for cause, tensors in missing.items():
        warn(f"no new range for {_listed(tensors)}, which a quantizer will need: {cause}")


def _listed(tensors: list[Tensor]) -> str:
    more = f" and {len(tensors) - _SHOWN} more" if len(tensors) > _SHOWN else ""
    return ", ".join(quoted(tensor.name) for tensor in tensors[:_SHOWN]) + more
