"""Generating from float pairs with each form of cache, against NumPy."""

import numpy as np
import pytest
from cached_pairs import LENGTH, greedy, loaded, one_model, subgraph, two_models

import jaxrt

PROMPT = [3, 17, 8]


@pytest.mark.parametrize(
    ("form", "options"),
    [("entry", {}), ("entry", {"grouped": True, "mask": "keeping"}), ("longer", {}), ("whole", {})],
)
def test_a_pair_writes_what_numpy_does(form, options):
    assert jaxrt.generate(two_models(form, **options), PROMPT, 10) == greedy(PROMPT, 10)


@pytest.mark.slow
def test_a_growing_cache():
    assert jaxrt.generate(two_models("growing"), PROMPT, 4) == greedy(PROMPT, 4)


@pytest.mark.parametrize("prompt", [PROMPT, [5]])
def test_a_prefill_without_logits(prompt):
    assert jaxrt.generate(one_model("whole", with_logits=False), prompt, 6) == greedy(prompt, 6)


@pytest.mark.parametrize("form", ["entry", "whole"])
def test_without_a_cache(form):
    expected = greedy(PROMPT, 10)
    assert jaxrt.generate(loaded(subgraph(LENGTH, form)), np.array([PROMPT]), 10) == expected
    assert jaxrt.generate(one_model(form), PROMPT, 10, cache=False) == expected


def test_it_ends_with_a_stop_token():
    expected = greedy(PROMPT, 10)
    stop = expected[3]
    assert jaxrt.generate(one_model("entry"), PROMPT, 10, stop=stop) == expected[: expected.index(stop) + 1]


@pytest.mark.parametrize(
    ("prompt", "count", "message"),
    [
        ([], 1, "the prompt is empty"),
        ("Once", 1, "token ids"),
        ([[1, 2], [3, 4]], 1, "one sequence"),
        ([1.5], 1, "whole numbers"),
        ([40], 1, "the token 40, outside"),
        (PROMPT, -1, "0 or more"),
        (PROMPT, 11, "room for 12 tokens, so after a prompt of 3 it can write 10, not 11"),
    ],
)
def test_bad_arguments(prompt, count, message):
    with pytest.raises(jaxrt.DataError, match=message):
        jaxrt.generate(one_model("entry"), prompt, count)


def test_decode_alone_is_refused():
    with pytest.raises(jaxrt.UnsupportedError, match="together with its prefill"):
        jaxrt.generate(loaded(subgraph(1, "entry")), PROMPT, 1)


@pytest.mark.parametrize("options", [{"seed": 1}, {"mask": "twos"}])
def test_a_pair_that_does_not_fit_is_refused(options):
    with pytest.raises(jaxrt.ModelError, match="does not repeat its results"):
        jaxrt.generate(two_models("entry", **options), PROMPT, 1)
