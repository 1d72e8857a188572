"""Operators, subgraphs and the whole graph. Change one with `dataclasses.replace`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import printable
from .tensor import Tensor, Usage

OMITTED = -1
_SUBGRAPH_OPTIONS = (
    "then_subgraph_index",
    "else_subgraph_index",
    "cond_subgraph_index",
    "body_subgraph_index",
    "init_subgraph_index",
    "decomposition_subgraph_index",
)


@dataclass(frozen=True)
class OperatorCode:
    kind: str
    custom_code: str | None = None
    version: int = 1


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is the schema's name, such as CONV_2D. An input of -1 is omitted.

    `options` has the schema's fields in snake case. Enumerations are given by name ("SAME", "RELU6"),
    element types as `TensorType`, and vectors as tuples.
    """

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options_type: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    custom_code: str | None = None
    custom_options: bytes | None = field(default=None, repr=False)
    version: int = 1

    # Kept only so that saving loses nothing.
    code_index: int | None = field(default=None, repr=False)
    has_options_table: bool = field(default=True, repr=False)
    custom_options_format: int = field(default=0, repr=False)
    intermediates: tuple[int, ...] = field(default=(), repr=False)
    mutating_inputs: tuple[bool, ...] = field(default=(), repr=False)
    debug_metadata_index: int = field(default=-1, repr=False)

    @property
    def code(self) -> OperatorCode:
        return OperatorCode(self.kind, self.custom_code, self.version)

    @property
    def label(self) -> str:
        """The kind as users read it: CONV_2D, or CUSTOM:Erf."""
        return f"CUSTOM:{printable(self.custom_code or '')}" if self.kind == "CUSTOM" else self.kind

    @property
    def callees(self) -> tuple[int, ...]:
        """The subgraphs that this operator runs."""
        return tuple(self.options[name] for name in _SUBGRAPH_OPTIONS if name in self.options)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Tensors, and operators in execution order. Making one works out each tensor's use and definition."""

    tensors: tuple[Tensor, ...] = field(repr=False)
    operators: tuple[Operator, ...] = field(repr=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str | None = None
    data_format: int = field(default=0, repr=False)
    debug_metadata_index: int = field(default=-1, repr=False)

    def __post_init__(self) -> None:
        writer: dict[int, int] = {}
        readers: dict[int, list[int]] = defaultdict(list)
        for position, operator in enumerate(self.operators):
            writer.update(dict.fromkeys(operator.outputs, position))
            for index in dict.fromkeys(operator.inputs):
                readers[index].append(position)
        inputs = set(self.inputs)
        linked = tuple(
            replace(
                tensor,
                index=index,
                usage=_usage(tensor, index in inputs, index in writer),
                defined_by=writer.get(index),
                used_by=tuple(readers[index]),
            )
            for index, tensor in enumerate(self.tensors)
        )
        object.__setattr__(self, "tensors", linked)

    @property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[index] for index in self.inputs)

    @property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[index] for index in self.outputs)


def _usage(tensor: Tensor, is_input: bool, is_written: bool) -> Usage:
    if is_input:
        return Usage.INPUT
    if is_written:
        return Usage.OUTPUT
    if tensor.is_variable:
        return Usage.VARIABLE
    return Usage.CONSTANT if tensor.raw is not None or 0 in tensor.shape else Usage.UNDEFINED


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, with (name, tensor index) pairs for its inputs and outputs."""

    key: str
    subgraph: int
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Metadata:
    name: str
    raw: np.ndarray | None = field(repr=False)
    buffer: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[Signature, ...] = ()
    metadata: tuple[Metadata, ...] = ()
    description: str | None = None

    # Kept only so that saving loses nothing, numbering included.
    version: int = field(default=0, repr=False)
    operator_codes: tuple[OperatorCode, ...] = field(default=(), repr=False)
    buffer_count: int = field(default=1, repr=False)
    loose_buffers: Mapping[int, np.ndarray] = field(default_factory=dict, repr=False)
    metadata_buffers: tuple[int, ...] = field(default=(), repr=False)
    trailer: bytes = field(default=b"", repr=False)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The tensors of the first subgraph."""
        return self.subgraphs[0].tensors

    @property
    def operators(self) -> tuple[Operator, ...]:
        """The operators of the first subgraph."""
        return self.subgraphs[0].operators

    def with_tensors(self, changed: Mapping[tuple[int, int], Tensor]) -> "Graph":
        """A copy in which the tensors at the given (subgraph, index) places are replaced."""
        subgraphs = tuple(
            replace(subgraph, tensors=tuple(changed.get((s, t.index), t) for t in subgraph.tensors))
            for s, subgraph in enumerate(self.subgraphs)
        )
        return replace(self, subgraphs=subgraphs)

    def reachable(self, entry: int) -> list[int]:
        """`entry`, then every subgraph that it may run."""
        found, seen = [entry], {entry}
        for index in found:
            for operator in self.subgraphs[index].operators:
                found.extend(c for c in dict.fromkeys(operator.callees) if c not in seen)
                seen.update(operator.callees)
        return found
