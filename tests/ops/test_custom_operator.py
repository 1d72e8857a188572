import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ops.layers import Layers

import jaxrt
from jaxrt.ops.core.registry import KERNELS


@pytest.fixture(autouse=True)
def forget_registrations():
    before = dict(KERNELS)
    yield
    KERNELS.clear()
    KERNELS.update(before)


def test_an_unknown_operator_runs_once_it_is_registered():
    net = Layers()
    x = net.normal(2, 3)
    net.add("CUSTOM:Swish", [net.feed(x)], beta=2.0, undeclared="ignored")
    net.add("CUSTOM:Swish", [net.feed(x)], custom_options=None)
    with pytest.raises(jaxrt.UnsupportedError, match=r"CUSTOM:Swish \(2 times\).*@jaxrt.custom_operator"):
        net.run()

    @jaxrt.custom_operator("Swish")
    def swish(x, *, beta=1.0):
        return x * jax.nn.sigmoid(beta * x)

    net.check([x / (1 + np.exp(-2 * x)), x / (1 + np.exp(-x))])


def test_host_inputs_weights_and_several_outputs():
    @jaxrt.custom_operator("ScaleAndCut", host=(2,), weights=(1,))
    def scale_and_cut(x, scale, at):
        return jnp.split(x * scale, [at.item()])

    net = Layers()
    x, scale = net.normal(2, 5)
    inputs = [net.feed(x), net.builder.constant(scale, name="scale"), np.int32(2)]
    net.add("CUSTOM:ScaleAndCut", inputs, types=(np.float32,) * 2)
    net.check(np.split(x * scale, [2]))
    gradient = jax.grad(lambda model: model(x)[1].sum())(net.model)
    np.testing.assert_allclose(gradient.params["scale"], x * [0, 0, 1, 1, 1])


def test_a_function_that_does_not_fit_its_operator_is_named():
    jaxrt.custom_operator("Pair")(lambda x: (x, x))
    net = Layers()
    net.add("CUSTOM:Pair", [net.input(2)])
    with pytest.raises(jaxrt.ModelError, match=r"CUSTOM:Pair.*lists 1 outputs, but computes 2"):
        net.run()


def test_the_decorator_needs_a_name():
    with pytest.raises(jaxrt.JaxrtError, match="needs the operator's name"):
        jaxrt.custom_operator(lambda x: x)
