"""Float models for the quantizer's tests, and ways to look at the results."""

import numpy as np
from builder import Builder

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.ops.quantized.values import real_values

FLOAT_ENDS = {"input_type": "float32", "output_type": "float32"}
PLAIN = {"effort": "none", "force": True}  # ONE's or TFLite's own bits, and no trial run
WINDOW = {"padding": "SAME", "stride_w": 1, "stride_h": 1}


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


class Recorded(Builder):
    """Builds a model with ranges already on it."""

    def ranged(self, name, low, high, shape=(1, 4)):
        low, high = np.float32([low, high]).tolist()
        return self.tensor(shape, name=name, quantization=Quantization(min=(low,), max=(high,)))

    def source(self, name, low, high, shape=(1, 4)):
        self.inputs.append(self.ranged(name, low, high, shape))
        return self.inputs[-1]

    def dense(self, x, name, low, high, weights=None, bias=None):
        weights = self.constant(random(4, 4) if weights is None else weights, name=f"{name}_w")
        bias = self.constant(random(4) if bias is None else bias, name=f"{name}_b")
        out = self.ranged(name, low, high)
        return self.op("FULLY_CONNECTED", [x, weights, bias], "FullyConnectedOptions", out=out)


def chain(**fields):
    """x -> a -> b -> c, three dense layers."""
    net = Recorded()
    y = net.dense(net.dense(net.dense(net.source("x", -1, 3), "a", -8, 8), "b", -20, 30), "c", -60, 60)
    return net.model(y, **fields)


def conv_net():
    """No ranges; a convolution without bias, and an unknown batch size."""
    net = Builder()
    x = net.input((-1, 6, 6, 2), name="x")
    filter = net.constant(random(3, 3, 3, 2), name="filter")
    y = net.op(
        "CONV_2D", [x, filter, None], "Conv2DOptions", out=net.tensor((-1, 6, 6, 3), name="conv"), **WINDOW
    )
    return net.model(net.op("RELU", [y], out=net.tensor((-1, 6, 6, 3), name="y")))


def named(model, name):
    (tensor,) = (t for subgraph in model.graph.subgraphs for t in subgraph.tensors if t.name == name)
    return tensor


def real(model, name):
    return real_values(named(model, name))


def table(model, name):
    tensor = named(model, name)
    return str(tensor.type), *tensor.quantization.scale, *tensor.quantization.zero_point


def single(value):
    return float(np.float32(value))


def steps(model, subgraph=0):
    """Each operator's kind, with the name and type of its output."""
    subgraph = model.graph.subgraphs[subgraph]
    outputs = [subgraph.tensors[op.outputs[0]] for op in subgraph.operators]
    return [f"{op.kind} {t.name} {t.type}" for op, t in zip(subgraph.operators, outputs, strict=True)]


def quantized(model, **options):
    """Through a file's bytes, which validates the result."""
    return jaxrt.load(jaxrt.circle.serialize_graph(jaxrt.quantize(model, **options).graph))
