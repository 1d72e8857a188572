"""Quantized tables and blockwise weights are saved as .tflite only in the forms that LiteRT computes."""

import numpy as np
import pytest
from builder import Builder
from quantized_cases import litert_optimized, table

import jaxrt
from jaxrt.graph import Quantization, TensorType

INT4, INT8 = TensorType.INT4, TensorType.INT8
CODES = np.random.default_rng(0).integers(-8, 8, (6, 64))
SCALES = np.random.default_rng(1).uniform(0.01, 0.1, (6, 2))


def blockwise(b, type=INT4, scales=np.float16, zero_point=0):
    zero_points = b.constant(np.full((6, 2), zero_point, np.int8)) if zero_point else -1
    details = {"scales": b.constant(scales(SCALES)), "zero_points": zero_points, "block_size": 32}
    blocks = Quantization(details_type="BlockwiseQuantization", details=details)
    return b.constant(CODES, type, quantization=blocks)


def by_row(b):
    return b.constant(CODES, INT8, quantization=table(SCALES[:, 0]))


def one_scale(b):
    return b.constant(CODES, INT8, quantization=table(0.1))


def reading(kind, weights, dtype=np.float32, **form):
    """A model of one operator, and an input for it."""
    b, real = Builder(), {"dtype": dtype, "quantization": None if dtype is np.float32 else table(0.01)}
    if kind == "FULLY_CONNECTED":
        operands = [b.input((3, 64), **real), weights(b, **form), None]
        y = b.op(kind, operands, "FullyConnectedOptions", out=b.tensor((3, 6), **real))
        return b.model(y), np.random.default_rng(2).normal(size=(3, 64)).astype(dtype)
    operands = [b.input((3,), np.int32), weights(b, **form)]
    y = b.op(kind, operands[::-1] if kind == "GATHER" else operands, out=b.tensor((3, 64), **real))
    return b.model(y), np.int32([5, 0, 2])


@pytest.mark.parametrize(
    ("kind", "weights", "share"),
    [
        ("FULLY_CONNECTED", blockwise, 0.02),  # LiteRT rounds the input to 8 bits
        ("EMBEDDING_LOOKUP", blockwise, 1e-6),
        ("EMBEDDING_LOOKUP", by_row, 1e-6),
    ],
)
def test_what_is_saved_agrees_with_litert(kind, weights, share, tmp_path):
    model, x = reading(kind, weights)
    model.save(tmp_path / "m.tflite")
    saved = jaxrt.load(tmp_path / "m.tflite")
    (expected,) = litert_optimized(saved.graph, x)
    np.testing.assert_allclose(saved(x)[0], expected, atol=share * abs(expected).max())


@pytest.mark.parametrize(
    ("kind", "weights", "form", "lack"),
    [
        ("GATHER", by_row, {}, "from int8 to float32"),
        ("GATHER", one_scale, {"dtype": np.int16}, "from int8 to int16"),
        ("EMBEDDING_LOOKUP", one_scale, {"dtype": np.int16}, "from int8 to int16"),
        ("EMBEDDING_LOOKUP", blockwise, {"type": INT8}, "on float32 with blockwise int8"),
        ("FULLY_CONNECTED", blockwise, {"dtype": np.int16}, "on int16 with blockwise int4"),
        ("FULLY_CONNECTED", blockwise, {"scales": np.float32}, "with float32 scales"),
        ("FULLY_CONNECTED", blockwise, {"zero_point": 2}, "with zero points"),
    ],
)
def test_what_litert_refuses_or_gets_wrong_is_saved_only_as_circle(kind, weights, form, lack, tmp_path):
    model, _ = reading(kind, weights, **form)
    model.save(tmp_path / "m.circle")
    with pytest.raises(jaxrt.UnsupportedError, match=f"LiteRT has no kernel for {kind} {lack}"):
        model.save(tmp_path / "m.tflite")
