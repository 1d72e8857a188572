"""Well-known networks with seeded random weights, so that a benchmark or a test needs no download.

A `small` one has every kind of layer of the real one, but fewer and narrower layers.
"""

import math

import numpy as np
from sketch import Sketch

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Graph

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_VOCABULARY = 1024
STACK_DEPTH = 16
# Expansion, channels, repeats and first stride of each of MobileNetV2's stages.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def resnet18(small: bool = False) -> Graph:
    """As TICO exports it: NCHW, a pair of transposes round each window, batch norm as MUL and ADD."""
    s = Sketch()

    def normed_conv(x: int, channels: int, size: int, stride: int, activation: str) -> int:
        x = s.transpose(x, _TO_NHWC)
        if stride > 1 and size > 1:  # PyTorch pads both sides alike, which SAME then does not
            x = s.pad(x, size // 2)
        x = s.transpose(s.conv(x, channels, size, stride, "VALID" if stride > 1 else "SAME"), _TO_NCHW)
        x = s.binary("MUL", x, s.random(1, channels, 1, 1, mean=0.7))
        return s.binary("ADD", x, s.random(1, channels, 1, 1), activation)

    side, widths = (32, (8, 16)) if small else (224, (64, 64, 128, 128, 256, 256, 512, 512))
    x = normed_conv(s.input((1, 3, side, side)), widths[0], 7, 2, "RELU")
    x = s.transpose(s.max_pool(s.pad(s.transpose(x, _TO_NHWC), 1, -np.inf), 3, 2), _TO_NCHW)
    for channels in widths:
        stride = 1 if channels == s.shape(x)[1] else 2
        y = normed_conv(normed_conv(x, channels, 3, stride, "RELU"), channels, 3, 1, "NONE")
        x = s.binary("ADD", y, x if stride == 1 else normed_conv(x, channels, 1, 2, "NONE"), "RELU")
    return s.graph(s.dense(s.reshape(s.mean(x, (2, 3)), (1, widths[-1])), 1000))


def mobilenet(small: bool = False) -> Graph:
    """MobileNetV2 as TensorFlow exports it: NHWC, with batch norm folded and activations fused."""
    s = Sketch()
    side, stages, features = (32, _STAGES[:2], 64) if small else (224, _STAGES, 1280)
    x = s.conv(s.input((1, side, side, 3)), 32, 3, 2, activation="RELU6")
    for expansion, channels, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            y = s.conv(x, expansion * s.shape(x)[3], 1, activation="RELU6") if expansion > 1 else x
            y = s.conv(s.depthwise(y, stride, "RELU6"), channels, 1)
            x = s.binary("ADD", x, y) if s.shape(x) == s.shape(y) else y
    x = s.mean(s.conv(x, features, 1, activation="RELU6"), (1, 2))
    return s.graph(s.dense(s.reshape(x, (1, features)), 1000))


def transformer(small: bool = False) -> Graph:
    """A BERT encoder of MiniLM-L6's size, from token ids, with layer norm spelled out."""
    s = Sketch()
    layers, tokens, width, heads = (1, 16, 32, 2) if small else (6, 128, 384, 12)

    def layer_norm(x: int) -> int:
        x = s.binary("SUB", x, s.mean(x, (2,)))
        variance = s.binary("ADD", s.mean(s.binary("MUL", x, x), (2,)), np.float32(1e-12))
        x = s.binary("MUL", x, s.op("RSQRT", [variance], s.shape(variance)))
        return s.binary("ADD", s.binary("MUL", x, s.random(width, mean=1)), s.random(width))

    def by_head(x: int, order: tuple[int, ...]) -> int:
        return s.transpose(s.reshape(s.dense(x, width), (1, tokens, heads, width // heads)), order)

    def attention(x: int) -> int:
        scores = s.matmul(by_head(x, (0, 2, 1, 3)), by_head(x, (0, 2, 3, 1)))
        scores = s.binary("MUL", scores, np.float32(math.sqrt(heads / width)))
        shares = s.op("SOFTMAX", [scores], s.shape(scores), "SoftmaxOptions", beta=1.0)
        mixed = s.transpose(s.matmul(shares, by_head(x, (0, 2, 1, 3))), (0, 2, 1, 3))
        return s.dense(s.reshape(mixed, (1, tokens, width)), width)

    ids = s.input((1, tokens), np.int64)
    x = s.op("GATHER", [s.random(_VOCABULARY, width), ids], (1, tokens, width), "GatherOptions")
    x = layer_norm(s.binary("ADD", x, s.random(1, tokens, width)))
    for _ in range(layers):
        x = layer_norm(s.binary("ADD", x, attention(x)))
        hidden = s.dense(x, 4 * width)
        hidden = s.op("GELU", [hidden], s.shape(hidden), "GeluOptions")
        x = layer_norm(s.binary("ADD", x, s.dense(hidden, width)))
    return s.graph(x)


NETWORKS = {"resnet18": resnet18, "mobilenet": mobilenet, "transformer": transformer}


def residual_chain(operators: int) -> Graph:
    """Any number of operators on small tensors: blocks of a convolution, MUL, ADD and a residual ADD."""
    s = Sketch()
    x = s.input((1, 8, 8, 16))
    for _ in range(operators // 4):
        y = s.binary("ADD", s.binary("MUL", s.conv(x, 16, 3), s.random(16)), s.random(16))
        x = s.binary("ADD", x, y, "RELU6")
    return s.graph(x)


def dense_stack(width: int) -> Graph:
    """The same operators, with any amount of weights."""
    s = Sketch()
    x = s.input((1, width))
    for _ in range(STACK_DEPTH):
        x = s.dense(x, width)
    return s.graph(x)


def loaded(graph: Graph) -> "jaxrt.Model":
    """Through a file's bytes, as a user's model comes."""
    return jaxrt.load(serialize_graph(graph))


def random_records(graph: Graph, count: int) -> np.ndarray:
    """Images or token ids for the graph's one input; the leading axis counts records."""
    (tensor,) = graph.subgraphs[0].input_tensors
    rng, shape = np.random.default_rng(1), (count, *tensor.shape[1:])
    if tensor.type.is_integer:
        return rng.integers(_VOCABULARY, size=shape, dtype=tensor.dtype)
    return 4 * rng.random(shape, np.float32) - 2
