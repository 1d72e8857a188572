"""Hash a graph's operators and weights, to tell whether ranges were measured on it."""

import hashlib

from .records import Graph
from .tensor import Usage


def fingerprint(graph: Graph) -> str:
    """Covers operators, wiring, types, weights and scales: all that a range depends on.

    Names, metadata, declared activation shapes and recorded min/max are left out, so a model keeps its
    fingerprint when ranges are embedded in it or it is converted between Circle and TFLite. Saved range
    files hold this value: what is hashed, and how, must not change.
    """
    digest = hashlib.sha256()

    def add(*facts: object) -> None:
        digest.update(" ".join(map(str, facts)).encode(errors="backslashreplace") + b"\n")

    for subgraph in graph.subgraphs:
        add("subgraph", *subgraph.inputs, "to", *subgraph.outputs)
        for op in subgraph.operators:
            # A newer schema may add options, which old files read as zero.
            options = [f"{name}={value}" for name, value in sorted(op.options.items()) if value]
            add(op.kind, op.custom_code, *op.inputs, "to", *op.outputs, *options, op.custom_options or b"")
        for tensor in subgraph.tensors:
            add(tensor.type)
            if tensor.is_quantized and tensor.quantization:
                add(*tensor.quantization.scale, *tensor.quantization.zero_point, tensor.quantization.axis)
            if tensor.raw is not None and tensor.usage in (Usage.CONSTANT, Usage.VARIABLE):
                add(*tensor.shape)
                digest.update(tensor.raw.data)
    return digest.hexdigest()
