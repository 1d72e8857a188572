"""The second pass over the stages: run the float and the rounded model side by side, and round each layer."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...graph import Graph
from ...graph.edit.draft import Draft, Op, Value
from ...graph.sharing import BytePool
from ...quantization.embeddings import is_tied
from ...quantization.preparation import precision_of
from ...quantization.rules import FILTERED
from ...quantization.scales import FLOAT32
from ...quantization.schemes import FILTER_LIMITS, FilterGrid, with_grid
from ...quantization.settings import Settings, WeightsOnly
from ...quantization.weight_formats import Rounded, WeightFormat, layer_format, stored
from ...quantization.weights import finite_values
from ..layers import as_matrices, from_matrices, is_layer, layer_input, layer_key
from ..survey import patch_rows, window_of
from .fitting import fit_layer
from .job import Job
from .stages import Stage, Stream
from .statistics import products

_MOST_TERMS = 1 << 14  # a covariance takes their square in memory, and their cube in time


class Fitted(NamedTuple):
    rounded: Rounded
    shift: np.ndarray  # of the bias


def round_layers(graph: Graph, drafts: Sequence[Draft], types: Settings | WeightsOnly, job: Job) -> int:
    """Put the filters on their grids, equal ones alike in every subgraph. Returns how many were fitted.

    `drafts` are the graph's, not yet edited. With `Settings`, the filters stay float and carry their grids.
    """
    draft, key = drafts[job.entry], cache(lambda op: (layer_key(op), layer_format(op, types)))
    firsts = {key(op): op for op in reversed(draft.operators()) if _is_fitted(op, types)}
    layers = sorted(firsts.values(), key=lambda op: op.origin or 0)
    fitted: dict[object, Fitted] = {}
    exact, rounded = job.stream(draft), job.stream(draft)
    for stage in job.stages(draft, layers, "rounded"):
        done = [op for op in stage.ops if is_layer(op) and key(op) in fitted]
        exact.advance(stage)
        rounded.advance(
            stage, {place: v for op in done for place, v in _constants(op, fitted[key(op)]).items()}
        )
        fit = partial(_fit_stage, graph, draft, stage, exact, rounded, types)
        arrays = iter(job.checkpoint.kept(f"operator {stage.layers[0].origin}", fit))
        for op in stage.layers:
            fitted[key(op)] = Fitted(Rounded(next(arrays), next(arrays), next(arrays)), next(arrays))
    del exact, rounded

    pool = BytePool()
    for op in [op for each in drafts for op in each.operators() if is_layer(op) and key(op) in fitted]:
        _store(op, fitted[key(op)], types)
        if (raw := op.sources[1].tensor.raw) is not None:
            op.sources[1].update(raw=pool.first_like(raw))
    return len(fitted)


def _is_fitted(op: Op, types: Settings | WeightsOnly) -> bool:
    """A table must hold its own nearest values, and 16-bit weights lose nothing."""
    if (
        not is_layer(op)
        or op.kind == "TRANSPOSE_CONV"
        or is_tied(op)
        or not (format := layer_format(op, types))
    ):
        return False
    terms = as_matrices(op, op.sources[1].tensor.data).shape[2]
    return format.type.dtype.itemsize == 1 and terms <= _MOST_TERMS


def _fit_stage(
    graph: Graph, draft: Draft, stage: Stage, exact: Stream, rounded: Stream, types: Settings | WeightsOnly
) -> list[np.ndarray]:
    first = stage.layers[0]
    x, q = (_rows(graph, draft, first, stream) for stream in (exact, rounded))
    skip = stage.skip_of(first) if first.kind == "FULLY_CONNECTED" and len(stage.layers) == 1 else None
    skip_drift = (exact.rows(skip) - rounded.rows(skip))[None] if skip else None
    measured = products(x, q, skip_drift, centred=all(map(_bias, stage.layers)))
    # Each row is rounded by itself, so layers of one format share the work on their covariance.
    alike, found = defaultdict[object, list[Op]](list), dict[Op, list[np.ndarray]]()
    for op in stage.layers:
        alike[format if (format := _format(op, types)).per_channel else op].append(op)
    for ops in alike.values():
        weights = [as_matrices(op, finite_values(op.sources[1])) for op in ops]
        result, shift = fit_layer(
            np.concatenate(weights, axis=1), measured, x.shape[1], _format(ops[0], types)
        )
        ends = np.cumsum([each.size for each in weights])
        parts = (np.split(array, ends[:-1] * len(array) // ends[-1]) for array in (*result, shift))
        found |= zip(ops, map(list, zip(*parts, strict=True)), strict=True)
    return [array for op in stage.layers for array in found[op]]


def _rows(graph: Graph, draft: Draft, op: Op, stream: Stream) -> np.ndarray:
    """[groups, rows, terms]. Both streams give the same patches of an image."""
    if (window := window_of(graph, draft, op)) is None:
        return stream.rows(layer_input(op))[None]
    batches, random = stream.values[layer_input(op)], np.random.default_rng(0)
    shares = np.array([*map(len, batches)]) / sum(map(len, batches))
    is_depthwise = op.kind == "DEPTHWISE_CONV_2D"
    parts = [patch_rows(x, window, is_depthwise, s, random) for x, s in zip(batches, shares, strict=True)]
    return np.concatenate(parts, axis=1)


def _bias(op: Op) -> Value | None:
    return op.input(FILTERED[op.kind].bias)


def _format(op: Op, types: Settings | WeightsOnly) -> WeightFormat:
    format = layer_format(op, types)
    assert format is not None
    return format


def _shaped(op: Op, slices: np.ndarray) -> np.ndarray:
    return from_matrices(op, slices.reshape(as_matrices(op, op.sources[1].tensor.data).shape))


def _constants(op: Op, fitted: Fitted) -> dict[tuple[Op, int], Value]:
    """The filter and the bias as the rounded model has them, but in float."""
    constants = {(op, 1): op.sources[1].storing(_shaped(op, fitted.rounded.values()), FLOAT32)}
    if bias := _bias(op):
        values = bias.tensor.data + fitted.shift.reshape(bias.tensor.shape)
        constants[op, FILTERED[op.kind].bias] = bias.storing(values, FLOAT32)
    return constants


def _store(op: Op, fitted: Fitted, types: Settings | WeightsOnly) -> None:
    (steps, scale, zero_point), format, filter = fitted.rounded, _format(op, types), op.sources[1]
    for (_, position), constant in _constants(op, fitted).items():
        op.inputs[position] = constant
    if isinstance(types, WeightsOnly):
        op.inputs[1] = stored(filter, _shaped(op, steps), scale, format, FILTERED[op.kind].axis)
    else:
        grid = FilterGrid(scale, zero_point, *FILTER_LIMITS[format.type])
        with_grid(op, precision_of(op, types), op.sources[1].tensor.data, grid)
