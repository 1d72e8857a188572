"""A subgraph being edited: tensors and operators that point at each other instead of holding indices.

An operator is in the draft for as long as something reads an output of it. So to add one, have something
read it; to remove one, redirect its readers. An edit takes time only for what it touches.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from ..records import OMITTED, Operator, Subgraph
from ..tensor import Quantization, Tensor, Usage
from ..types import TensorType

Range = tuple[float, float]
RETURN = "RETURN"  # the kind of the one operator that reads a draft's outputs
_BLOCK_TABLES = ("scales", "zero_points")


@dataclass(eq=False)
class Value:
    """A tensor. Its `index` is that of the file's tensor which it is or was made from.

    `block_tables` are the tensors in which blockwise weights keep their scales and zero points.
    """

    tensor: Tensor
    producer: "Op | None" = field(default=None, repr=False)
    block_tables: Mapping[str, "Value"] = field(default_factory=dict, repr=False)
    uses: dict[tuple["Op", int], None] = field(default_factory=dict, repr=False, init=False)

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
    def readers(self) -> list["Op"]:
        return list(dict.fromkeys(op for op, _ in self.uses))

    @property
    def is_output(self) -> bool:
        return any(op.kind == RETURN for op, _ in self.uses)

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

    def copy(self, **fields: Any) -> "Value":
        """Another tensor like this one, which nothing writes or reads yet."""
        return Value(replace(self.tensor, **fields), None, self.block_tables)

    def set_range(self, bounds: Range) -> None:
        low, high = np.array(bounds, np.float32).tolist()
        self.update(quantization=Quantization(min=(low,), max=(high,)))

    def storing(self, values: np.ndarray, type: TensorType, table: Quantization | None = None) -> "Value":
        """A constant to use in place of this one. Other readers keep the original."""
        tensor = self.tensor.with_data(values, type)
        return Value(replace(tensor, quantization=table, shape_signature=None, usage=Usage.CONSTANT))

    def converted(self, suffix: str, type: TensorType, table: Quantization | None = None) -> "Value":
        """The output of a new QUANTIZE or DEQUANTIZE that reads this tensor."""
        kind = "QUANTIZE" if type.is_integer else "DEQUANTIZE"
        version = 2 if kind == "DEQUANTIZE" and self.type in (TensorType.INT8, TensorType.INT16) else 1
        result = self.copy(name=self.name + suffix, type=type, quantization=table)
        return computed(result, Operator(kind, (), (), version=version), [self])


def new_constant(name: str, values: np.ndarray) -> Value:
    return Value(Tensor(name, ())).storing(values, TensorType.of(values.dtype))


def computed(result: Value, operator: Operator, inputs: Sequence[Value | None]) -> Value:
    """`result`, as the output of a new operator."""
    origin = next((value.producer.origin for value in inputs if value and value.producer), None)
    result.update(raw=None, buffer=0, sparsity=None, is_variable=False, usage=Usage.OUTPUT)
    Op(operator, inputs, [result], origin)
    return result


class Op:
    """An operator. `origin` is the position of the file's operator which it is or follows."""

    def __init__(
        self, operator: Operator, inputs: Iterable[Value | None], outputs: list[Value], origin: int | None
    ) -> None:
        self.operator, self.outputs, self.origin = operator, outputs, origin
        self.intermediates: list[Value] = []
        self.is_live = self.is_pinned = False
        self._inputs = list(inputs)
        for value in outputs:
            value.producer = self

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def options(self) -> Mapping[str, Any]:
        return self.operator.options

    @property
    def activation(self) -> str:
        return str(self.options.get("fused_activation_function", "NONE"))

    @property
    def inputs(self) -> "_Inputs":
        return _Inputs(self)

    @inputs.setter
    def inputs(self, values: Iterable[Value | None]) -> None:
        self._inputs, before = list(values), self._inputs
        if self.is_live:
            self._move_uses(dict(enumerate(before)), dict(enumerate(self._inputs)))

    @property
    def sources(self) -> list[Value]:
        """The inputs that are not omitted."""
        return [value for value in self._inputs if value]

    @property
    def operands(self) -> list[Value]:
        return self.sources + self.outputs

    @property
    def has_effects(self) -> bool:
        return (
            not self.outputs or bool(self.operator.callees) or any(v.tensor.is_variable for v in self.sources)
        )

    def input(self, position: int) -> Value | None:
        return self._inputs[position] if position < len(self._inputs) else None

    def set_options(self, **options: Any) -> None:
        """Change those of `options` that the operator has."""
        self.operator = replace(
            self.operator, options={k: options.get(k, v) for k, v in self.options.items()}
        )

    def become(self, operator: Operator, inputs: Iterable[Value | None]) -> None:
        """Compute the same outputs in another way. They keep their names and their readers."""
        self.operator, self.inputs = operator, inputs

    def pin(self, is_pinned: bool = True) -> None:
        """A pinned operator stays although nothing reads it."""
        self.is_pinned = is_pinned
        _update_liveness([self])

    def _move_uses(self, before: Mapping[int, Value | None], after: Mapping[int, Value | None]) -> None:
        for position, value in before.items():
            if value:
                del value.uses[self, position]
        for position, value in after.items():
            if value:
                value.uses[self, position] = None
        # The new ones first: what both lead back to then never drops out.
        for values in (after, before):
            _update_liveness([value.producer for value in values.values() if value])


