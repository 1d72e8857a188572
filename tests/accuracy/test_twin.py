from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accuracy.tuned_nets import branching, correlated, dense, error, file_of, real_outputs
from builder import Builder
from quantization.nets import FLOAT_ENDS, Recorded, chain, ints, named, random, real, table

import jaxrt
from jaxrt.accuracy.twin.model import Twin
from jaxrt.graph import Quantization, TensorType
from jaxrt.ops.quantized.values import dequantize
from jaxrt.quantization.simulated import Levels, simulate_rounding

ZOO = Path(__file__).parents[3] / "shared/data/zoo"
IMAGES = random(16, 4, 4, 2)
WAYS = {
    "uint8": {},
    "uint8 by layer": {"granularity": "layer", "save_min_max": True},
    "int16": {"dtype": "int16"},
    "int8": {"dtype": "int8"},
    "mixed": {
        "config": {"layers": [{"name": "gate", "dtype": "int16"}, {"name": "right", "dtype": "float32"}]}
    },
}


@cache
def recorded():
    model = branching()
    return jaxrt.embed(model, jaxrt.calibrate(model, IMAGES))


@cache
def quantized(way):
    if way == "int4":
        return jaxrt.quantize(branching(), weights_only="int4")
    return jaxrt.quantize(recorded(), effort="none", **FLOAT_ENDS, **WAYS[way])


def shaken(twin, size=0.05):
    """Every parameter moved, as by training."""
    generator = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: np.float32(np.asarray(leaf) + generator.normal(0, size, leaf.shape)), twin
    )


@pytest.mark.parametrize("way", [*WAYS, "int4"])
def test_an_untrained_twin_gives_the_same_file(way):
    model = quantized(way)
    assert file_of(Twin(model).to_model()) == file_of(model)
    unrounded = Twin(model, branching())
    assert file_of(unrounded.to_model()) == file_of(model)
    step = max(named(model, "stem_w").quantization.scale)
    weights = unrounded.params["weights"]["stem_w"]
    assert (
        abs(weights - real(branching(), "stem_w")).max()
        < 0.02 * step
        < abs(weights - real(model, "stem_w")).max()
    )


def test_a_recorded_model_is_quantized_and_keeps_its_float_weights():
    twin = Twin(chain())
    assert file_of(twin.to_model()) == file_of(jaxrt.quantize(chain(), effort="none"))
    np.testing.assert_allclose(twin.params["weights"]["a_w"], real(chain(), "a_w"), atol=2e-4)


@pytest.mark.parametrize("way", WAYS)
def test_ties_hold_after_training(way):
    before, twin = quantized(way), shaken(Twin(quantized(way)))
    after = jaxrt.load(file_of(twin.to_model()))
    assert table(after, "stem") != table(before, "stem") and table(after, "flat") != table(before, "flat")
    assert table(after, "pooled") == table(after, "flat")
    assert table(after, "left") == table(after, "joined") != table(before, "joined")
    assert (table(after, "joined") == table(after, "pooled")) or way != "int8"
    for tensor in after.graph.tensors:
        if tensor.name.startswith("gate") and not tensor.name.startswith("gated") and tensor.is_quantized:
            assert table(after, tensor.name) == table(before, tensor.name)
        if tensor.type is TensorType.INT16 or (tensor.type is TensorType.INT8 and tensor.name.endswith("_w")):
            assert not any(tensor.quantization.zero_point)
            assert tensor.raw is None or tensor.data.min() > np.iinfo(tensor.dtype).min
    for layer, source in (("left", "stem"), ("logits", "flat")):
        scales = [
            np.float32(named(after, n).quantization.scale) for n in (source, f"{layer}_w", f"{layer}_b")
        ]
        np.testing.assert_array_equal(scales[0] * scales[1], scales[2])
        wanted = twin.params["weights"][f"{layer}_b"]
        assert (abs(real(after, f"{layer}_b") - wanted) <= 0.51 * scales[2] + 1e-7).all()


@pytest.mark.slow
def test_optax_trains_it_and_the_integer_model_gains():
    model, x = dense(), correlated(64, 12)
    start = jaxrt.quantize(model, weights_only="int4")
    twin, optimizer, targets = (
        Twin(start, model),
        optax.adam(optax.cosine_decay_schedule(3e-3, 150)),
        real_outputs(model, x),
    )

    @jax.jit
    def step(twin, state):
        gradient = jax.grad(lambda twin: jnp.square(jax.vmap(twin)(x[:, None])[0][:, 0] - targets).mean())(
            twin
        )
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(twin, updates), state

    state = optimizer.init(twin)
    for _ in range(150):
        twin, state = step(twin, state)
    trained, unseen = twin.to_model(), correlated(16, 12, seed=1)
    assert named(trained, "d0_w").type is TensorType.INT4
    assert error(trained, model, unseen) < 0.6 * error(start, model, unseen)
    np.testing.assert_allclose(twin(x[:1])[0], trained(x[:1])[0], atol=1e-5)


def test_every_parameter_has_a_gradient():
    twin, x = Twin(jaxrt.quantize(chain(), **FLOAT_ENDS)), 3 * random(16, 1, 4)
    gradient = jax.jit(jax.grad(lambda twin: jax.vmap(twin)(x)[0].sum()))(twin).params
    assert (len(gradient["weights"]), len(gradient["log_scales"])) == (6, 7)
    for kind in ("weights", "log_scales"):
        assert all(np.isfinite(slope).all() and np.any(slope) for slope in gradient[kind].values())
    assert gradient["zero_shifts"]["x_Quantize"] != 0  # these inputs clip


