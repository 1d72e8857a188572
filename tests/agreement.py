"""Compare a model with an independent reference: eagerly, jitted and batched.

JAXRT_SWEEP=50 in the environment makes every property test try fifty times as many examples.
"""

import os

import jax
import numpy as np
from builder import litert
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import jaxrt
from jaxrt.circle import serialize_graph

SWEEP = int(os.environ.get("JAXRT_SWEEP", "1"))


def seeded(examples):
    """Hypothesis settings: the same few examples in every run, since each one costs compiles."""
    return settings(
        max_examples=examples * SWEEP,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def with_rng(examples):
    """Pass the test a NumPy generator as `rng`. Unlike a drawn shape, even the first one is not trivial."""
    return lambda test: seeded(examples)(given(rng=st.integers(0, 2**32).map(np.random.default_rng))(test))


def assert_same(found, expected, tolerance=1e-5, label=""):
    """Equal type and shape. Floats agree within `tolerance`, absolute plus relative; the rest exactly."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind in "iub":
        np.testing.assert_array_equal(found, expected, err_msg=label)
    else:
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, err_msg=label)


def assert_agrees(graph, records, reference=None, *, tolerance=1e-5, eager=True, batched=True):
    """`records` are tuples of inputs. `reference(*inputs)` lists the outputs; by default, LiteRT's.

    Without `batched`, records may differ in shape and the model may have shapes that depend on values.
    """
    model = jaxrt.load(serialize_graph(graph))
    expected = [reference(*record) if reference else litert(graph, *record) for record in records]

    def compare(how, outputs, wanted):
        for tensor, found, value in zip(model.outputs, outputs, wanted, strict=True):
            assert_same(found, value, tolerance, f"{how}: {tensor.name}")

    if eager:
        with jax.disable_jit():
            compare("eager", model(*records[0]), expected[0])
    for record, wanted in zip(records, expected, strict=True):
        compare("jitted", model(*record), wanted)
    if batched:
        stacked = [np.stack(column) for column in zip(*records, strict=True)]
        # A caller's own transform narrows 64-bit arguments unless the caller says otherwise.
        with jax.enable_x64(any(column.dtype.name.endswith(("t64", "128")) for column in stacked)):
            outputs = jax.vmap(model)(*stacked)
        compare("batched", outputs, [np.stack(column) for column in zip(*expected, strict=True)])
