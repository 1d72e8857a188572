"""A twin has its integer model's values, and slopes where those are flat."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accuracy.test_twin import IMAGES, WAYS, quantized, shaken
from accuracy.tuned_nets import file_of, real_outputs
from builder import Builder, litert
from quantization.nets import FLOAT_ENDS, chain, random

import jaxrt
from jaxrt import Twin
from jaxrt.graph import Quantization
from jaxrt.ops.quantized.values import dequantize, quantize

ZOO = Path(__file__).parents[3] / "shared/data/zoo"
RECORDS = random(200, 1, 4, 4, 2, seed=3)
slow = pytest.mark.slow


def activations(model, records):
    stored = jax.vmap(model.activations)(records)
    tensors = {t.name: t for t in model.graph.tensors if t.is_quantized}
    return {n: dequantize(np.asarray(x), tensors[n]) if n in tensors else x for n, x in stored.items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], name)


@pytest.mark.parametrize("way", [w if w == "int8" else pytest.param(w, marks=slow) for w in WAYS])
def test_every_value_is_that_of_the_model_it_would_save(way):
    start = Twin(quantized(way))
    traced = jax.jit(lambda twin: jax.vmap(twin.activations)(RECORDS))
    for size in (0.05, 0.1):  # the second finds the first one's code compiled
        twin = start.with_params(shaken(start, size).params)
        expected = activations(jaxrt.load(file_of(twin.to_model())), RECORDS)
        assert_same(traced(twin), expected)
    assert_same(jax.vmap(twin.activations)(RECORDS), expected)


def test_outputs_are_litert_s():
    model = quantized("int8")
    expected = [litert(model.graph, record)[0] for record in RECORDS[:60]]
    np.testing.assert_array_equal(jax.jit(jax.vmap(Twin(model)))(RECORDS[:60])[0], expected)


@slow
def test_values_hold_under_grad_and_for_stacked_twins():
    twins = [shaken(Twin(quantized("int8")), size) for size in (0.05, 0.1)]
    expected = np.stack([jax.vmap(twin.to_model())(RECORDS)[0] for twin in twins])

    def loss(twin):
        (y,) = jax.vmap(twin)(RECORDS)
        return y.sum(), y

    slope = jax.grad(loss, has_aux=True)
    np.testing.assert_array_equal(slope(twins[0])[1], expected[0])
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *twins)
    np.testing.assert_array_equal(jax.jit(jax.vmap(slope))(stacked)[1], expected)


def test_parameters_that_are_not_finite_give_no_answer():
    twin, x = Twin(chain()).with_params({"log_scales": {"a": np.nan}}), random(1, 4)
    with pytest.raises(jaxrt.DataError, match="log_scales for 'a' hold NaN"):
        twin(x)
    assert np.isnan(jax.jit(Twin.__call__)(twin, x)[0]).all()


def test_64_bit_inputs_and_outputs_stay_whole():
    net = Builder()
    x = net.input((1, 3), np.int8, quantization=Quantization((0.5,), (0,)))
    y = net.op("RELU", [x], out=net.tensor((1, 3), np.int8, quantization=Quantization((0.3,), (0,))))
    best = net.op("ARG_MAX", [y, np.int32(1)], out=net.tensor((1,), np.int64))
    total = net.op("ADD", [best, net.input((1,), np.int64)], "AddOptions", out=net.tensor((1,), np.int64))
    offset = np.int64([2**40])
    run = jax.jit(lambda twin: twin(np.float32([[0, 1, 4]]), offset)[0])
    assert np.asarray(run(Twin(net.model(total)))).tolist() == [2**40 + 2]


RUNNING_AHEAD = """
import sys, jax, jax.numpy as jnp, jaxrt

twin, x = jaxrt.Twin(sys.argv[1]), jnp.float32([[-1, 1, 4]])
step = jax.jit(lambda twin, x: twin(x)[0] + 0.5)
step(twin, x)
x = jax.jit(lambda x, a: x + (a @ a).sum())(x, jnp.zeros((1500, 1500)))  # late, so the steps are queued
for _ in range(40):
    x = step(twin, x)
