"""Many seeded quantized operators in one model, and its agreement with LiteRT."""

import jax
import numpy as np
from agreement import assert_same
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from builder import Builder, litert

from jaxrt.circle import serialize_graph
from jaxrt.graph import Quantization


def table(scale, zero_point=0, axis=0):
    scales, zero_points = np.broadcast_arrays(np.ravel(scale).astype(np.float32), zero_point)
    return Quantization(tuple(scales.tolist()), tuple(zero_points.tolist()), axis=axis)


class Cases(Builder):
    """Each operator gets inputs of its own, with two records of random values."""

    def __init__(self, dtype, rng=None):
        super().__init__()
        self.dtype, self.rng = np.dtype(dtype), rng or np.random.default_rng(0)
        self.records, self.outputs = [], []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def integers(self, shape, dtype=None):
        bounds = np.iinfo(dtype or self.dtype)
        return self.rng.integers(bounds.min, bounds.max + 1, shape).astype(bounds.dtype)

    def table(self, span=8.0, zero_point=None):
        """Covers about `span` real units."""
        if zero_point is None:
            zero_point = 0 if self.dtype == np.int16 else int(self.integers(()))
        return table(span * self.rng.uniform(0.5, 1.5) / 256**self.dtype.itemsize, zero_point)

    def x(self, shape, quantization=None, records=None):
        self.records.append(
            self.integers((2, *shape)) if records is None else np.asarray(records, self.dtype)
        )
        return self.input(shape, self.dtype, quantization=quantization or self.table())

    def case(self, kind, inputs, quantization, options=None, dtype=None, **fields):
        out = self.tensor((), dtype or self.dtype, quantization=quantization)
        self.outputs.append(self.op(kind, inputs, options, out=out, **fields))
        return out

    def table_of(self, index):
        return self.tensors[index].quantization

    def first(self):
        return [records[0] for records in self.records]

    def run(self):
        return [np.asarray(output) for output in self.model(*self.outputs)(*self.first())]

    def agree_with_litert(self, optimized=False, eager=False):
        """Called directly, and batched inside a caller's jit. An eager run compiles every primitive."""
        graph, model = self.graph(*self.outputs), self.model(*self.outputs)
        oracle = litert_optimized if optimized else litert
        expected = [oracle(graph, *(records[r] for records in self.records)) for r in range(2)]
        runs = {
            "jitted": (model(*self.first()), expected[0]),
            "batched": (jax.jit(jax.vmap(model))(*self.records), map(np.stack, zip(*expected, strict=True))),
        }
        if eager:
            with jax.disable_jit():
                runs["eager"] = (model(*self.first()), expected[0])
        for how, (found, wanted) in runs.items():
            for index, *pair in zip(self.outputs, found, wanted, strict=True):
                assert_same(
                    *pair, tolerance=0, label=f"{how}: {graph.operators[graph.tensors[index].defined_by]}"
                )


def litert_optimized(graph, *inputs):
    """The kernels that ONE's interpreter calls for some uint8 operators."""
    interpreter = Interpreter(
        model_content=serialize_graph(graph, tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def ints(*values):
    return np.array(values, np.int32)
