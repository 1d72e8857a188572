"""A small float classifier and its int8 twin, for the tests of comparisons."""

from dataclasses import replace
from functools import cache

import numpy as np
from builder import Builder

import jaxrt

_random = np.random.default_rng(0)
RECORDS = _random.normal(size=(12, 16)).astype(np.float32)
WEIGHTS = [_random.normal(size=shape).astype(np.float32) / 4 for shape in ((24, 16), (20, 24), (8, 20))]
BIASES = [_random.normal(size=len(weights)).astype(np.float32) for weights in WEIGHTS]
NAMES = ("first", "middle", "logits")


@cache
def classifier():
    b = Builder()
    x = b.input((1, 16), name="x")
    for name, weights, bias in zip(NAMES, WEIGHTS, BIASES, strict=True):
        activation = "NONE" if name == "logits" else "RELU"
        out = b.tensor((1, len(bias)), name=name)
        x = b.op(
            "FULLY_CONNECTED",
            [x, b.constant(weights, name=f"{name}/weights"), b.constant(bias, name=f"{name}/bias")],
            "FullyConnectedOptions",
            out=out,
            fused_activation_function=activation,
        )
        if name == "middle":
            x = b.op("RESHAPE", [x, np.int32([1, 20])], out=b.tensor((1, 20), name="reshaped"))
    return b.model(x)


@cache
def ranges():
    return jaxrt.calibrate(classifier(), RECORDS)


@cache
def quantized(**options):
    options = {"dtype": "int8", "max_percentile": 80} | options
    return jaxrt.quantize(classifier(), ranges(), effort="none", **options)


def tensor_named(model, name):
    return next(tensor for tensor in model.graph.tensors if tensor.name == name)


def with_table(model, name, **fields):
    """`model` with these fields of one tensor's quantization table multiplied."""
    tensor = tensor_named(model, name)
    table = {key: (getattr(tensor.quantization, key)[0] * factor,) for key, factor in fields.items()}
    changed = replace(tensor, quantization=replace(tensor.quantization, **table))
    return jaxrt.Model(model.graph.with_tensors({(0, tensor.index): changed}))