print(x.tolist())
"""


@slow
def test_a_loop_that_runs_ahead_of_its_steps_ends(tmp_path):
    net, halves = Builder(), Quantization((0.5,), (0,))
    x = net.input((1, 3), np.int8, quantization=halves)
    twice, y = (net.tensor((1, 3), np.int8, quantization=q) for q in (Quantization((1.0,), (3,)), halves))
    twice = net.op("ADD", [x, x], "AddOptions", out=twice)  # its scale is a parameter
    net.model(net.op("SUB", [twice, x], "SubOptions", out=y)).save(tmp_path / "m")
    command = [sys.executable, "-c", RUNNING_AHEAD, tmp_path / "m"]
    assert subprocess.check_output(command, text=True, timeout=120) == "[[19.0, 21.0, 24.0]]\n"


def curve(kind, dtype):
    """With the tables that TFLite prescribes, on logits that reach far past where float32 saturates."""
    low, count = int(np.iinfo(dtype).min), 2 ** np.iinfo(dtype).bits
    middle = low + count // 2
    scale, zero_point = {"TANH": (2 / count, middle), "LOG_SOFTMAX": (16 / count, low + count - 1)}.get(
        kind, (1 / count, low)
    )
    if dtype is np.int16:
        scale, zero_point = (32 if kind == "LOG_SOFTMAX" else 2) / count, 0
    net = Builder()
    x = net.input((1, 3), dtype, quantization=Quantization((400 / count,), (middle,)))
    out = net.tensor((1, 3), dtype, quantization=Quantization((scale,), (zero_point,)))
    table, options = ("SoftmaxOptions", {"beta": 1.0}) if kind == "SOFTMAX" else (None, {})
    return net.model(net.op(kind, [x], table, out=out, **options))


@pytest.mark.parametrize("dtype", [np.int8, *(pytest.param(t, marks=slow) for t in (np.uint8, np.int16))])
@pytest.mark.parametrize("kind", ["SOFTMAX", "LOG_SOFTMAX", "LOGISTIC", "TANH"])
def test_a_saturated_curve_keeps_its_slope(kind, dtype):
    model = curve(kind, dtype)
    logits = np.float32([[1.5625, 0, -1.5625], [9, 0, -9], [30, 0, -30], [190, 0, -190]])
    twin = Twin(model)
    values, slopes = jax.jit(
        jax.vmap(lambda x: (twin(x[None])[0][0], jax.jacrev(twin)(x[None])[0][0, :, 0]))
    )(logits)
    np.testing.assert_array_equal(values, real_outputs(model, logits))
    assert (np.diagonal(slopes, axis1=1, axis2=2) > 1e-7).all()
    if "SOFTMAX" in kind:  # the runner-up threatens the winner most
        assert (slopes[:, 0, 1] < slopes[:, 0, 2]).all() and (slopes[:, 0, 2] < 0).all()
    function = getattr(jax.nn, {"LOGISTIC": "sigmoid"}.get(kind, kind.lower()))
    np.testing.assert_allclose(slopes[0], jax.jacrev(function)(logits[0]), atol=1e-5)


@slow
@pytest.mark.zoo
@pytest.mark.skipif(not ZOO.is_dir(), reason="needs the reference models")
def test_an_attack_on_resnet8_finds_every_record():
    model, data = jaxrt.load(ZOO / "resnet8_int8/model.circle"), np.load(ZOO / "resnet8/labelled.npz")
    twin, clean, labels = Twin(model), np.float32(data["x"][:50, None]), data["y"][:50]

    def loss(x, label):
        p = twin(x)[0][0]
        return -jnp.log(p[label] + 1e-6), p

    step, x = jax.jit(jax.vmap(jax.grad(loss, has_aux=True))), clean
    for _ in range(20):
        slope, found = step(x, labels)
        assert np.any(slope, axis=(1, 2, 3, 4)).all()
        last, x = x, np.clip(x + 2 * np.sign(slope), clean - 8, clean + 8).clip(0, 255)
    stored = np.asarray(jax.vmap(model)(quantize(last, model.inputs[0]))[0][:, 0])
    np.testing.assert_array_equal(found, dequantize(stored, model.outputs[0]))
    assert not (stored.argmax(1) == labels).any()


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda twin: pickle.loads(pickle.dumps(twin))])
def test_a_twin_that_has_run_can_be_copied(duplicate):
    twin, x = shaken(Twin(jaxrt.quantize(chain(), **FLOAT_ENDS))), random(1, 4)
    expected = twin(x)
    other = duplicate(twin)
    np.testing.assert_array_equal(other(x), expected)
    assert file_of(other.to_model()) == file_of(twin.to_model())
    assert jax.tree.structure(other) == jax.tree.structure(twin)  # so an optimizer's state suits both
    assert jax.tree.structure(Twin(other.to_model())) != jax.tree.structure(twin)


def test_params_refuse_edits():
    twin = Twin(chain())
    with pytest.raises(jaxrt.JaxrtError, match="with_params"):
        twin.params["weights"] = {}
    with pytest.raises(jaxrt.JaxrtError, match="with_params"):
        twin.params["weights"]["a_w"] = np.zeros((4, 4))


@pytest.mark.slow
def test_a_leaf_edited_in_place_runs_as_it_saves():
    twin, x = jax.tree.map(np.array, Twin(quantized("int8"))), IMAGES[:1]
    before = np.array(twin(x)[0])
    twin.params["weights"]["logits_w"][:] *= -1
    np.testing.assert_array_equal(twin(x), twin.to_model()(x))
    assert not np.array_equal(twin(x)[0], before)
