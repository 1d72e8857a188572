"""Small float models that hold every kind of tie, and what the tests measure on them."""

from itertools import pairwise

import numpy as np
from builder import Builder
from quantization.nets import WINDOW, ints, random

from jaxrt.circle import serialize_graph
from jaxrt.ops.quantized.values import dequantize, quantize

POOL = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}


class Net(Builder):
    def layer(self, kind, name, x, filter, shape, *, bias=True, **options):
        table = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D"}.get(kind, "FullyConnected")
        filter = self.constant(np.float32(filter), name=f"{name}_w")
        channels = shape[1] if kind == "FULLY_CONNECTED" and len(shape) == 2 else shape[-1]
        bias = self.constant(0.3 * random(channels, seed=filter), name=f"{name}_b") if bias else None
        window = {} if kind == "FULLY_CONNECTED" else WINDOW
        out = self.tensor(shape, name=name)
        return self.op(kind, [x, filter, bias], f"{table}Options", out=out, **window, **options)

    def then(self, kind, name, inputs, shape, table=None, **options):
        return self.op(kind, inputs, table, out=self.tensor(shape, name=name), **options)


def branching():
    """Two branches that join, padding for a max pool, a reshape, and outputs with fixed scales."""
    net, relu = Net(), {"fused_activation_function": "RELU"}
    x = net.input((1, 4, 4, 2), name="x")
    stem = net.layer("CONV_2D", "stem", x, random(4, 3, 3, 2) / 4, (1, 4, 4, 4), **relu)
    left = net.layer(
        "DEPTHWISE_CONV_2D", "left", stem, random(1, 3, 3, 4) / 3, (1, 4, 4, 4), depth_multiplier=1
    )
    right = net.layer("CONV_2D", "right", stem, random(2, 1, 1, 4) / 2, (1, 4, 4, 2))
    y = net.then("CONCATENATION", "joined", [left, right], (1, 4, 4, 6), "ConcatenationOptions", axis=3)
    y = net.then("MAX_POOL_2D", "pooled", [y], (1, 2, 2, 6), "Pool2DOptions", **POOL)
    y = net.then("RESHAPE", "flat", [y, ints(1, 24)], (1, 24), "ReshapeOptions")
    y = net.layer("FULLY_CONNECTED", "logits", y, random(5, 24) / 8, (1, 5))
    gate = net.then("LOGISTIC", "gate", [y], (1, 5))
    return net.model(net.then("MUL", "gated", [gate, y], (1, 5), "MulOptions"))


def dense(sizes=(12, 16, 6)):
    net = Net()
    y = net.input((1, sizes[0]), name="x")
    for number, (before, after) in enumerate(pairwise(sizes)):
        activation = "RELU" if number < len(sizes) - 2 else "NONE"
        filter = random(after, before) / before**0.5
        y = net.layer(
            "FULLY_CONNECTED", f"d{number}", y, filter, (1, after), fused_activation_function=activation
        )
    return net.model(y)


def correlated(count, *shape, seed=0):
    """Records near a plane that misses the origin, as real ones are; white noise leaves nothing to tune."""
    size = int(np.prod(shape))
    values = random(count, 3, seed=seed) @ random(3, size) + 0.1 * random(count, size, seed=seed) + 1
    return values.reshape(count, *shape)


def file_of(model):
    return bytes(serialize_graph(model.graph))


def real_outputs(model, x):
    """The first output of the integer model itself, for each record."""
    (source,), result = model.inputs, model.outputs[0]
    stored = quantize(x, source) if source.is_quantized else x
    found = np.concatenate([model(record[None])[0] for record in stored])
    return dequantize(found, result) if result.is_quantized else found


def error(model, reference, x):
    expected = real_outputs(reference, x)
    return np.linalg.norm(real_outputs(model, x) - expected) / np.linalg.norm(expected)
