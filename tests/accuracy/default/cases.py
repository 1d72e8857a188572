"""Small float models with records, whose shapes and results come from LiteRT."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import optimized
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from quantization.one_verifier import verify

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.circle.runnable import check_litert_can_run
from jaxrt.graph import Graph, Quantization, TensorType, Usage

TARGETS = ("circle", "tflite")
UNSEEN = 16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def bounded(*shape):
    """A few records show all of their range, so no result depends on a lucky draw."""
    return normal(*shape).clip(-1.5, 1.5)


def decibels(found, expected):
    expected = np.float64(expected)
    return 10 * np.log10(np.square(expected).sum() / (np.square(found - expected).sum() + 1e-300))


def interpreter(graph, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, **options):
    lite = Interpreter(
        model_content=serialize_graph(graph, tflite=True),
        experimental_op_resolver_type=kernels,
        **options,
    )
    lite.allocate_tensors()
    return lite


def stored(x, tensor):
    if not tensor.is_quantized:
        return x
    table, limits = tensor.quantization, np.iinfo(tensor.dtype)
    steps = np.round(x / table.scale[0]) + table.zero_point[0]
    return np.clip(steps, limits.min, limits.max).astype(tensor.dtype)


def real(y, tensor):
    table = tensor.quantization
    return (np.float64(y) - table.zero_point[0]) * table.scale[0] if tensor.is_quantized else np.asarray(y)


def in_litert(graph, records, tensors=None, **options):
    """The real values of these tensors, or of the outputs, stacked by record."""
    lite, subgraph = interpreter(graph, experimental_preserve_all_tensors=True, **options), graph.subgraphs[0]
    tensors, found = tensors or subgraph.output_tensors, []
    for record in records:
        for tensor, x in zip(subgraph.input_tensors, record, strict=True):
            lite.set_tensor(tensor.index, stored(x, tensor))
        lite.invoke()
        found.append([real(lite.get_tensor(tensor.index), tensor) for tensor in tensors])
    return [np.array(column) for column in zip(*found, strict=True)]


def activations(graph, records, **options):
    tensors = [t for t in graph.tensors if t.usage in (Usage.INPUT, Usage.OUTPUT)]
    return dict(zip((t.name for t in tensors), in_litert(graph, records, tensors, **options), strict=True))


def outputs(model, records, target):
    """Of an integer model, which must be fit for its target."""
    if target == "tflite":
        check_litert_can_run(model.graph)
        return in_litert(model.graph, records)
    verify(model.graph, [TensorType.UINT8, TensorType.UINT4])
    found = [model(*map(stored, record, model.inputs)) for record in records]
    return [real(np.array(y), t) for y, t in zip(zip(*found, strict=True), model.outputs, strict=True)]


@dataclass(frozen=True)
class Case:
    graph: Graph
    records: list
    unseen: list

    @cached_property
    def model(self):
        return jaxrt.load(serialize_graph(self.graph))

    @cached_property
    def expected(self):
        return in_litert(self.graph, self.unseen)

    @cached_property
    def recorded(self):
        """With the extremes of the records on its tensors."""
        found, tensors = activations(self.graph, self.records), {}
        for t in (t for t in self.graph.tensors if t.name in found and t.type.is_float):
            table = Quantization(min=(float(found[t.name].min()),), max=(float(found[t.name].max()),))
            tensors[0, t.index] = replace(t, quantization=table)
        return jaxrt.load(serialize_graph(self.graph.with_tensors(tensors)))

    @cached_property
    def ranges(self):
        return jaxrt.calibrate(self.model, self.records)

    def quantized(self, source="records", **options):
        """Through a file's bytes. `source` is "records", "ranges" or "recorded"."""
        given = [self.recorded] if source == "recorded" else [self.model, getattr(self, source)]
        graph = jaxrt.quantize(*given, **options).graph
        return jaxrt.load(serialize_graph(graph, tflite=options.get("target") == "tflite"))

    def decibels(self, model, target):
        """Of the worst output, on records that were not calibrated on."""
        return min(map(decibels, outputs(model, self.unseen, target), self.expected))


class Net(optimized.Net):
    def named(self, name, index):
        self.tensors[index] = replace(self.tensors[index], name=name)
        return index

    def depthwise(self, x, depth, multiplier=1, **options):
        operands = self.weights(1, 3, 3, depth * multiplier) / 3, self.weights(depth * multiplier)
        options |= optimized.window()
        return self.DEPTHWISE_CONV_2D(x, *operands, depth_multiplier=multiplier, **options)

    def case(self, outputs, *inputs, **fields):
        """Each of `inputs` is stacked by record. The last `UNSEEN` are kept from calibration."""
        records, graph = list(zip(*inputs, strict=True)), self.graph(*outputs, **fields)
        found = activations(graph, records[:1])
        shaped = {
            (0, t.index): replace(t, shape=found[t.name].shape[1:]) for t in graph.tensors if t.name in found
        }
        return Case(graph.with_tensors(shaped), records[:-UNSEEN], records[-UNSEEN:])


@cache
def mobile():
    """An inverted residual block whose channels differ in size as they do behind a folded batch norm."""
    net, window = Net(), optimized.window()
    sizes = np.geomspace(1, 200, 8, dtype=np.float32)
    x = net.named("stem", net.conv(net.input((1, 4, 4, 8), name="x"), 8, channels=8))
    y = net.named("expand", net.conv(x, 8, channels=8, size=1))
    y = net.named("relu", net.RELU(net.named("norm", net.MUL(y, sizes))))
    y = net.DEPTHWISE_CONV_2D(
        y, net.weights(1, 3, 3, 8) / sizes, net.weights(8), depth_multiplier=1, **window
    )
    y = net.named("swish", net.HARD_SWISH(net.named("depthwise", y)))
    y = net.named("sum", net.ADD(net.named("project", net.conv(y, 8, channels=8, size=1)), x))
    logits = net.named("logits", net.dense(net.RESHAPE(y, (1, 128)), 128, channels=10, keep=False))
    return net.case([logits], normal(56, 1, 4, 4, 8))


@cache
def quantized_mobile():
    return mobile().quantized(target="tflite")


def uneven(net, x):
    """Two layers, with channels between them that only scaling saves. `x` has 4 channels."""
    sizes = np.geomspace(1, 300, 6, dtype=np.float32)
    x = net.FULLY_CONNECTED(x, net.weights(6, 4) * sizes[:, None], sizes, act="RELU", keep_num_dims=True)
    return net.FULLY_CONNECTED(x, net.weights(4, 6) / sizes, net.weights(4), keep_num_dims=True)


@cache
def two_layers():
    net = Net()
    return net.case([net.named("y", uneven(net, net.input((1, 4), name="x")))], bounded(56, 1, 4))


@cache
def dense(count=64):
    net = Net()
    y = net.named("y", net.dense(net.input((1, 16), name="x"), 16, channels=8))
    return net.case([y], normal(count + UNSEEN, 1, 16))
