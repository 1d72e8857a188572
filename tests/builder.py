"""Small models for tests, and LiteRT's answer for them."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.circle.dialects import CIRCLE
from jaxrt.circle.tables import table_class, to_fields
from jaxrt.graph import Graph, Operator, Subgraph, Tensor, TensorType


class Builder:
    """Collects one subgraph. Tensors are passed around as indices; arrays become constants."""

    def __init__(self):
        self.tensors, self.operators, self.inputs = [], [], []

    def tensor(self, shape=(), dtype=np.float32, name=None, **fields):
        type = dtype if isinstance(dtype, TensorType) else TensorType.of(dtype)
        if -1 in shape:
            fields["shape_signature"], shape = tuple(shape), [abs(size) for size in shape]
        self.tensors.append(Tensor(name or f"t{len(self.tensors)}", tuple(shape), type, **fields))
        return len(self.tensors) - 1

    def input(self, shape, dtype=np.float32, name=None, **fields):
        self.inputs.append(self.tensor(shape, dtype, name, **fields))
        return self.inputs[-1]

    def constant(self, values, dtype=None, name=None, **fields):
        values = np.asarray(values)
        index = self.tensor(values.shape, dtype or values.dtype, name, **fields)
        self.tensors[index] = self.tensors[index].with_data(values)
        return index

    def op(self, kind, inputs, table=None, *, out=None, custom_options=None, version=1, **options):
        """`out` is a tensor or a list of them; by default, a new one of the first input's type."""
        inputs = [-1 if i is None else i if type(i) is int else self.constant(i) for i in inputs]
        if out is None:
            out = self.tensor((), self.tensors[inputs[0]].type)
        if table:
            options = to_fields(table, table_class(table)(), CIRCLE.type_codes) | options
        kind, _, custom_code = kind.partition(":")
        outputs = tuple(out) if isinstance(out, list) else (out,)
        self.operators.append(
            Operator(
                kind, tuple(inputs), outputs, table, options, custom_code or None, custom_options, version
            )
        )
        return out

    def subgraph(self, *outputs):
        return Subgraph(tuple(self.tensors), tuple(self.operators), tuple(self.inputs), outputs)

    def graph(self, *outputs, others=(), **fields):
        return Graph((self.subgraph(*outputs), *others), **fields)

    def model(self, *outputs, **fields):
        """Through a file's bytes, as a user's model comes."""
        return jaxrt.load(serialize_graph(self.graph(*outputs, **fields)))


def litert(graph, *inputs):
    """The outputs of LiteRT's reference kernels."""
    interpreter = Interpreter(
        model_content=serialize_graph(graph, tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    for index, value in zip(indices, inputs, strict=True):
        interpreter.resize_tensor_input(index, np.shape(value))
    interpreter.allocate_tensors()
    for index, value in zip(indices, inputs, strict=True):
        interpreter.set_tensor(index, value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
