"""`compare` and `Twin` follow the rewrites, which the integer model notes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from accuracy.default.cases import activations, decibels, mobile, quantized_mobile, two_layers
from ai_edge_litert.interpreter import OpResolverType

import jaxrt
from jaxrt.accuracy.rewrites import NOTE, rewritten_like
from jaxrt.circle import serialize_graph
from jaxrt.graph import Metadata


def with_note(text):
    note = Metadata(NOTE, np.frombuffer(text.encode(), np.uint8))
    return jaxrt.Model(replace(quantized_mobile().graph, metadata=(note,)))


@pytest.mark.slow
def test_compare_has_each_layers_true_error():
    case, model = mobile(), quantized_mobile()
    found = activations(model.graph, case.unseen, kernels=OpResolverType.BUILTIN_REF)
    floats = activations(rewritten_like(case.graph, model.graph, 0), case.unseen)
    for name, values in activations(case.graph, case.unseen).items():
        np.testing.assert_allclose(floats.get(name, values), values, atol=1e-3)
    layers = {layer.name: layer for layer in jaxrt.compare(case.model, model, case.unseen).layers}
    assert {"x", "relu/scaled", "logits"} <= layers.keys()
    for name, layer in layers.items():
        stored = found.get(f"{name}_Quantize", found[name])  # a layer counts with its conversion
        assert 15 < layer.snr == pytest.approx(decibels(stored, floats[name]), abs=0.1), name


def test_a_twin_starts_from_the_original_and_saves_the_same_model():
    model = quantized_mobile()
    twin, rounded = jaxrt.Twin(model, mobile().model), jaxrt.Twin(model)
    filters = [name for name, values in twin.params["weights"].items() if values.ndim > 1]
    assert len(filters) >= 5
    for name in filters:
        assert not np.array_equal(twin.params["weights"][name], rounded.params["weights"][name])
    saved = jaxrt.load(serialize_graph(twin.to_model().graph))
    np.testing.assert_equal(*(activations(m.graph, mobile().unseen) for m in (saved, model)))
    jaxrt.Twin(saved, mobile().model)


GOOD = {"version": 1, "target": "tflite"}


@pytest.mark.parametrize(
    ("note", "words"),
    [
        ("{", "cannot be read"),
        ("[]", "cannot be read"),
        (GOOD | {"version": 2}, "later version; upgrade jaxrt"),
        (GOOD | {"target": "npu"}, "cannot be read"),
        (GOOD | {"scalings": [{"offsets": {"stem": 0}, "factors": "A"}]}, "cannot be read"),
        (GOOD | {"scalings": 3}, "cannot be read"),
    ],
)
def test_a_damaged_note_is_named(note, words):
    model = with_note(note if isinstance(note, str) else json.dumps(note))
    with pytest.raises(jaxrt.JaxrtError, match=f"{NOTE}.*{words}"):
        jaxrt.Twin(model, mobile().model)
    with pytest.raises(jaxrt.JaxrtError, match=f"{NOTE}.*{words}"):
        jaxrt.compare(mobile().model, model, mobile().unseen)


@pytest.mark.parametrize("offsets", [{"gone": 0}, {"relu": 1}, {"relu": 0}, {"relu": "a"}])
def test_a_scaling_that_does_not_fit_is_left_out(offsets):
    model = with_note(json.dumps(GOOD | {"scalings": [{"offsets": offsets, "factors": "AQID"}]}))
    assert not any("/scaled" in t.name for t in rewritten_like(mobile().graph, model.graph, 0).tensors)
    with pytest.raises(jaxrt.JaxrtError, match="the original has"):
        jaxrt.Twin(model, mobile().model)


@pytest.mark.slow
def test_layers_stay_true_after_equalization():
    case = two_layers()
    model = case.quantized(target="tflite", equalize=True)
    jaxrt.Twin(model, case.model)
    assert min(layer.snr for layer in jaxrt.compare(case.model, model, case.unseen).layers) > 22
