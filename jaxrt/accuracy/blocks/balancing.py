"""The first pass over the stages: measure each layer, scale its channels, and choose the wide ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...graph.edit.draft import Draft, Op, Value
from ...quantization.embeddings import heads
from ...quantization.settings import Settings, WeightsOnly
from ...quantization.weight_formats import layer_format
from ...quantization.weights import finite_values
from ..layers import is_layer, layer_key
from .job import Job
from .noise import LayerNoise, input_factors, output_factors
from .scaling import scale_input, scale_output
from .statistics import input_channels, output_channels
from .widths import activation_bits, worth_widening


@dataclass(frozen=True)
class Balance:
    """The factors for a layer's input and output, and the relative error that is left with them."""

    inputs: np.ndarray
    outputs: np.ndarray
    noise: float


def balance(
    drafts: Sequence[Draft], types: Settings | WeightsOnly, bridges: Sequence[Op], job: Job
) -> tuple[list[Op], int]:
    """Edits every subgraph alike. Returns the operators to widen, and how many layers were scaled."""
    entry, key = drafts[job.entry], cache(layer_key)
    found = _measured(entry, types, job)
    chosen = worth_widening(entry, types, {op: each.noise for op, each in found.items()}, bridges)
    by_key, wide_keys = (
        {key(op): each for op, each in found.items()},
        {key(op) for op in chosen if is_layer(op)},
    )
    wide: list[Op] = []
    for draft in drafts:
        layers, groups = list(filter(is_layer, draft.operators())), defaultdict[Value, list[Op]](list)
        known = {op: by_key[key(op)] for op in layers if key(op) in by_key}
        wide += [op for op in layers if key(op) in wide_keys]
        for op in layers:
            groups[op.sources[0]].append(op)
        for group in groups.values():
            factors = next((known[op].inputs for op in group if op in known), None)
            if factors is not None and (factors != 1).any() and all(map(_is_scalable, group)):
                scale_input(group, factors, may_change_layers=activation_bits(types) != 8)
        for op, each in known.items():
            if (each.outputs != 1).any() and op not in wide:
                scale_output(op, each.outputs)
        # Attention keeps its order from graph to graph, but not its size.
        own, models = ([op for op in d.operators() if op.kind == "BATCH_MATMUL"] for d in (draft, entry))
        wide += [op for n, op in enumerate(own) if models and models[min(n, len(models) - 1)] in chosen]
    return wide, sum((each.inputs != 1).any() or (each.outputs != 1).any() for each in found.values())


def _is_scalable(op: Op) -> bool:
    """Weights that are shared stay so."""
    return op.kind == "FULLY_CONNECTED" and len(op.sources[1].uses) == 1


def _measured(draft: Draft, types: Settings | WeightsOnly, job: Job) -> dict[Op, Balance]:
    layers = [
        op for op in filter(is_layer, draft.operators()) if _is_scalable(op) and layer_format(op, types)
    ]
    last, bits = heads(draft), activation_bits(types)

    def measure() -> list[np.ndarray]:
        stream, found = job.stream(draft), {}
        for stage in job.stages(draft, layers, "measured"):
            stream.advance(stage)
            x, models = stream.rows(stage.layers[0].sources[0]), []
            inputs = input_channels(x)
            for op in stage.layers:
                weights, bias, skip = finite_values(op.sources[1]), op.input(2), stage.skip_of(op)
                offsets = bias.tensor.data.ravel() if bias else np.zeros(len(weights), np.float32)
                outputs = output_channels(x, weights, offsets, stream.rows(skip) if skip else None)
                format = layer_format(op, types)
                assert format is not None
                models.append(LayerNoise(weights, format, bits, inputs, outputs))
            before = input_factors(models)
            for op, model in zip(stage.layers, models, strict=True):
                is_free = bits == 8 and op not in last and op.activation in ("NONE", "RELU")
                after = output_factors(model) if is_free else np.ones(len(model.weights), np.float32)
                found[op] = before, after, np.array(model.of_inputs(before) + model.of_outputs(after))
        return [array for op in layers for array in found[op]]

    arrays = iter(job.checkpoint.kept("factors", measure))
    return {op: Balance(next(arrays), next(arrays), float(next(arrays))) for op in layers}
