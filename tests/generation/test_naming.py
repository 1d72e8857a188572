"""Ties by name, and as users write them."""

from dataclasses import replace

import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.generation.naming import given_ties, named_ties
from jaxrt.graph import Signature


def graph_of(inputs, outputs, shape=(1, 2, 3)):
    net = Builder()
    x, *_ = (net.input((1, 2, 3), name=name) for name in ["signal", *inputs])
    graph = net.graph(*(net.op("ABS", [x], out=net.tensor(shape, np.float32, name)) for name in outputs))
    return replace(graph, signatures=(Signature("step", 0, (), ()),))


def positions(ties):
    """Each tie as (output, input)."""
    return sorted(tuple(end.position for end in sorted(tie, reverse=True)) for tie in ties)


@pytest.mark.parametrize(
    ("input", "output"),
    [
        ("kv_cache_k_0", "kv_cache_k_0"),
        ("past_key_values.0.key", "present.0.key"),
        ("tico::past_3", "present_3"),
        ("serving_default_state:0", "new_state"),
        ("k_cache_0_in", "k_cache_0_out"),
        ("hiddenIn", "hiddenOut"),
        ("input_h", "output_h"),
    ],
)
def test_usual_spellings(input, output):
    assert positions(named_ties(graph_of([input], ["y", output]))) == [(1, 1)]


@pytest.mark.parametrize(
    ("input", "output"),
    [
        ("input_1", "output_1"),
        ("input", "output"),
        ("past_1", "present_10"),
        ("past.0.key", "present.0.value"),
    ],
)
def test_names_that_do_not_tie(input, output):
    assert named_ties(graph_of([input], [output])) == []


NAMES = graph_of(["a_0", "a_1", "a_10"], ["y", "b_10", "b_1", "b_0"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b_1=a_0", [(2, 1)]),
        (" b_* = a_* ", [(1, 3), (2, 2), (3, 1)]),
        ("step:b*_1*=step:a*_1*", [(1, 3), (2, 2)]),
        ("1-3=1\u20133", [(1, 1), (2, 2), (3, 3)]),
        ("step:3=a_10", [(3, 3)]),
    ],
)
def test_given_ties(text, expected):
    assert positions(given_ties(NAMES, text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("b_0", "should be OUTPUT=INPUT"),
        ("b_0=", "should be OUTPUT=INPUT"),
        ("a_0=b_0", "no output of real numbers matches 'a_0'"),
        ("b_0=a_11", "did you mean 'a_1'"),
        ("b_*=a_1*", "no partner for the output"),
        ("1-2=1-3", "no partner for the input 'a_10'"),
        ("1-9=1-9", "has no output 9"),
        ("3-1=3-1", "no output of real numbers"),
    ],
)
def test_bad_ties(text, message):
    with pytest.raises(jaxrt.DataError, match=message):
        given_ties(NAMES, text)


def test_shapes_must_fit():
    with pytest.raises(jaxrt.DataError, match="may differ only along one axis"):
        given_ties(graph_of(["a"], ["b"], (1, 3, 2)), "b=a")
