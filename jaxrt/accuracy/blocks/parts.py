"""Run some operators of a draft as a model. Parts that differ only in their weights share compiled code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

from ...graph import Graph, Subgraph, Usage
from ...graph.edit.draft import Op, Value
from ...graph.records import OMITTED
from ...runtime.executable import Executable
from ...runtime.model import Model, executable_of

Constants = Mapping[tuple[Op, int], Value]
"""What an operator is to read at a position, in place of its own constant."""
OWN: Constants = MappingProxyType({})


class Parts:
    def __init__(self) -> None:
        self._known: dict[Executable, Model] = {}

    def __len__(self) -> int:
        return len(self._known)

    def model(
        self, ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value], constants: Constants = OWN
    ) -> Model:
        model = Model(_anonymous(ops, inputs, outputs, constants))
        executable = executable_of(model)
        return self._known.setdefault(executable, model).with_params(executable.stored_params())


def _anonymous(
    ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value], constants: Constants
) -> Graph:
    """Tensors are numbered and named in the order of their use, and a constant anew for each use."""
    tensors: list[Value] = list(inputs)
    numbers = {value: number for number, value in enumerate(inputs)}

    def number(value: Value | None) -> int:
        if value and (value.is_constant or value not in numbers):
            numbers[value] = len(tensors)
            tensors.append(value)
        return numbers[value] if value else OMITTED

    operators = tuple(
        replace(
            op.operator,
            inputs=tuple(number(constants.get((op, p), value)) for p, value in enumerate(op.inputs)),
            outputs=tuple(map(number, op.outputs)),
            code_index=None,
            debug_metadata_index=-1,
        )
        for op in ops
    )
    renamed = tuple(
        replace(value.tensor, name=str(n), buffer=0, quantization=None, usage=Usage.UNDEFINED)
        for n, value in enumerate(tensors)
    )
    ends = (tuple(numbers[value] for value in side) for side in (inputs, outputs))
    return Graph((Subgraph(renamed, operators, next(ends), next(ends)),))