def test_slopes_of_rounding():
    x, steps = np.float32([-np.inf, -3, 0.6, 2, 9]), Levels(*np.float32([0.5, -2, 4]))
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(simulate_rounding, (0, 1)), (0, None)))(x, steps)
    np.testing.assert_array_equal(values, [-1, -1, 0.5, 2, 2])
    np.testing.assert_array_equal(slopes[0], [0, 0, 1, 1, 0])
    np.testing.assert_allclose(slopes[1].scale, [-2, -2, 1 - 1.2, 0, 4], atol=1e-6)
    np.testing.assert_array_equal(slopes[1].low + slopes[1].high, [0.5, 0.5, 0, 0, 0.5])
    assert jax.jit(jax.hessian(lambda x: simulate_rounding(x, steps) ** 2))(1.2) == 2


def test_the_interface_stays_and_takes_stored_integers():
    before = jaxrt.quantize(chain())
    twin = shaken(Twin(before))
    after = twin.to_model()
    assert [table(after, n) == table(before, n) for n in "xabc"] == [True, False, False, True]
    stored = np.uint8([[0, 64, 130, 255]])
    np.testing.assert_array_equal(twin(x=stored)[0], twin(dequantize(stored, before.inputs[0]))[0])


def test_pad_values_keep_their_tensors_fixed():
    net = Recorded()
    y = net.dense(net.source("x", -1, 3), "a", -8, 8)
    padded = net.op(
        "PADV2",
        [y, ints(0, 0, 1, 1).reshape(2, 2), np.float32([-np.inf])],
        out=net.ranged("p", -8, 8, (1, 6)),
    )
    twin = Twin(net.model(net.op("RELU", [padded], out=net.ranged("y", 0, 8, (1, 6)))))
    assert set(twin.params["log_scales"]) == {"a_w"} and set(twin.params["weights"]) == {"a_w", "a_b"}


def test_a_bias_counts_as_the_integer_kernel_takes_it():
    model = jaxrt.quantize(chain(), granularity="layer")
    bias = named(model, "b_b")
    wrong = replace(bias, quantization=Quantization((1.0,), (0,)))
    twin = Twin(jaxrt.Model(model.graph.with_tensors({(0, bias.index): wrong})))
    np.testing.assert_allclose(twin.params["weights"]["b_b"], real(model, "b_b"), rtol=1e-6)


def test_extreme_parameters_give_a_valid_model():
    twin = Twin(chain())
    params = {
        "log_scales": {"a": -1e4, "b": 1e4},
        "zero_shifts": {"a": 7, "b": -7},
        "weights": {"a_w": np.full((4, 4), 3e38)},
    }
    with pytest.warns(jaxrt.JaxrtWarning, match="the bias 'b_b' leaves its layer's integer sums no room"):
        model = jaxrt.load(file_of(twin.with_params(params).to_model()))
    assert table(model, "a")[1] > 0 and [table(model, n)[2] for n in "ab"] == [255, 0]
    assert min(named(model, "b_b").quantization.scale) > 0 and (named(model, "a_w").data == 255).all()


def test_mistakes():
    twin = Twin(chain())
    for params, message in (
        ({"a_w": np.zeros((4, 4))}, "dictionaries under 'weights'"),
        ({"log_scales": {"x": 0}}, "no log_scales for 'x'"),
        ({"weights": {"a_w": 0}}, r"got shape \[\], expected \[4, 4\]"),
    ):
        with pytest.raises(jaxrt.DataError, match=message):
            twin.with_params(params)
    with pytest.raises(jaxrt.DataError, match="log_scales for 'a' hold NaN"):
        twin.with_params({"log_scales": {"a": np.nan}}).to_model()
    with pytest.raises(jaxrt.DataError, match="stacked, pick one"):
        jax.tree.map(lambda leaf: np.stack([leaf, leaf]), twin).to_model()
    with pytest.raises(jaxrt.ModelError, match="neither quantized tensors nor recorded ranges"):
        Twin(dense())
    with pytest.raises(jaxrt.ModelError, match="no float weights named 'a_w'"):
        Twin(twin.to_model(), dense())
    with pytest.raises(jaxrt.ModelError, match="other values for 'b_w'"):
        Twin(twin.to_model(), chain().with_params({"b_w": random(4, 4, seed=5)}))

    net = Builder()
    x = net.input((4,), np.int8, quantization=Quantization((0.5,), (3,)))
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(CAST.*bare integers"):
        Twin(net.model(net.op("CAST", [x], out=net.tensor((4,)))))


@pytest.mark.zoo
@pytest.mark.filterwarnings("ignore:the bias")  # vww has dead channels
@pytest.mark.skipif(not ZOO.is_dir(), reason="needs the reference models")
@pytest.mark.parametrize(
    "name", ["resnet8_int8", "vww_int8", "mobilenet_v2_int8", "anomaly_int8", "kws_hybrid"]
)
def test_models_from_other_quantizers_come_back_the_same(name):
    model = jaxrt.load(ZOO / name / "model.circle")
    twin = Twin(model)
    assert file_of(twin.to_model()) == file_of(model) != file_of(shaken(twin, 1e-3).to_model())
