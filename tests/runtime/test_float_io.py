"""`Model.float_io`: real values in and out of an integer model."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from builder import Builder, litert
from compared import RECORDS, classifier, quantized

import jaxrt
from jaxrt.graph import Quantization, Signature


def test_it_rounds_the_input_and_scales_the_output(tmp_path):
    model, x = quantized(), RECORDS[:1]
    given, result = (side[0].quantization for side in (model.inputs, model.outputs))
    stored = np.clip(np.round(x / given.scale[0]) + given.zero_point[0], -128, 127).astype(np.int8)
    expected = (np.float32(model(stored)[0]) - result.zero_point[0]) * np.float32(result.scale[0])
    with pytest.raises(jaxrt.DataError, match=r"got float32.*model\.float_io\(\)"):
        model(x)
    real = model.float_io()
    assert [t.describe() for t in real.inputs + real.outputs] == [
        "'x' float32[1, 16]",
        "'logits' float32[1, 8]",
    ]
    np.testing.assert_array_equal(real(x=x)[0], expected)
    np.testing.assert_array_equal(jax.jit(lambda m, x: m.float_io()(x))(model, x)[0], expected)
    real.save(tmp_path / "real.tflite")
    saved = jaxrt.load(tmp_path / "real.tflite")
    np.testing.assert_allclose(litert(saved.graph, x)[0], expected, atol=1.01 * result.scale[0])
    assert real.float_io() is real and model.float_io() is real and classifier().float_io() is classifier()


def test_plain_integers_signatures_and_new_weights_stay():
    b, halves = Builder(), Quantization((0.5,), (2,))
    ids = b.input((2,), np.int32, "ids", quantization=halves)  # a leftover table
    x = b.input((2,), np.uint8, "x", quantization=halves)
    rows = b.op("GATHER", [b.constant(np.float32([1, 2, 3]), name="ids"), ids], "GatherOptions")
    total = b.op("ADD", [b.op("DEQUANTIZE", [x], out=b.tensor((2,))), rows], "AddOptions")
    signature = Signature("serve", 0, (("tokens", ids), ("image", x)), (("same", x), ("total", total)))
    model = jaxrt.Model(replace(b.graph(x, total, x), signatures=(signature,)))
    real = model.with_params({"ids#2": [10, 20, 30]}).float_io()
    assert [tensor.dtype for tensor in real.inputs] == [np.int32, np.float32]
    for each in (real, jaxrt.Model(real.graph)):
        found = each(tokens=np.int32([2, 0]), image=np.float32([0.7, -9]))
        np.testing.assert_array_equal(found, [[0.5, -1], [30.5, 9], [0.5, -1]])
