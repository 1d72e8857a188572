"""A subgraph being edited: tensors and operators that point at each other instead of holding indices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .. import Operator, Quantization, Subgraph, Tensor, TensorType, Usage
from ..records import OMITTED

Range = tuple[float, float]


@dataclass(eq=False)
class Value:
    """A tensor. Its `index` is that of the file's tensor which it is or was made from."""

    tensor: Tensor
    producer: "Op | None" = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> TensorType:
        return self.tensor.type

    @property
    def table(self) -> Quantization:
        return self.tensor.quantization or Quantization()

    @property
    def range(self) -> Range | None:
        """The recorded minimum and maximum."""
        table = self.table
        return (min(table.min), max(table.max)) if table.min and table.max else None

    @property
    def is_constant(self) -> bool:
        return self.tensor.usage is Usage.CONSTANT

    @property
    def is_float(self) -> bool:
        return self.type is TensorType.FLOAT32

    @property
    def is_quantized(self) -> bool:
        return self.tensor.is_quantized and self.tensor.dtype.itemsize <= 2

    def update(self, **fields: Any) -> None:
        self.tensor = replace(self.tensor, **fields)

    def set_range(self, bounds: Range) -> None:
        low, high = np.array(bounds, np.float32).tolist()
        self.update(quantization=Quantization(min=(low,), max=(high,)))

    def storing(self, values: np.ndarray, type: TensorType, table: Quantization | None = None) -> "Value":
        """A constant to use in place of this one. Other readers keep the original."""
        tensor = self.tensor.with_data(values, type)
        return Value(replace(tensor, quantization=table, shape_signature=None, usage=Usage.CONSTANT))

    def converted(self, suffix: str, type: TensorType, table: Quantization | None = None) -> "Value":
        """The output of a new QUANTIZE or DEQUANTIZE that reads this tensor."""
        tensor = replace(self.tensor, name=self.name + suffix, type=type, quantization=table)
        result = Value(replace(tensor, raw=None, buffer=0, sparsity=None, usage=Usage.OUTPUT))
        kind = "QUANTIZE" if type.is_integer else "DEQUANTIZE"
        version = 2 if kind == "DEQUANTIZE" and self.type in (TensorType.INT8, TensorType.INT16) else 1
        origin = self.producer.origin if self.producer else None
        result.producer = Op(Operator(kind, (), (), version=version), [self], [result], origin)
        return result


def new_constant(name: str, values: np.ndarray) -> Value:
    return Value(Tensor(name, ())).storing(values, TensorType.of(values.dtype))


@dataclass(eq=False)
class Op:
    """An operator. `origin` is the position of the file's operator which it is or follows."""

    operator: Operator
    inputs: list[Value | None]
    outputs: list[Value]
    origin: int | None

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def activation(self) -> str:
        return str(self.operator.options.get("fused_activation_function", "NONE"))

    @property
    def sources(self) -> list[Value]:
        """The inputs that are not omitted."""
        return [value for value in self.inputs if value]

    @property
    def operands(self) -> list[Value]:
        return self.sources + self.outputs

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def set_options(self, **options: Any) -> None:
        """Change those of `options` that the operator has."""
        known = self.operator.options
        self.operator = replace(self.operator, options={k: options.get(k, v) for k, v in known.items()})


class Draft:
    """To add an operator, have something read its output. One that nothing reads is gone."""

    def __init__(self, subgraph: Subgraph, index: int) -> None:
        self.subgraph, self.index = subgraph, index
        self.values = [Value(tensor) for tensor in subgraph.tensors]
        self.inputs = [self.values[i] for i in subgraph.inputs]
        self.outputs = [self.values[i] for i in subgraph.outputs]
        self.set_aside: set[Op] = set()  # left out even if they have effects
        self._originals = []
        for position, operator in enumerate(subgraph.operators):
            inputs = [None if i == OMITTED else self.values[i] for i in operator.inputs]
            op = Op(operator, inputs, [self.values[i] for i in operator.outputs if i != OMITTED], position)
            self._originals.append(op)
            for value in op.outputs:
                value.producer = op

    def operators(self) -> list[Op]:
        """Those that matter, in the file's order, with each new one just before its first reader."""
        last = [value.producer for value in self.outputs]
        pending = [*last, *(op for op in self._originals if _has_effects(op) and op not in self.set_aside)]
        live: set[Op] = set()
        while pending:
            if (op := pending.pop()) and op not in live:
                live.add(op)
                pending += [value.producer for value in op.sources]
        ordered: dict[Op, None] = {}

        def place(op: Op | None) -> None:
            if op and op in live and op not in ordered:
                for value in op.sources:
                    place(value.producer)
                ordered[op] = None

        for op in (*self._originals, *last):
            place(op)
        return list(ordered)

    def activations(self) -> list[Value]:
        return self.inputs + [value for op in self.operators() for value in op.outputs]

    def readers(self) -> Mapping[Value, set[Op | int]]:
        """For each tensor, the operators that read it and its positions among the outputs."""
        readers: dict[Value, set[Op | int]] = defaultdict(set)
        for op in self.operators():
            for value in op.sources:
                readers[value].add(op)
        for position, value in enumerate(self.outputs):
            readers[value].add(position)
        return readers

    def redirect(self, replacements: Mapping[Value, Value]) -> None:
        """Make every reader of a key read its value. New operators behind the values are not yet readers."""
        for op in self.operators():
            op.inputs = [replacements.get(value, value) if value else None for value in op.inputs]
        self.outputs = [replacements.get(value, value) for value in self.outputs]


def _has_effects(op: Op) -> bool:
    return not op.outputs or bool(op.operator.callees) or any(v.tensor.is_variable for v in op.sources)


def floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_float]
