"""Gather the facts that describe a model, as plain values that JSON can hold."""

import math
from collections import Counter
from typing import Any

from ..errors import ModelError, quoted
from ..graph import Tensor, Usage
from ..graph.selection import layers_of, select


def model_facts(path: str) -> dict[str, Any]:
    from ..runtime.program import unsupported_operators
    from .graphs import graph_of

    graph = graph_of(path, expected="a model or a file of ranges")
    try:
        unsupported = unsupported_operators(graph)
    except ModelError as error:
        raise ModelError(f"{quoted(path)}: {error}") from error
    main = graph.subgraphs[0]
    tensors = [tensor for subgraph in graph.subgraphs for tensor in subgraph.tensors]
    constants = [tensor for tensor in tensors if tensor.usage is Usage.CONSTANT]
    activations = [tensor for tensor in tensors if tensor.usage in (Usage.INPUT, Usage.OUTPUT)]
    operators = Counter(op.label for subgraph in graph.subgraphs for op in subgraph.operators)
    return {
        "format_version": 1,
        "description": graph.description,
        "inputs": [_tensor_facts(tensor) for tensor in main.input_tensors],
        "outputs": [_tensor_facts(tensor) for tensor in main.output_tensors],
        "subgraphs": [
            {"name": s.name, "operators": len(s.operators), "tensors": len(s.tensors)}
            for s in graph.subgraphs
        ],
        "signatures": [
            {
                "key": s.key,
                "subgraph": s.subgraph,
                "inputs": list(dict(s.inputs)),
                "outputs": list(dict(s.outputs)),
            }
            for s in graph.signatures
        ],
        "metadata": [entry.name for entry in graph.metadata],
        "operators": dict(operators.most_common()),
        "unsupported": unsupported,
        "constant_bytes": sum({id(t.raw): t.byte_size or 0 for t in constants if t.raw is not None}.values()),
        "activations": len(activations),
        "quantized_activations": sum(tensor.is_quantized for tensor in activations),
        "activations_with_ranges": sum(bool(t.quantization and t.quantization.min) for t in activations),
    }


def layer_facts(path: str, selector: str) -> dict[str, Any]:
    from ..circle import read_graph

    layers = [
        {
            "subgraph": layer.subgraph,
            "position": layer.position,
            "kind": layer.op.label,
            "outputs": layer.names,
            "weights": layer.weights,
        }
        for layer in select(layers_of(read_graph(path)), 0, selector)
    ]
    return {"format_version": 1, "layers": layers}


def _tensor_facts(tensor: Tensor) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": tensor.name, "type": str(tensor.type), "shape": list(tensor.signature)}
    if tensor.is_quantized and (table := tensor.quantization):
        facts |= {
            "scale": [scale if math.isfinite(scale) else str(scale) for scale in table.scale],
            "zero_point": list(table.zero_point),
        }
    return facts
