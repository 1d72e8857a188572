"""An operator together with its graph, so that a kernel can see its tensors."""

from dataclasses import dataclass

from ...errors import quoted
from ...graph import Graph, Operator, Tensor


@dataclass(frozen=True, eq=False)
class Node:
    graph: Graph
    subgraph: int
    position: int

    @property
    def operator(self) -> Operator:
        return self.graph.subgraphs[self.subgraph].operators[self.position]

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        tensors = self.graph.subgraphs[self.subgraph].tensors
        return tuple(tensors[index] if index >= 0 else None for index in self.operator.inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        tensors = self.graph.subgraphs[self.subgraph].tensors
        return tuple(tensors[index] for index in self.operator.outputs if index >= 0)

    def describe(self) -> str:
        where = f" of subgraph {self.subgraph}" if self.subgraph else ""
        output = f", output {quoted(self.outputs[0].name)}" if self.outputs else ""
        return f"operator {self.position}{where} ({self.operator.label}{output})"
