"""Gradients through branches and loops, and the errors where there is none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builder import Builder
from runtime.flows import LOOP, branching, looping, unary

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.ops.core.registry import KERNELS

X = np.float32([1, 4])


def slope(model):
    return jax.grad(lambda x, *others: model(*others, x)[0].sum())


def test_a_branch_not_taken_adds_no_nan_to_a_batch_of_gradients():
    b = Builder()  # x * sqrt(x) * scale, whose last product would give the scale a NaN gradient
    x = b.input((2,))
    scaled = b.op("MUL", [b.op("MUL", [x, b.op("SQRT", [x])]), b.constant([1, 2], np.float32, "scale")])
    model = branching(b.subgraph(scaled), unary("NEG"))
    flags, xs = np.array([[True], [False]]), np.float32([[1, 4], [-9, 3]])
    by_weight, by_input = jax.grad(lambda m, xs: jax.vmap(m)(flags, xs)[0].sum(), (0, 1))(model, xs)
    np.testing.assert_allclose(by_input, [[1.5, 6], [-1, -1]], rtol=1e-6)
    np.testing.assert_allclose(by_weight.params["scale"], [1, 8], rtol=1e-6)


def test_a_weight_that_is_passed_into_a_branch_is_a_parameter():
    def branch(kind):
        b = Builder()
        return b.subgraph(b.op(kind, [b.input((2,)), b.input((2,))]))

    b = Builder()
    inputs = [b.input((), bool), b.input((2,)), b.constant([2, 3], np.float32, "w")]
    y = b.op("IF", inputs, "IfOptions", out=b.tensor((2,)), then_subgraph_index=1, else_subgraph_index=2)
    assert list(b.model(y, others=[branch("MUL"), branch("ADD")]).params) == ["w"]
    assert not b.model(y, others=[branch("MUL"), branch("MAXIMUM")]).params


def squaring():
    """x = x * x * w, `count` times. Further turns would overflow. Also gives the count of turns."""
    condition, body, b = Builder(), Builder(), Builder()
    (_, _, i, n), (x, w, j, m) = (
        [part.input((2,)), part.input((2,)), part.input((), np.int32), part.input((), np.int32)]
        for part in (condition, body)
    )
    below = condition.op("LESS", [i, n], out=condition.tensor((), bool))
    turn = body.op("MUL", [body.op("MUL", [x, x]), w]), w, body.op("ADD", [j, np.int32(1)]), m
    inputs = [b.input((2,)), b.constant([3, 5], np.float32, "w"), np.int32(0), b.input((), np.int32)]
    outputs = [b.tensor((2,), name="y"), b.tensor((2,)), b.tensor((), np.int32), b.tensor((), np.int32)]
    b.op("WHILE", inputs, "WhileOptions", out=outputs, **LOOP)
    return b.model(outputs[0], outputs[2], others=[condition.subgraph(below), body.subgraph(*turn)])


def test_a_bounded_loop_has_the_gradients_of_its_formula():
    """After n turns, y = x^k w^(k - 1) with k = 2^n."""
    model, counts, w = squaring().with_loop_bound(12), np.int32([0, 1, 2, 13]), np.float32([3, 5])
    gradient = jax.grad(lambda m, x, n: m(x, n)[0].sum(), (0, 1))
    by_weight, by_input = jax.jit(jax.vmap(gradient, (None, None, 0)))(model, X, counts)
    k = 2.0 ** counts[:3, None]
    np.testing.assert_allclose(by_input[:3], k * (X * w) ** (k - 1), rtol=1e-6)
    np.testing.assert_allclose(by_weight.params["w"][:3], (k - 1) * X**k * w ** (k - 2), rtol=1e-6)
    assert np.isnan(by_input[3]).all()


def test_past_its_bound_a_loop_keeps_its_values_and_loses_its_gradient():
    model = squaring().with_loop_bound(1)
    y, turns = jax.jit(model)(X, np.int32(2))
    assert (y.tolist(), turns) == ([27, 32000], 2)
    gradient = jax.grad(lambda x, n: model(x, n)[0].sum())
    assert gradient(X, np.int32(1)).tolist() == [6, 40]
    with pytest.raises(jaxrt.DataError, match=r"operator 0 \(WHILE.*more than 1 times.*with_loop_bound"):
        gradient(X, np.int32(2))
    assert np.isnan(jax.jit(gradient)(X, np.int32(2))).all()
    with pytest.raises(jaxrt.DataError, match="the loop bound is 0"):
        model.with_loop_bound(0)


@pytest.mark.slow
def test_the_bound_holds_for_each_of_two_loops_that_nest():
    inner, *others = looping().graph.subgraphs
    b = Builder()
    y = b.op("WHILE", [b.input((2,))], "WhileOptions", **LOOP | {"body_subgraph_index": 3})
    gradient = jax.jit(slope(b.model(y, others=[*others, inner]).with_loop_bound(2)))
    assert gradient(X).tolist() == [4, 4]
    assert np.isnan(gradient(X / 2)).all()


def test_without_a_bound_only_forward_mode_passes_a_loop():
    model = looping()
    assert jax.jacfwd(lambda x: model(x)[0])(X).tolist() == [[4, 0], [0, 4]]
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(WHILE, output 'y'\).*with_loop_bound"):
        jax.eval_shape(jax.vmap(slope(model)), X[None])


def test_a_loop_that_runs_on_the_host_needs_no_bound():
    assert slope(looping(grow=True))(X[None] * 2).tolist() == [[2, 2]]


def test_quantized_operators_refuse_only_the_gradients_that_would_cross_them():
    b = Builder()
    stored = b.tensor((2,), np.int8, "stored", quantization=Quantization((0.5,), (0,)))
    real = b.op("DEQUANTIZE", [b.op("QUANTIZE", [b.input((2,))], out=stored)], out=b.tensor((2,)))
    model = b.model(b.op("MUL", [real, b.constant([2, 3], np.float32, "w")]))
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(QUANTIZE, output 'stored'.*jaxrt.Twin"):
        slope(model)(X)
    with pytest.raises(jaxrt.DataError, match=r"'stored' int8\[2\] got float32.*jaxrt.Twin"):
        slope(model.cut(inputs="stored"))(X)
    assert jax.grad(lambda m: m(X + 0.1)[0].sum())(model).params["w"].tolist() == X.tolist()


def test_float_operators_with_quantized_weights_pass_gradients():
    b, weights = Builder(), np.int8([[1, -2], [3, 5]])
    x, grid = b.input((1, 2)), Quantization((0.5,), (0,))
    forms = (b.constant(stored, quantization=grid) for stored in (weights, weights.view(np.uint8)))
    model = b.model(b.op("ADD", [b.op("FULLY_CONNECTED", [x, w]) for w in forms]))
    assert slope(model)(X[None]).tolist() == [[4, 3]]


@pytest.mark.parametrize(("kind", "types"), [("BITCAST", [np.int32]), ("UNIQUE", [np.float32, np.int32])])
def test_operators_without_a_gradient_are_named(kind, types):
    b = Builder()
    first, *_ = b.op(kind, [b.input((2,))], out=[b.tensor((2,), type) for type in types])
    with pytest.raises(jaxrt.UnsupportedError, match=rf"operator 0 \({kind}.*model.cut"):
        slope(b.model(b.op("CAST", [first], out=b.tensor((2,)))))(X)


def test_an_operator_that_needs_a_float_on_the_host_is_named():
    b = Builder()
    x = b.input(())
    y = b.op("RANGE", [np.float32(0), x, np.float32(1)], out=b.tensor((-1,)))
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(RANGE.*model.cut"):
        slope(b.model(y))(np.float32(3))


def test_a_custom_operator_without_a_rule_is_named(monkeypatch):
    def on_the_host(x):
        return jax.pure_callback(np.sin, x, x)

    def in_a_loop(x):
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: 2 * x, x)

    with_rule = jax.custom_vjp(on_the_host)
    with_rule.defvjp(lambda x: (on_the_host(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))

    def model_of(function):
        monkeypatch.setitem(KERNELS, "CUSTOM:Mine", None)  # so that it is forgotten afterwards
        jaxrt.custom_operator("Mine")(function)
        return jaxrt.Model(jaxrt.graph.Graph((unary("CUSTOM:Mine"),)))

    for function in (on_the_host, in_a_loop):
        with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(CUSTOM:Mine.*custom_vjp"):
            jax.eval_shape(slope(model_of(function)), X)
    model = model_of(with_rule)
    np.testing.assert_allclose(slope(model)(X), np.cos(X), rtol=1e-6)
    assert jax.tree.structure(model) != jax.tree.structure(model_of(jnp.cos))  # or jit would mix them up


def test_second_derivatives_pass_a_bounded_loop():
    """After one turn, y^2 = x^4 w^2."""
    model = squaring().with_loop_bound(2)
    gradient = jax.grad(lambda x: (model(x, np.int32(1))[0] ** 2).sum())
    found = jax.jit(jax.grad(lambda x: gradient(x).sum()))(X)
    np.testing.assert_allclose(found, 12 * X**2 * np.float32([3, 5]) ** 2, rtol=1e-6)


def test_second_derivatives_are_finite_at_a_pole():
    b = Builder()
    x = b.input((3,))
    model = b.model(b.op("ADD", [b.op("SQRT", [x]), b.op("LOG", [x])]))
    gradient = jax.grad(lambda x: jnp.where(x > 0, model(x)[0], 0).sum())
    found = jax.jit(jax.grad(lambda x: gradient(x).sum()))(np.float32([-1, 0, 4]))
    np.testing.assert_allclose(found, [0, 0, -1 / 32 - 1 / 16], rtol=1e-6)


def test_jit_sees_a_custom_operator_registered_anew_though_only_a_cut_ran(monkeypatch):
    monkeypatch.setitem(KERNELS, "CUSTOM:Mine", None)
    run = jax.jit(lambda model: model.cut()(X)[0])
    for function, expected in ((jnp.negative, [-1, -4]), (jnp.square, [1, 16])):
        jaxrt.custom_operator("Mine")(function)
        assert run(jaxrt.Model(jaxrt.graph.Graph((unary("CUSTOM:Mine"),)))).tolist() == expected
