"""The CPU's own backward passes against JAX's derivatives of the functions in `ops/`."""

import jax
import numpy as np
import pytest
from agreement import assert_same
from backends.spying import noting
from builder import Builder

from jaxrt.backends.cpu import gradients
from jaxrt.ops.convolution import conv_2d, depthwise_conv_2d
from jaxrt.ops.core.node import Node

CASES = [  # image, filter's height and width, strides
    ((2, 9, 8, 3), (3, 3), (1, 1)),
    ((1, 10, 35, 2), (5, 2), (2, 2)),
    ((1, 8, 11, 16), (1, 3), (3, 2)),
]
DEPTHWISE = {"depthwise_by_image", "depthwise_by_filters"}
BACKWARD_PASSES = {"by_image", "by_filters", "patches_by_image", "patches_by_filters"} | DEPTHWISE


@pytest.fixture
def traced(monkeypatch):
    calls = []
    for name in BACKWARD_PASSES:
        monkeypatch.setattr(gradients, name, noting(getattr(gradients, name), calls))
    with jax.default_device("cpu"):
        monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # even beside a GPU
        yield calls


@pytest.mark.parametrize("padding", ["SAME", pytest.param("VALID", marks=pytest.mark.slow)])
def test_both_modes_under_vmap(padding, traced):
    rng, b, results, plain = np.random.default_rng(0), Builder(), [], []

    def random(*shape):
        return rng.normal(size=shape).astype(np.float32)

    for image, size, (down, across) in CASES:
        window, depth = {"padding": padding, "stride_h": down, "stride_w": across}, image[3]
        for kind, options, kernel, shape in [
            ("CONV_2D", "Conv2DOptions", conv_2d, (5, *size, depth)),
            ("DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", depthwise_conv_2d, (1, *size, 2 * depth)),
        ]:
            results.append(b.op(kind, [b.input(image), b.input(shape)], options, **window))
            plain.append(kernel)
    model = b.model(*results)
    inputs, directions = ([random(2, *t.shape) for t in model.inputs] for _ in range(2))

    def reference(*arrays):
        pairs = enumerate(zip(plain, arrays[::2], arrays[1::2], strict=True))
        return tuple(kernel(x, filters, node=Node(model.graph, 0, n)) for n, (kernel, x, filters) in pairs)

    def derivatives(function):
        def both(inputs, directions):
            outputs, tangents = jax.jvp(function, inputs, directions)
            return *tangents, *jax.vjp(function, *inputs)[1](outputs)

        return jax.jit(jax.vmap(both))(inputs, directions)

    for n, (found, wanted) in enumerate(zip(derivatives(model), derivatives(reference), strict=True)):
        assert_same(found, np.asarray(wanted), 1e-4, f"derivative {n}")
    assert set(traced) == BACKWARD_PASSES


def test_second_derivatives_and_shared_filters(traced):
    rng, b = np.random.default_rng(0), Builder()
    window = {"padding": "SAME", "stride_h": 2, "stride_w": 2}
    shapes = (1, 6, 7, 2), (1, 3, 3, 2)
    model = b.model(b.op("DEPTHWISE_CONV_2D", list(map(b.input, shapes)), "DepthwiseConv2DOptions", **window))
    images, filters = (rng.normal(size=shape).astype(np.float32) for shape in ((3, *shapes[0]), shapes[1]))

    def curvature(function):
        def loss(both):
            return (jax.vmap(function, (0, None))(*both) ** 3).sum()

        def pushed(both):
            return sum(jax.jvp(loss, (both,), (both,)))

        both = images, filters
        return *jax.jvp(jax.grad(loss), (both,), (both,))[1], *jax.grad(pushed)(both)

    found = jax.jit(lambda: curvature(lambda *both: model(*both)[0]))()
    wanted = jax.jit(
        lambda: curvature(lambda *both: depthwise_conv_2d(*both, node=Node(model.graph, 0, 0)))
    )()
    for n, pair in enumerate(zip(found, map(np.asarray, wanted), strict=True)):
        assert_same(*pair, 1e-3, f"derivative {n}")
    assert set(traced) == DEPTHWISE
