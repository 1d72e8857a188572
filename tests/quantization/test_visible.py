"""Clipping an input to its visible bounds must leave LiteRT's results as they were."""

import numpy as np
import pytest
from quantization.measured import Net, in_litert, max_pool
from quantization.nets import ints

from jaxrt.graph.edit.opening import open_drafts
from jaxrt.quantization.visible import visible_bounds

INF = np.inf
X = np.linspace(-40, 40, 4000, dtype=np.float32).reshape(1, 40, 50, 2)
# What reads x, and for 8 bits roughly the bounds.
READERS = {
    "relu6": (lambda net, x: net("RELU6", x), 0, 6),
    "fused": (lambda net, x: net("ADD", x, 3.0, fused_activation_function="RELU6"), -3, 3),
    "hard swish": (lambda net, x: net("HARD_SWISH", x), -3, INF),
    "gelu": (lambda net, x: net("GELU", x), -3.5, INF),
    "silu": (lambda net, x: net("MUL", x, net("LOGISTIC", x)), -9.2, INF),
    "logistic": (lambda net, x: net("LOGISTIC", x), -6.9, 6.9),
    "tanh": (lambda net, x: net("TANH", x), -3.5, 3.5),
    "clamp": (lambda net, x: net("MINIMUM", net("MAXIMUM", x, np.float32([-2, 1])), 5.0), -2, 5),
    "moved": (lambda net, x: net("RELU", max_pool(net, net("TRANSPOSE", x, ints(0, 2, 1, 3)))), 0, INF),
    "negated": (lambda net, x: net("RELU", net("SUB", 2.0, x)), -INF, 2),
    "scaled": (lambda net, x: net("RELU6", net("MUL", x, np.float32([2, -1]))), -6, 3),
    "two readers": (lambda net, x: net("ADD", net("RELU6", x), net("TANH", x)), -3.5, 6),
    "gate": (lambda net, x: net("MUL", x, net("RELU6", x)), -INF, INF),
    "output": (lambda net, x: net("RESHAPE", x, ints(-1)), -INF, INF),
}


@pytest.mark.parametrize("reader", READERS)
def test_no_reader_sees_beyond_the_bounds(reader):
    net, (build, *expected) = Net(), READERS[reader]
    net = net.measured(build(net, net.fed(X)))
    (draft,) = open_drafts(net.graph)
    assert visible_bounds(draft)[draft.inputs[0]] == pytest.approx(expected, abs=0.05)
    for bits in (8, 16):
        clipped = X.clip(*visible_bounds(draft, bits)[draft.inputs[0]])
        np.testing.assert_allclose(in_litert(net.graph, clipped), net.outputs, rtol=1e-6, atol=2**-bits / 1.9)
