"""Give an integer graph float inputs and outputs, by a QUANTIZE or DEQUANTIZE at each."""

from dataclasses import replace

from ..graph import Graph, TensorType
from ..graph.edit.draft import Draft, Value
from ..graph.edit.opening import close_drafts
from ..graph.names import unique_names
from ..ops.quantized.via_float import is_real

_STORED = "_stored"


def with_unique_names(graph: Graph) -> Graph:
    """So that parameters keep their names when an edit renumbers the tensors."""
    return graph.with_tensors(
        {(s, i): replace(graph.subgraphs[s].tensors[i], name=n) for (s, i), n in unique_names(graph).items()}
    )


def with_float_ends(graph: Graph, entry: int) -> Graph:
    """The float ends take over the names of the integer ones."""
    named = with_unique_names(graph)
    drafts = [Draft(subgraph, index) for index, subgraph in enumerate(named.subgraphs)]
    draft = drafts[entry]
    inputs = [value for value in draft.inputs if is_real(value.tensor)]
    draft.redirect({value: value.converted(_STORED, value.type, value.table) for value in inputs})
    for value in inputs:
        value.update(type=TensorType.FLOAT32, quantization=None)
    outputs = {value: _dequantized(value) for value in dict.fromkeys(draft.outputs) if is_real(value.tensor)}
    draft.outputs = [outputs.get(value, value) for value in draft.outputs]
    # TFLite's metadata tells applications how to normalize for the old types.
    metadata = tuple(entry for entry in named.metadata if entry.name != "TFLITE_METADATA")
    return close_drafts(replace(named, metadata=metadata), drafts)


def _dequantized(value: Value) -> Value:
    result = value.converted("", TensorType.FLOAT32)
    value.update(name=value.name + _STORED)
    return result
