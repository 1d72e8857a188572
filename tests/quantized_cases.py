"""Many seeded quantized operators in one model, and its agreement with LiteRT."""

from dataclasses import replace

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


def add_weights(c, x, shape, axis, per_channel, type=None):
    """Weights, a bias, and a table that suits the output."""
    dtype = np.uint8 if c.dtype == np.uint8 else np.int8
    scales = c.rng.uniform(0.002, 0.01, shape[axis] if per_channel else 1).astype(np.float32)
    values = c.integers(shape, dtype) >> (4 if type else 0)
    zero_point = c.size(100, 150) if dtype == np.uint8 else 0
    weights = c.constant(values, type, quantization=table(scales * (16 if type else 1), zero_point, axis))
    bias_scales = np.float32(c.table_of(x).scale[0]) * np.float32(c.table_of(weights).scale)
    biases = c.rng.integers(-3000, 3000, shape[axis]).astype(np.int64 if c.dtype == np.int16 else np.int32)
    span = 10 * (values.size / shape[axis]) ** 0.5
    return weights, c.constant(biases, quantization=table(bias_scales)), c.table(span)


def add_lstm(c, batch, steps, depth, cells, parts=""):
    """Keep peepholes apart from a projection: LiteRT sizes them by the output, not by the cell."""
    width = 4 if "projection" in parts else cells

    def constants(count, shape, dtype, scale, shift=0, part=""):
        scales = scale * c.rng.uniform(0.5, 1, count)
        if part not in parts:
            return [None] * count
        made = [c.constant(c.integers(shape, dtype) >> shift, quantization=table(s)) for s in scales]
        return [None, *made[1:]] if "coupled" in parts and count > 1 else made

    time_major, out = "norm" in parts, table(1 / 128, c.size(-9, 9))
    operands = [
        c.x((steps, batch, depth) if time_major else (batch, steps, depth), c.table(3)),
        *constants(4, (cells, depth), np.int8, 0.01),
        *constants(4, (cells, width), np.int8, 0.01),
        *constants(3, (cells,), np.int16, 2e-5, part="peephole"),
        *constants(4, (cells,), np.int32, 1e-4, 20),
        *constants(1, (width, cells), np.int8, 0.005, part="projection"),
        *constants(1, (width,), np.int32, 1e-4, 22, part="projection"),
        c.tensor((batch, width), np.int8, is_variable=True, quantization=out),
        c.tensor((batch, cells), np.int16, is_variable=True, quantization=table(2.0 ** -c.size(10, 13))),
        *constants(4, (cells,), np.int16, 4e-5, part="norm"),
    ]
    options = {"fused_activation_function": "TANH", "time_major": time_major}
    options |= {"cell_clip": 1.5, "proj_clip": 0.7} if "clip" in parts else {}
    c.case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, out, "UnidirectionalSequenceLSTMOptions", **options)
    between = [c.tensor((0,), np.int16, quantization=table(c.rng.uniform(2e-4, 5e-4))) for _ in range(4)]
    between.append(c.tensor((0,), np.int8, quantization=table(0.007, 3) if "projection" in parts else out))
    c.operators[-1] = replace(c.operators[-1], intermediates=tuple(between))
