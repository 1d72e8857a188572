"""Make a model mark its own output on the device: choose the output, and pass the labels in beside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..errors import DataError, UnsupportedError, quoted
from ..graph import Graph, Subgraph, Tensor, TensorType
from ..graph.edit.draft import Draft, Value
from ..graph.edit.opening import close_drafts
from ..graph.names import Candidate, find
from ..ops.quantized.via_float import is_real
from ..runtime.float_ends import with_unique_names
from ..runtime.frame import Result
from .metrics import record_cosines, sums_of
from .task_metrics import PERPLEXITY, Marks, marks_of

_COMPARED_VALUES = 1 << 18  # of a record's output; a language model's has millions
_ONLY_MOVE = ("QUANTIZE", "DEQUANTIZE", "CAST", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")


def output_named(outputs: Sequence[Tensor], wanted: str | int) -> int:
    """The position of the output that has this position, this name, or this part of a name."""
    if not str(wanted).isdecimal():
        listed = f"it has {', '.join(quoted(tensor.name) for tensor in outputs)}"
        return find(wanted, [Candidate(tensor.name) for tensor in outputs], "the model has no output", listed)
    if int(wanted) >= len(outputs):
        raise DataError(f"there is no output {wanted}: the model has {len(outputs)}, counted from 0")
    return int(wanted)


def likely_outputs(outputs: Sequence[Tensor], metric: str | None) -> list[int]:
    """The positions of those whose declared shapes suit the metric; if none does, all."""

    def suits(tensor: Tensor) -> bool:
        long_axes = sum(length != 1 for length in tensor.shape)
        if metric == PERPLEXITY:
            return len(tensor.shape) == 3
        return metric is None or long_axes == (1 if _holds_scores(tensor) else 0)

    if not outputs:
        raise UnsupportedError("the model has no output to score")
    return [position for position, tensor in enumerate(outputs) if suits(tensor)] or [*range(len(outputs))]


def _holds_scores(tensor: Tensor) -> bool:
    """On a single wide integer, such as ARG_MAX gives, a table is a leftover."""
    return tensor.type.is_float or is_real(tensor) or (tensor.is_quantized and tensor.size > 1)


def is_probability(subgraph: Subgraph, tensor: Tensor) -> bool:
    while tensor.defined_by is not None:
        op = subgraph.operators[tensor.defined_by]
        if op.kind not in _ONLY_MOVE:
            return op.kind == "SOFTMAX"
        tensor = subgraph.tensors[op.inputs[0]]
    return False


def with_labels(graph: Graph, entry: int, position: int) -> Graph:
    """It takes the labels as a last input, and gives them back after the real values of one output."""
    graph = replace(with_unique_names(graph), signatures=())
    drafts = [Draft(subgraph, index) for index, subgraph in enumerate(graph.subgraphs)]
    output = drafts[entry].outputs[position]
    if not output.type.is_numeric or output.tensor.dtype.kind == "c":
        raise UnsupportedError(f"output {output.tensor.describe()} holds neither scores nor class numbers")
    if output.tensor.is_quantized and _holds_scores(output.tensor):
        output = output.converted("_real", TensorType.FLOAT32)
    labels = Value(Tensor("jaxrt/labels", (1,), TensorType.INT32, shape_signature=(-1,)))
    drafts[entry].inputs.append(labels)
    drafts[entry].outputs = [output, labels]
    return close_drafts(graph, drafts)


class Marked(NamedTuple):
    """What leaves the device for a record."""

    marks: Marks
    values: Any  # the output's, or a sample of them, for comparing models
    size: Any  # the output's


@dataclass(frozen=True)
class Marker:
    """Finishes a record of a `with_labels` graph."""

    metric: str | None
    is_probability: bool
    is_compared: bool

    def __call__(self, result: Result) -> Marked:
        output, labels = map(jnp.asarray, result.outputs)
        step = max(1, -(-output.size // _COMPARED_VALUES))
        while math.gcd(step, output.size or 1) > 1:  # so that every class and channel gets its turn
            step += 1
        values = output.reshape(-1)[::step] if self.is_compared else np.zeros(0)
        return Marked(
            marks_of(output, labels, self.metric, self.is_probability), values, np.int32(output.size)
        )


class Likeness:
    """How like the first model's output another's is. Nothing is defined if their sizes ever differ."""

    def __init__(self) -> None:
        self._is_defined, self._has_classes = True, False
        self._cosines = self._records = self._agreeing = self._rows = 0.0

    def add(self, first: Marked, other: Marked) -> None:
        """Both are stacked over the same records."""
        (ours, a, our_size), (theirs, b, their_size) = first, other
        self._is_defined &= (
            bool(our_size[0] == their_size[0]) and ours.predicted.shape == theirs.predicted.shape
        )
        if self._is_defined:
            self._has_classes = ours.classes[0] != 1
            self._agreeing += ((ours.predicted == theirs.predicted) & (ours.predicted >= 0)).sum()
            self._rows += ours.predicted.size
            self._cosines += record_cosines(sums_of(a.astype(np.float64), b.astype(np.float64))[0]).sum()
            self._records += len(a)

    @property
    def agreement(self) -> float | None:
        return (
            float(self._agreeing / self._rows)
            if self._is_defined and self._has_classes and self._rows
            else None
        )

    @property
    def cosine(self) -> float | None:
        return float(self._cosines / self._records) if self._is_defined and self._records else None
