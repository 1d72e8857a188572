"""Changes to a model that is already quantized: force, copy and requantize."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..errors import DataError, UnsupportedError, quoted
from ..graph import Graph, Quantization, Tensor
from ..graph.edit.opening import close_drafts, open_drafts
from ..graph.names import Place
from .scales import INT8, UINT8


def _named(graph: Graph, name: str) -> dict[Place, Tensor]:
    found = {
        (s, tensor.index): tensor
        for s, subgraph in enumerate(graph.subgraphs)
        for tensor in subgraph.tensors
        if tensor.name == name
    }
    if not found:
        raise DataError(f"the model has no tensor named {quoted(name)}")
    return found


def force_tables(graph: Graph, forced: Iterable[tuple[str, float, int]]) -> Graph:
    """Give each named tensor one scale and zero point. Types, data and biases stay."""
    changed = {}
    for name, scale, zero_point in forced:
        with np.errstate(over="ignore"):
            single = float(np.float32(scale))
        if not 0 < single < math.inf:
            raise DataError(f"the scale for {quoted(name)} is {scale}, but must be a positive float32")
        for place, tensor in _named(graph, name).items():
            limits = np.iinfo(tensor.dtype if tensor.type.is_integer else np.int64)
            if not limits.min <= zero_point <= limits.max:
                raise DataError(f"the zero point {zero_point} is out of range for {tensor.describe()}")
            changed[place] = replace(tensor, quantization=Quantization((single,), (zero_point,)))
    return graph.with_tensors(changed)


def copy_tables(graph: Graph, pairs: Iterable[tuple[str, str]]) -> Graph:
    """Give each destination its source's table, one pair after another."""
    for source, destination in pairs:
        table = next(iter(_named(graph, source).values())).quantization
        if table is None or not (table.scale or table.min):
            raise DataError(f"tensor {quoted(source)} has no quantization parameters to copy")
        targets = _named(graph, destination)
        for tensor in targets.values():
            if len(table.scale) > 1 and tensor.shape[table.axis : table.axis + 1] != (len(table.scale),):
                raise DataError(
                    f"the {len(table.scale)} scales of {quoted(source)} do not fit {tensor.describe()}"
                )
        graph = graph.with_tensors({p: replace(t, quantization=table) for p, t in targets.items()})
    return graph


def requantize(graph: Graph) -> Graph:
    """int8 to uint8: the same real numbers, with 128 added to every zero point and stored value."""
    drafts = open_drafts(graph)
    values = [value for draft in drafts for value in draft.values if value.tensor.is_quantized]
    if not any(value.type is INT8 for value in values):
        raise UnsupportedError("the model has no quantized int8 tensor to requantize")
    for value in values:
        table = replace(value.table, axis=0) if len(value.tensor.shape) == 1 else value.table
        if value.type is INT8:
            if table.details_type:
                raise UnsupportedError(f"tensor {quoted(value.name)} has {table.details_type}: it stays int8")
            zero_points = table.zero_point or (0,) * len(table.scale)
            table = replace(table, zero_point=tuple(zero_point + 128 for zero_point in zero_points))
            if value.tensor.raw is not None:
                value.tensor = value.tensor.with_data(value.tensor.data.astype(np.int16) + 128, UINT8)
            value.update(type=UINT8)
        value.update(quantization=table)
    return close_drafts(graph, drafts)
