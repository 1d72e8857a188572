"""Reading, replacing and cutting at named tensors."""

import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from builder import Builder, litert
from runtime.flows import accumulating, branching, unary

import jaxrt
from jaxrt.graph import Metadata, Quantization, Signature, TensorType

FOLDER = Path(__file__).parents[2] / "examples/digits"
DIGITS, IMAGE = jaxrt.load(FOLDER / "model.circle"), np.load(FOLDER / "images.npy")[:1]
X, W = np.float32([1, -2]), np.float32([2, 3])


def residual(**fields):
    """y = relu(h)^2 + h, where h = x * w."""
    b = Builder()

    def op(name, kind, *inputs, table=None):
        return b.op(kind, inputs, table, out=b.tensor((2,), name=name))

    h = op("h", "MUL", b.input((2,), name="x"), b.constant(W, name="w"), table="MulOptions")
    square = op("square", "SQUARE", op("relu", "RELU", h))
    return b.model(op("y", "ADD", square, h, table="AddOptions"), **fields)


def test_every_reader_sees_a_replacement():
    model = residual()
    assert model.patch({}, X)[0].tolist() == [6, -6]
    assert model.patch({"h": [3, -1]}, x=X)[0].tolist() == [12, -1]
    assert model.patch({"h": 1}, X)[0].tolist() == [2, 2]
    assert model.patch({"relu": lambda r: r + 1, "x": lambda x: -x}, X)[0].tolist() == [-1, 55]


def test_a_part_of_a_name_or_a_position_will_do():
    model = residual()
    assert model.patch({"squ": 1}, X)[0].tolist() == [3, -5]
    assert [tensor.name for tensor in model.cut(outputs=["squ", 3, "op 0"]).outputs] == [
        "square",
        "relu",
        "h",
    ]


def test_activations_have_full_names_as_keys_and_answer_to_less():
    found = residual().activations(X)
    assert list(found) == ["x", "h", "relu", "square", "y"]
    assert found["squ"].tolist() == found[4].tolist() == found["op 2"].tolist() == [4, 0]
    assert "squ" not in found
    with pytest.raises(KeyError, match=r"^several tensors match 'u'"):
        found["u"]
    doubled = jax.tree.map(np.add, found, jax.jit(residual().activations)(X))
    assert doubled["squ"].tolist() == pickle.loads(pickle.dumps(doubled))["square"].tolist() == [8, 0]


def test_new_values_and_functions_compile_nothing_and_closures_are_never_stale(caplog):
    model, factor = residual(), np.float32(1)

    def scaled(h):
        return np.asarray(h) * factor

    model.patch({"h": scaled}, X)
    with jax.log_compiles():
        factor = np.float32(2)
        assert model.patch({"h": scaled}, X)[0].tolist() == [20, -12]
        assert model.patch({"h": W}, X)[0].tolist() == [6, 12]
        assert not [line for line in caplog.messages if "Compiling" in line]
        model(X)
        assert [line for line in caplog.messages if "Compiling" in line]


def test_gradients_by_an_activation_and_by_weights_under_jit_and_vmap():
    def total(model, nudge):
        return model.patch({"h": lambda h: h + nudge}, X)[0].sum()

    gradients = jax.jit(jax.vmap(jax.grad(total, (0, 1)), (None, 0)))
    by_weight, by_activation = gradients(residual(), np.float32([[0, 0], [1, 7]]))
    assert by_activation.tolist() == [[5, 1], [7, 3]]  # 2 relu(h) + 1
    assert by_weight.params["w"].tolist() == (by_activation * X).tolist()


