"""A Model under JAX's transforms, and under optax."""

import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt.graph import Quantization

DIGITS = Path(__file__).parents[2] / "examples/digits/model.circle"
RANDOM = np.random.default_rng(0)
TABLE, IDS = RANDOM.normal(size=(20, 4)).astype(np.float32), np.int64([3, 7, 3])
MASK = np.float32([0] * 19 + [-np.inf])


def tied(table=TABLE, mask=MASK):
    """A language model in small: 64-bit ids, one table for input and output, and a mask."""
    b = Builder()
    weights = b.constant(table, name="table")
    rows = b.op("GATHER", [weights, b.input((3,), np.int64, "ids")], "GatherOptions", out=b.tensor((3, 4)))
    scaled = b.op("MUL", [rows, b.input((3, 1), name="gain")], "MulOptions", out=b.tensor((3, 4)))
    scores = b.op("FULLY_CONNECTED", [scaled, weights, None], "FullyConnectedOptions", out=b.tensor((3, 20)))
    masked = b.op("ADD", [scores, b.constant(mask, name="mask")], "AddOptions", out=b.tensor((3, 20)))
    return b.model(b.op("SOFTMAX", [masked], "SoftmaxOptions", beta=1.0, out=b.tensor((3, 20))))


GAIN = np.float32([[0.5], [1], [-1]])


def loss(model, gain):
    return model(IDS, gain)[0][:, 0].sum()


def formula(table, gain):
    return jax.nn.softmax((table[IDS] * gain) @ table.T + MASK)[:, 0].sum()


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.grad(formula, (0, 1)))(TABLE, GAIN)


def test_a_tensor_with_two_readers_is_one_parameter_in_both_modes(expected):
    model = tied()
    by_weight, by_input = jax.grad(jax.jit(loss), (0, 1))(model, GAIN)
    assert list(by_weight.params) == ["table"]
    np.testing.assert_allclose(by_weight.params["table"], expected[0], atol=1e-6)
    np.testing.assert_allclose(by_input, expected[1], atol=1e-6)
    _, along = jax.jvp(loss, (model, GAIN), (model, GAIN))
    np.testing.assert_allclose(along, np.vdot(expected[0], TABLE) + np.vdot(expected[1], GAIN), atol=1e-5)
    assert not jax.config.jax_enable_x64


def test_optax_with_weight_decay_trains_weights_alone_and_litert_agrees(tmp_path):
    first, optimizer = tied(), optax.adamw(0.05, weight_decay=0.1)

    @jax.jit
    def step(model, state):
        value, gradient = jax.value_and_grad(loss)(model, GAIN)
        updates, state = optimizer.update(gradient, state, model)
        return optax.apply_updates(model, updates), state, value

    model, state, values = first, optimizer.init(first), []
    for _ in range(10):
        model, state, value = step(model, state)
        values.append(value)
    assert values[-1] < values[0] / 2
    model.save(tmp_path / "trained.tflite")
    saved = jaxrt.load(tmp_path / "trained.tflite").graph
    np.testing.assert_array_equal(next(t for t in saved.tensors if t.name == "mask").data, MASK)
    np.testing.assert_allclose(litert(saved, IDS, GAIN)[0], model(IDS, GAIN)[0], atol=1e-6)


def test_models_that_differ_only_in_weights_are_one_kind_of_tree(tmp_path):
    model = jaxrt.load(DIGITS)
    jax.tree.map(lambda w: 3 * np.asarray(w), model).save(tmp_path / "tripled.circle")
    soup = jax.tree.map(lambda a, b: (np.asarray(a) + b) / 2, model, jaxrt.load(tmp_path / "tripled.circle"))
    np.testing.assert_allclose(soup.params["logits/bias"], 2 * model.params["logits/bias"], rtol=1e-6)

    structure = jax.tree.structure
    assert structure(tied()) == structure(tied(table=-TABLE))
    described = jaxrt.Model(replace(tied().graph, description="other"))
    for other in (tied(mask=MASK[::-1]), tied().with_loop_bound(3), described):
        assert structure(tied()) != structure(other)


def test_an_exported_gradient_survives_serialization(expected):
    exported = jax.export.export(jax.jit(jax.grad(loss)))(tied(table=-TABLE), GAIN)
    blob = exported.serialize()
    gradient = jax.export.deserialize(blob).call(tied(), GAIN)
    np.testing.assert_allclose(gradient.params["table"], expected[0], atol=1e-6)
    np.testing.assert_array_equal(gradient.graph.tensors[0].data, gradient.params["table"])


def test_an_export_holds_no_weights_and_takes_any_batch():
    model, images = jaxrt.load(DIGITS), np.load(DIGITS.with_name("images.npy"))[:3, None]
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1, 8, 8, 1"), np.float32)
    blob = jax.export.export(jax.jit(lambda m, x: jax.vmap(m)(x)))(model, batch).serialize()
    assert len(blob) < sum(weight.nbytes for weight in model.params.values()) / 2
    (found,) = jax.export.deserialize(blob).call(model, images)
    np.testing.assert_allclose(found, [litert(model.graph, image)[0] for image in images], atol=1e-4)