class _Inputs(Sequence[Value | None]):
    """An operator's inputs. Assigning to them keeps each tensor's `uses` true."""

    def __init__(self, op: Op) -> None:
        self._op = op

    def __len__(self) -> int:
        return len(self._op._inputs)

    def __iter__(self) -> Iterator[Value | None]:
        return iter(self._op._inputs)

    def __getitem__(self, position: Any) -> Any:
        return self._op._inputs[position]

    def __setitem__(self, position: int, value: Value | None) -> None:
        op = self._op
        before, op._inputs[position] = op._inputs[position], value
        if op.is_live:
            op._move_uses({position: before}, {position: value})


def _update_liveness(pending: list[Op | None]) -> None:
    while pending:
        op = pending.pop()
        if op is None or op.is_live == (op.is_pinned or any(value.uses for value in op.outputs)):
            continue
        op.is_live = not op.is_live
        for position, value in enumerate(op._inputs):
            if value and op.is_live:
                value.uses[op, position] = None
            elif value:
                del value.uses[op, position]
        pending += [value.producer for value in op.sources]


class Draft:
    """`values` and `originals` are the file's tensors and operators by position, in use or not."""

    def __init__(self, subgraph: Subgraph, index: int = 0) -> None:
        self.subgraph, self.index = subgraph, index
        self.values = values = [Value(tensor) for tensor in subgraph.tensors]
        for value in values:
            links = {key: value.table.details.get(key, OMITTED) for key in _BLOCK_TABLES}
            value.block_tables = {key: values[i] for key, i in links.items() if 0 <= i < len(values)}
        self.originals = []
        for position, operator in enumerate(subgraph.operators):
            inputs = [None if i == OMITTED else values[i] for i in operator.inputs]
            op = Op(operator, inputs, [values[i] for i in operator.outputs if i != OMITTED], position)
            op.intermediates = [values[i] for i in operator.intermediates]
            op.pin(op.has_effects)
            self.originals.append(op)
        self.inputs = [values[i] for i in subgraph.inputs]
        self._return = Op(Operator(RETURN, (), ()), [values[i] for i in subgraph.outputs], [], None)
        self._return.pin()

    @property
    def outputs(self) -> Sequence[Value]:
        return cast(list[Value], self._return._inputs).copy()

    @outputs.setter
    def outputs(self, values: Iterable[Value]) -> None:
        self._return.inputs = values

    def operators(self) -> list[Op]:
        """In the file's order, with each new one just before its first reader."""
        ordered: dict[Op, None] = {}
        pending = [(op, False) for op in reversed([*self.originals, self._return]) if op.is_live]
        while pending:
            op, is_ready = pending.pop()
            if is_ready:
                ordered[op] = None
            elif op not in ordered:
                pending.append((op, True))
                pending += [(value.producer, False) for value in reversed(op.sources) if value.producer]
        return list(ordered)[:-1]

    def activations(self) -> list[Value]:
        return self.inputs + [value for op in self.operators() for value in op.outputs]

    def redirect(self, replacements: Mapping[Value, Value]) -> None:
        """Make every reader of a key read its value. New operators behind the values are not yet readers."""
        for (op, position), new in [(use, new) for old, new in replacements.items() for use in old.uses]:
            op.inputs[position] = new


def floats(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.is_float]
