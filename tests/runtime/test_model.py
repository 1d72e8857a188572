import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt.graph import Signature, TensorType

RANDOM = np.random.default_rng(0)
W, BIAS = RANDOM.normal(size=(30, 4)).astype(np.float32), RANDOM.normal(size=30).astype(np.float32)
X = RANDOM.normal(size=(5, 4)).astype(np.float32)


def dense(half=False):
    b = Builder()
    w = b.constant(W, np.float16 if half else None, "w")
    if half:
        w = b.op("DEQUANTIZE", [w], out=b.tensor(W.shape))
    inputs = [b.input((-1, 4), name="x"), w, b.constant(BIAS, name="b")]
    return b.model(b.op("FULLY_CONNECTED", inputs, "FullyConnectedOptions", out=b.tensor((-1, 30), name="y")))


def test_a_model_is_a_pytree_of_its_weights():
    model = dense()
    np.testing.assert_allclose(model(X)[0], X @ W.T + BIAS, atol=1e-5)
    batched = jax.jit(jax.vmap(lambda m, x: m(x), in_axes=(None, 0)))(model, X[:, None])
    np.testing.assert_allclose(batched[0][:, 0], X @ W.T + BIAS, atol=1e-5)
    gradient = jax.grad(lambda m: m(X)[0].sum())(model).params
    assert list(gradient) == ["w", "b"]
    np.testing.assert_allclose(gradient["w"], np.tile(X.sum(0), (30, 1)), atol=1e-5)
    np.testing.assert_array_equal(gradient["b"], np.full(30, 5))
    assert list(model.activations(x=X)) == ["x", "y"]


def test_weights_are_arguments_and_products_keep_full_precision_on_a_gpu():
    exported = jax.export.export(jax.jit(lambda leaves, x: tree.unflatten(leaves)(x)), platforms=["cuda"])
    leaves, tree = jax.tree.flatten(dense())
    text = exported(leaves, X).mlir_module()
    assert "precision = [HIGHEST, HIGHEST]" in text
    assert not [line for line in text.splitlines() if "stablehlo.constant" in line and "30x" in line]


def test_new_weights_are_cast_back_and_saved(tmp_path):
    model = dense(half=True)
    assert model.params["w"].dtype == np.float32
    model.with_params({"w": 2 * model.params["w"]}).save(tmp_path / "m.tflite")
    saved = jaxrt.load(tmp_path / "m.tflite").graph
    assert saved.tensors[0].type is TensorType.FLOAT16
    np.testing.assert_allclose(litert(saved, X)[0], 2 * X @ W.astype(np.float16).T + BIAS, atol=1e-5)
    with pytest.raises(jaxrt.DataError, match=r"'w' got shape \[4, 30\], expected \[30, 4\]"):
        model.with_params({"w": W.T})
    with pytest.raises(jaxrt.DataError, match="no parameter 'v'"):
        model.with_params({"v": W})


def test_tensors_that_share_a_buffer_are_separate_parameters(tmp_path):
    b = Builder()
    first = b.constant(np.float32([1, 2]), name="c", buffer=1)
    b.tensors.append(b.tensors[first])
    model = b.model(b.op("ADD", [b.op("MUL", [b.input((2,)), first]), first + 1]), buffer_count=2)
    assert [tensor.buffer for tensor in model.graph.tensors[:2]] == [1, 1]
    model.with_params({"c#0": [5, 5]}).save(tmp_path / "m.circle")
    assert jaxrt.load(tmp_path / "m.circle")(np.float32([1, 1]))[0].tolist() == [6, 7]


def test_masks_epsilons_and_pad_values_are_no_parameters():
    b = Builder()
    x = b.input((2, 3))
    for name, values in {
        "gamma": [1, 1, 1],
        "epsilon": 1e-5,
        "mask": [0, 0, -1e9],
        "keep": [1, 0, 1],
    }.items():
        x = b.op("ADD", [x, b.constant(values, np.float32, name)])
    assert list(b.model(b.op("PADV2", [x, np.ones((2, 2), np.int32), np.float32([3])])).params) == ["gamma"]


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((X, X), {}, "got 2 inputs, but the model takes 1"),
        ((X.T,), {}, r"'x' float32\[-1, 4\] got shape \[4, 5\]"),
        ((X.astype(np.uint8),), {}, "got uint8"),
        ((), {"z": X}, "no input 'z'"),
        ((X,), {"x": X}, "twice"),
    ],
)
def test_wrong_inputs(inputs, named, message):
    with pytest.raises(jaxrt.DataError, match=message):
        dense()(*inputs, **named)


def test_unsupported_operators_are_named_together():
    b = Builder()
    x = b.op("CUSTOM:Mine", [b.op("CUSTOM:Mine", [b.op("BCQ_GATHER", [b.input((1,))])])])
    model = b.model(b.op("ADD", [b.input((1,), TensorType.STRING), x]))
    with pytest.raises(jaxrt.UnsupportedError, match=r"BCQ_GATHER.*CUSTOM:Mine \(2 times\).*ADD on string"):
        model(X, X)


def test_operands_that_do_not_fit_name_the_operator():
    b = Builder()
    model = b.model(b.op("ADD", [b.input((2,)), np.ones(3, np.float32)], out=b.tensor(name="sum")))
    with pytest.raises(
        jaxrt.ModelError, match=r"operator 0 \(ADD, output 'sum'\).*'t0' float32\[2\], 't2' float32\[3\]"
    ):
        model(np.ones(2))


def test_int64_has_64_bits_and_leaves_jax_settings_alone():
    b = Builder()
    x = b.input((1,), np.int64)
    (product,) = b.model(b.op("MUL", [x, x]))(np.int64([3_000_000_000]))
    assert np.asarray(product).tolist() == [9 * 10**18]
    assert not jax.config.jax_enable_x64


def test_a_signature_runs_with_its_own_names():
    first, second = Builder(), Builder()
    a, c = second.input((1,)), second.input((1,))
    difference = second.op("SUB", [a, c])
    signature = Signature("minus", 1, (("right", c), ("left", a)), (("out", difference),))
    graph = first.graph(first.input((1,)), others=[second.subgraph(difference)], signatures=(signature,))
    assert jaxrt.Model(graph, signature="minus")(right=[1.0], left=[5.0])[0].tolist() == [4]
    assert jaxrt.Model(replace(graph, signatures=()), subgraph=1)([1.0], [5.0])[0].tolist() == [-4]
    with pytest.raises(jaxrt.ModelError, match="no signature 'plus': the model has 'minus'"):
        jaxrt.Model(graph, signature="plus")


def test_import_and_help_need_no_jax():
    script = (
        "import sys, jaxrt.cli.main as m\n"
        "for name in ['', *m.NATIVE]: assert m.main([*name.split(), '--help']) == 0\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