def test_a_float64_model_keeps_its_precision_in_gradients():
    b = Builder()
    model, x = b.model(b.op("LOG", [b.input((1,), np.float64)])), np.float64([1 + 1e-12])
    with jax.enable_x64():
        np.testing.assert_allclose(jax.grad(lambda x: model(x)[0].sum())(x), 1 / x, rtol=1e-15)


def test_masks_of_every_kind_stay_fixed():
    b = Builder()
    x, ids = b.input((1, 2, 3, 3)), b.input((1,), np.int32)

    def constant(name, values):
        return b.constant(values, np.float32, name)

    b.op("SOFTMAX", [b.op("ADD", [x, constant("hides nothing", np.zeros((1, 1, 1, 3)))])])
    b.op("SOFTMAX", [b.op("ADD", [x, constant("bias", np.zeros(3))])])
    b.op("ADD", [x, constant("mild", [0, -100, 0])])
    b.op("SUB", [x, constant("subtracted", [0, 1e9, 0])])
    b.op("BATCH_MATMUL", [x, constant("triangle", np.tri(3))])
    y = b.op("GATHER", [constant("causal", np.triu(np.full((3, 3), -np.inf), 1)), ids])
    assert list(b.model(y).params) == ["bias"]


def test_a_sample_clears_a_large_table_but_no_large_mask():
    b, shape = Builder(), (2100, 2000)
    ids, varied = b.input((1,), np.int32), np.resize(TABLE, shape)
    varied[30, 0] = -1e5  # between the sampled runs, so only reading it all would take this for a mask
    lone = np.zeros(shape, np.float32)
    lone[30, 0] = -np.inf
    tables = {"embedding": varied, "lone": lone, "sloped": np.where(np.tri(*shape), varied, -np.inf)}
    rows = [b.op("GATHER", [b.constant(table, np.float32, name), ids]) for name, table in tables.items()]
    assert list(jaxrt.Model(b.graph(*rows)).params) == ["embedding"]


def test_a_weight_that_outgrows_float16_is_not_saved_as_infinity(tmp_path):
    b = Builder()
    w = b.op("DEQUANTIZE", [b.constant([2, 3], np.float16, "w")], out=b.tensor((2,)))
    with pytest.raises(jaxrt.DataError, match=r"'w' float16\[2\] has values too large"):
        b.model(b.op("MUL", [b.input((2,)), w])).with_params({"w": [1, 1e5]}).save(tmp_path / "m.circle")
    assert not list(tmp_path.iterdir())


def test_new_weights_are_copied_from_the_callers_array():
    """JAX shares the memory of an array that happens to be aligned."""
    memory = np.ones(TABLE.size + 16, np.float32)
    first = tied()
    models = [first.with_params({"table": memory[n : n + TABLE.size].reshape(20, 4)}) for n in range(16)]
    jax.block_until_ready(models)
    memory[:] = 2
    assert all((np.asarray(model.params["table"]) == 1).all() for model in models)


def test_stacked_weights_run_under_vmap_and_are_refused_outside(tmp_path, expected):
    stacked = jax.tree.map(lambda w: np.stack([w, 0 * w]), tied())
    found = jax.jit(jax.vmap(jax.grad(loss), (0, None)))(stacked, GAIN)
    np.testing.assert_allclose(found.params["table"], [expected[0], 0 * TABLE], atol=1e-6)
    for use in (lambda: loss(stacked, GAIN), lambda: stacked.save(tmp_path / "m.circle")):
        with pytest.raises(
            jaxrt.DataError, match=r"'table' has shape \[2, 20, 4\], expected \[20, 4\].*vmap"
        ):
            use()
    with pytest.raises(jaxrt.DataError, match=r"other.params"):
        tied().with_params(tied())


def test_a_tree_of_labels_says_how_optax_takes_it():
    def labels(model):
        return jax.tree.map(lambda w: "frozen", model)

    model, rules = tied(), {"frozen": optax.set_to_zero()}
    optax.multi_transform(rules, labels).init(model)
    with pytest.raises(jaxrt.DataError, match=r"'table' is 'frozen'.*lambda model"):
        optax.multi_transform(rules, labels(model)).init(model)


def test_a_model_that_has_run_can_be_pickled():
    model = tied().with_params({"table": -TABLE}).with_loop_bound(2)
    before = model(IDS, GAIN)
    copy = pickle.loads(pickle.dumps(model))
    assert jax.tree.structure(copy) == jax.tree.structure(model)
    np.testing.assert_array_equal(copy(IDS, GAIN), before)


def test_the_gradient_by_quantized_weights_points_to_the_twin():
    b = Builder()
    w = b.constant(np.int8([[1, -2]]), name="w", quantization=Quantization((0.5,), (0,)))
    model = b.model(b.op("FULLY_CONNECTED", [b.input((1, 2)), w]))
    assert model.params == {}
    with pytest.raises(jaxrt.UnsupportedError, match=r"quantized.*jaxrt.Twin"):
        jax.grad(lambda m: m(np.float32([[1, 2]]))[0].sum())(model)
    assert jax.grad(lambda x: model(x)[0].sum())(np.float32([[1, 2]])).tolist() == [[0.5, -1]]
    with pytest.raises(jaxrt.DataError, match=r"quantized.*jaxrt.Twin"):
        model.with_params({"w": [[1, 1]]})
