"""Gradients of real models, where XLA fuses what it does not in a model of one operator."""

from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import jaxrt

ZOO = Path(__file__).parents[3] / "shared/data/zoo"
STEP = 3e-4  # of the outputs, which are scaled to a norm of one
pytestmark = [pytest.mark.zoo, pytest.mark.skipif(not ZOO.is_dir(), reason="needs the zoo")]


def errors(name):
    """How far central differences are from the gradient by input and by weight, as shares of it."""
    model, random = jaxrt.load(ZOO / name / "model.circle"), np.random.default_rng(0)
    last = model.graph.operators[-1]
    if (
        last.kind in ("SOFTMAX", "LOGISTIC") and len(model.outputs) == 1
    ):  # saturated, it hides all in rounding
        model = model.cut(outputs=model.graph.tensors[last.inputs[0]].name)
    with h5py.File(ZOO / name / "inputs.h5") as file:
        record = [file[f"value/0/{n}"][()] for n in range(len(model.inputs))]
    # A little noise, since flat parts of a picture tie in a pool.
    floats = {
        n: np.float32(x + 0.01 * x.std() * random.normal(size=x.shape))
        for n, x in enumerate(record)
        if x.dtype == np.float32
    }

    def run(model, floats):
        return model(*(floats.get(n, x) for n, x in enumerate(record)))

    outputs = run(model, floats)
    weights = [np.float32(random.normal(size=y.shape) / np.linalg.norm(y)) for y in outputs]
    point = jax.device_get((model, floats))
    gradients = jax.device_get(jax.jit(lambda *point: jax.vjp(run, *point)[1](tuple(weights)))(*point))

    def total(point):
        return sum(np.vdot(w, np.float64(y)) for w, y in zip(weights, run(*point), strict=True))

    def error(side):
        # Every tensor's share of the predicted change is the same, so a wrong one cannot hide.
        direction = jax.tree.map(lambda g: g / (np.vdot(g, g) + 1e-4), gradients[side])
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, direction, gradients[side])))

        above, below = (
            jax.tree.map(lambda x, d, h=h: x + np.float32(h / slope) * d, point[side], direction)
            for h in (STEP, -STEP)
        )
        # Rounding drops much of a step that millions of weights share, so predict from what is left.
        predicted = jax.tree.map(lambda g, a, b: float(np.vdot(g, a - b)), gradients[side], above, below)
        first, second = (total((model, moved) if side else (moved, floats)) for moved in (above, below))
        return abs((first - second) / sum(jax.tree.leaves(predicted)) - 1)

    return [error(side) for side in range(1 + bool(floats))]


@pytest.mark.parametrize("name", ["face_detection", "kws", "minilm_l6", "mnist_lstm", "resnet8"])
def test_gradients_agree_with_central_differences(name):
    assert max(errors(name)) < 0.01