def test_a_shape_from_before_a_patch_stays_static_under_jit():
    b = Builder()
    x = b.input((-1, 2))
    shape = b.op("SHAPE", [x], "ShapeOptions", out=b.tensor((2,), np.int32), out_type=TensorType.INT32)
    flat = b.op("RESHAPE", [x, np.int32([-1])], out=b.tensor((-1,), name="flat"))
    model = b.model(b.op("RESHAPE", [flat, shape]))
    assert jax.jit(lambda x: model.patch({"flat": lambda v: v[::-1]}, x))(X[None])[0].tolist() == [[-2, 1]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m.patch({"sqare": 0}, X), "no tensor 'sqare'; did you mean 'square'"),
        (lambda m: m.patch({"w": 0}, X), "'w' is no activation.*with_params"),
        (lambda m: m.patch({"h": np.ones((2, 2))}, X), r"'h' float32\[2\] got shape \[2, 2\]"),
        (lambda m: m.patch({"h": lambda h: None}, X), "'h' float32.* got object"),
        (lambda m: m.patch({1: 0}, X), "'w' is no activation"),
        (lambda m: m.patch({"square": 0, "squ": 1}, X), "'square' has two replacements"),
        (lambda m: m.patch(X), "takes {tensor name"),
        (lambda m: m.cut(outputs="zzz"), "no tensor 'zzz'; `model.graph` lists"),
        (lambda m: m.cut(outputs=3.0), "a tensor's name or index, not float"),
        (lambda m: m.cut(outputs=[]), "at least one output"),
        (lambda m: m.cut(inputs=["h", "h"]), "'h' is an input of the cut twice"),
        (lambda m: m.cut(inputs="relu"), "also depend on 'h'; add"),
        (lambda m: m.cut(inputs="y", outputs="relu"), "also depend on 'x'; add"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(jaxrt.DataError, match=message):
        mistake(residual())


def test_two_halves_run_in_litert_and_make_the_whole(tmp_path):
    DIGITS.cut(outputs="pool").save(tmp_path / "front.tflite")
    DIGITS.cut(inputs="pool").save(tmp_path / "back.tflite")
    front, back = (jaxrt.load(tmp_path / f"{name}.tflite") for name in ("front", "back"))
    assert list(back.params) == ["logits/weights", "logits/bias"]
    assert (
        sum(path.stat().st_size for path in tmp_path.iterdir())
        < (FOLDER / "model.circle").stat().st_size + 999
    )
    (pooled,) = litert(front.graph, IMAGE)
    np.testing.assert_array_equal(litert(back.graph, pooled), litert(DIGITS.graph, IMAGE))
    np.testing.assert_allclose(DIGITS.cut(outputs="pool")(IMAGE)[0], pooled, atol=1e-5)


def test_a_cut_takes_the_current_weights_even_traced_ones():
    model = residual().with_params({"w": [5, 7]})
    assert litert(model.cut(outputs="h").graph, X)[0].tolist() == [5, -14]
    assert jax.grad(lambda m: m.cut(outputs=["relu", "h"])(X)[0].sum())(model).params["w"].tolist() == [1, 0]
    assert litert(model.cut(inputs=["x", "w"], outputs="h").graph, X, X)[0].tolist() == [1, 4]


def test_a_cut_keeps_only_what_is_still_true():
    metadata = [
        Metadata(name, np.uint8([49])) for name in ("ONE_op_table", "min_runtime_version", "TFLITE_METADATA")
    ]
    signature = Signature("serve", 0, (("features", 0),), (("scores", 5),))
    graph = residual(metadata=tuple(metadata), signatures=(signature,)).cut(outputs="h").graph
    assert [entry.name for entry in graph.metadata] == ["min_runtime_version"]
    assert graph.signatures == (Signature("serve", 0, (("features", 0),), (("h", 2),)),)


def test_a_cut_keeps_and_renumbers_the_subgraphs_that_it_calls():
    main, *branches = branching(unary("SQUARE", name="inner"), unary("NEG")).graph.subgraphs
    choice = replace(main.operators[0], options={"then_subgraph_index": 3, "else_subgraph_index": 2})
    graph = jaxrt.graph.Graph((replace(main, operators=(choice,)), unary("ABS"), *branches[::-1]))
    model = jaxrt.Model(graph)
    part = model.cut(outputs="y").graph
    assert len(part.subgraphs) == 3
    assert [litert(part, np.array([flag]), X)[0].tolist() for flag in (True, False)] == [[1, 4], [-1, 2]]
    with pytest.raises(jaxrt.DataError, match="'inner' is in subgraph 3"):
        model.cut(outputs="inner")


def test_a_cut_keeps_what_writes_the_state_that_it_reads():
    model = accumulating().cut(outputs="total")
    state, _ = model.step(None, X)
    assert model.step(state, X)[1][0].tolist() == [102, 96]


def test_one_output_of_an_operator_may_be_fed_while_another_is_computed():
    b = Builder()
    halves = [b.tensor((1,), name="half"), b.tensor((1,), name="half")]
    b.op("SPLIT", [np.int32(0), b.input((2,), name="x")], "SplitOptions", out=halves, num_splits=2)
    model = b.model(b.op("SUB", halves, "SubOptions", out=b.tensor((1,))))
    assert litert(model.cut(inputs=["x", "half#1"]).graph, X, np.float32([10]))[0].tolist() == [-9]


def test_a_quantized_tensor_is_ablated_by_its_zero_point():
    b = Builder()
    stored = b.tensor((2,), np.int8, "stored", quantization=Quantization((0.5,), (-7,)))
    model = b.model(b.op("DEQUANTIZE", [b.op("QUANTIZE", [b.input((2,))], out=stored)], out=b.tensor((2,))))
    with pytest.raises(jaxrt.DataError, match="stored integers, in which a real zero is -7"):
        model.patch({"stored": 0.0}, X)
    assert model.patch({"stored": lambda h: h.at[0].set(-7)}, X)[0].tolist() == [0, -2]


def test_a_second_signature_has_names_and_weights_of_its_own(tmp_path):
    part = residual().graph.subgraphs[0]
    signatures = tuple(Signature(key, s, (("x", 0),), (("y", 5),)) for s, key in enumerate(("one", "two")))
    model = jaxrt.Model(jaxrt.graph.Graph((part, part), signatures=signatures), signature="two")
    assert model.patch({"h": 1}, X)[0].tolist() == [2, 2]
    jax.tree.map(lambda w: -w, model).save(tmp_path / "m.circle")
    assert jaxrt.load(tmp_path / "m.circle", signature="one")(X)[0].tolist() == [6, -6]
    assert jaxrt.load(tmp_path / "m.circle", signature="two").cut(outputs="h#1.2")(X)[0].tolist() == [-2, 6]
