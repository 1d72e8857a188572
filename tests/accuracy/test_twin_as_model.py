"""A twin goes wherever a model does. The integer model that it stands for gives the expected values."""

import pickle
from functools import cache

import jax
import numpy as np
import pytest
from compared import RECORDS, quantized, tensor_named
from jaxrt.converters import convert

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.ops.quantized.values import dequantize, quantize

X = RECORDS[:1]


@cache
def trained():
    """Every weight, scale and zero point has moved."""
    generator = np.random.default_rng(0)
    twin = jaxrt.Twin(quantized(max_percentile=100))
    return jax.tree.map(lambda leaf: np.float32(leaf + generator.normal(0, 0.05, leaf.shape)), twin)


def test_its_ends_are_real():
    ends = [tensor.describe() for tensor in trained().inputs + trained().outputs]
    assert ends == ["'x' float32[1, 16]", "'logits' float32[1, 8]"]
    assert trained().float_io() is trained()


def test_the_parts_of_a_cut_keep_the_trained_scales():
    # 'reshaped' shares its scale with 'middle', whose name the parameter has.
    head, tail = trained().cut(outputs="reshaped"), trained().cut(inputs="reshaped")
    assert "middle" in tail.params["log_scales"] and "first/weights" not in tail.params["weights"]
    for part, ends in ((head, {"outputs": "reshaped"}), (tail, {"inputs": "reshaped"})):
        assert serialize_graph(part.graph) == serialize_graph(trained().to_model().cut(**ends).graph)
    assert jax.tree.structure(pickle.loads(pickle.dumps(tail))) == jax.tree.structure(tail)
    assert jax.tree.structure(jaxrt.Twin(quantized(max_percentile=100).cut(inputs="reshaped"))) != (
        jax.tree.structure(tail)
    )
    with pytest.raises(jaxrt.DataError, match="'first/bias' is no activation"):
        trained().cut(outputs="first/bias")


@pytest.mark.slow
def test_a_patch_reaches_the_integer_kernels():
    model = trained().to_model()
    middle = tensor_named(model, "reshaped")
    stored = {"reshaped": lambda h: quantize(dequantize(h, middle) * 0.3, middle)}
    found = trained().patch({"reshaped": lambda h: h * 0.3, "x": RECORDS[1]}, X)
    np.testing.assert_array_equal(found, model.float_io().patch(stored, RECORDS[1:2]))


@pytest.mark.slow
def test_gradients_pass_through_a_patch_and_so_through_cuts():
    x = abs(np.tile(X, 2)[:, :20]) / 2

    def gradient(run):
        return jax.jit(jax.grad(lambda twin: (run(twin.cut(inputs="middle"))[0] ** 2).sum()))(trained())

    expected = gradient(lambda twin: twin(x))
    found = gradient(lambda twin: twin.with_loop_bound(3).patch({"reshaped": lambda h: h}, x))
    assert expected.params["log_scales"]["middle"] != 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), found, expected)


def test_functions_take_it_for_its_integer_model(tmp_path):
    twin, model = trained(), trained().to_model()
    twin.save(tmp_path / "twin.circle")
    assert (tmp_path / "twin.circle").read_bytes() == serialize_graph(model.graph)
    assert serialize_graph(jaxrt.Twin(twin).graph) == serialize_graph(model.graph)
    (output,) = jaxrt.compare(twin, model, RECORDS, outputs_only=True).outputs
    assert output.mae == 0 and output.records == len(RECORDS)
    for name, given in (("twin", twin), ("model", model)):
        convert(RECORDS, tmp_path / f"{name}.h5", model=given)
    assert (tmp_path / "twin.h5").read_bytes() == (tmp_path / "model.h5").read_bytes()
