"""Weights stored as float16."""

import numpy as np
import pytest
from builder import Builder, litert
from quantization.nets import Recorded, chain, named, quantized, random, steps

import jaxrt
from jaxrt.cli.main import main


@pytest.mark.parametrize("name", ["q.circle", "q.tflite"])
def test_the_file_computes_with_the_rounded_weights(name, tmp_path):
    chain().save(tmp_path / "m.circle")
    assert (
        main(["quantize", f"{tmp_path}/m.circle", "--weights-only", "float16", "-o", f"{tmp_path}/{name}"])
        == 0
    )
    model, x = jaxrt.load(tmp_path / name), random(1, 4)
    constants = [tensor for tensor in model.graph.tensors if tensor.raw is not None]
    assert [str(tensor.type) for tensor in constants] == ["float16"] * 6
    assert sorted(model.params) == sorted(chain().params)
    weights, bias = (values.astype(np.float16).astype(np.float64) for values in (random(4, 4), random(4)))
    expected = ((x @ weights.T + bias) @ weights.T + bias) @ weights.T + bias
    np.testing.assert_allclose(litert(model.graph, x)[0], expected, rtol=1e-5)
    np.testing.assert_allclose(model(x)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("size", [7e4, 1e-8])
def test_weights_that_float16_cannot_hold_stay_float32(size):
    net, weights = Recorded(), np.eye(4, dtype=np.float32) * np.float32(size)
    model = net.model(net.dense(net.source("x", -1, 1), "y", -1, 1, weights))
    with pytest.warns(jaxrt.JaxrtWarning, match="stay float32: 'y_w'"):
        result = quantized(model, weights_only="float16")
    np.testing.assert_array_equal(named(result, "y_w").data, weights, strict=True)
    assert str(named(result, "y_b").type) == "float16"


def test_epsilons_and_masks_stay_float32_and_a_shared_weight_is_stored_once():
    b = Builder()
    y, gain = b.input((2,)), b.constant(np.float32([2, 3]), name="gain")
    epsilon, mask = b.constant(np.float32(1e-3)), b.constant(np.float32([0, -1e4]))
    for name, (kind, constant) in enumerate([("ADD", epsilon), ("MUL", gain), ("MUL", gain), ("ADD", mask)]):
        y = b.op(kind, [y, constant], f"{kind.title()}Options", out=b.tensor((2,), name=str(name)))
    result = quantized(b.model(y), weights_only="float16")
    assert [step for step in steps(result) if "DEQ" in step] == ["DEQUANTIZE gain_Dequantize float32"]


def test_a_float16_model_keeps_its_operators_and_its_values():
    once, x = quantized(chain(), weights_only="float16"), random(1, 4)
    twice = quantized(once, weights_only="float16")
    assert [op.kind for op in twice.graph.operators] == [op.kind for op in once.graph.operators]
    assert litert(twice.graph, x)[0].tolist() == litert(once.graph, x)[0].tolist()


@pytest.mark.parametrize("options", [{"data": random(2, 4), "tune": True}, {"fake": True}])
def test_what_does_not_go_with_it(options):
    with pytest.raises(jaxrt.JaxrtError, match="float16 weights take no data"):
        jaxrt.quantize(chain(), weights_only="float16", **options)
