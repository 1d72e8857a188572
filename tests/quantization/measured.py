"""Float networks whose shapes, ranges and results come from LiteRT, and their quantization."""

from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from builder import Builder
from quantization.nets import WINDOW, ints, random

from jaxrt.circle import parse_graph, serialize_graph
from jaxrt.graph import Graph, Quantization, TensorType
from jaxrt.quantization.passes import quantize_graph
from jaxrt.quantization.schemes import precisions
from jaxrt.quantization.settings import Settings

LOWEST = np.finfo(np.float32).min
OPTIONS = {
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "DIV": "DivOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "GATHER": "GatherOptions",
    "GELU": "GeluOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SPLIT": "SplitOptions",
    "CAST": "CastOptions",
    "ARG_MAX": "ArgMaxOptions",
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX"], "ReducerOptions"),
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D"], "Pool2DOptions"),
}


def interpreter(graph, *inputs, **options):
    """After a run of the kernels that LiteRT's users get without a delegate."""
    lite = Interpreter(
        model_content=serialize_graph(graph, tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        **options,
    )
    lite.allocate_tensors()
    for detail, value in zip(lite.get_input_details(), inputs, strict=True):
        lite.set_tensor(detail["index"], value)
    lite.invoke()
    return lite


def in_litert(graph, *inputs):
    lite = interpreter(graph, *inputs)
    return [lite.get_tensor(detail["index"]) for detail in lite.get_output_details()]


@dataclass(frozen=True)
class Measured:
    graph: Graph
    inputs: list
    outputs: list

    @property
    def names(self):
        return [self.graph.tensors[op.outputs[0]].name for op in self.graph.operators]

    def quantized(self, scheme, target, wide=(), **fields):
        """With float ends, and through a file's bytes."""
        default, wider = precisions(scheme, target)
        ends = dict.fromkeys(["input_types", "output_types"], (TensorType.FLOAT32,))
        settings = Settings(default, faithful=False, **{"layers": dict.fromkeys(wide, wider)} | ends | fields)
        return parse_graph(serialize_graph(quantize_graph(self.graph, settings), tflite=target == "tflite"))

    def decibels(self, found):
        """The signal-to-noise ratio of the worst output."""
        pairs = zip(found, map(np.float64, self.outputs), strict=True)
        return min(10 * np.log10((b**2).sum() / (((a - b) ** 2).sum() + 1e-30)) for a, b in pairs)


class Net(Builder):
    """Calling it adds an operator."""

    def __init__(self):
        super().__init__()
        self.values = []

    def fed(self, values, name="x"):
        self.values.append(values)
        return self.input(values.shape, values.dtype, name)

    def __call__(self, kind, *inputs, name=None, dtype=np.float32, **options):
        inputs = [np.float32(i) if isinstance(i, float) else i for i in inputs]
        out = self.tensor((), dtype, name or f"{kind}{len(self.operators)}")
        return self.op(kind, inputs, OPTIONS.get(kind), out=out, **options)

    def measured(self, *outputs):
        lite = interpreter(self.graph(*outputs), *self.values, experimental_preserve_all_tensors=True)
        for index in (*self.inputs, *(i for op in self.operators for i in op.outputs)):
            values = lite.get_tensor(index)
            table = Quantization(min=(float(values.min()),), max=(float(values.max()),))
            self.tensors[index] = replace(
                self.tensors[index],
                shape=values.shape,
                quantization=table if values.dtype.kind == "f" else None,
            )
        return Measured(self.graph(*outputs), self.values, [lite.get_tensor(i) for i in outputs])


def max_pool(net, x, size=2):
    return net("MAX_POOL_2D", x, **WINDOW | {"padding": "VALID", "filter_width": size, "filter_height": size})


def mobile_net():
    net = Net()
    x = net("TRANSPOSE", net.fed(random(2, 3, 8, 8)), ints(0, 2, 3, 1))
    x = net("HARD_SWISH", net("CONV_2D", x, random(7, 3, 3, 3) / 4, random(7), **WINDOW))
    y = net("DEPTHWISE_CONV_2D", x, random(1, 3, 3, 7) / 3, random(7), depth_multiplier=1, **WINDOW)
    y = net("PRELU", y, random(7, seed=1) / 3)
    gate = net("CONV_2D", net("MEAN", y, ints(1, 2), keep_dims=True), random(7, 1, 1, 7), random(7), **WINDOW)
    y = net("ADD", net("MUL", net("MUL", y, net("LOGISTIC", gate)), random(7, seed=2)), x)
    padding = np.array([[0, 0], [1, 0], [1, 0], [0, 0]], np.int64)
    pooled = max_pool(net, net("PADV2", y, padding, np.float32([-1e9])))
    y = net("CONCATENATION", pooled, net("RELU", y), net("TANH", x), net("NEG", x), axis=3)
    y = net("TRANSPOSE_CONV", ints(2, 8, 8, 4), random(4, 3, 3, 28) / 16, y, **WINDOW)
    y = net("AVERAGE_POOL_2D", y, **WINDOW, filter_width=2, filter_height=2)
    return net.measured(net("FULLY_CONNECTED", net("RESHAPE", y, ints(2, 256)), random(15, 256) / 16, None))


def layer_norm(net, x):
    centred = net("SUB", x, net("MEAN", x, ints(-1), keep_dims=True))
    variance = net("MEAN", net("MUL", centred, centred), ints(-1), keep_dims=True)
    return net("MUL", centred, net("RSQRT", net("ADD", variance, 1e-12)))


def encoder(mask_by="MUL"):
    """One layer of a BERT, with masked mean pooling."""
    net, rng = Net(), np.random.default_rng(0)
    tokens = net.fed(rng.integers(0, 50, (4, 8)), "tokens")
    mask = net.fed(np.int64(np.arange(8) < np.array([[8], [5], [3], [1]])), "mask")
    kept = net("CAST", mask)
    if mask_by == "MUL":
        bias = net("MUL", net("SUB", 1.0, kept), LOWEST)
    elif mask_by == "SELECT_V2":
        bias = net("SELECT_V2", net("CAST", mask, dtype=bool), 0.0, LOWEST)
    else:
        hidden = net("SUB", 1.0, kept)
        bias = net("SELECT_V2", net("CAST", hidden, dtype=bool), LOWEST, hidden)

    def dense(x, seed):
        return net("FULLY_CONNECTED", x, random(16, 16, seed=seed) / 4, random(16) / 4, keep_num_dims=True)

    x = layer_norm(net, net("ADD", net("GATHER", random(50, 16), tokens), random(8, 16)))
    scores = net("MUL", net("BATCH_MATMUL", dense(x, 1), dense(x, 2), adjoint_rhs=True), 0.25)
    shares = net("SOFTMAX", net("ADD", scores, net("RESHAPE", bias, ints(4, 1, 8))), beta=1.0)
    x = layer_norm(net, net("ADD", net("BATCH_MATMUL", shares, dense(x, 3)), x))
    x = net("ADD", net("MUL", x, 1 + random(16) / 4), random(16, seed=1) / 4)
    x = net("ADD", dense(net("GELU", dense(x, 4)), 5), x)
    weights = net("RESHAPE", kept, ints(4, 8, 1))
    mean = net("DIV", net("SUM", net("MUL", x, weights), ints(1)), net("SUM", weights, ints(1)))
    return net.measured(net("TANH", net("DIV", mean, 2.0)))
